//! Writes small snapshots as Python would.

use whyoom_evidence::Run;
use whyoom_import::Imported;

#[derive(Clone, Debug)]
pub enum Data {
    Number(u64),
    Text(String),
    List(Vec<Data>),
    Dict(Vec<(&'static str, Data)>),
}
use Data::{Dict, List, Number};

pub fn text(text: &str) -> Data {
    Data::Text(text.into())
}

impl Data {
    pub fn pickled(&self) -> Vec<u8> {
        let mut bytes = b"\x80\x02".to_vec();
        self.write(&mut bytes);
        bytes.push(b'.');
        bytes
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        match self {
            Number(number) => out.extend([&b"\x8a\x09"[..], &number.to_le_bytes(), &[0]].concat()),
            Data::Text(text) => {
                out.extend([b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat())
            }
            List(items) => {
                out.push(b']');
                for batch in items.chunks(7) {
                    out.push(b'(');
                    batch.iter().for_each(|item| item.write(out));
                    out.push(b'e');
                }
            }
            Dict(pairs) => {
                out.extend(b"}(");
                for (key, value) in pairs {
                    text(key).write(out);
                    value.write(out);
                }
                out.push(b'u');
            }
        }
    }
}

pub const MODULE: &str = "/env/site-packages/torch/nn/modules/module.py:1:_call_impl";
pub const BACKWARD: &str = "/env/site-packages/torch/autograd/__init__.py:2:backward";

/// Frames from `file:line:function`, given outermost first.
fn frames(stack: &[&str]) -> Data {
    let frame = |frame: &&str| {
        let [file, line, name] = frame.splitn(3, ':').collect::<Vec<_>>()[..] else { panic!("{frame}") };
        Dict(vec![("filename", text(file)), ("line", Number(line.parse().unwrap())), ("name", text(name))])
    };
    List(stack.iter().rev().map(frame).collect())
}

/// A program's allocations, each in a segment of its own that is rounded up to 512 bytes.
#[derive(Default)]
pub struct History {
    pub events: Vec<Data>,
    live: Vec<(u64, u64, Data)>,
    annotations: Vec<Data>,
    clock: u64,
}

impl History {
    pub fn event(&mut self, action: &str, mut fields: Vec<(&'static str, Data)>) {
        self.clock += 10;
        fields.extend([("action", text(action)), ("time_us", Number(self.clock))]);
        self.events.push(Dict(fields));
    }

    pub fn allocate(&mut self, size: u64, stack: &[&str]) -> u64 {
        let address = (self.clock + 1) << 32;
        self.event(
            "alloc",
            vec![("addr", Number(address)), ("size", Number(size)), ("frames", frames(stack))],
        );
        self.live.push((address, size, frames(stack)));
        address
    }

    pub fn free(&mut self, address: u64) {
        let (_, size, _) = self.live.remove(self.live.iter().position(|live| live.0 == address).unwrap());
        for action in ["free_requested", "free_completed"] {
            self.event(action, vec![("addr", Number(address)), ("size", Number(size))]);
        }
    }

    pub fn fail(&mut self, size: u64, stack: &[&str]) {
        self.event(
            "oom",
            vec![("size", Number(size)), ("device_free", Number(77)), ("frames", frames(stack))],
        );
    }

    pub fn annotate(&mut self, name: &str, stage: &str) {
        let time = Number(self.clock + 1);
        self.annotations.push(Dict(vec![("name", text(name)), ("stage", text(stage)), ("time_us", time)]));
    }

    pub fn snapshot(&self) -> Data {
        let segment = |(address, size, frames): &(u64, u64, Data)| {
            let rounded = Number(size.next_multiple_of(512));
            let block = Dict(vec![
                ("size", rounded.clone()),
                ("requested_size", Number(*size)),
                ("state", text("active_allocated")),
                ("frames", frames.clone()),
            ]);
            Dict(vec![("address", Number(*address)), ("total_size", rounded), ("blocks", List(vec![block]))])
        };
        Dict(vec![
            ("segments", List(self.live.iter().map(segment).collect())),
            ("device_traces", List(vec![List(self.events.clone())])),
            ("external_annotations", List(self.annotations.clone())),
        ])
    }

    /// A step through three layers, which keeps 100 bytes from line 12.
    pub fn train(&mut self) {
        let layer = ["/job/train.py:10:<module>", MODULE, "/job/model.py:5:forward"];
        let activations = [(); 3].map(|()| self.allocate(1000, &layer));
        let seed = self.allocate(4, &["/job/train.py:11:<module>", BACKWARD]);
        let gradient = self.allocate(500, &[]);
        [seed, gradient].into_iter().chain(activations).for_each(|address| self.free(address));
        self.allocate(100, &["/job/train.py:12:<module>"]);
    }
}

pub fn run(snapshot: &Data) -> Run {
    match whyoom_import::read("snapshot.pickle", &snapshot.pickled()[..]).unwrap() {
        Imported::Snapshot(run) => *run,
        other => panic!("{other:?}"),
    }
}
