//! This process's mappings.

use std::ops::Range;

use whyoom_evidence::Bytes;

/// The headings of the mappings, and their flags. A mapped file's name need not be UTF-8.
fn lines(table: &str) -> Vec<String> {
    let is_wanted =
        |line: &&[u8]| !line.first().is_some_and(u8::is_ascii_uppercase) || line.starts_with(b"VmFlags:");
    let table = std::fs::read(table).unwrap_or_default();
    table
        .split(|&byte| byte == b'\n')
        .filter(is_wanted)
        .map(|line| String::from_utf8_lossy(line).into())
        .collect()
}

/// The addresses with which a mapping's line begins.
fn range(line: &str) -> Option<Range<usize>> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

/// The size of the shared mappings that have no file, whether resident or not.
pub fn shared_anonymous() -> Bytes {
    let has_no_file = |line: &String| line.ends_with("/dev/zero (deleted)") || line.contains("[anon_shmem:");
    lines("/proc/self/maps")
        .into_iter()
        .filter(has_no_file)
        .filter_map(|line| Some(range(&line)?.len() as Bytes))
        .sum()
}

/// Says whether the path of a file that is mapped now has a given part.
pub fn mapped_files() -> impl Fn(&str) -> bool {
    let mappings = lines("/proc/self/maps");
    move |part| mappings.iter().any(|line| line.contains(part))
}

/// The ranges that are marked `MADV_DONTFORK`, lowest first. This walks the page tables.
pub fn unforked_ranges() -> Vec<Range<usize>> {
    let mut mapping = None;
    let marked =
        lines("/proc/self/smaps").into_iter().filter_map(|line| match line.strip_prefix("VmFlags:") {
            Some(flags) => mapping.take().filter(|_| flags.split(' ').any(|flag| flag == "dc")),
            None => {
                mapping = range(&line).or(mapping.take());
                None
            }
        });
    marked.collect()
}
