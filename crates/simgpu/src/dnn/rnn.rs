//! Recurrent networks: the layout of their flat weights, which PyTorch checks, and a model of their
//! temporary space.

use std::ffi::c_int;

use super::{BAD_PARAMETER, Tensor, element_bytes};
use crate::abi::{Handle, Out, SUCCESS, Status, array, put};

const LSTM: c_int = 2;
const GRU: c_int = 3;
const TRAINING: c_int = 1;
const LEAST_WORKSPACE: u64 = 16 << 20;

/// A "level" is one direction of one layer.
#[derive(Default)]
struct Network {
    cell: c_int,
    data_type: c_int,
    directions: u64,
    layers: u64,
    input: u64,
    hidden: u64,
    /// The width of a level's output: `hidden`, or less with a projection.
    output: u64,
}

#[derive(Default)]
struct Sequences {
    tokens: u64,
}

impl Network {
    fn gates(&self) -> u64 {
        match self.cell {
            LSTM => 4,
            GRU => 3,
            _ => 1,
        }
    }

    fn levels(&self) -> u64 {
        self.layers * self.directions
    }

    /// The rows and columns of a level's matrices: each gate's for the input, then each gate's for
    /// the state, then the projection.
    fn matrices(&self, level: u64) -> Vec<(u64, u64)> {
        let input = if level < self.directions { self.input } else { self.output * self.directions };
        let per_gate = |columns| std::iter::repeat_n((self.hidden, columns), self.gates() as usize);
        let projection = (self.output != self.hidden).then_some((self.output, self.hidden));
        per_gate(input).chain(per_gate(self.output)).chain(projection).collect()
    }

    /// The values before a matrix. All levels' matrices come first, and then all the biases.
    fn matrix_offset(&self, level: u64, index: usize) -> u64 {
        let before = (0..level)
            .flat_map(|level| self.matrices(level))
            .chain(self.matrices(level).into_iter().take(index));
        before.map(|(rows, columns)| rows * columns).sum()
    }

    fn bias_offset(&self, level: u64, index: u64) -> u64 {
        self.matrix_offset(self.levels(), 0) + (level * 2 * self.gates() + index) * self.hidden
    }

    fn weight_bytes(&self) -> u64 {
        self.bias_offset(self.levels(), 0) * element_bytes(self.data_type)
    }

    /// The workspace, and what training reserves until the backward pass. A plane is one value for each token,
    /// direction and hidden unit. The reserve is an H100's to the byte but for dropout's masks, and the
    /// workspace is the least that it usually asked for.
    fn temporary_bytes(&self, tokens: u64, training: bool) -> (u64, u64) {
        let plane = tokens.saturating_mul(self.hidden * self.directions * element_bytes(self.data_type));
        let each_layer = match self.cell {
            LSTM => 6,
            GRU => 7,
            _ => 2,
        };
        // The last layer's output is PyTorch's own tensor.
        let reserve =
            if training { plane.saturating_mul((each_layer * self.layers).saturating_sub(1)) } else { 0 };
        let planes = self.gates().max(3) + 2 * self.directions - 1;
        (plane.saturating_mul(planes).saturating_add(self.weight_bytes() + LEAST_WORKSPACE), reserve)
    }
}

