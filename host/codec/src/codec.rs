//! Names the codecs, and cuts a tensor into the blocks that they pack.

use serde::Deserialize;

use crate::{brain_float, int2, int8, simd::vectorized, sparse};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Codec {
    Bf16,
    Int8,
    Int2,
    Sparse,
}

/// The shares of a *residual*, which is the part of a change that has not been sent yet.
#[derive(Debug, Clone, Copy)]
pub struct Feedback {
    /// The share that a worker carries into its next result.
    pub on_worker: f32,
    /// The share that the host carries into its next update.
    pub on_host: f32,
    /// The share of a worker's residual that stays in its weights while it trains.
    pub in_weights: f32,
}

impl Codec {
    /// A tensor may be packed in separate chunks, if each starts at a multiple of this.
    pub const CHUNK_ALIGNMENT: usize = sparse::BLOCK_ELEMENTS;
    /// No value that is packed may have a larger magnitude, so that rounding cannot overflow.
    pub const MAX_VALUE: f32 = 1e38;

    pub fn packed_bytes(self, elements: u64) -> u64 {
        let block = self.block_elements();
        let whole_blocks = elements / block as u64 * self.block_bytes(block) as u64;
        match (elements % block as u64) as usize {
            0 => whole_blocks,
            rest => whole_blocks + self.block_bytes(rest) as u64,
        }
    }

    /// Appends the packed `values` to `output`.
    pub fn pack(self, values: &[f32], output: &mut Vec<u8>) {
        let start = output.len();
        output.resize(start + self.packed_bytes(values.len() as u64) as usize, 0);
        let packed = &mut output[start..];
        let block = self.block_elements();
        let blocks = values.chunks(block).zip(packed.chunks_mut(self.block_bytes(block)));
        vectorized!(for (values, packed) in blocks {
            match self {
                Self::Bf16 => brain_float::pack(values, packed),
                Self::Int8 => int8::pack(values, packed),
                Self::Int2 => int2::pack(values, packed),
                Self::Sparse => sparse::pack(values, packed),
            }
        });
    }

    /// Overwrites `values`. `packed` must have the right length for them, but may hold any bytes.
    pub fn unpack(self, packed: &[u8], values: &mut [f32]) {
        assert_eq!(packed.len() as u64, self.packed_bytes(values.len() as u64));
        let block = self.block_elements();
        let blocks = packed.chunks(self.block_bytes(block)).zip(values.chunks_mut(block));
        vectorized!(for (packed, values) in blocks {
            match self {
                Self::Bf16 => brain_float::unpack(packed, values),
                Self::Int8 => int8::unpack(packed, values),
                Self::Int2 => int2::unpack(packed, values),
                Self::Sparse => sparse::unpack(packed, values),
            }
        });
    }

    /// A dense codec's residual is small, and is carried whole.
    ///
    /// A sparse residual holds many rounds' changes. A worker that could not see them would learn
    /// them again, so most stay in its weights. The host's residual is visible to nobody, so it
    /// fades quickly, or the model would overshoot and swing. docs/reference/performance.md says how
    /// these shares were chosen.
    pub fn feedback(self) -> Feedback {
        match self {
            Self::Sparse => Feedback { on_worker: 0.95, on_host: 0.5, in_weights: 0.75 },
            _ => Feedback { on_worker: 1.0, on_host: 1.0, in_weights: 0.0 },
        }
    }

    /// Appends a worker's packed `changes` to `packed`, and leaves in them what is to be carried
    /// into the next round.
    pub fn take(self, changes: &mut [f32], packed: &mut Vec<u8>) {
        // A residual that only shrinks would become subnormal, and arithmetic on those is slow.
        const NEGLIGIBLE: f32 = 1e-30;
        let share = self.feedback().on_worker;
        let mut sent = [0.0; Self::CHUNK_ALIGNMENT];
        for changes in changes.chunks_mut(Self::CHUNK_ALIGNMENT) {
            let sent = &mut sent[..changes.len()];
            let start = packed.len();
            self.pack(changes, packed);
            self.unpack(&packed[start..], sent);
            vectorized!(for (change, sent) in changes.iter_mut().zip(sent) {
                let residual = (*change - *sent) * share;
                *change = if residual.abs() < NEGLIGIBLE { 0.0 } else { residual };
            });
        }
    }

    fn block_elements(self) -> usize {
        match self {
            Self::Bf16 => Self::CHUNK_ALIGNMENT,
            Self::Int8 => int8::BLOCK_ELEMENTS,
            Self::Int2 => int2::BLOCK_ELEMENTS,
            Self::Sparse => sparse::BLOCK_ELEMENTS,
        }
    }

    fn block_bytes(self, elements: usize) -> usize {
        match self {
            Self::Bf16 => elements * brain_float::BYTES,
            Self::Int8 => int8::packed_bytes(elements),
            Self::Int2 => int2::packed_bytes(elements),
            Self::Sparse => sparse::packed_bytes(elements),
        }
    }
}
