//! Defines the crate's errors, which pair a problem with the file that has it.

use std::io;
use std::path::{Path, PathBuf};

use safetensors::Dtype;

/// A failure, and the file that it concerns.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    path: PathBuf,
    problem: Problem,
}

impl Error {
    /// Returns the message without the file's path.
    pub fn problem(&self) -> String {
        self.problem.to_string()
    }
}

/// What is wrong with a file. No message contains a path, and tensor names are escaped because they
/// come from other machines.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("cannot read the file: {0}; check that it exists and is readable")]
    Read(io::Error),
    #[error("cannot write the file: {0}; check that its folder exists, is writable and has room")]
    Write(io::Error),
    #[error("this is not a regular file; name a safetensors file")]
    NotAFile,
    #[error("this is not a safetensors file; save the model with the safetensors library")]
    NotSafetensors,
    #[error(
        "this is a pickle or zip file, such as torch.save writes, and not safetensors; \
         save the model with safetensors.torch.save_model"
    )]
    Pickle,
    #[error(
        "the header has {bytes} bytes, over the limit of {limit_mib} MiB; \
         store fewer tensors or less metadata"
    )]
    HeaderTooLarge { bytes: u64, limit_mib: u64 },
    #[error("the safetensors header is invalid: {0}; save the file again")]
    Header(String),
    #[error("the file is truncated at {found} of at least {needed} bytes; save or copy it again")]
    Truncated { found: u64, needed: u64 },
    #[error("the file has {0} bytes after its last tensor; save or copy it again")]
    TrailingBytes(u64),
    #[error("tensor {0:?} has the unsupported dtype {1}; store it as F16, BF16, F32 or F64")]
    UnsupportedDtype(String, Dtype),
    #[error("tensor {0:?} is missing; use the same model throughout")]
    Missing(String),
    #[error("tensor {0:?} is not part of the model; use the same model throughout")]
    Extra(String),
    #[error("tensor {name:?} has shape {found:?}, not {expected:?}; use the same model throughout")]
    Shape { name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("tensor {name:?} has dtype {found}, not {expected}; use the same precision throughout")]
    Dtype { name: String, found: Dtype, expected: Dtype },
    #[error("its differences do not fit the job's model; use the same model throughout")]
    Differences,
    #[error("tensor {0:?} holds NaN; if training diverged, lower the learning rate")]
    NotANumber(String),
    #[error(
        "tensor {0:?} holds an unexpected infinity; if training diverged, lower the learning rate"
    )]
    Infinite(String),
    #[error(
        "it changed tensor {name:?} by {change:.1e}, while other workers changed none by more than \
         {others:.1e}; check its data and its machine, or lower the learning rate"
    )]
    Outlier { name: String, change: f64, others: f64 },
    #[error(
        "it changed tensor {name:?} by {change:.1e}, in a model whose values were at most \
         {largest:.1e}; training has diverged, so lower the learning rate"
    )]
    Diverged { name: String, change: f64, largest: f64 },
    #[error(
        "tensor {0:?} differs from the other copies, and only real floats of 16 bits or more can \
         be averaged; keep it the same everywhere or do not store it with the weights"
    )]
    Disagrees(String),
    #[error(
        "tensors {0:?} and {1:?} have the same name without their wrapper prefixes; rename one"
    )]
    Collision(String, String),
    #[error("its weight in the average is {0}; give a finite weight that is not negative")]
    Weight(f64),
    #[error("it trained on no samples, so its weight is zero; give every worker some data")]
    NoSamples,
    #[error("there is nothing to average; give at least one file a weight above zero")]
    NothingToAverage,
}

impl Problem {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error { path: path.to_owned(), problem: self }
    }
}

pub(crate) fn write_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Problem::Write(error).at(path)
}

/// Why an averaging pass ended early.
pub(crate) enum MergeError {
    /// The inputs with these indices cannot be part of the average. The list is sorted and is never
    /// empty.
    Refused(Vec<(usize, Error)>),
    Failed(Error),
}

impl From<Error> for MergeError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
