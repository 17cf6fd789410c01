//! cuDNN's graph interface, through which PyTorch runs convolutions and some attention.
//!
//! Every graph gets two engines. The first asks for the modelled workspace. The second asks for
//! none, and PyTorch falls back on it when the first does not fit, as it does on a real card.

use std::ffi::{c_int, c_void};

use super::{BAD_PARAMETER, element_bytes};
use crate::abi::{Out, SUCCESS, Status, array, put};

const ENGINES: i64 = 2;
/// A first layer has kernels of its own.
const IMAGE_CHANNELS: i64 = 3;

// `cudnnBackendAttributeType_t`
const TYPE_DESCRIPTOR: c_int = 15;

// `cudnnBackendAttributeName_t`
const HEURISTIC_RESULTS: c_int = 202;
const CONFIG_ENGINE: c_int = 300;
const CONFIG_WORKSPACE: c_int = 303;
const CONFIG_SHARED_MEMORY: c_int = 304;
const PLAN_CONFIG: c_int = 401;
const PLAN_WORKSPACE: c_int = 402;
/// The input, filter and output of the forward, backward-data and backward-filter operations.
const OPERANDS: [[c_int; 3]; 3] = [[704, 703, 705], [710, 709, 711], [716, 715, 717]];
const GRAPH_ENGINE_COUNT: c_int = 802;
const TENSOR_DATA_TYPE: c_int = 901;
const TENSOR_SIZES: c_int = 902;
const TENSOR_STRIDES: c_int = 903;
const ENGINE_INDEX: c_int = 1301;

#[derive(Clone, Default)]
struct Tensor {
    data_type: c_int,
    sizes: Vec<i64>,
    strides: Vec<i64>,
}

/// Any descriptor. Each takes over the workspace of those that it is made from: tensors make an
/// operation, operations a graph, a graph an engine, an engine a plan.
#[derive(Default)]
struct Descriptor {
    tensor: Tensor,
    operands: [Option<Tensor>; 3],
    is_forward: bool,
    workspace: u64,
    engine: i64,
}

impl Tensor {
    fn bytes(&self) -> u64 {
        self.sizes
            .iter()
            .fold(element_bytes(self.data_type), |bytes, &size| bytes.saturating_mul(size as u64))
    }
}

/// Tensor-core kernels work with channels last, so for other tensors, and for groups, cuDNN makes room for
/// transposed copies of all three. The exceptions are what an H100 mostly did.
fn workspace(input: &Tensor, filter: &Tensor, output: &Tensor, is_forward: bool) -> u64 {
    let (&[_, channels, ref window @ ..], Some(&stride)) = (&filter.sizes[..], input.strides.get(1)) else {
        return 0;
    };
    let (is_half, is_grouped) = (element_bytes(input.data_type) <= 2, input.sizes.get(1) != Some(&channels));
    let is_pointwise = window.iter().all(|&size| size == 1);
    let transposes = match channels {
        1 => false,
        _ if is_grouped => true,
        _ if stride == 1 => false,
        _ if is_pointwise => is_half && input.sizes.get(2..) != output.sizes.get(2..),
        ..=IMAGE_CHANNELS => is_half && !is_forward,
        _ => true,
    };
    if transposes { input.bytes().saturating_add(filter.bytes()).saturating_add(output.bytes()) } else { 0 }
}

impl Descriptor {
    fn needs(&self) -> u64 {
        if self.engine == 0 { self.workspace } else { 0 }
    }

    fn adopt(&mut self, name: c_int, part: &Self) {
        match OPERANDS.iter().find_map(|names| names.iter().position(|&operand| operand == name)) {
            Some(role) => {
                (self.operands[role], self.is_forward) =
                    (Some(part.tensor.clone()), OPERANDS[0].contains(&name))
            }
            None => (self.workspace, self.engine) = (self.workspace.max(part.workspace), part.engine),
        }
    }
}

/// Answers with one value, whose type must be the attribute's.
fn single<T>(values: *mut c_void, room: i64, value: T) -> i64 {
    if room > 0 && !values.is_null() {
        // SAFETY: the caller of `cudnnBackendGetAttribute` has room for one value of that type.
        unsafe { values.cast::<T>().write(value) };
    }
    1
}

