//! `too-big`.

use whyoom_diagnose::causes::too_big::{TooBig, Work};
use whyoom_diagnose::savings::Remedy;
use whyoom_evidence::units::size;

use super::{Subject, Words};
use crate::describe::need;
use crate::model;

pub fn words(too_big: &TooBig, subject: &Subject) -> Words {
    let what = match too_big.work {
        Work::SettingUp => "setting up",
        Work::Step => "an ordinary step",
        Work::Prefill => "the prefill of the prompts",
        Work::Generation => "generation",
    };
    let (bytes, ran_out) = (size(subject.bytes()), subject.ran_out(&too_big.when));
    let room = too_big.capacity.map(|bytes| format!(", and there is {}", size(bytes))).unwrap_or_default();
    let (summary, details) = match &too_big.need {
        Some(whole) => {
            let during = match too_big.work {
                Work::Prefill | Work::Generation => format!(", in {what}"),
                _ => String::new(),
            };
            let details =
                vec![format!("{ran_out}{during}."), format!("With no limit: {}.", need::parts(whole))];
            (format!("it needs {bytes}{room}; {}", need::hardware(whole, too_big.capacity)), details)
        }
        None => (format!("{ran_out}: {what} needs at least {bytes}{room}"), Vec::new()),
    };
    let excess =
        too_big.need.as_ref().zip(too_big.capacity).map(|(need, room)| need.bytes.saturating_sub(room));
    let advice = match too_big.remedies.first() {
        _ if too_big.is_one_tensor => {
            "this one tensor is most of what was needed: check its shape, and make it in pieces".into()
        }
        Some((_, saves)) if Some(*saves) < excess => {
            "no one change is enough: `whyoom fit`, with the same arguments, tries them together".into()
        }
        Some((best @ Remedy::Sharding, _)) => {
            format!(
                "{}. For a Trainer or Lightning, `whyoom fit` with the same arguments tries that",
                remedy(*best)
            )
        }
        Some((best, _)) if subject.finding.memory.is_card() => {
            format!("{}. `whyoom fit`, with the same arguments, tries such changes", remedy(*best))
        }
        Some((best, _)) => remedy(*best).into(),
        None => "use a card with more memory, or split the model over several".into(),
    };
    Words {
        title: "too big",
        summary,
        details,
        tells_failure: true,
        label: format!("asked for {} more", size(too_big.requested)),
        advice,
        remedies: (too_big.remedies.iter())
            .map(|&(it, saves)| model::Remedy { change: remedy(it).into(), saves: Some(saves) })
            .collect(),
        no_help: (too_big.small_batch_part)
            .map(|bytes| format!("a smaller batch: activations and inputs are only {}", size(bytes))),
        ..Words::default()
    }
}

fn remedy(remedy: Remedy) -> &'static str {
    match remedy {
        Remedy::ExpandableSegments => "let the allocator's segments grow, with `expandable_segments:True`",
        Remedy::NoGrad => "run this under `torch.no_grad()`: nothing backpropagates through it",
        Remedy::FusedOptimizer => "give the optimizer `fused=True`, so that its step makes no temporaries",
        Remedy::FusedAttention => "compute attention with `scaled_dot_product_attention`",
        Remedy::SmallerEvaluationBatch => "evaluate in smaller batches",
        Remedy::ChunkedPrefill => "take in the prompts in pieces, with `prefill_chunk_size`",
        Remedy::ChunkedLoss => "compute the loss in chunks, so that the logits are not copied whole",
        Remedy::MicroBatches => {
            "halve the batch, and accumulate gradients over two steps if the batch size matters"
        }
        Remedy::ActivationCheckpointing => "recompute activations with `torch.utils.checkpoint`",
        Remedy::Sharding => "shard the weights, gradients and optimizer's state over the ranks, with FSDP",
        Remedy::OffloadedKvCache => {
            "keep the KV cache on the host, with `cache_implementation=\"offloaded\"`"
        }
        Remedy::SmallerBatch => "halve the batch",
        Remedy::Autocast => "compute in half precision with `torch.autocast`",
        Remedy::SmallerOptimizer => {
            "use an optimizer with less state: 8-bit Adam keeps two bytes a weight, Adafactor and plain SGD almost none"
        }
        Remedy::HalfPrecisionWeights => "keep the weights in bfloat16",
        Remedy::Lora => "train LoRA adapters, and leave the weights frozen",
    }
}
