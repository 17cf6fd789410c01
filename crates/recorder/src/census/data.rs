//! The memory behind tensors, storages, arrays and images.

use std::cell::OnceCell;

use rustc_hash::FxHashMap;
use whyoom_cpython::allocator::HEADER_SIZES;
use whyoom_cpython::{Array, Object};
use whyoom_evidence::{Bytes, Held, Sampled, Shape, StackId};
use whyoom_heap::Data;
use whyoom_knowledge::objects::torch::{HOOKED_DEVICES, NO_DEVICE};

use crate::accounts::Ledger;
use crate::native::INTERVAL;
use crate::objects::{Tensors, image_bytes};
use crate::sampling::may_be_sampled;

pub struct DataFinder<'py> {
    pub ledgers: &'py [Ledger],
    pub object_stacks: &'py FxHashMap<usize, StackId>,
    /// `None` if torch has not been imported.
    pub tensors: Option<Tensors<'py>>,
    /// Whether tensors may be older than the recording, so that no ledger has them.
    pub began_late: bool,
    /// Whether a card could have tensors only if its allocator had got past the hooks.
    pub expects_no_card: bool,
    /// Gets the first kind of device met whose allocator has no hooks.
    pub unseen_device: &'py OnceCell<String>,
}

impl<'py> DataFinder<'py> {
    /// The data at `address`. What the recorder did not see allocated is taken to be `foreign` bytes.
    fn at(&self, address: usize, foreign: Bytes, visible: Option<Bytes>) -> Option<Data> {
        let block = self.ledgers.iter().find_map(|ledger| {
            let block = ledger.blocks.get(&address)?;
            let (device, stack) = (ledger.memory.device, ledger.stack_of(block));
            Some(Held { device, stack, bytes: block.size, count: 1, ..Held::default() })
        });
        let whole = block.map_or(foreign, |block| block.bytes);
        let (foreign, visible) =
            (if block.is_some() { 0 } else { foreign }, visible.map_or(whole, |seen| seen.min(whole)));
        (address != 0).then_some(Data { address, block, foreign, visible, is_sole: false })
    }

    /// The stack that made an object's data or, with none, the object, if that is in the sample.
    #[inline]
    pub fn sampled(&self, object: Object<'py>, size: Bytes, data: Option<Data>) -> Option<Sampled> {
        (!self.object_stacks.is_empty()).then_some(())?;
        let at = |address: usize| may_be_sampled(address).then(|| self.object_stacks.get(&address))?;
        let headers = &HEADER_SIZES[if object.class().is_collected() { 1..3 } else { 0..1 }];
        let (stack, bytes) = match data {
            Some(data) => (at(data.address)?, data.foreign),
            None => (headers.iter().find_map(|header| at(object.address() - header))?, size),
        };
        (bytes > 0).then_some(Sampled { stack: *stack, bytes: bytes.max(INTERVAL) })
    }

    pub fn of_tensor(&self, tensor: Object<'py>) -> Option<Data> {
        let tensors = self.tensors.as_ref()?;
        let visible = tensors.visible_bytes(tensor);
        let data = match tensors.data_address(tensor) {
            Some(at) => self.at(at, visible.unwrap_or(0), visible),
            None => {
                let parts = tensors.part_addresses(tensor).into_iter().filter_map(|at| self.at(at, 0, None));
                parts.filter(|part| part.block.is_some()).max_by_key(|part| part.visible)
            }
        };
        if data.is_none_or(|data| data.block.is_none())
            && let Some(kind) = tensors.accelerator(tensor)
        {
            let is_hooked = !self.expects_no_card && HOOKED_DEVICES.contains(&kind.as_str());
            if !is_hooked && kind != NO_DEVICE && visible > Some(0) {
                self.unseen_device.get_or_init(|| kind);
            }
            // Such as another library's or process's, and no part of the host's memory.
            if !self.began_late {
                return data.map(|data| Data { foreign: 0, ..data });
            }
        }
        let mut data = data?;
        if data.block.is_none()
            && let Some(whole) =
                tensors.lender(tensor, data.address).and_then(|array| self.of_array(array, drop))
        {
            return Some(Data { visible: data.visible, is_sole: false, ..whole });
        }
        match &mut data.block {
            Some(block) => {
                block.parameters = if tensors.is_parameter(tensor) { block.bytes } else { 0 };
                block.shared = if tensor.reference_count() > 1 { block.bytes } else { 0 };
                data.is_sole = block.shared == 0;
            }
            // Only its storage knows what such a view keeps alive.
            None if self.began_late => data.foreign = tensors.storage_bytes(tensor).unwrap_or(data.foreign),
            None => {}
        }
        Some(data)
    }

    pub fn of_storage(&self, storage: Object<'py>) -> Option<Data> {
        self.at(self.tensors.as_ref()?.address_of_storage(storage)?, 0, None)
    }

    pub fn of_image(&self, image: Object<'py>) -> Option<Data> {
        self.at(image.address(), image_bytes(image)?, None)
    }

    /// A view answers for all that it keeps alive. `add` is given the objects that the array refers to.
    pub fn of_array(&self, array: Object<'py>, mut add: impl FnMut(Object<'py>)) -> Option<Data> {
        let mut owner = Array::of(array)?;
        let visible = owner.bytes()?;
        owner.objects().for_each(&mut add);
        while let Some(base) = owner.base() {
            if self.tensors.as_ref().is_some_and(|tensors| tensors.is_tensor(base)) {
                return self.of_tensor(base).map(|data| Data {
                    visible: visible.min(data.visible),
                    is_sole: false,
                    ..data
                });
            }
            let Some(array) = Array::of(base) else {
                add(base);
                return None;
            };
            owner = array;
        }
        // Each view refers to its base.
        let is_sole = array.reference_count() == 1 && Array::of(array)?.base().is_none();
        let data =
            self.at(owner.data_address(), if owner.owns_data() { owner.bytes()? } else { 0 }, Some(visible))?;
        Some(Data { is_sole, ..data })
    }

    pub fn shape(&self, object: Object<'py>) -> Option<Shape> {
        let Some(array) = Array::of(object) else {
            return self.tensors.as_ref().filter(|tensors| tensors.is_tensor(object))?.shape(object);
        };
        let dtype = array.scalar()?.name().trim_start_matches("numpy.").to_owned();
        Some(Shape { dtype, sizes: array.sizes().collect() })
    }
}
