//! Python's heap, as the walk sees it.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use whyoom_cpython::{Code, Frame, Gil, Object};
use whyoom_evidence::units::MIB;
use whyoom_evidence::{Bytes, Registry, Root, Shape};
use whyoom_heap::{Author, Description, Heap, Name, Object as Address, Reference};
use whyoom_knowledge::objects::{Kind, torch};
use whyoom_knowledge::ownership;
use whyoom_system::Limits;

use super::data::DataFinder;
use super::names::Namer;
use crate::objects::{self, Kinds, Nodes};
use crate::settings::Settings;

/// After this the walk stops and reports what it has, well before the child's time is up.
const WALK_TIME: Duration = Duration::from_secs(30);
/// Summing up needs about this much for each object walked, and this much is left for the program.
const SUMMARY_BYTES: Bytes = 24;
const SPARE_ROOM: Bytes = 40 * MIB;
/// Asking the kernel for room takes as long as walking a thousand objects, so it is asked this seldom.
const BETWEEN_ROOM_CHECKS: usize = 1 << 16;

/// The heap of a census child, where nothing is ever freed.
pub struct PythonHeap<'py> {
    gil: &'py Gil,
    settings: &'py Settings,
    pub data: DataFinder<'py>,
    kinds: Kinds<'py>,
    nodes: Nodes<'py>,
    /// The dicts of tensors' hooks, which autograd refers to as well.
    hook_tables: FxHashSet<Address>,
    allowance: Allowance,
}

/// The time and room that a walk may take.
struct Allowance {
    start: Instant,
    limits: Limits,
    next_room_check: usize,
    most_objects: usize,
}

impl Allowance {
    fn is_spent(&mut self, objects: usize) -> bool {
        let is_short_of_room = objects >= self.next_room_check && {
            self.next_room_check = objects + BETWEEN_ROOM_CHECKS;
            self.limits.headroom().is_some_and(|room| room < SPARE_ROOM + objects as Bytes * SUMMARY_BYTES)
        };
        is_short_of_room || objects > self.most_objects || self.start.elapsed() > WALK_TIME
    }
}

impl<'py> PythonHeap<'py> {
    pub fn new(gil: &'py Gil, settings: &'py Settings, data: DataFinder<'py>, most_objects: usize) -> Self {
        let allowance = Allowance {
            start: Instant::now(),
            limits: Limits::of_this_process(),
            next_room_check: 0,
            most_objects,
        };
        let (kinds, nodes, hook_tables) = Default::default();
        PythonHeap { gil, settings, data, kinds, nodes, hook_tables, allowance }
    }

    #[allow(unsafe_code)]
    fn object(&self, address: Address) -> Object<'py> {
        // SAFETY: the walk hands back only the addresses that it was given, which are of live objects.
        unsafe { Object::at(address) }.expect("no object is at address 0")
    }

    fn kind(&mut self, address: Address) -> Kind {
        self.kinds.of(self.object(address))
    }

    /// A weight is named by its model, though the way through its optimizer's lists and state is often shorter.
    fn put_off_parameters(&mut self, references: &mut [(Address, Reference)]) {
        for (target, reference) in references {
            if self.kind(*target) == Kind::Tensor
                && self
                    .data
                    .tensors
                    .as_ref()
                    .is_some_and(|tensors| tensors.is_parameter(self.object(*target)))
            {
                *reference = Reference::Indirect;
            }
        }
    }

    /// `out[first..]` is what the collector knows of the tensor.
    fn open_tensor(&mut self, tensor: Object<'py>, out: &mut Vec<(Address, Reference)>, first: usize) {
        for &(target, _) in &out[first..] {
            if self.object(target).class().name().ends_with(torch::HOOK_TABLE) {
                self.hook_tables.insert(target);
            }
        }
        let Some(tensors) = &self.data.tensors else { return };
        if let Some(node) = tensors.history(tensor) {
            out.extract_if(first.., |(target, _)| *target == node.address()).for_each(drop);
            out.push((node.address(), Reference::History(Nodes::age(node))));
        }
        out.extend(tensors.gradient(tensor).map(|grad| (grad.address(), Reference::Plain)));
    }
}

/// Near enough what `sys.getsizeof` would say, which could run the object's own code.
fn size_of_object(object: Object<'_>, kind: Kind) -> usize {
    /// An entry and its index, in a table that is two thirds full.
    const DICT_ENTRY: usize = 36;
    let (fixed, items) = (object.class().instance_size(), || object.item_count().unwrap_or(0));
    let size = match kind {
        Kind::Str => 48 + object.text_length().unwrap_or(0),
        Kind::Bytes => fixed + object.text_length().unwrap_or(0),
        Kind::Buffer => objects::buffer_bytes(object).unwrap_or(fixed),
        Kind::Tuple | Kind::List | Kind::Deque => fixed + 8 * items(),
        Kind::Dict if items() > 0 => fixed + (DICT_ENTRY * items()).max(120),
        Kind::Set => fixed + 32 * items(),
        Kind::Tensor => fixed + torch::NATIVE_TENSOR_BYTES,
        Kind::Other if object.class().has_inline_attributes() => fixed + 64,
        _ => fixed,
    };
    size.next_multiple_of(16)
}

