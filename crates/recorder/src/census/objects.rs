//! Python's heap, as the walk sees it.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, Shape};
use whyoom_heap::{Author, Description, Heap, Name, Object, Reference};
use whyoom_system::Limits;

use super::kinds::Kind;
use super::tensors::Tensors;
use crate::python::{Layout, Obj, Type, api};
use crate::recorder::Recorder;
use crate::settings::Settings;

/// After this the walk stops and reports what it has, well before the child's time is up.
const WALK_TIME: Duration = Duration::from_secs(30);
/// Summing up needs about this much for each object walked, and this much is left for the program.
const SUMMARY_BYTES: Bytes = 24;
const SPARE_ROOM: Bytes = 24 * MIB;
/// The collector's header before every container.
const GC_HEADER: usize = 16;

pub struct PythonHeap<'a> {
    pub layout: Layout,
    pub tensors: Tensors<'a>,
    settings: &'a Settings,
    kinds: FxHashMap<Type, Kind>,
    start: Instant,
    limits: Limits,
    next_room_check: usize,
}

impl<'a> PythonHeap<'a> {
    pub fn new(recorder: &'a Recorder, layout: Layout) -> Self {
        let (tensors, limits) = (Tensors::new(recorder, layout), Limits::of_this_process());
        PythonHeap {
            layout,
            tensors,
            settings: &recorder.settings,
            kinds: FxHashMap::default(),
            start: Instant::now(),
            limits,
            next_room_check: 0,
        }
    }

    #[inline]
    pub fn kind(&mut self, object: Obj) -> Kind {
        *self.kinds.entry(object.kind()).or_insert_with(|| Kind::of(object.kind()))
    }
}

/// Near enough what `sys.getsizeof` would say, which could run the object's own code.
fn size_of_object(object: Obj, kind: Kind) -> usize {
    /// An entry and its index, in a table that is two thirds full.
    const DICT_ENTRY: usize = 36;
    let fixed = object.kind().basic_size() + if object.kind().has(Type::COLLECTED) { GC_HEADER } else { 0 };
    let size = match kind {
        Kind::Str => 48 + object.length(),
        Kind::Bytes => fixed + object.length(),
        Kind::Tuple | Kind::List | Kind::Deque => fixed + 8 * object.length(),
        Kind::Dict if object.length() > 0 => fixed + (DICT_ENTRY * object.length()).max(120),
        Kind::Set => fixed + 32 * object.length(),
        // The native halves of a tensor and its storage.
        Kind::Tensor => fixed + 320,
        Kind::Other if object.kind().has(Type::MANAGED_DICT) => fixed + 64,
        _ => fixed,
    };
    size.next_multiple_of(16)
}

