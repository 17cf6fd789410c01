//! What training programs print beside their results, as regular expressions for lines in lower case.

/// What is no result, though it has digits or comes and goes with a patch: colours, dates and clocks, places in the
/// source, addresses, and what torch prints around a tensor's values.
pub const DECORATION: &str = concat!(
    r"\x1b\[[0-9;?]*[a-z]",
    r"|[0-9]{2,4}[-/][0-9]{2}[-/][0-9]{2,4}t?",
    r"|[0-9]+(?::[0-9]{2})+(?:[.,][0-9]+)?",
    r"|\.py:[0-9]+|\bline [0-9]+|\b0x[0-9a-f]+",
    r"|\btensor\(|grad_fn=<\w+>|requires_grad=true|device='[^']*'|dtype=[\w.]+",
);

/// The words before a time, a speed or a size of memory, which differ between runs or are meant to.
pub const LABEL_OF_A_COST: &str = concat!(
    r"(?:time|elapsed|took|duration|latency|speed|throughput|(?:\b|_)(?:eta|dt|data|mfu|[fs]ps|secs?|seconds|ms|pid",
    r"|mem|memory|v?ram|rss|peak|allocated|reserved|[kmg]i?b)|/s|per_second)\b[\w ]{0,12}\W*$",
);

/// The unit after one.
pub const UNIT_OF_A_COST: &str = r"^ ?(?:[mµu]?s|secs?|seconds?|m|mins?|minutes?|h|hours?|[kmg]i?b|[mg]|bytes|\w+ ?/ ?s(?:ec)?)\b(?:/\w+)?";
