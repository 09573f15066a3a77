//! Averages models that are stored as local safetensors files.
//!
//! All functions here block. Tensors are read and written in chunks, so memory use depends neither
//! on the size of a model nor, beyond their headers, on the number of files. An output file appears
//! complete and flushed or not at all, and it may replace one of its own inputs.
//!
//! Chunks are merged in the order in which they are stored. So an input may still be arriving, and
//! an output may be read, while the merge is under way.

mod average;
mod contribution;
mod copy;
mod difference;
mod divergence;
mod error;
mod frozen;
mod growing;
mod header;
mod mean;
mod merge;
mod names;
mod outer;
mod output;
mod parallel;
mod residual;
mod round;
mod sidecar;
mod sink;
mod source;
mod tensor;
mod tensor_copies;
mod tensor_merge;
mod weights_file;

pub use average::average;
pub use contribution::Contribution;
pub use copy::{combine, select};
pub use divergence::{DivergenceCheck, Growth};
pub use error::Error;
pub use frozen::FrozenTensors;
pub use growing::{GrowingFile, Progress, ProgressWriter};
pub use outer::Nesterov;
pub use output::remove_unfinished;
pub use round::{ModelFiles, PendingRound, RoundOptions, RoundOutcome, advance};
pub use schedhost_codec::Codec;
pub use weights_file::WeightsFile;
