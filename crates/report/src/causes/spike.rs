//! `spike`.

use whyoom_diagnose::causes::spike::{OddTensor, Origin, Recurrence, Spike};
use whyoom_evidence::units::{count, number, size};

use super::{Subject, Words};

pub fn words(spike: &Spike, subject: &Subject) -> Words {
    let (peak, usual) = (size(spike.peak), size(spike.usual_peak));
    let failed = spike.recurrence == Recurrence::Failed;
    let high = match failed {
        true => format!("{}: that step needed at least {peak}", subject.ran_out(&spike.when)),
        false => format!("{} peaks at {peak} {}", subject.finding.memory, subject.when(&spike.when)),
    };
    let tensor = spike.odd_tensor.as_ref().map(odd_tensor).or_else(|| operands(spike));
    Words {
        title: "spike",
        summary: format!("{high}, against {usual} in a usual step"),
        tells_failure: failed,
        details: [Some(recurrence(spike)), lines(spike, subject), tensor].into_iter().flatten().collect(),
        label: match spike.origin {
            Origin::OtherCode => "this is not part of the usual step",
            Origin::Collection(_) => "all that an evaluation has collected is copied here",
            Origin::LargeInput => "an unusually large input enters here",
            Origin::RareSize => "a rare branch sets the size here",
        }
        .into(),
        advice: advice(spike, subject),
        ..Words::default()
    }
}

fn recurrence(spike: &Spike) -> String {
    match spike.recurrence {
        Recurrence::Failed => {
            format!(
                "Nothing leaks: the {} before it fitted.",
                count(spike.when.step.saturating_sub(1), "step")
            )
        }
        Recurrence::EachEvaluation => {
            "It comes with each evaluation, which builds a graph that nothing uses; nothing leaks.".into()
        }
        Recurrence::Once { in_steps } => {
            format!("It came once in {}; nothing leaks.", count(in_steps, "step"))
        }
        Recurrence::Regular { every: 1, first } => {
            format!("It came in several steps in a row, from step {}; nothing leaks.", number(first))
        }
        Recurrence::Regular { every, first } => {
            format!("It recurs every {}, from step {}; nothing leaks.", count(every, "step"), number(first))
        }
        Recurrence::Irregular { times, first, in_steps } => format!(
            "It came at least {} in {}, first at step {}; nothing leaks.",
            count(times, "time"),
            count(in_steps, "step"),
            number(first)
        ),
    }
}

fn lines(spike: &Spike, subject: &Subject) -> Option<String> {
    let each = spike
        .makeup
        .lines
        .iter()
        .map(|(at, bytes)| format!("{} from {}", size(*bytes), subject.names.at(at)));
    let each = Vec::from_iter(each);
    (!each.is_empty()).then(|| format!("The peak had {}.", each.join(", ")))
}

fn operands(spike: &Spike) -> Option<String> {
    let each =
        Vec::from_iter(spike.makeup.operands.iter().map(|it| format!("`{}` was {}", it.name, it.shape)));
    (!each.is_empty()).then(|| format!("There {}.", each.join(", and ")))
}

fn odd_tensor(tensor: &OddTensor) -> String {
    let OddTensor { odd, usual } = tensor;
    let what = match odd.model_input {
        true => format!("The model's {}", odd.name.trim_end_matches(" 1")),
        false => format!("`{}`", odd.name),
    };
    let batch = tensor.batches().map(|(odd, usual)| format!(": a batch of {odd} against the usual {usual}"));
    format!("{what} was {}, and is usually {}{}.", odd.shape, usual.shape, batch.unwrap_or_default())
}

fn advice(spike: &Spike, subject: &Subject) -> String {
    let finding = subject.finding;
    match (spike.origin, spike.odd_tensor.as_ref().and_then(OddTensor::batches)) {
        (Origin::OtherCode, Some((_, usual))) if spike.builds_history && finding.patch.is_none() => {
            format!("do this under `torch.no_grad()`, in batches of about {usual}")
        }
        (Origin::OtherCode, Some((_, usual))) => {
            subject.advice_or(&format!("do this in batches of about {usual}, as the usual step does"))
        }
        (Origin::OtherCode, None) if spike.odd_tensor.as_ref().is_some_and(|it| it.odd.model_input) => {
            subject.advice_or("give the model about as much at a time as the usual step does: pad less, crop, or take fewer samples")
        }
        (Origin::OtherCode, None) if finding.memory.is_card() => {
            subject.advice_or("do this in smaller pieces, or on the CPU")
        }
        (Origin::OtherCode, None) => subject.advice_or("do this in smaller pieces"),
        (Origin::Collection(buffer), _) => super::leak::library_setting(buffer).into(),
        (Origin::RareSize, _) => "lower this size, or make the batch smaller when it is used".into(),
        (Origin::LargeInput, Some(_)) => "cap the size of a batch, and split any that is larger".into(),
        (Origin::LargeInput, None) => {
            "cap the size of a sample by truncating, cropping or dropping it, or batch by total size rather than by count"
                .into()
        }
    }
}
