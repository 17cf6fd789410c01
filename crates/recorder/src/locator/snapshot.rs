//! A stack as plain data, which can be worked on after its frames have gone.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use whyoom_cpython::{Code, Stack};
use whyoom_evidence::Frame;
use whyoom_steps::{Probe, Slot, Value};

use crate::settings::Settings;

/// What a code object says of itself.
pub struct CodeInfo {
    pub address: usize,
    /// With the first line of the code as its line.
    pub first: Frame,
    pub is_generator: bool,
    pub has_locals: bool,
    pub variables: Vec<String>,
}

/// One running frame.
pub struct Call {
    /// Counted from the innermost frame.
    pub depth: usize,
    pub code: Arc<CodeInfo>,
    pub frame: Frame,
    pub offset: u32,
    pub expression: [i32; 4],
    /// By slot; empty unless the snapshot is kept for later.
    pub values: Vec<Value>,
}

pub struct Snapshot {
    /// Outermost first.
    pub calls: Vec<Call>,
    pub hash: u64,
    /// [`Codes::generation`] at the time. The hash means nothing in another.
    pub generation: u64,
    pub thread: usize,
    pub is_time_up: bool,
}

/// The code objects that have been met, and are still alive.
#[derive(Default)]
pub struct Codes {
    known: FxHashMap<usize, Arc<CodeInfo>>,
    /// How many have died. A dead one's address may be reused, so nothing may be remembered by it.
    pub generation: u64,
}

impl Codes {
    /// Returns whether it had been met.
    #[inline]
    pub fn forget(&mut self, code: usize) -> bool {
        let was_known = self.known.remove(&code).is_some();
        self.generation += u64::from(was_known);
        was_known
    }

    pub fn forget_all(&mut self) {
        self.known.clear();
        self.generation += 1;
    }

    fn describe(&mut self, code: Code<'_>, settings: &Settings) -> Arc<CodeInfo> {
        let describe = || CodeInfo {
            address: code.address(),
            first: settings.frame(code.file(), code.function(), code.first_line()),
            is_generator: code.is_generator(),
            has_locals: code.has_locals(),
            variables: code.variable_names(),
        };
        self.known.entry(code.address()).or_insert_with(|| Arc::new(describe())).clone()
    }

    pub fn snapshot(&mut self, stack: Stack<'_>, settings: &Settings) -> Snapshot {
        let calls = stack.frames().filter_map(|(depth, live)| {
            let (offset, code) = (live.offset()?, self.describe(live.code(), settings));
            let frame = Frame { line: live.line(), ..code.first.clone() };
            Some(Call {
                depth,
                code,
                frame,
                offset,
                expression: live.code().expression(offset),
                values: Vec::new(),
            })
        });
        let (calls, is_time_up) = (calls.collect(), settings.is_time_up());
        Snapshot { calls, hash: stack.hash, generation: self.generation, thread: thread_number(), is_time_up }
    }
}

impl Call {
    /// On 3.10 an argument that an inner function shares has two slots, and the first is empty.
    pub fn slot(&self, name: &str) -> Option<Slot> {
        Some(Slot { depth: self.depth, index: self.code.variables.iter().rposition(|found| found == name)? })
    }
}

impl Snapshot {
    pub fn feeds_queue(&self) -> bool {
        self.calls.iter().any(|call| whyoom_knowledge::frameworks::usage::feeds_queue(&call.frame))
    }

    pub fn with_values(mut self, stack: Stack<'_>) -> Self {
        for call in &mut self.calls {
            let value = |index| Value {
                address: stack.address(call.depth, index),
                integer: integer(stack, Slot { depth: call.depth, index }),
            };
            call.values = (0..call.code.variables.len()).map(value).collect();
        }
        self
    }

    fn value(&self, slot: Slot) -> Option<&Value> {
        self.calls.iter().find(|call| call.depth == slot.depth)?.values.get(slot.index)
    }
}

impl Probe for Snapshot {
    fn address(&self, slot: Slot) -> usize {
        self.value(slot).map_or(0, |value| value.address)
    }

    fn integer(&self, slot: Slot) -> Option<i64> {
        self.value(slot)?.integer
    }

    fn is_time_up(&self) -> bool {
        self.is_time_up
    }
}

/// The calling thread's variables as they are now.
pub struct Live<'a> {
    pub stack: Stack<'a>,
    pub settings: &'a Settings,
}

impl Probe for Live<'_> {
    #[inline(always)]
    fn address(&self, slot: Slot) -> usize {
        self.stack.address(slot.depth, slot.index)
    }

    fn integer(&self, slot: Slot) -> Option<i64> {
        integer(self.stack, slot)
    }

    fn is_time_up(&self) -> bool {
        self.settings.is_time_up()
    }
}

/// For when no stack is being read.
pub struct NoVariables<'a>(pub &'a Settings);

impl Probe for NoVariables<'_> {
    fn address(&self, _: Slot) -> usize {
        0
    }

    fn integer(&self, _: Slot) -> Option<i64> {
        None
    }

    fn is_time_up(&self) -> bool {
        self.0.is_time_up()
    }
}

#[allow(unsafe_code)]
fn integer(stack: Stack<'_>, slot: Slot) -> Option<i64> {
    // SAFETY: this holds of every variable but one that another thread sets with `nonlocal`, which cannot
    // be ruled out without the GIL. The number is then wrong, and the read faults only if that thread
    // frees the int and the whole of its arena between two instructions here.
    unsafe { stack.small_integer(slot.depth, slot.index) }
}

/// A number for this thread. Unlike its id or its Python state's address, it is never used again.
#[inline]
pub fn thread_number() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    thread_local!(static NUMBER: usize = NEXT.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}
