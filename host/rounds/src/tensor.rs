//! Reads one tensor of a file, a chunk at a time.

use std::borrow::Cow;
use std::sync::Arc;

use burn::tensor::Element;
use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use schedhost_codec::{Codec, Encoding, Real};

use crate::error::{Error, Problem};
use crate::sink::TensorSink;
use crate::source::SourceFile;

/// A chunk is small enough for a sum and its operands to stay in the processor's cache.
const CHUNK_ELEMENTS: u64 = 16 * Codec::CHUNK_ALIGNMENT as u64;

/// How the inputs' copies of a tensor are merged into one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MergeRule {
    Mean,
    Maximum,
    Agreement,
}

/// A difference that a worker sent for a tensor.
#[derive(Debug, Clone)]
pub(crate) struct PackedDifference {
    pub codec: Codec,
    bytes: StoredTensor,
}

impl PackedDifference {
    pub fn read(&self, chunk: Chunk) -> Result<Vec<f32>, Error> {
        let first = self.codec.packed_bytes(chunk.first);
        let len = self.codec.packed_bytes(chunk.len as u64) as usize;
        let mut values = vec![0.0; chunk.len];
        self.codec.unpack(&self.bytes.read(Chunk { first, len })?, &mut values);
        Ok(values)
    }
}

/// A contiguous range of a tensor's elements.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Chunk {
    pub first: u64,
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
    /// How a worker sent the tensor. Unless it was sent whole, the stored bytes are the base model's.
    pub encoding: Encoding,
    /// [`Accumulator::read`] adds this to the stored values.
    pub difference: Option<Box<PackedDifference>>,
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
        let encoding = Encoding::Whole;
        Ok(Self { source, start, name, dtype, shape, elements, rule, encoding, difference: None })
    }

    /// Returns this tensor as a worker sent it, in the bytes of `entry` from `offset` on.
    pub fn as_sent(&self, encoding: Encoding, codec: Codec, entry: &Self, offset: u64) -> Self {
        let source = Arc::clone(&entry.source);
        let start = entry.start + offset;
        match encoding {
            Encoding::Unchanged => Self { encoding, ..self.clone() },
            Encoding::Whole => Self { source, start, ..self.clone() },
            Encoding::Packed => {
                let elements = codec.packed_bytes(self.elements);
                let bytes = Self { start, elements, ..entry.clone() };
                let difference = Some(Box::new(PackedDifference { codec, bytes }));
                Self { encoding, difference, ..self.clone() }
            }
        }
    }

    pub fn element_bytes(&self) -> u64 {
        self.dtype.bitsize() as u64 / 8
    }

    /// Returns the bytes that the tensor takes in a difference file.
    pub fn bytes_as(&self, encoding: Encoding, codec: Codec) -> u64 {
        encoding.bytes(codec, self.elements, self.elements * self.element_bytes())
    }

    /// Returns the dtype in which a float tensor's sums are computed.
    pub fn accumulator_dtype(&self) -> Dtype {
        if self.dtype == Dtype::F64 { Dtype::F64 } else { Dtype::F32 }
    }

    pub fn is_half(&self) -> bool {
        matches!(self.dtype, Dtype::F16 | Dtype::BF16)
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

    pub fn chunks(&self) -> impl Iterator<Item = Chunk> + use<> {
        let elements = self.elements;
        (0..elements)
            .step_by(CHUNK_ELEMENTS as usize)
            .map(move |first| Chunk { first, len: (elements - first).min(CHUNK_ELEMENTS) as usize })
    }

    /// Reads the chunk as it is stored. `T` is the tensor's own type, or `u8` for its bytes.
    pub fn read<T: Pod>(&self, chunk: Chunk) -> Result<Vec<T>, Error> {
        let width = self.dtype.bitsize() / 8;
        let mut values = vec![T::zeroed(); chunk.len * width / size_of::<T>()];
        let offset = self.start + chunk.first * width as u64;
        let read = self.source.read(bytemuck::cast_slice_mut(&mut values), offset);
        read.map_err(|problem| problem.at(&self.source.path))?;
        Ok(values)
    }

    /// Writes the tensor's stored bytes to `sink`.
    pub fn copy_to(&self, sink: TensorSink) -> Result<(), Error> {
        let copy =
            |chunk: Chunk| sink.write(chunk.first * self.element_bytes(), &self.read::<u8>(chunk)?);
        self.chunks().try_for_each(copy)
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
        match (&self.difference, &other.difference) {
            (Some(own), Some(other)) => return own.bytes.same_as(&other.bytes),
            (None, None) => {}
            _ => return Ok(false),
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
pub(crate) trait Accumulator: Element + Real {
    fn read_stored(tensor: &StoredTensor, chunk: Chunk) -> Result<Vec<Self>, Error>;

    /// Rounds values to those that `dtype` can hold.
    fn round_to(values: Vec<Self>, dtype: Dtype) -> Vec<Self>;

    /// Returns the bytes of the values as `dtype`.
    fn encode(values: &[Self], dtype: Dtype) -> Cow<'_, [u8]>;

    /// Reads a chunk, and adds the packed difference if the tensor has one.
    fn read(tensor: &StoredTensor, chunk: Chunk) -> Result<Vec<Self>, Error> {
        let mut values = Self::read_stored(tensor, chunk)?;
        if let Some(difference) = &tensor.difference {
            for (value, difference) in values.iter_mut().zip(difference.read(chunk)?) {
                *value = *value + difference.into();
            }
        }
        Ok(values)
    }
}

impl Accumulator for f32 {
    fn read_stored(tensor: &StoredTensor, chunk: Chunk) -> Result<Vec<Self>, Error> {
        match tensor.dtype {
            Dtype::F16 => Ok(tensor.read::<f16>(chunk)?.to_f32_vec()),
            Dtype::BF16 => Ok(tensor.read::<bf16>(chunk)?.to_f32_vec()),
            _ => tensor.read(chunk),
        }
    }

    fn round_to(values: Vec<Self>, dtype: Dtype) -> Vec<Self> {
        match dtype {
            Dtype::F16 => Vec::<f16>::from_f32_slice(&values).to_f32_vec(),
            Dtype::BF16 => Vec::<bf16>::from_f32_slice(&values).to_f32_vec(),
            _ => values,
        }
    }

    fn encode(values: &[Self], dtype: Dtype) -> Cow<'_, [u8]> {
        match dtype {
            Dtype::F16 => bytemuck::cast_slice(&Vec::<f16>::from_f32_slice(values)).to_vec().into(),
            Dtype::BF16 => {
                bytemuck::cast_slice(&Vec::<bf16>::from_f32_slice(values)).to_vec().into()
            }
            _ => bytemuck::cast_slice(values).into(),
        }
    }
}

impl Accumulator for f64 {
    fn read_stored(tensor: &StoredTensor, chunk: Chunk) -> Result<Vec<Self>, Error> {
        tensor.read(chunk)
    }

    fn round_to(values: Vec<Self>, _: Dtype) -> Vec<Self> {
        values
    }

    fn encode(values: &[Self], _: Dtype) -> Cow<'_, [u8]> {
        bytemuck::cast_slice(values).into()
    }
}
