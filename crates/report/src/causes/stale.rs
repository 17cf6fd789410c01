//! `stale`.

use whyoom_diagnose::MemoryId;
use whyoom_diagnose::causes::stale::Stale;
use whyoom_evidence::Bytes;
use whyoom_evidence::units::{number, size};

use super::{Subject, Words};

pub fn checkpoint(memory: MemoryId, bytes: Bytes) -> String {
    format!("{memory} keeps a loaded checkpoint of {} that the steps never use", size(bytes))
}

pub fn leftover(memory: MemoryId, bytes: Bytes) -> String {
    format!("{memory} keeps {} that only the code before the loop needed", size(bytes))
}

pub fn words(stale: &Stale, subject: &Subject) -> Words {
    let (memory, bytes) = (subject.finding.memory, size(subject.bytes()));
    let words = Words {
        title: "stale",
        label: subject.label_or("allocated here"),
        advice: subject.advice_or("delete it, and every other reference to it, once it has been used"),
        ..Words::default()
    };
    match stale {
        Stale::Checkpoint => Words { summary: checkpoint(memory, subject.bytes()), ..words },
        Stale::Intermediate => Words {
            summary: format!("{memory} keeps {bytes} that only one step of its set-up needed"),
            ..words
        },
        Stale::Leftover { .. } => Words { summary: leftover(memory, subject.bytes()), ..words },
        Stale::UsedEarly { until } => Words {
            summary: format!("{memory} keeps {bytes} that no step has read since step {}", number(*until)),
            ..words
        },
        Stale::FinishedStage { ended } => Words {
            summary: format!(
                "{memory} still holds the model of a stage that ended at step {}: {bytes}",
                number(*ended)
            ),
            ..words
        },
        Stale::LastResult { peak, is_history: true, .. } => Words {
            summary: format!(
                "{memory} holds the graph of the last step's result while the next is built: {bytes} of a peak of {}",
                size(*peak)
            ),
            details: vec!["No backward pass uses either graph.".into()],
            ..words
        },
        Stale::LastResult { peak, others, .. } => Words {
            summary: format!(
                "{memory} still holds the last step's result while the next is made: {bytes} of a peak of {}",
                size(*peak)
            ),
            details: others
                .iter()
                .map(|it| format!("`{}` is kept in the same way.", subject.holder(it)))
                .collect(),
            ..words
        },
        Stale::EarlierCell => Words {
            summary: format!("{memory} ran out of memory while IPython kept {bytes} from an earlier cell"),
            tells_failure: true,
            label: "this ran out of memory".into(),
            advice: "run `%whyoom release`, and then this cell again".into(),
            ..words
        },
    }
}
