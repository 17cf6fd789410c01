#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"\x80") {
        whyoom_fuzz::explain(bytes);
    }
});
