//! The static rules. Each file has one mistake's explanation, detection and fix.

pub mod autocast_around_loop;
pub mod backward_create_graph;
pub mod cached_method;
pub mod checkpoint_kept;
pub mod cuda_in_dataset;
pub mod cycled_loader;
pub mod dataset_keeps_sample;
pub mod empty_cache_every_step;
pub mod eval_with_grad;
pub mod exception_kept;
pub mod figure_not_closed;
pub mod graph_kept;
pub mod growing_cat;
pub mod hook_cycle;
pub mod hook_in_loop;
pub mod kept_in_forward;
pub mod metric_not_reset;
pub mod output_on_ctx;
pub mod predictions_kept;
pub mod prepared_in_loop;
pub mod record_left_on_gpu;
pub mod slice_kept;
pub mod state_not_detached;
pub mod unscheduled_profiler;

use whyoom_source::{Node, Project};

use crate::Fix;

/// What the documentation says of a rule. Tests hold the examples to it.
struct Page {
    id: &'static str,
    summary: &'static str,
    why: &'static str,
    /// What the rule leaves alone.
    spared: &'static str,
    patch: &'static str,
    bad: &'static str,
    good: &'static str,
}

/// One mistake.
pub struct Finding<'a> {
    pub at: Node<'a>,
    /// What is wrong, as a sentence without its full stop.
    pub message: String,
    /// A few words to put under the line.
    pub label: &'static str,
    pub advice: String,
    pub fix: Option<Fix>,
}

macro_rules! rules {
    ($($rule:ident in $module:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Rule {
            $($rule,)*
        }

        impl Rule {
            pub const ALL: &[Rule] = &[$(Rule::$rule,)*];

            fn page(self) -> &'static Page {
                match self {
                    $(Rule::$rule => &$module::PAGE,)*
                }
            }

            pub fn find(self, project: &Project) -> Vec<Finding<'_>> {
                match self {
                    $(Rule::$rule => $module::find(project),)*
                }
            }
        }
    };
}

rules! {
    AutocastAroundLoop in autocast_around_loop,
    BackwardCreateGraph in backward_create_graph,
    CachedMethod in cached_method,
    CheckpointKept in checkpoint_kept,
    CudaInDataset in cuda_in_dataset,
    CycledLoader in cycled_loader,
    DatasetKeepsSample in dataset_keeps_sample,
    EmptyCacheEveryStep in empty_cache_every_step,
    EvalWithGrad in eval_with_grad,
    ExceptionKept in exception_kept,
    FigureNotClosed in figure_not_closed,
    GraphKept in graph_kept,
    GrowingCat in growing_cat,
    HookCycle in hook_cycle,
    HookInLoop in hook_in_loop,
    KeptInForward in kept_in_forward,
    MetricNotReset in metric_not_reset,
    OutputOnCtx in output_on_ctx,
    PredictionsKept in predictions_kept,
    PreparedInLoop in prepared_in_loop,
    RecordLeftOnGpu in record_left_on_gpu,
    SliceKept in slice_kept,
    StateNotDetached in state_not_detached,
    UnscheduledProfiler in unscheduled_profiler,
}

impl Rule {
    /// Its name in reports, settings and suppression comments.
    pub fn id(self) -> &'static str {
        self.page().id
    }

    pub fn from_id(id: &str) -> Option<Rule> {
        Rule::ALL.iter().copied().find(|rule| rule.id() == id)
    }

    /// The mistake, in one sentence.
    pub fn summary(self) -> &'static str {
        self.page().summary
    }

    /// A program that has the mistake, and the same program without it.
    pub fn examples(self) -> (&'static str, &'static str) {
        (self.page().bad.trim_start(), self.page().good.trim_start())
    }

    /// Its page of the documentation, in Markdown.
    pub fn explanation(self) -> String {
        let Page { id, summary, why, spared, patch, .. } = self.page();
        let (bad, good) = self.examples();
        format!(
            "# {id}\n\n{summary}\n\n## Why it matters\n\n{why}\n\n## Example\n\n```python\n{bad}```\n\n\
             Instead:\n\n```python\n{good}```\n\n## Not reported\n\n{spared}\n\n## Patch\n\n{patch}\n"
        )
    }
}
