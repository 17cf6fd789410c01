//! `crowded-out`.

use whyoom_diagnose::Basis;
use whyoom_diagnose::causes::crowded_out::{By, CrowdedOut, Whose};
use whyoom_evidence::units::size;
use whyoom_knowledge::frameworks::pools::Pool;

use super::{Subject, Words};

pub fn words(crowded: &CrowdedOut, subject: &Subject) -> Words {
    let ran_out = subject.ran_out(&crowded.when);
    let (summary, advice) = match crowded.by {
        By::Limit { free } => (
            format!("{ran_out} with {} of the card free: a limit refused it", size(free)),
            "raise or remove the limit set by `torch.cuda.set_per_process_memory_fraction`",
        ),
        By::Others { used, capacity, whose } => {
            let (used, capacity) = (size(used), size(capacity));
            match whose {
                Whose::Neighbours(others) => (
                    format!(
                        "{ran_out} because other processes have {} of the card's {capacity}",
                        size(others)
                    ),
                    "end the processes that `nvidia-smi` lists, or choose a free card with CUDA_VISIBLE_DEVICES",
                ),
                Whose::Own => (
                    format!(
                        "{ran_out} because {used} of the card's {capacity} is used outside PyTorch, most of it by this process"
                    ),
                    "free or limit the library that has taken it",
                ),
                Whose::Unknown => (
                    format!(
                        "{ran_out} because {used} of the card's {capacity} is used outside this process's PyTorch"
                    ),
                    "see in `nvidia-smi` who has it. If other processes do, end them or choose a free card with \
                     CUDA_VISIBLE_DEVICES; if this one does, free or limit the library that has taken it",
                ),
            }
        }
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
    let suspect = |pool: &Pool| {
        format!("This process has loaded {}, which {}. It was not seen doing so.", pool.library, pool.habit)
    };
    let remedies: Vec<_> = crowded.suspects.iter().map(|pool| pool.remedy).collect();
    let advice =
        if remedies.is_empty() { advice.into() } else { format!("{advice}: {}", remedies.join("; or ")) };
    Words {
        details: crowded.suspects.iter().copied().map(suspect).collect(),
        title: "crowded out",
        summary,
        tells_failure: true,
        label: if blames_limit { "the limit is set here".into() } else { asked.clone() },
        other_lines: Vec::from_iter(crowded.asked_at.clone().map(|line| (line, asked))),
        advice,
        ..Words::default()
    }
}
