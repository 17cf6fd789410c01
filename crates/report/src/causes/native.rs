//! `native`, and host growth that is `unexplained`.

use whyoom_diagnose::causes::native::Native;

use super::{Subject, Words};

pub fn words(native: &Native, subject: &Subject) -> Words {
    let (detail, label, advice) = match native {
        Native::Profiler => {
            (None, "the profiler".into(), "give the profiler a `schedule`, or stop it after a few steps")
        }
        Native::KernelCache => (
            Some(
                "oneDNN generates and keeps kernels for every new input shape, and new ones keep coming."
                    .into(),
            ),
            "each new shape given here builds new kernels".into(),
            "pad or bucket inputs to a few shapes, or turn the cache off with the settings below",
        ),
        Native::Plans { share } => (
            Some(format!(
                "The driver and NVIDIA's libraries allocated {}% of the sampled memory that was never freed. They load \
                 kernels and keep a plan for each new shape, which is the usual reason.",
                (100.0 * share).round()
            )),
            "most is allocated here".into(),
            "pad or bucket inputs to a few shapes; or keep fewer plans, with TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT=64 for \
             convolutions, `torch.backends.cuda.enable_cudnn_sdp(False)` for attention, or \
             `torch.backends.cuda.cufft_plan_cache.max_size = 16` for FFTs. If shapes do not vary, look \
             for events, graphs or handles that are made and never freed",
        ),
        Native::Library { name, share } => (
            Some(format!(
                "{}% of the sampled memory that was never freed was allocated by {name}.",
                (100.0 * share).round()
            )),
            format!("{name} allocates here, and never frees it"),
            "call the library's function that frees or closes what this call makes, or make it once and reuse it",
        ),
        Native::UnknownLibrary => (
            Some(
                "The heap in use grows and no Python object accounts for it; who allocates it was not seen."
                    .into(),
            ),
            String::new(),
            "run the program for longer, or run `whyoom isolate` on it",
        ),
        Native::Unexplained => (
            Some("Neither tensors, Python objects nor malloc account for it.".into()),
            String::new(),
            "run `whyoom isolate` on the program to find the part that grows",
        ),
    };
    Words {
        title: if *native == Native::Unexplained { "growth" } else { "leak" },
        summary: subject.growth(),
        details: Vec::from_iter(detail),
        label: subject.label_or(&label),
        advice: subject.advice_or(advice),
        ..Words::default()
    }
}
