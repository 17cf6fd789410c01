//! Who held what at one instant: a summary of the Python heap. It keeps names, shapes and sizes,
//! and no tensor's values.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Device, HolderPath, StackId, Step};

/// Why a census was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Occasion {
    /// Near the top of an early, ordinary step.
    Usual,
    /// Between steps, because memory had grown.
    #[default]
    Growth,
    /// Within a step that rose far above the others.
    Peak,
    OutOfMemory,
    /// The program asked for it.
    Request,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Census {
    pub occasion: Occasion,
    /// The step that was running or had just ended.
    pub step: Step,
    /// The process's `numbering` at the time; a census of an earlier one belongs to start-up.
    pub numbering: u32,
    pub objects: u64,
    pub seconds: f64,
    /// Whether it stopped early, for lack of time or memory.
    pub partial: bool,
    /// No object or block is in two holdings. Small holdings are folded into their parents.
    pub holdings: Vec<Holding>,
    /// Live blocks to which no path was found.
    pub unheld: Vec<Held>,
    /// The tensors that the user's running code had in variables, outermost first.
    pub variables: Vec<Variable>,
    /// The user's integer variables that count enclosing `for` loops, such as `("epoch", 49)`.
    pub counters: Vec<(String, i64)>,
    /// The path of each `nn.Module` that has run, by address.
    pub modules: Vec<(u64, String)>,
    /// Whether PyTorch's profiler was recording.
    pub profiling: bool,
    /// Anonymous executable mappings: kernels generated at run time, such as oneDNN's.
    pub generated_code: Bytes,
    /// A kind of device, such as `xla`, that has tensors and whose allocator has no hooks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unseen_device: Option<String>,
}

/// All the objects that one path leads to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holding {
    pub path: HolderPath,
    /// How many objects stand at the root and after each link: one more entry than the path has links.
    pub counts: Vec<u64>,
    /// The type of an object at each of those places.
    pub types: Vec<String>,
    /// The most that the container before an item link will hold, where it has a limit.
    pub limit: Option<u64>,
    /// The installed package that the last single object on the path comes from, if it is not the user's.
    pub library: Option<String>,
    pub blocks: Vec<Held>,
    /// How much of those blocks, and of `array_bytes`, the tensors and arrays here can see, with other views of the same.
    pub visible_bytes: Bytes,
    /// The data of NumPy arrays, and of tensors that borrow it.
    pub array_bytes: Bytes,
    /// The part of those and of the blocks that has one tensor or array, to which one reference leads.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub sole_bytes: Bytes,
    /// Python objects themselves.
    pub object_bytes: Bytes,
    /// The stacks that made the most of those arrays and objects, by a sample of them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sampled: Vec<Sampled>,
    pub graph_nodes: u64,
    /// One of the tensors or arrays here.
    pub example: Option<Shape>,
    /// Other variables that lead into the same autograd history.
    pub rivals: Vec<HolderPath>,
}

/// About how many bytes of arrays, images or objects one stack made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampled {
    pub stack: StackId,
    pub bytes: Bytes,
}

/// Blocks that one stack allocated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Held {
    pub device: Device,
    pub stack: StackId,
    pub bytes: Bytes,
    pub count: u64,
    /// The part of `bytes` that is in `nn.Parameter`s.
    pub parameters: Bytes,
    /// The part that something else refers to as well, so that dropping this path would not free it.
    pub shared: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Shape {
    pub dtype: String,
    pub sizes: Vec<i64>,
}

impl Shape {
    pub fn elements(&self) -> u64 {
        self.sizes.iter().fold(1, |all, size| all.saturating_mul(size.unsigned_abs()))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{:?}", self.dtype, self.sizes)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub function: String,
    pub name: String,
    pub shape: Shape,
    /// Whether it is an argument of the outermost running `nn.Module`.
    pub model_input: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requires_grad: Option<bool>,
}
