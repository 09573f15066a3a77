//! Compresses weight differences. `sdk/python/schedhost/_codec.py` implements the workers' side.

use half::bf16;

/// The number of values that share a scale. A chunk's length is a multiple of this, so that each
/// chunk can be packed on its own.
const BLOCK_ELEMENTS: usize = 1024;
const SCALE_BYTES: usize = size_of::<f32>();
const MAX_LEVEL: f32 = i8::MAX as f32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Codec {
    Bf16,
    /// The values are split into blocks. Each block is an F32 scale, followed by the block's values
    /// as signed multiples of that scale.
    Int8,
}

impl Codec {
    pub(crate) fn packed_bytes(self, elements: u64) -> u64 {
        match self {
            Self::Bf16 => elements * size_of::<bf16>() as u64,
            Self::Int8 => elements + elements.div_ceil(BLOCK_ELEMENTS as u64) * SCALE_BYTES as u64,
        }
    }

    /// Compresses `values`, none of which may be larger than [`bf16::MAX`].
    pub(crate) fn pack(self, values: &[f32]) -> Vec<u8> {
        let mut packed = Vec::with_capacity(self.packed_bytes(values.len() as u64) as usize);
        match self {
            Self::Bf16 => {
                packed.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()));
            }
            Self::Int8 => {
                for block in values.chunks(BLOCK_ELEMENTS) {
                    // Magnitudes sort like their bits, and a maximum of integers is vectorised.
                    let largest = block.iter().map(|value| value.abs().to_bits()).fold(0, u32::max);
                    let scale = f32::from_bits(largest) / MAX_LEVEL;
                    packed.extend(scale.to_le_bytes());
                    packed.extend(
                        block.iter().map(|value| round_to_i8(value / scale).cast_unsigned()),
                    );
                }
            }
        }
        packed
    }

    pub(crate) fn unpack(self, packed: &[u8]) -> Vec<f32> {
        match self {
            Self::Bf16 => packed
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| bf16::from_le_bytes(bytes).to_f32())
                .collect(),
            Self::Int8 => {
                let mut values = Vec::with_capacity(packed.len());
                let blocks = packed.chunks(SCALE_BYTES + BLOCK_ELEMENTS);
                for (&scale, levels) in blocks.filter_map(<[u8]>::split_first_chunk) {
                    let scale = f32::from_le_bytes(scale);
                    values
                        .extend(levels.iter().map(|level| f32::from(level.cast_signed()) * scale));
                }
                values
            }
        }
    }
}

/// Rounds to the nearest `i8` without the call into libm that `round` needs. The cast saturates,
/// and it turns the NaN from 0/0 into zero.
fn round_to_i8(value: f32) -> i8 {
    (value + 0.5_f32.copysign(value)) as i8
}
