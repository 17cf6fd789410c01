//! The input is a recording's files, one after another: `cat .whyoom/RUN/*.whyoom` makes a seed.

#![no_main]

use std::io::Write;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let mut files = 0;
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        files += usize::from(line.starts_with(b"{\"whyoom\""));
        let path = folder.path().join(format!("process-{files}.whyoom"));
        std::fs::File::options().create(true).append(true).open(path).unwrap().write_all(line).unwrap();
    }
    if let Ok(mut run) = whyoom_evidence::store::read(folder.path()) {
        // Censuses name their process's file, whose name the input does not have.
        if let Some(process) = run.processes.first_mut() {
            let census = |line| {
                serde_json::from_slice::<serde_json::Value>(line).ok()?["census"].get("census").cloned()
            };
            let censuses = bytes.split(|&byte| byte == b'\n').filter_map(census);
            process.censuses.extend(censuses.filter_map(|census| serde_json::from_value(census).ok()));
        }
        whyoom_fuzz::render(whyoom_diagnose::diagnose(&[run]));
    }
});
