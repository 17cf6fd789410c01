//! Tensors, autograd nodes and arrays: the memory behind them, and the references that the collector
//! does not know of. Only C attributes are read, so no subclass's code runs, and no value is looked at.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use whyoom_evidence::{Bytes, Held, Shape};
use whyoom_heap::{Data, Object, Reference};

use super::kinds::Kind;
use super::module_variable;
use crate::python::{Getter, Layout, Obj, Type, api};
use crate::recorder::Recorder;

type References = Vec<(Object, Reference)>;

/// The fields of NumPy's array structure.
const ARRAY_DATA: usize = 16;
const ARRAY_RANK: usize = 24;
const ARRAY_SIZES: usize = 32;
const ARRAY_BASE: usize = 48;
const ARRAY_DTYPE: usize = 56;
const ARRAY_FLAGS: usize = 64;
const OWNS_DATA: u32 = 4;
const CONTIGUOUS: u32 = 1 | 2;

struct TensorApi {
    data_address: Obj,
    grad_fn: Getter,
    grad: Getter,
    shape: Getter,
    itemsize: Getter,
    dtype: Getter,
    /// `Tensor` and `Parameter`. A subclass may compute its shape in Python.
    plain: [Option<Obj>; 2],
}

struct NodeApi {
    next_functions: Option<Getter>,
    /// Each saved tensor, or list of them, as it is stored and as unpacked.
    saved: Vec<(Getter, Option<Getter>)>,
    variable: Option<Getter>,
}

pub struct Tensors<'a> {
    recorder: &'a Recorder,
    layout: Layout,
    api: Option<TensorApi>,
    nodes: FxHashMap<Type, Rc<NodeApi>>,
    nbytes: Option<Getter>,
}

fn attribute(object: Obj, name: &std::ffi::CStr) -> Option<Obj> {
    // SAFETY: a census holds the GIL. Callers pass only objects of native types.
    unsafe { api::PyObject_GetAttrString(object, name.as_ptr()) }.or_clear()
}

fn call(function: Obj, argument: Option<Obj>) -> Option<Obj> {
    // SAFETY: a census holds the GIL, and the list of arguments ends with null.
    unsafe { api::PyObject_CallFunctionObjArgs(function, argument.unwrap_or(Obj(0)), Obj(0)) }.or_clear()
}

/// Calls a native base type's own method on `object`, and gives the integer that it returns.
fn call_for_integer(object: Obj, method: &std::ffi::CStr) -> Option<i64> {
    let base = object.kind().ancestry().find(|base| !base.has(Type::HEAP) || base.name().contains('.'))?;
    call(attribute(base.0, method)?, Some(object))?.integer()
}

/// Runs `work` with no room on Python's stack, so that a function that it calls raises at its door.
fn without_python_code<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: a census holds the GIL, and the limit is this copy's alone.
    unsafe {
        let limit = api::Py_GetRecursionLimit();
        api::Py_SetRecursionLimit(0);
        let result = work();
        api::Py_SetRecursionLimit(limit);
        result
    }
}

fn not_none(object: Obj) -> Option<Obj> {
    (object.kind().name() != "NoneType").then_some(object)
}

/// What a `SavedTensor` stores, without unpacking it.
pub fn saved_in(saved: Obj) -> Option<Obj> {
    attribute(saved, c"data").and_then(not_none)
}

impl<'a> Tensors<'a> {
    pub fn new(recorder: &'a Recorder, layout: Layout) -> Self {
        let find = || {
            let tensor = Type(module_variable("torch", "Tensor")?);
            // For the rest of the child's life, no `__torch_function__` is called.
            call(
                attribute(call(module_variable("torch._C", "DisableTorchFunction")?, None)?, c"__enter__")?,
                None,
            )?;
            Some(TensorApi {
                data_address: module_variable("torch._C", "_data_address")?,
                grad_fn: tensor.getter("grad_fn")?,
                grad: tensor.getter("grad")?,
                shape: tensor.getter("shape")?,
                itemsize: tensor.getter("itemsize")?,
                dtype: tensor.getter("dtype")?,
                plain: [Some(tensor.0), module_variable("torch.nn.parameter", "Parameter")],
            })
        };
        Tensors { recorder, layout, api: find(), nodes: FxHashMap::default(), nbytes: None }
    }

