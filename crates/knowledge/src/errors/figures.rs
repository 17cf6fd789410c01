//! Where each figure stands in a message. These are for squeezed text, `#` stands for a size, and the
//! first of a list that fits counts.

use whyoom_evidence::Expandable;

pub type Wordings = &'static [&'static str];

pub const REQUESTED: Wordings = &[
    "triedtoallocate#",
    "requested(?:size)?:#",
    "(?:unable|failed)toallocate#",
    "buffersize:#",
    "unabletommap#",
    "memoryallocationof#",
    "allocofsize([0-9]+)",
    "cudacalloc(?:async)?#",
    "#kvcacheisneeded",
    r"utilization\([0-9.]+,#",
];
pub const CAPACITY: Wordings =
    &["totalcapaci?tyof#", "#totalcapacity", "devicelimit:#", "maxallowed:#", r"^freememory[^/]*/#"];
pub const FREE: Wordings =
    &["#isfree", "#free[;,)]", r"free\(accordingto[a-z]+\):#", r"availablekvcachememory\(#"];
/// In GiB, with no unit of its own.
pub const FREE_AT_START: Wordings = &[r"^freememory[^(]*\(([0-9.]+)/"];
pub const ALLOCATED: Wordings = &["#alreadyalloc", "#isallocatedbypytorch", "(?:currently|mps)allocated:#"];
pub const CACHED: Wordings = &["#isreservedbypytorchbutunallocated", "#cached"];
pub const RESERVED: Wordings = &["#reservedintotal"];
pub const EXPANDABLE: &[(&str, Expandable)] =
    &[("expandable_segmentsisenabled", Expandable::On), ("alreadyallocated;", Expandable::Unavailable)];
/// What the pools have free, which PyTorch adds to what it calls allocated.
pub const PRIVATE_POOLS: Wordings = &["#allocatedinprivatepools"];
pub const ALLOWED: Wordings = &["#allowed[;,]", r"memoryfraction\):#", r"limit\.requestedsize.*?limit:#"];
pub const THIS_PROCESS: Wordings = &["thisprocesshas#"];
/// What MPS has beside PyTorch's tensors.
pub const OTHER_ALLOCATIONS: Wordings = &["otherallocations:#"];
pub const DEVICE: Wordings = &["(?:gpu|ondevice(?:cuda:)?)([0-9]{1,3})"];
/// An id and a size.
pub const PROCESS: &str = "process([0-9]+)has#memoryinuse";
pub const TOKENS_WANTED: Wordings = &[r"maxseqlen\(([0-9]+)\)"];
pub const TOKENS_POSSIBLE: Wordings = &[r"storedinkvcache\(([0-9]+)\)", "maximummodellengthis([0-9]+)"];

/// Of Ray's node, a pod's container or a PBS job. With no unit, it is in GiB.
pub const USED: Wordings =
    &["was#/[0-9]", r"isused\(([0-9.]+)/", "wasusing#", "killed:v?mem#", r"usedmemory\(#"];
pub const LIMIT: Wordings = &["was[0-9.]+gb/#", r"isused\([0-9.]+/#", "exceededlimit#", r"totalcapacity\(#"];
/// A container's use, and its request.
pub const POD_REQUEST: &str = "wasusing#,(?:whichexceedsitsrequestof|requestis)#";
pub const VICTIM_ID: Wordings = &["kill(?:ed)?process([0-9]+)", "pid=([0-9]+),(?:memoryused|uid)"];
pub const VICTIM_NAME: Wordings = &[r"kill(?:ed)?process[0-9]+\(([^)]{1,16})\)", ",task=([^,]{1,16}),pid="];
pub const VICTIM_PRIVATE: Wordings = &["anon-rss:#", "memoryused=#", "vmrss#"];
pub const VICTIM_SHARED: Wordings = &["shmem-rss:#"];

// The rest are for lines as they are.

/// Only the fullest of a kill's reports have this on their first line.
pub const NAMES_VICTIM: [&str; 2] = [" process ", "running low on memory"];
/// The start of the kernel's report, which ends with the kill.
pub const KERNEL_REPORT: &str = "invoked oom-killer";
/// A cgroup's use and limit.
pub const CGROUP_USAGE: &str = r"(?:^|\s)memory: usage ([0-9]+kB), limit ([0-9]+kB)";
pub const CGROUP_PATH: &str = r"(?:oom_memcg=|as a result of limit of )(/[^,\s]*)";
/// The first row of Ray's table: an id, a size in GiB and the first words of a command.
pub const LARGEST_PROCESS: &str = r"PID(?:\s|\\t)+MEM(?:\(GB\))?(?:\s|\\t)+COMMAND,?\s+([0-9]+)(?:\s|\\t)+([0-9.]+)(?:GiB)?(?:\s|\\t)+(\S+(?: [^\s-]\S*)?)";
/// In `kubectl describe pod`.
pub const CONTAINER_LIMIT: &str = r"Limits:\n(?:[a-z./-]+: +\S+\n)*?memory: +([0-9.]+[KMGT]i)";
pub const AFTER_LIMITS: Wordings = &["Requests:", "Environment:", "Mounts:"];
/// In KiB.
pub const SLURM_LIMIT: &str = r"exceeded memory limit \([0-9]+ > ([0-9]+)\)";
/// In the reports of seff, and of scontrol for one node.
pub const SLURM_REPORTED_LIMIT: Wordings =
    &[r"Memory Efficiency: +[0-9.]+% of ([0-9.]+ [KMGT]B)", r"TRES=cpu=[0-9]+,mem=([0-9.]+[MGT]),node=1\b"];
pub const SACCT_REQUEST_COLUMN: &str = "ReqMem";
/// With `c` after it, it would be for each core.
pub const SACCT_REQUEST: &str = "^([0-9.]+[MGT])n?$";
