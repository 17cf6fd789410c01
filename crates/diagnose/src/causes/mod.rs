//! One module for each way of going wrong: its facts, its thresholds and how it is found. A new one
//! is registered in this file, and put into words in the module of the same name in `whyoom-report`.

pub mod array_spike;
pub mod caches;
pub mod crowded_out;
pub mod fragmentation;
pub mod heap_fragmentation;
pub mod host_full;
pub mod leak;
pub mod lone_graph;
pub mod lone_view;
pub mod native;
pub mod outside;
pub mod pinned;
pub mod spike;
pub mod stale;
pub mod too_big;
pub mod worker_copy;
pub mod worker_cuda;
mod workspace;

use whyoom_evidence::Device;

use crate::context::{Context, Results};
use crate::{crash, host, oom};

/// The public name of a problem. Findings of one cause at one line are the same finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    Retained,
    Graph,
    View,
    Cycle,
    Stale,
    Spike,
    TooBig,
    CrowdedOut,
    Fragmentation,
    WorkerCopy,
    WorkerCuda,
    Native,
    Unexplained,
}

/// Declares [`Problem`], with a variant for each type of facts and the cause that those stand for.
macro_rules! problems {
    ($($variant:ident($facts:ty) => $cause:expr,)*) => {
        /// What is wrong, with the facts that only its cause has.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Problem {
            $($variant($facts),)*
        }

        impl Problem {
            pub fn cause(&self) -> Cause {
                match self {
                    $(Problem::$variant(facts) => ($cause)(facts),)*
                }
            }
        }

        $(impl From<$facts> for Problem {
            fn from(facts: $facts) -> Self {
                Problem::$variant(facts)
            }
        })*
    };
}

problems! {
    ArraySpike(array_spike::ArraySpike) => |_| Cause::Spike,
    Caches(caches::Caches) => |_| Cause::Fragmentation,
    CrowdedOut(crowded_out::CrowdedOut) => |_| Cause::CrowdedOut,
    Fragmentation(fragmentation::Fragmentation) => |_| Cause::Fragmentation,
    HeapFragmentation(heap_fragmentation::HeapFragmentation) => |_| Cause::Fragmentation,
    HostFull(host_full::HostFull) => |_| Cause::Unexplained,
    Leak(leak::Leak) => leak::Leak::cause,
    LoneGraph(lone_graph::LoneGraph) => |_| Cause::Graph,
    LoneView(lone_view::LoneView) => |_| Cause::View,
    Native(native::Native) => native::Native::cause,
    Outside(outside::Outside) => |_| Cause::Native,
    PinnedCache(pinned::PinnedCache) => |_| Cause::Fragmentation,
    Spike(spike::Spike) => |_| Cause::Spike,
    Stale(stale::Stale) => |_| Cause::Stale,
    TooBig(too_big::TooBig) => |_| Cause::TooBig,
    WorkerCopy(worker_copy::WorkerCopy) => |_| Cause::WorkerCopy,
    WorkerCuda(worker_cuda::WorkerCuda) => |_| Cause::WorkerCuda,
    FromMessage(crash::FromMessage) => crash::FromMessage::cause,
}

/// Everything that one process shows. Later causes may look at what earlier ones found. Growth in a
/// worker is given however small, since it counts once it has been added to its siblings'.
pub(crate) fn examine(cx: &Context) -> Results {
    let mut results = Results::default();
    worker_cuda::find(cx, &mut results);
    for memory in &cx.process.memories {
        if memory.device == Device::Pinned {
            pinned::find(cx, memory, &mut results);
            continue;
        }
        leak::find(cx, memory, &mut results);
        if !cx.process.worker {
            spike::find(cx, memory, &mut results);
            stale::find(cx, memory, &mut results);
            lone_graph::find(cx, memory, &mut results);
            caches::find(cx, memory, &mut results);
            fragmentation::find(cx, memory, &mut results);
            outside::find(cx, memory, &mut results);
            results.notes.extend(workspace::note(cx, memory));
        }
    }
    host::find(cx, &mut results);
    lone_view::find(cx, &mut results);
    if results.findings.is_empty() && !cx.process.worker {
        stale::arrays::find(cx, &mut results);
    }
    array_spike::find(cx, &mut results);
    worker_copy::find(cx, &mut results);
    oom::find(cx, &mut results);
    results
}