export! {
    fn cudnnBackendCreateDescriptor(_: c_int, out: Out<Box<Descriptor>>) -> Status {
        put(out, Box::default())
    }

    fn cudnnBackendDestroyDescriptor(_: Option<Box<Descriptor>>) -> Status {
        SUCCESS
    }

    fn cudnnBackendSetAttribute(descriptor: Option<&mut Descriptor>, name: c_int, kind: c_int, count: i64, values: *const c_void) -> Status {
        let Some(descriptor) = descriptor else { return BAD_PARAMETER };
        // SAFETY: `values` holds `count` values of the type that cuDNN gives each attribute.
        unsafe {
            match name {
                TENSOR_DATA_TYPE => descriptor.tensor.data_type = *values.cast(),
                TENSOR_SIZES => descriptor.tensor.sizes = array(values.cast(), count).to_vec(),
                TENSOR_STRIDES => descriptor.tensor.strides = array(values.cast(), count).to_vec(),
                ENGINE_INDEX => descriptor.engine = *values.cast(),
                _ if kind == TYPE_DESCRIPTOR => {
                    for part in array(values.cast::<Option<&Descriptor>>(), count).iter().flatten() {
                        descriptor.adopt(name, part);
                    }
                }
                _ => {}
            }
        }
        SUCCESS
    }

    fn cudnnBackendFinalize(descriptor: Option<&mut Descriptor>) -> Status {
        let Some(descriptor) = descriptor else { return BAD_PARAMETER };
        if let [Some(input), Some(filter), Some(output)] = &descriptor.operands {
            descriptor.workspace = workspace(input, filter, output, descriptor.is_forward);
        }
        SUCCESS
    }

    /// Attributes not named here are lists, such as knobs and notes, and are empty.
    fn cudnnBackendGetAttribute(descriptor: Option<&Descriptor>, name: c_int, _: c_int, room: i64, count: Out<i64>, values: *mut c_void) -> Status {
        let Some(descriptor) = descriptor else { return BAD_PARAMETER };
        let number = |value: i64| single(values, room, value);
        let parts = |first_engine: i64, available: i64| {
            // SAFETY: each attribute that comes here fills in `room` descriptors that the caller made.
            for (part, engine) in unsafe { array(values.cast::<*mut Descriptor>(), room.min(available)) }.iter().zip(first_engine..) {
                // SAFETY: as above; none of them is `descriptor` itself.
                if let Some(part) = unsafe { part.as_mut() } {
                    (part.workspace, part.engine) = (descriptor.workspace, engine);
                }
            }
            if room == 0 { available } else { room.min(available) }
        };
        put(count, match name {
            CONFIG_WORKSPACE | PLAN_WORKSPACE => number(descriptor.needs().min(i64::MAX as u64) as i64),
            CONFIG_SHARED_MEMORY => single(values, room, 0_i32),
            GRAPH_ENGINE_COUNT => number(ENGINES),
            ENGINE_INDEX => number(descriptor.engine),
            HEURISTIC_RESULTS => parts(0, ENGINES),
            CONFIG_ENGINE | PLAN_CONFIG => parts(descriptor.engine, 1),
            _ => 0,
        })
    }
}

compute!(cudnnBackendExecute);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_convolutions_that_transpose_need_a_workspace() {
        let (single, half) = (0, 2);
        let needs = |data_type, input: [i64; 4], stride, filter: [i64; 4], is_forward| {
            let tensor =
                |sizes: [i64; 4]| Tensor { data_type, sizes: sizes.into(), strides: vec![0, stride] };
            workspace(&tensor(input), &tensor(filter), &tensor([2, 8, 10, 10]), is_forward)
        };
        let (maps, image, dense) = ([2, 8, 10, 10], [2, 3, 10, 10], [8, 8, 3, 3]);
        assert_eq!(needs(single, maps, 100, dense, true), 4 * (1600 + 576 + 1600));
        assert_eq!(needs(single, maps, 1, dense, true), 0, "channels last");
        assert_eq!(needs(single, maps, 1, [8, 2, 3, 3], true), 4 * (1600 + 144 + 1600), "groups");
        assert_eq!(needs(single, maps, 100, [8, 1, 3, 3], true), 0, "depthwise");
        assert_eq!(needs(half, maps, 100, [8, 8, 1, 1], true), 0, "pointwise");
        assert_eq!(needs(half, [2, 8, 20, 20], 400, [8, 8, 1, 1], true), 2 * (6400 + 64 + 1600), "strided");
        assert_eq!(needs(half, image, 100, [8, 3, 3, 3], true), 0, "a first layer");
        assert_eq!(needs(half, image, 100, [8, 3, 3, 3], false), 2 * (600 + 216 + 1600));
    }
}
