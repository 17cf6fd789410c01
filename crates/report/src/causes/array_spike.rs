//! `spike`, of NumPy arrays.

use whyoom_diagnose::causes::array_spike::ArraySpike;
use whyoom_evidence::units::{number, size};

use super::{Subject, Words};

pub fn words(facts: &ArraySpike, subject: &Subject) -> Words {
    let (bytes, resident) = (size(subject.bytes()), size(facts.resident));
    Words {
        title: "spike",
        summary: format!("host memory rises by {bytes} of NumPy arrays within a step, from {resident}"),
        details: vec![match facts.times {
            1 => "It came once, in a branch that runs every so many turns, and was freed.".into(),
            times => format!("It came in {} steps, and was freed each time.", number(times)),
        }],
        label: "the largest of them is made here".into(),
        advice: "do this in smaller pieces".into(),
        ..Words::default()
    }
}