impl Heap for PythonHeap<'_> {
    fn open(&mut self, address: Address, out: &mut Vec<(Address, Reference)>) -> Description {
        let (object, kind, first) = (self.object(address), self.kind(address), out.len());
        let size = u32::try_from(size_of_object(object, kind)).unwrap_or(u32::MAX);
        object.traverse(|target| {
            let reference = match kind {
                _ if target == object.class().object() => Reference::Poor,
                // Its size has counted that already. Only some versions show it here.
                Kind::Buffer if target.class().name() == "bytes" => return,
                Kind::Function | Kind::Method => Reference::Indirect,
                Kind::Class if !target.is_dict() => Reference::Poor,
                Kind::Frame if target.class() == object.class() => Reference::Poor,
                _ => Reference::Plain,
            };
            out.push((target.address(), reference));
        });
        if kind == Kind::List || kind == Kind::Dict && object.class().name() == torch::OPTIMIZER_STATE {
            self.put_off_parameters(&mut out[first..]);
        }
        let mut add = |target: Object<'_>| out.push((target.address(), Reference::Plain));
        let data = match kind {
            Kind::Tensor => {
                self.open_tensor(object, out, first);
                self.data.of_tensor(object)
            }
            Kind::Storage => self.data.of_storage(object),
            Kind::Array => self.data.of_array(object, add),
            Kind::Image => self.data.of_image(object),
            Kind::SavedTensor => {
                objects::saved_in(self.gil, object).into_iter().for_each(&mut add);
                None
            }
            Kind::GraphNode => {
                self.nodes.open(self.gil, object, add);
                None
            }
            _ => None,
        };
        let sampled = self.data.sampled(object, size.into(), data);
        Description { size, data, sampled, graph_node: kind == Kind::GraphNode }
    }

    fn name(&mut self, address: Address, context: usize, targets: &[Address]) -> Vec<Name> {
        let (object, function) =
            (self.object(address), Namer::function_in(context).map(|at| self.object(at)));
        let targets: Vec<_> = targets.iter().map(|&target| self.object(target)).collect();
        let mut namer = Namer { gil: self.gil, kinds: &mut self.kinds, tensors: self.data.tensors.as_ref() };
        namer.name(object, context, function, &targets)
    }

    fn type_name(&mut self, address: Address) -> Option<String> {
        let object = self.object(address);
        (self.kind(address) != Kind::Cell)
            .then(|| object.as_class().unwrap_or(object.class()).name().to_owned())
    }

    fn shape(&mut self, address: Address) -> Option<Shape> {
        self.data.shape(self.object(address))
    }

    fn limit(&mut self, address: Address) -> Option<u64> {
        objects::limit(self.gil, self.object(address).through_cell()?)
    }

    fn author(&mut self, address: Address) -> Option<Author> {
        let class = Some(self.object(address).class()).filter(|class| class.is_heap());
        let module = class.filter(|_| self.kind(address) == Kind::Other)?.attribute("__module__")?.text()?;
        match self.gil.global(&module, "__file__").and_then(Object::text) {
            Some(file) if ownership::package(&file).is_some() => {
                Some(Author::Library(module.split('.').next()?.into()))
            }
            Some(file) if !self.settings.is_users(&file) => None,
            _ => Some(Author::User),
        }
    }

    fn containers(&mut self, visit: &mut dyn FnMut(Address)) {
        // The wrapper of a storage can outlive the storage.
        self.gil.containers(|object| {
            if self.kinds.of(object) != Kind::Storage {
                visit(object.address());
            }
        });
    }

    fn reference_count(&mut self, address: Address) -> Option<usize> {
        // Torch's own C++ refers to these, and so does the census.
        let native = matches!(self.kind(address), Kind::Tensor | Kind::GraphNode | Kind::Storage)
            || self.hook_tables.contains(&address);
        (!native).then(|| self.object(address).reference_count())
    }

    #[allow(unsafe_code)]
    fn native_roots(&mut self, held: &[Address]) -> Vec<(Root, Address)> {
        let held: Vec<_> = held.iter().map(|&address| self.object(address)).collect();
        // SAFETY: this is a census child, and the walk gives all that only native code refers to.
        let handlers = unsafe { objects::exit_handlers(self.gil, &held) };
        handlers.into_iter().map(|handler| (Root::Registered(Registry::AtExit), handler.address())).collect()
    }

    fn prominence(&mut self, address: Address) -> u8 {
        let in_python = !self.object(address).class().is_native();
        match self.kind(address) {
            Kind::GraphNode if in_python => 7,
            Kind::Frame | Kind::Generator => 6,
            Kind::Other if in_python => 5,
            Kind::Function => 4,
            Kind::Tensor => 3,
            Kind::Dict | Kind::List => 2,
            _ => 1,
        }
    }

    fn cycle_name(&mut self, address: Address) -> (String, Option<(String, u32)>) {
        let object = self.object(address);
        match Code::of_function(self.gil, object)
            .or_else(|| Frame::of_object(self.gil, object).map(Frame::code))
        {
            Some(code) => (code.function(), Some((code.file(), code.first_line()))),
            None => (object.class().name().to_owned(), None),
        }
    }

    fn must_stop(&mut self, objects: usize) -> bool {
        self.allowance.is_spent(objects)
    }
}
