//! Packs the differences between two versions of a model, for both the host and the agent.
//!
//! The two must arrive at the same bits when they apply a difference, on any processor. So
//! unpacking and applying use only single IEEE operations. See
//! docs/contributing/worker-protocol.md for the formats. This crate does no I/O.

mod brain_float;
mod codec;
mod difference_file;
mod header;
mod int2;
mod int8;
mod real;
mod simd;
mod sparse;

pub use codec::{Codec, Feedback};
pub use difference_file::{DIFFERENCES_ENTRY, ENCODINGS_KEY, Encoding};
pub use header::{Header, LENGTH_BYTES, TensorLayout, storage_order};
pub use real::{Real, largest_finite, scale};

const _: () = assert!(cfg!(target_endian = "little"), "tensor bytes are used as they are stored");