impl Heap for PythonHeap<'_> {
    fn open(&mut self, object: Object, out: &mut Vec<(Object, Reference)>) -> Description {
        let (object, first) = (Obj(object), out.len());
        let (kind, class) = (self.kind(object), object.kind().0);
        let size = u32::try_from(size_of_object(object, kind)).unwrap_or(u32::MAX);
        object.traverse(|target| {
            let reference = match kind {
                _ if target == class => Reference::Poor,
                Kind::Function | Kind::Method => Reference::Indirect,
                Kind::Class if !target.kind().has(Type::DICT) => Reference::Poor,
                Kind::Frame if target.kind() == object.kind() => Reference::Poor,
                _ => Reference::Plain,
            };
            out.push((target.0, reference));
        });
        let data = match kind {
            Kind::Tensor => self.tensors.open_tensor(object, out, first),
            Kind::Storage => self.tensors.open_storage(object),
            Kind::Array => self.tensors.open_array(object, out),
            Kind::Image => self.tensors.open_image(object),
            Kind::SavedTensor => {
                out.extend(super::tensors::saved_in(object).map(|tensor| (tensor.0, Reference::Plain)));
                None
            }
            Kind::GraphNode => {
                self.tensors.open_node(object, out);
                None
            }
            _ => None,
        };
        Description { size, data, graph_node: kind == Kind::GraphNode }
    }

    fn name(&mut self, object: Object, context: usize, targets: &[Object]) -> Vec<Name> {
        super::names::of_references(self, Obj(object), context, targets)
    }

    fn type_name(&mut self, object: Object) -> Option<String> {
        match self.kind(Obj(object)) {
            Kind::Cell => None,
            Kind::Class => Some(Type(Obj(object)).name().to_owned()),
            _ => Some(Obj(object).kind().name().to_owned()),
        }
    }

    fn shape(&mut self, object: Object) -> Option<Shape> {
        match self.kind(Obj(object)) {
            Kind::Tensor => self.tensors.shape_of_tensor(Obj(object)),
            Kind::Array => Some(super::tensors::shape_of_array(Obj(object))),
            _ => None,
        }
    }

    fn limit(&mut self, object: Object) -> Option<u64> {
        let object = Obj(object);
        let maxlen = (self.kind(object) == Kind::Deque).then(|| object.kind().getter("maxlen"))??;
        maxlen.integer_of(object).map(|limit| limit as u64)
    }

    fn author(&mut self, object: Object) -> Option<Author> {
        let object = Obj(object);
        let class = Some(object.kind()).filter(|class| class.has(Type::HEAP));
        let module = class.filter(|_| self.kind(object) == Kind::Other)?.attribute("__module__")?.text()?;
        let file = super::module_variable(&module, "__file__").and_then(Obj::text);
        match file {
            Some(file) if file.contains("-packages/") => {
                Some(Author::Library(module.split('.').next()?.into()))
            }
            Some(file) if !self.settings.is_users(&file) => None,
            _ => Some(Author::User),
        }
    }

    fn containers(&mut self, visit: &mut dyn FnMut(Object)) {
        /// The distance between the heads of the collector's three lists.
        const LIST: usize = 24;
        let next = |header: usize| Obj(header).field::<usize>(0) & !3;
        // A new container goes to the end of the youngest list, and so points at that list's head.
        // SAFETY: a census holds the GIL.
        let Some(newest) = unsafe { api::PyList_New(0) }.or_clear() else { return };
        let youngest = next(newest.0 - GC_HEADER);
        for head in [0, LIST, 2 * LIST, self.layout.frozen_list].map(|offset| youngest + offset) {
            let headers = std::iter::successors(Some(next(head)), |&header| Some(next(header)));
            let objects = headers.take_while(|&header| header != head).map(|header| Obj(header + GC_HEADER));
            // Another thread may be waiting for the GIL to free one, or the wrapper of a storage that is gone.
            let is_whole = |object: &Obj| object.reference_count() > 0 && self.kind(*object) != Kind::Storage;
            objects.filter(is_whole).for_each(|object| visit(object.0));
        }
    }

    fn reference_count(&mut self, object: Object) -> Option<usize> {
        // Torch's own C++ refers to these, and so does the census.
        let native = matches!(self.kind(Obj(object)), Kind::Tensor | Kind::GraphNode | Kind::Storage);
        (!native).then(|| Obj(object).reference_count())
    }

    fn prominence(&mut self, object: Object) -> u8 {
        let object = Obj(object);
        let in_python = object.kind().has(Type::HEAP) && !object.kind().name().contains('.');
        match self.kind(object) {
            Kind::GraphNode if in_python => 7,
            Kind::Frame | Kind::Generator => 6,
            Kind::Other if in_python => 5,
            Kind::Function => 4,
            Kind::Tensor => 3,
            Kind::Dict | Kind::List => 2,
            _ => 1,
        }
    }

    fn cycle_name(&mut self, object: Object) -> (String, Option<(String, u32)>) {
        let object = Obj(object);
        let code = match self.kind(object) {
            Kind::Function => super::names::code_of_function(object),
            _ => super::names::frame_of(self, object).map(|frame| self.layout.code(frame)),
        };
        match code.map(|code| self.layout.describe(code)) {
            Some(code) => (code.function, Some((code.file, code.first_line))),
            None => (object.kind().name().to_owned(), None),
        }
    }

    fn must_stop(&mut self, objects: usize) -> bool {
        /// Asking the kernel takes as long as walking a thousand objects.
        const BETWEEN_CHECKS: usize = 1 << 16;
        let is_short_of_room = objects >= self.next_room_check && {
            self.next_room_check = objects + BETWEEN_CHECKS;
            self.limits.headroom().is_some_and(|room| room < SPARE_ROOM + objects as Bytes * SUMMARY_BYTES)
        };
        is_short_of_room || self.start.elapsed() > WALK_TIME
    }
}
