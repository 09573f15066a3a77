//! Defines the layout of a difference file, which says how a model differs from a *base* model.
//!
//! It is a safetensors file. One entry holds the bytes for all the tensors of the base, in their
//! [storage order](crate::storage_order), because a header that named each tensor could be larger
//! than a small model's differences. Any other entry is a tensor that the base lacks.

use crate::Codec;

/// The `U8` entry with the differences. In an update, the new model's CRC-32 follows them.
pub const DIFFERENCES_ENTRY: &str = "__differences__";
/// The metadata key whose value has the [letter](Encoding::letter) of each tensor of the base.
pub const ENCODINGS_KEY: &str = "__encodings__";

/// How a tensor is sent, ordered from the least exact encoding to the most exact.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    Unchanged,
    /// The difference, packed by the job's codec.
    Packed,
    /// The tensor's new values.
    Whole,
}

impl Encoding {
    pub fn letter(self) -> char {
        match self {
            Self::Unchanged => 'u',
            Self::Packed => 'p',
            Self::Whole => 'w',
        }
    }

    pub fn from_letter(letter: char) -> Option<Self> {
        [Self::Unchanged, Self::Packed, Self::Whole].into_iter().find(|it| it.letter() == letter)
    }

    /// Returns the bytes that a tensor with this many elements and bytes takes in the file.
    pub fn bytes(self, codec: Codec, elements: u64, whole_bytes: u64) -> u64 {
        match self {
            Self::Unchanged => 0,
            Self::Packed => codec.packed_bytes(elements),
            Self::Whole => whole_bytes,
        }
    }
}