    pub fn history(&self, tensor: Obj) -> Option<Obj> {
        not_none(self.api.as_ref()?.grad_fn.of(tensor)?)
    }

    /// The data at `address`. What the recorder did not see allocated is taken to be `foreign` bytes.
    fn data_at(&self, address: usize, foreign: Bytes, visible: Option<Bytes>) -> Option<Data> {
        let block = self.recorder.ledgers.iter().find_map(|ledger| {
            let block = ledger.blocks.get(&address)?;
            Some(Held {
                device: ledger.memory.device,
                stack: ledger.stack_of(block),
                bytes: block.size,
                count: 1,
                ..Held::default()
            })
        });
        let whole = block.map_or(foreign, |block| block.bytes);
        let (foreign, visible) =
            (if block.is_some() { 0 } else { foreign }, visible.map_or(whole, |seen| seen.min(whole)));
        (address != 0).then_some(Data { address, block, foreign, visible })
    }

    fn sizes(&self, tensor: Obj) -> Option<Vec<i64>> {
        let api = self.api.as_ref().filter(|api| api.plain.contains(&Some(tensor.kind().0)))?;
        let shape = api.shape.of(tensor)?;
        let sizes = shape.items(&self.layout).map(Obj::integer).collect();
        shape.release();
        sizes
    }

    fn tensor_data(&self, tensor: Obj) -> Option<Data> {
        let api = self.api.as_ref()?;
        // Sparse and oneDNN tensors have no single storage, and raise.
        let number = call(api.data_address, Some(tensor))?;
        let address = number.integer();
        number.release();
        let elements = self
            .sizes(tensor)
            .map(|sizes| sizes.iter().fold(1, |all: Bytes, &size| all.saturating_mul(size as Bytes)));
        let visible = elements
            .zip(api.itemsize.integer_of(tensor))
            .map(|(count, each)| count.saturating_mul(each as Bytes));
        let mut data = self.data_at(address? as usize, visible.unwrap_or(0), visible)?;
        if data.block.is_none() && self.recorder.settings.block.is_some_and(|block| block.target.is_none()) {
            // It may be older than the block, and then only its storage knows what a view pins.
            let storage =
                attribute(api.plain[0]?, c"untyped_storage").and_then(|get| call(get, Some(tensor)));
            let whole = storage.and_then(|storage| call_for_integer(storage, c"nbytes"));
            data.foreign = whole.map_or(data.foreign, |bytes| bytes as Bytes);
        }
        if let Some(block) = &mut data.block {
            let is_parameter = tensor.kind().ancestry().any(|base| Some(base.0) == api.plain[1]);
            block.parameters = if is_parameter { block.bytes } else { 0 };
            block.shared = if tensor.reference_count() > 1 { block.bytes } else { 0 };
        }
        Some(data)
    }

    /// `out[first..]` is what the collector knows of the tensor.
    pub fn open_tensor(&mut self, tensor: Obj, out: &mut References, first: usize) -> Option<Data> {
        if let Some(node) = self.history(tensor) {
            let known = out.split_off(first);
            out.extend(known.into_iter().filter(|(target, _)| *target != node.0));
            out.push((
                node.0,
                Reference::History(call_for_integer(node, c"_sequence_nr").unwrap_or(0) as u64),
            ));
        } else if let Some(grad) = self.api.as_ref()?.grad.of(tensor).and_then(not_none) {
            out.push((grad.0, Reference::Plain));
        }
        self.tensor_data(tensor)
    }

    pub fn shape_of_tensor(&self, tensor: Obj) -> Option<Shape> {
        let sizes = self.sizes(tensor)?;
        let name = call(attribute(self.api.as_ref()?.dtype.of(tensor)?, c"__repr__")?, None)?.text()?;
        Some(Shape { dtype: name.trim_start_matches("torch.").to_owned(), sizes })
    }

    pub fn open_storage(&self, storage: Obj) -> Option<Data> {
        self.data_at(call_for_integer(storage, c"data_ptr")? as usize, 0, None)
    }

