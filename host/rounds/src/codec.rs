//! Differences in fewer bits. `sdk/python/schedhost/_codec.py` is the other end.

use half::bf16;

/// The values that share a scale. It divides a chunk, so that each chunk can be packed alone.
const BLOCK: usize = 1024;
const SCALE_BYTES: usize = size_of::<f32>();
const LEVELS: f32 = i8::MAX as f32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Codec {
    Bf16,
    /// Blocks, each of an F32 scale and then its values as signed multiples of that.
    Int8,
}

impl Codec {
    pub(crate) fn packed_bytes(self, elements: u64) -> u64 {
        match self {
            Self::Bf16 => elements * size_of::<bf16>() as u64,
            Self::Int8 => elements + elements.div_ceil(BLOCK as u64) * SCALE_BYTES as u64,
        }
    }

    /// No value may be larger than [`bf16::MAX`].
    pub(crate) fn pack(self, values: &[f32]) -> Vec<u8> {
        let mut packed = Vec::with_capacity(self.packed_bytes(values.len() as u64) as usize);
        match self {
            Self::Bf16 => {
                packed.extend(values.iter().flat_map(|&it| bf16::from_f32(it).to_le_bytes()));
            }
            Self::Int8 => {
                for block in values.chunks(BLOCK) {
                    // Magnitudes are in the order of their bits, and integers are vectorised.
                    let largest = block.iter().map(|it| it.abs().to_bits()).fold(0, u32::max);
                    let scale = f32::from_bits(largest) / LEVELS;
                    packed.extend(scale.to_le_bytes());
                    packed.extend(block.iter().map(|it| nearest(it / scale).cast_unsigned()));
                }
            }
        }
        packed
    }

    pub(crate) fn unpack(self, packed: &[u8]) -> Vec<f32> {
        match self {
            Self::Bf16 => {
                packed.as_chunks().0.iter().map(|&it| bf16::from_le_bytes(it).to_f32()).collect()
            }
            Self::Int8 => {
                let mut values = Vec::with_capacity(packed.len());
                let blocks = packed.chunks(SCALE_BYTES + BLOCK);
                for (&scale, levels) in blocks.filter_map(<[u8]>::split_first_chunk) {
                    let scale = f32::from_le_bytes(scale);
                    values.extend(levels.iter().map(|it| f32::from(it.cast_signed()) * scale));
                }
                values
            }
        }
    }
}

/// Unlike `round`, this needs no call into libm. The cast saturates, and turns 0/0 into zero.
fn nearest(value: f32) -> i8 {
    (value + 0.5_f32.copysign(value)) as i8
}
