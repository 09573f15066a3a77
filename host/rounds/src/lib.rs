//! Averages models that are stored as local safetensors files.
//!
//! All functions here block. Tensors are read and written in chunks, so memory use depends neither
//! on the size of a model nor, beyond their headers, on the number of files. An output file appears
//! complete and flushed or not at all, and it may replace one of its own inputs.

mod average;
mod codec;
mod contribution;
mod copy;
mod difference;
mod divergence;
mod error;
mod frozen;
mod header;
mod mean;
mod merge;
mod names;
mod outer;
mod output;
mod residual;
mod round;
mod sidecar;
mod sink;
mod tensor;
mod tensor_copies;
mod weights_file;

pub use average::average;
pub use codec::Codec;
pub use contribution::Contribution;
pub use copy::{combine, select};
pub use divergence::{DivergenceCheck, Growth};
pub use error::Error;
pub use frozen::FrozenTensors;
pub use outer::Nesterov;
pub use round::{ModelFiles, RoundOptions, RoundOutcome, advance};
pub use weights_file::WeightsFile;

const _: () = assert!(cfg!(target_endian = "little"), "tensor bytes are used as they are stored");
