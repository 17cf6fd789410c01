#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| whyoom_fuzz::explain(bytes));
