//! One module for each way of going wrong. Later ones may look at what earlier ones found.

mod growth;
mod host;
mod leak;
mod native;
mod oom;
mod spike;
mod stale;
mod stranded;
mod worker_copy;
mod worker_cuda;

pub use host::growth_parts;
pub use leak::slow_growth;
pub use spike::spikes;
pub use stranded::stranded_bytes;

use crate::scene::{Results, Scene};

/// Everything that one process shows. Growth in a worker is given however small, since it counts
/// once it has been added to its siblings'.
pub fn examine(scene: &Scene) -> Results {
    let mut results = Results::default();
    worker_cuda::find(scene, &mut results);
    for memory in &scene.process.memories {
        growth::find(scene, memory, &mut results);
        if !scene.process.worker {
            stale::find(scene, memory, &mut results);
            spike::find(scene, memory, &mut results);
            stranded::find(scene, memory, &mut results);
        }
    }
    host::find(scene, &mut results);
    worker_copy::find(scene, &mut results);
    oom::find(scene, &mut results);
    results
}
