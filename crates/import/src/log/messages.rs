//! The wordings of memory errors. Terminals and forums break lines anywhere, even inside a number, so
//! the patterns are matched against text in lower case with all white space taken out.

use std::sync::LazyLock;

use regex::Regex;
use whyoom_evidence::units::parse_size;
use whyoom_evidence::{Backend, Bytes, FailureKind, Figures};

use super::lines::Line;
use super::pattern;

/// The figures of the longest message, with eight processes named, lie within this many letters.
const MESSAGE_LETTERS: usize = 1200;
const SIZE: &str = r"([0-9]+(?:\.[0-9]+)?(?:[kmgt]i?b|bytes))";

/// Where one fits more than one of these, the first counts.
const WORDINGS: [(&str, FailureKind); 14] = [
    (
        r"cudaoutofmemory[.,:]?(?:triedtoallocate|allocationwaspreemptively)|(?:outofmemoryerror:)?allocationondevice[0-9]*wouldexceed",
        FailureKind::Allocator(Backend::Cuda),
    ),
    (r"hipoutofmemory\.?triedtoallocate", FailureKind::Allocator(Backend::Hip)),
    (r"xpuoutofmemory\.?triedtoallocate", FailureKind::Allocator(Backend::Xpu)),
    (r"mpsbackendoutofmemory|error:invalidbuffersize:[0-9]", FailureKind::Allocator(Backend::Mps)),
    // A paste that starts after the backend's name.
    (r"triedtoallocate[0-9.]+[a-z]+[.(]gpu[0-9]", FailureKind::Allocator(Backend::Cuda)),
    (
        r"cuda(?:runtime)?error(?:\(2\))?:outofmemory|error=2:outofmemory|cudaoutofmemory|cuda_error_out_of_memory|cu(?:blas|dnn|solver|sparse)_status_alloc_failed|cufft_alloc_failed|cudafailure2?'outofmemory|\[cuda\]:outofmemory|outofmemoryerror:allocationondevice",
        FailureKind::Driver(Backend::Cuda),
    ),
    (
        r"hiperror:outofmemory|hipoutofmemory|hiperroroutofmemory|hipblas_status_alloc_failed",
        FailureKind::Driver(Backend::Hip),
    ),
    (r"xpuoutofmemory|ur_result_error_out_of_device_memory", FailureKind::Driver(Backend::Xpu)),
    (
        r"defaultcpuallocator:(?:can.?tallocate|notenough)memory|torch:notenoughmemory|unabletoallocate[0-9.]+[a-z]+foranarray|std::bad_alloc|\[errno12\]cannotallocatememory",
        FailureKind::Host,
    ),
    (
        r"killedbysignal:buserror|unexpectedbuserrorencounteredinworker|unableto(?:writeto|resize)file</torch_|unabletoallocatesharedmemory",
        FailureKind::SharedMemory,
    ),
    (r"cannotre-initializecudainforkedsubprocess|cannotpin.torch\.cuda\.", FailureKind::CudaInWorker),
    (
        r"outofmemory:kill(?:ed)?process|detected[0-9]+oom.killevent|reason:oomkilled|term_memlimit",
        FailureKind::OomKilled,
    ),
    (r"dataloaderworker\(pid[0-9]+\)iskilledbysignal:killed", FailureKind::WorkerKilled),
    (r"exitcode:-9|signal9\(sigkill\)|terminatedwithsignalsigkill|exitcode137", FailureKind::Killed),
];

static ANY: LazyLock<Regex> = LazyLock::new(|| pattern(&WORDINGS.map(|(wording, _)| wording).join("|")));
static EACH: LazyLock<[Regex; 14]> =
    LazyLock::new(|| WORDINGS.map(|(wording, _)| pattern(&format!("^(?:{wording})"))));
/// What a shell prints, perhaps at the end of a progress bar.
static KILLED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?:^|\])Killed(?:: 9)?$|(?:line [0-9]+: +|^)[0-9]+ [Kk]illed\s|^zsh: killed\s")
});

pub struct Message {
    pub kind: FailureKind,
    /// The line on which it starts, and how far into that line's letters.
    pub index: usize,
    pub column: usize,
}

fn letters(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|letter| letter.is_ascii_graphic()).map(|letter| letter.to_ascii_lowercase())
}

pub fn find(lines: &[Line]) -> Vec<Message> {
    let (mut text, mut starts) = (String::new(), Vec::with_capacity(lines.len()));
    let mut found = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        starts.push(text.len());
        text.extend(letters(line.text));
        if KILLED.is_match(line.text) {
            found.push(Message { kind: FailureKind::Killed, index, column: 0 });
        } else if line.text == "MemoryError" {
            found.push(Message { kind: FailureKind::Host, index, column: 0 });
        }
    }
    for place in ANY.find_iter(&text) {
        let index = starts.partition_point(|&start| start <= place.start()) - 1;
        let kind = EACH.iter().position(|wording| wording.is_match(place.as_str())).map(|at| WORDINGS[at].1);
        found.extend(kind.map(|kind| Message { kind, index, column: place.start() - starts[index] }));
    }
    found
}

/// The figures of the message that starts `column` letters into `lines`.
pub fn figures(kind: FailureKind, lines: &[Line], column: usize) -> Figures {
    let text: String =
        lines.iter().flat_map(|line| letters(line.text)).skip(column).take(MESSAGE_LETTERS).collect();
    let text = &text[..ANY.find_iter(&text).nth(1).map_or(text.len(), |next| next.start())];
    let size = |wordings: &[&str]| -> Option<Bytes> {
        let first = |wording: &&str| pattern(&wording.replace('#', SIZE)).captures(text);
        parse_size(&wordings.iter().find_map(first)?[1])
    };
    let sum = |a: Option<Bytes>, b: Option<Bytes>| a?.checked_add(b?);
    let requested = size(&["triedtoallocate#", "requested(?:size)?:#", "unabletoallocate#", "buffersize:#"]);
    match kind {
        FailureKind::Allocator(_) => {}
        FailureKind::Host => {
            return Figures { requested: requested.filter(|&bytes| bytes > 0), ..Figures::default() };
        }
        _ => return Figures::default(),
    }
    let allocated = size(&["#alreadyallocated", "#isallocatedbypytorch", "(?:currently|mps)allocated:#"]);
    let cached = size(&["#isreservedbypytorchbutunallocated", "#cached"]);
    let device = pattern(r"(?:gpu|ondevice)([0-9]{1,3})").captures(text);
    let process = pattern(&format!("process([0-9]+)has{SIZE}memoryinuse"));
    Figures {
        device: device.and_then(|found| found[1].parse().ok()),
        requested,
        capacity: size(&["totalcapaci?tyof#", "#totalcapacity", "devicelimit:#", "maxallowed:#"]),
        free: size(&["#isfree", "#free[;,)]", r"free\(accordingto[a-z]+\):#"]),
        allocated,
        reserved: size(&["#reservedintotal"]).or(sum(allocated, cached)),
        private_pools: size(&["#allocatedinprivatepools"]),
        allowed: size(&["#allowed[;,]", r"memoryfraction\):#", r"limit\.requestedsize.*?limit:#"]),
        this_process: size(&["thisprocesshas#"]).or(sum(allocated, size(&["otherallocations:#"]))),
        processes: (process.captures_iter(text))
            .filter_map(|found| Some((found[1].parse().ok()?, parse_size(&found[2])?)))
            .collect(),
    }
}
