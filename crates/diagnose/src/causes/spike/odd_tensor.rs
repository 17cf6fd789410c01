//! A variable whose tensor is larger in a spike than in the usual step.

use whyoom_evidence::{Census, Occasion, Variable};

use crate::context::Context;
use crate::thresholds::share;

/// A tensor has an unusual shape with this many times the usual number of elements.
const ODD_ELEMENTS: f64 = 1.5;
/// Sequences are padded to the longest of their batch. A length within this factor of the usual one is put down to
/// that, if the batch is so many times larger.
const PADDING: f64 = 2.0;
const PADDED_BATCHES: i64 = 4;

/// A tensor of the spike, and its counterpart in a usual step.
#[derive(Clone, Debug, PartialEq)]
pub struct OddTensor {
    pub odd: Variable,
    pub usual: Variable,
}

impl OddTensor {
    /// The odd and the usual size of the batch, if the shapes differ in nothing else, or only as padding makes them.
    pub fn batches(&self) -> Option<(i64, i64)> {
        let ((odd, rest), (usual, usual_rest)) =
            (self.odd.shape.sizes.split_first()?, self.usual.shape.sizes.split_first()?);
        let per_sample = |it: &Variable, batch: i64| share(it.shape.elements(), batch.unsigned_abs());
        let differences = rest.iter().zip(usual_rest).filter(|(size, usual)| size != usual).count();
        let longer = per_sample(&self.odd, *odd) / per_sample(&self.usual, *usual);
        let is_padded = differences == 1
            && *odd / PADDED_BATCHES >= *usual
            && (1.0 / PADDING..=PADDING).contains(&longer);
        (differences == 0 || is_padded).then_some((*odd, *usual))
    }

    /// Whether it is a batch with more rows than any of the outermost model's inputs, which are among these variables.
    pub(super) fn is_made_in_model(&self, variables: &[Variable]) -> bool {
        let rows = variables.iter().filter(|it| it.model_input).filter_map(|it| it.shape.sizes.first()).max();
        self.batches().zip(rows).is_some_and(|((odd, usual), rows)| *rows < odd && *rows <= usual)
    }
}

pub(super) fn odd_tensor(cx: &Context, census: Option<&Census>) -> Option<OddTensor> {
    let usual = &cx.census(Occasion::Usual)?.variables;
    census?.variables.iter().find_map(|odd| {
        let is_counterpart = |other: &&Variable| other.name == odd.name && other.function == odd.function;
        let other = usual
            .iter()
            .find(is_counterpart)
            .filter(|other| other.shape.sizes.len() == odd.shape.sizes.len())?;
        (share(odd.shape.elements(), other.shape.elements()) >= ODD_ELEMENTS)
            .then(|| OddTensor { odd: odd.clone(), usual: other.clone() })
    })
}
