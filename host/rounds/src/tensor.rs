//! Reads one tensor of a file, a chunk at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use burn::tensor::Element;
use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use num_traits::Float;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::codec::Codec;
use crate::error::{Error, Problem};
use crate::sink::TensorSink;

/// A chunk is small enough for a sum and its operands to stay in the processor's cache.
const CHUNK_ELEMENTS: u64 = 1 << 16;

/// An open file, which stays readable when its path is replaced.
#[derive(Debug)]
pub(crate) struct SourceFile {
    pub file: File,
    pub path: PathBuf,
}

/// How the inputs' copies of a tensor are merged into one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MergeRule {
    Mean,
    Maximum,
    Agreement,
}

/// How a worker sent a tensor.
#[derive(Debug, Clone)]
pub(crate) enum Encoding {
    /// The worker sent the tensor itself.
    Whole,
    /// The worker reported no change, so the stored tensor is that of the base model.
    Unchanged,
    /// The worker sent this packed difference. The stored tensor is that of the base model, and
    /// [`Accumulator::read`] adds the difference to it.
    Packed(Codec, Box<StoredTensor>),
}

/// A contiguous range of a tensor's elements.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Chunk {
    first: u64,
    pub len: usize,
}

#[derive(Debug, Clone)]
pub(crate) struct StoredTensor {
    source: Arc<SourceFile>,
    start: u64,
    /// The name as the file spells it, with any wrapper prefix.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub elements: u64,
    pub rule: MergeRule,
    pub encoding: Encoding,
}

impl StoredTensor {
    pub fn new(
        source: &Arc<SourceFile>,
        data_start: u64,
        name: String,
        info: &TensorInfo,
    ) -> Result<Self, Error> {
        use Dtype::*;
        let TensorInfo { dtype, shape, data_offsets: (offset, _) } = info.clone();
        let elements = shape.iter().product::<usize>() as u64;
        let rule = match dtype {
            F16 | BF16 | F32 | F64 => MergeRule::Mean,
            I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 if elements == 1 => MergeRule::Maximum,
            I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 | BOOL => MergeRule::Agreement,
            F8_E4M3 | F8_E4M3FNUZ | F8_E5M2 | F8_E5M2FNUZ | F8_E8M0 | C64 => MergeRule::Agreement,
            _ => return Err(Problem::UnsupportedDtype(name, dtype).at(&source.path)),
        };
        let source = Arc::clone(source);
        let start = data_start + offset as u64;
        Ok(Self { source, start, name, dtype, shape, elements, rule, encoding: Encoding::Whole })
    }

    pub fn with_encoding(&self, encoding: Encoding) -> Self {
        Self { encoding, ..self.clone() }
    }

    /// Returns the dtype in which a float tensor's sums are computed.
    pub fn accumulator_dtype(&self) -> Dtype {
        if self.dtype == Dtype::F64 { Dtype::F64 } else { Dtype::F32 }
    }

    pub fn is_half(&self) -> bool {
        matches!(self.dtype, Dtype::F16 | Dtype::BF16)
    }

    /// Returns the largest finite value of a float tensor's dtype.
    pub fn max_value(&self) -> f64 {
        match self.dtype {
            Dtype::F16 => f16::MAX.to_f64(),
            Dtype::BF16 => bf16::MAX.to_f64(),
            Dtype::F32 => f32::MAX.into(),
            _ => f64::MAX,
        }
    }

    /// Builds an error that names this tensor and its file.
    pub fn error(&self, problem: fn(String) -> Problem) -> Error {
        problem(self.name.clone()).at(&self.source.path)
    }

    pub fn check_layout(&self, dtype: Dtype, shape: &[usize]) -> Result<(), Error> {
        let problem = if self.shape != shape {
            let found = self.shape.clone();
            let expected = shape.to_vec();
            Problem::Shape { name: self.name.clone(), found, expected }
        } else if self.dtype != dtype {
            Problem::Dtype { name: self.name.clone(), found: self.dtype, expected: dtype }
        } else {
            return Ok(());
        };
        Err(problem.at(&self.source.path))
    }

    pub fn chunks(&self) -> impl Iterator<Item = Chunk> {
        (0..self.elements)
            .step_by(CHUNK_ELEMENTS as usize)
            .map(|first| Chunk { first, len: (self.elements - first).min(CHUNK_ELEMENTS) as usize })
    }

    /// Reads the chunk as it is stored. `T` is the tensor's own type, or `u8` for its bytes.
    pub fn read<T: Pod>(&self, chunk: Chunk) -> Result<Vec<T>, Error> {
        let width = self.dtype.bitsize() / 8;
        let mut values = vec![T::zeroed(); chunk.len * width / size_of::<T>()];
        let offset = self.start + chunk.first * width as u64;
        let SourceFile { file, path } = &*self.source;
        file.read_exact_at(bytemuck::cast_slice_mut(&mut values), offset)
            .map_err(|error| Problem::Read(error).at(path))?;
        Ok(values)
    }

    /// Writes the tensor's stored bytes to `sink`.
    pub fn copy_to(&self, mut sink: TensorSink) -> Result<(), Error> {
        self.chunks().try_for_each(|chunk| sink.write(&self.read::<u8>(chunk)?))
    }

