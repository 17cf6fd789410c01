//! `crowded-out`.

use whyoom_diagnose::Basis;
use whyoom_diagnose::causes::crowded_out::{By, CrowdedOut};
use whyoom_evidence::units::size;

use super::{Subject, Words};

pub fn words(crowded: &CrowdedOut, subject: &Subject) -> Words {
    let ran_out = subject.ran_out(&crowded.when);
    let (summary, advice) = match crowded.by {
        By::Limit { free } => (
            format!("{ran_out} with {} of the card free: a limit refused it", size(free)),
            "raise or remove the limit set by `torch.cuda.set_per_process_memory_fraction`",
        ),
        By::Others { used, capacity }
            if let Some(others) = crowded.neighbours.filter(|&others| others > used / 2) =>
        {
            (
                format!(
                    "{ran_out} because other processes have {} of the card's {}",
                    size(others.min(used)),
                    size(capacity)
                ),
                "end the processes that `nvidia-smi` lists, or choose a free card with CUDA_VISIBLE_DEVICES",
            )
        }
        By::Others { used, capacity } => (
            format!(
                "{ran_out} because {} of the card's {} is used outside this process's PyTorch",
                size(used),
                size(capacity)
            ),
            "see in `nvidia-smi` who has it. If other processes do, end them or choose a free card with \
             CUDA_VISIBLE_DEVICES; if this one does, a library such as CuPy, TensorRT or NCCL has taken it",
        ),
        By::Allocator { reserved, tensors, capacity } => (
            format!(
                "{ran_out} because PyTorch had reserved {} of the card's {}, for at most {} of tensors, and left too little for \
                 CUDA's own libraries",
                size(reserved),
                size(capacity),
                size(tensors)
            ),
            "call `torch.cuda.empty_cache()` before this line, since PyTorch gives its cache back only when it runs out \
             itself; if tensors fill the card, use a smaller batch",
        ),
    };
    let asked = match crowded.requested {
        Some(requested) => format!("asked for {} more", size(requested)),
        None => "CUDA or one of its libraries got no memory here".into(),
    };
    let blames_limit = subject.finding.blame.as_ref().is_some_and(|blame| blame.basis == Basis::Inferred);
    Words {
        title: "crowded out",
        summary,
        tells_failure: true,
        label: if blames_limit { "the limit is set here".into() } else { asked.clone() },
        other_lines: Vec::from_iter(crowded.asked_at.clone().map(|line| (line, asked))),
        advice: advice.into(),
        ..Words::default()
    }
}