export! {
    fn cudnnCreateRNNDescriptor(out: Out<Box<Network>>) -> Status {
        put(out, Box::default())
    }

    fn cudnnDestroyRNNDescriptor(_: Option<Box<Network>>) -> Status {
        SUCCESS
    }

    fn cudnnSetRNNDescriptor_v8(
        network: &mut Network, _: c_int, cell: c_int, _: c_int, bidirectional: c_int, _: c_int, data_type: c_int,
        _: c_int, _: c_int, input: u32, hidden: u32, projection: u32, layers: u32,
    ) -> Status {
        *network = Network {
            cell,
            data_type,
            directions: if bidirectional == 0 { 1 } else { 2 },
            layers: layers.into(),
            input: input.into(),
            hidden: hidden.into(),
            output: if projection == 0 { hidden } else { projection }.into(),
        };
        SUCCESS
    }

    fn cudnnCreateRNNDataDescriptor(out: Out<Box<Sequences>>) -> Status {
        put(out, Box::default())
    }

    fn cudnnDestroyRNNDataDescriptor(_: Option<Box<Sequences>>) -> Status {
        SUCCESS
    }

    fn cudnnSetRNNDataDescriptor(sequences: &mut Sequences, _: c_int, _: c_int, _: c_int, batch: c_int, _: c_int, lengths: *const u32) -> Status {
        // SAFETY: the caller passes a length for each sequence.
        sequences.tokens = unsafe { array(lengths, batch) }.iter().copied().map(u64::from).sum();
        SUCCESS
    }

    fn cudnnGetRNNTempSpaceSizes(_: Handle, network: &Network, mode: c_int, input: &Sequences, work: Out<u64>, reserve: Out<u64>) -> Status {
        let bytes = network.temporary_bytes(input.tokens, mode == TRAINING);
        put(work, bytes.0);
        put(reserve, bytes.1)
    }

    fn cudnnGetRNNWeightSpaceSize(_: Handle, network: &Network, size: Out<u64>) -> Status {
        put(size, network.weight_bytes())
    }

    fn cudnnGetRNNWeightParams(
        _: Handle, network: &Network, level: u32, _: usize, weights: u64, index: u32,
        matrix: Option<&mut Tensor>, matrix_start: Out<u64>, bias: Option<&mut Tensor>, bias_start: Out<u64>,
    ) -> Status {
        let level = u64::from(level);
        let Some(&(rows, columns)) = network.matrices(level).get(index as usize) else { return BAD_PARAMETER };
        let describe = |tensor: Option<&mut Tensor>, start: Out<u64>, columns: u64, offset: u64| {
            if let Some(tensor) = tensor {
                let (sizes, strides) = ([1, rows, columns], [rows * columns, columns, 1]);
                let [sizes, strides] = [sizes, strides].map(|values| values.map(|value| value as c_int).to_vec());
                *tensor = Tensor { data_type: network.data_type, sizes, strides };
            }
            put(start, weights + offset * element_bytes(network.data_type))
        };
        describe(matrix, matrix_start, columns, network.matrix_offset(level, index as usize));
        if u64::from(index) < 2 * network.gates() {
            describe(bias, bias_start, 1, network.bias_offset(level, index.into()))
        } else {
            put(bias_start, 0)
        }
    }
}

compute!(cudnnRNNForward cudnnRNNBackwardData_v8 cudnnRNNBackwardWeights_v8);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn temporary_space_is_near_an_h100s() {
        // Each has 256 × 128 tokens in float32, and then its workspace and reserve as measured, in planes.
        let measured = [
            (GRU, 1, 1, 64, 1024, 4.31, 6),
            (GRU, 2, 2, 512, 1024, 7.10, 13),
            (LSTM, 1, 2, 512, 512, 6.58, 11),
            (0, 1, 3, 512, 1024, 4.54, 5),
        ];
        for (cell, directions, layers, input, hidden, workspace, reserve) in measured {
            let network = Network { cell, data_type: 0, directions, layers, input, hidden, output: hidden };
            let (plane, modelled) = (4 * 32_768 * hidden * directions, network.temporary_bytes(32_768, true));
            assert_eq!(modelled.1, reserve * plane);
            assert!((0.8..1.05).contains(&(modelled.0 as f64 / plane as f64 / workspace)), "{cell}");
        }
    }

    #[test]
    fn the_weights_are_as_many_as_pytorchs_parameters() {
        // sum(p.numel() for p in nn.LSTM(10, 20, 2, bidirectional=True, proj_size=5).parameters())
        let network =
            Network { cell: LSTM, data_type: 0, directions: 2, layers: 2, input: 10, hidden: 20, output: 5 };
        assert_eq!(network.bias_offset(network.levels(), 0), 5840);
    }
}