    /// Reads the value of an integer tensor with one element.
    pub fn read_counter(&self) -> Result<i128, Error> {
        let bytes = self.read::<u8>(Chunk { first: 0, len: 1 })?;
        let signed = matches!(self.dtype, Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64);
        let negative = signed && bytes.last().is_some_and(|top| top.cast_signed() < 0);
        let mut extended = [if negative { 0xff } else { 0 }; _];
        extended[..bytes.len()].copy_from_slice(&bytes);
        Ok(i128::from_le_bytes(extended))
    }

    pub fn contains_nan<A: Accumulator>(&self) -> Result<bool, Error> {
        for chunk in self.chunks() {
            if A::read(self, chunk)?.into_iter().any(A::is_nan) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns whether this tensor has the same bytes as `other`, which must have the same layout.
    pub fn same_as(&self, other: &Self) -> Result<bool, Error> {
        match (&self.encoding, &other.encoding) {
            (Encoding::Packed(_, own), Encoding::Packed(_, other)) => return own.same_as(other),
            (Encoding::Packed(..), _) | (_, Encoding::Packed(..)) => return Ok(false),
            _ => {}
        }
        for chunk in self.chunks() {
            if self.read::<u8>(chunk)? != other.read::<u8>(chunk)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A type in which sums are computed: `f64` for F64 tensors, and `f32` for the other floats.
pub(crate) trait Accumulator: Element + Float + Pod + From<f32> {
    fn read_stored(tensor: &StoredTensor, chunk: Chunk) -> Result<Vec<Self>, Error>;

    /// Writes `values` as `dtype`, and returns them after the rounding to that type.
    fn write(values: Vec<Self>, dtype: Dtype, sink: &mut TensorSink) -> Result<Vec<Self>, Error>;

    fn into_f32(self) -> f32;

    /// Returns the largest finite difference between corresponding elements. A difference that
    /// overflows, or that comes from an infinity or NaN, is ignored.
    fn largest_difference(left: &[Self], right: &[Self]) -> f64;

    /// Reads a chunk, and adds the packed difference if the tensor has one.
    fn read(tensor: &StoredTensor, chunk: Chunk) -> Result<Vec<Self>, Error> {
        let mut values = Self::read_stored(tensor, chunk)?;
        if let Encoding::Packed(codec, bytes) = &tensor.encoding {
            let len = codec.packed_bytes(chunk.len as u64) as usize;
            let packed = bytes.read(Chunk { first: codec.packed_bytes(chunk.first), len })?;
            for (value, difference) in values.iter_mut().zip(codec.unpack(&packed)) {
                *value = *value + difference.into();
            }
        }
        Ok(values)
    }
}

/// Implements [`Accumulator::largest_difference`] on the floats' bits. Magnitudes sort in the same
/// order as their bits, and the compiler vectorises a maximum of integers. The loop avoids
/// iterators and helper functions, so that it is fast in an unoptimised build too.
macro_rules! largest_difference {
    ($float:ty, $bits:ty) => {
        fn largest_difference(left: &[Self], right: &[Self]) -> f64 {
            const INFINITY: $bits = <$float>::INFINITY.to_bits() as $bits;
            let right = &right[..left.len()];
            let mut largest: $bits = 0;
            let mut index = 0;
            while index < left.len() {
                let bits = (left[index] - right[index]).to_bits() as $bits & <$bits>::MAX;
                let finite = if bits < INFINITY { bits } else { 0 };
                largest = if finite > largest { finite } else { largest };
                index += 1;
            }
            <$float>::from_bits(largest.cast_unsigned()).into()
        }
    };
}

impl Accumulator for f32 {
    fn read_stored(tensor: &StoredTensor, chunk: Chunk) -> Result<Vec<Self>, Error> {
        match tensor.dtype {
            Dtype::F16 => Ok(tensor.read::<f16>(chunk)?.to_f32_vec()),
            Dtype::BF16 => Ok(tensor.read::<bf16>(chunk)?.to_f32_vec()),
            _ => tensor.read(chunk),
        }
    }

    fn write(values: Vec<Self>, dtype: Dtype, sink: &mut TensorSink) -> Result<Vec<Self>, Error> {
        match dtype {
            Dtype::F16 => {
                let rounded = Vec::<f16>::from_f32_slice(&values);
                sink.write(&rounded).map(|()| rounded.to_f32_vec())
            }
            Dtype::BF16 => {
                let rounded = Vec::<bf16>::from_f32_slice(&values);
                sink.write(&rounded).map(|()| rounded.to_f32_vec())
            }
            _ => sink.write(&values).map(|()| values),
        }
    }

    fn into_f32(self) -> f32 {
        self
    }

    largest_difference!(f32, i32);
}

impl Accumulator for f64 {
    fn read_stored(tensor: &StoredTensor, chunk: Chunk) -> Result<Vec<Self>, Error> {
        tensor.read(chunk)
    }

    fn write(values: Vec<Self>, _: Dtype, sink: &mut TensorSink) -> Result<Vec<Self>, Error> {
        sink.write(&values).map(|()| values)
    }

    fn into_f32(self) -> f32 {
        self as f32
    }

    largest_difference!(f64, i64);
}
