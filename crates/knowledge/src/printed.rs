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

/// The words before a time, a speed or a size of memory, which differ between runs or are meant to. Some say so
/// anywhere in the clause, and others only as its last word.
pub const LABEL_OF_A_COST: &str = concat!(
    r"(?:time|elapsed|took|duration|latency|speed|throughput|/s|per_second|(?:\b|_)(?:mem|memory|v?ram|rss|allocated|reserved))",
    r"(?:\b|_)[^,;|]*$",
    r"|(?:\b|_)(?:eta|dt|data|mfu|[fs]ps|secs?|seconds|ms|pid|peak|[kmg]i?b)\W*$",
);

/// The unit after one. With a space before it, `m` may be metres.
pub const UNIT_OF_A_COST: &str = r"^(?:[mgh]| ?(?:[mµu]?s|secs?|seconds?|mins?|minutes?|hours?|[kmg]i?b|bytes|\w+ ?/ ?s(?:ec)?))\b(?:/\w+)?";