    pub fn open_node(&mut self, node: Obj, out: &mut References) {
        let class = node.kind();
        let describe = || {
            let raw = class.getters().filter_map(|(name, getter)| Some((name.strip_prefix("_raw")?, getter)));
            let saved = raw
                .map(|(name, getter)| (getter, class.getter(name).or_else(|| class.getter(&name[1..]))))
                .collect();
            Rc::new(NodeApi {
                next_functions: class.getter("next_functions"),
                saved,
                variable: class.getter("variable"),
            })
        };
        let node_api = self.nodes.entry(class).or_insert_with(describe).clone();
        let mut add = |target: Obj| out.push((target.0, Reference::Plain));

        if let Some(edges) = node_api.next_functions.and_then(|getter| getter.of(node)) {
            let older =
                edges.items(&self.layout).filter_map(|edge| not_none(edge.items(&self.layout).next()?));
            older.for_each(|node| add(node.keep()));
            edges.release();
        }
        node_api.variable.and_then(|getter| getter.of(node)).into_iter().for_each(&mut add);
        for (raw, unpacked) in &node_api.saved {
            let Some(stored) = raw.of(node) else { continue };
            let slots: Vec<Obj> = if stored.kind().has(Type::TUPLE) {
                stored.items(&self.layout).collect()
            } else {
                vec![stored]
            };
            for slot in slots.into_iter().filter_map(not_none) {
                // Activation checkpointing keeps a region's inputs in this hook's closure.
                attribute(slot, c"unpack_hook").and_then(not_none).into_iter().for_each(&mut add);
                match attribute(slot, c"data") {
                    Some(data) => not_none(data).into_iter().for_each(&mut add),
                    // Older releases can only unpack, which would run the program's hooks if it has any.
                    None => {
                        let tensors = without_python_code(|| unpacked.and_then(|getter| getter.of(node)));
                        tensors.and_then(not_none).into_iter().for_each(&mut add);
                        break;
                    }
                }
            }
            stored.release();
        }
    }

    pub fn open_array(&mut self, array: Obj, out: &mut References) -> Option<Data> {
        let nbytes = match self.nbytes {
            Some(getter) => getter,
            None => *self.nbytes.insert(array.kind().getter("nbytes")?),
        };
        let visible = nbytes.integer_of(array)? as Bytes;
        let flags: u32 = array.field(ARRAY_FLAGS);
        let holds_objects = array.field::<Obj>(ARRAY_DTYPE).field::<u8>(24) == b'O';
        if holds_objects && flags & OWNS_DATA != 0 && flags & CONTIGUOUS != 0 {
            let items = (0..visible as usize / 8)
                .filter_map(|index| array.field::<Obj>(ARRAY_DATA).field::<Obj>(8 * index).some());
            out.extend(items.map(|item| (item.0, Reference::Plain)));
        }
        // A view answers for all that it keeps alive.
        let mut owner = array;
        while let Some(base) = owner.field::<Obj>(ARRAY_BASE).some() {
            match Kind::of(base.kind()) {
                Kind::Array => owner = base,
                Kind::Tensor => {
                    return self
                        .tensor_data(base)
                        .map(|data| Data { visible: visible.min(data.visible), ..data });
                }
                _ => {
                    out.push((base.0, Reference::Plain));
                    return None;
                }
            }
        }
        let whole = if owner.field::<u32>(ARRAY_FLAGS) & OWNS_DATA != 0 {
            nbytes.integer_of(owner)? as Bytes
        } else {
            0
        };
        self.data_at(owner.field(ARRAY_DATA), whole, Some(visible))
    }

    pub fn open_image(&self, image: Obj) -> Option<Data> {
        let size = image.kind().getter("size")?.of(image)?;
        let pixels: i64 = size.items(&self.layout).filter_map(Obj::integer).product();
        // Pillow pads every pixel of several bands to four bytes.
        let each = if image.kind().getter("bands")?.integer_of(image)? > 1 { 4 } else { 1 };
        size.release();
        self.data_at(image.0, (pixels * each) as Bytes, None)
    }
}

pub fn shape_of_array(array: Obj) -> Shape {
    let sizes = (0..array.field::<u32>(ARRAY_RANK) as usize)
        .map(|axis| array.field::<Obj>(ARRAY_SIZES).field(8 * axis));
    let scalar = Type(array.field::<Obj>(ARRAY_DTYPE).field(16));
    Shape { dtype: scalar.name().trim_start_matches("numpy.").to_owned(), sizes: sizes.collect() }
}
