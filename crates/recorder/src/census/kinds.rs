//! The kinds of object that a census treats differently, known by their native base types.

use crate::python::Type;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Str,
    Bytes,
    Tuple,
    List,
    Deque,
    Dict,
    Set,
    Class,
    Function,
    Method,
    Cell,
    Frame,
    Traceback,
    Generator,
    Exception,
    Tensor,
    Storage,
    /// A node of an autograd graph; a custom Function's `ctx` is one.
    GraphNode,
    /// What autograd saves a tensor in; activation checkpointing keeps its inputs in these.
    SavedTensor,
    Array,
    /// The pixels of one of Pillow's images.
    Image,
    Other,
}

impl Kind {
    pub fn of(kind: Type) -> Kind {
        // A class written in Python may have any of these names, but has no table of C methods.
        let is_native =
            |base: &Type| !base.has(Type::HEAP) || base.name().contains('.') || base.name() == "ImagingCore";
        let known = kind.ancestry().filter(is_native).find_map(|base| {
            Some(match base.name() {
                "str" => Kind::Str,
                "bytes" | "bytearray" => Kind::Bytes,
                "tuple" => Kind::Tuple,
                "list" => Kind::List,
                "collections.deque" => Kind::Deque,
                "dict" => Kind::Dict,
                "set" | "frozenset" => Kind::Set,
                "type" => Kind::Class,
                "function" => Kind::Function,
                "method" | "builtin_function_or_method" => Kind::Method,
                "cell" => Kind::Cell,
                "frame" => Kind::Frame,
                "traceback" => Kind::Traceback,
                "generator" | "coroutine" | "async_generator" => Kind::Generator,
                "BaseException" => Kind::Exception,
                "torch._C.TensorBase" | "torch._C._TensorBase" => Kind::Tensor,
                "torch._C.StorageBase" => Kind::Storage,
                "torch._C._autograd.SavedTensor" => Kind::SavedTensor,
                "numpy.ndarray" => Kind::Array,
                "ImagingCore" => Kind::Image,
                _ => return None,
            })
        });
        known.unwrap_or(if kind.getter("next_functions").is_some() { Kind::GraphNode } else { Kind::Other })
    }
}
