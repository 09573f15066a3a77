//! Averages models that are stored as local safetensors files.
//!
//! Everything here blocks. Tensors are read and written in chunks, so memory depends neither on
//! the size of a model nor, beyond their headers, on the number of files. An output appears whole
//! and flushed or not at all, and may replace one of its own inputs.

mod average;
mod checkpoint;
mod codec;
mod copy;
mod difference;
mod divergence;
mod error;
mod header;
mod mean;
mod merge;
mod names;
mod outer;
mod output;
mod residual;
mod round;
mod sidecar;
mod tensor;
mod thawed;

pub use average::average;
pub use checkpoint::WeightsFile;
pub use codec::Codec;
pub use copy::{combine, select};
pub use divergence::{DivergenceCheck, Growth};
pub use error::Error;
pub use merge::Contribution;
pub use outer::Nesterov;
pub use round::{Advance, Model, Rules, advance};
pub use thawed::FrozenTensors;

const _: () = assert!(cfg!(target_endian = "little"), "tensor bytes are used as they are stored");
