//! Provides the helpers that build, write and read back test models.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use schedhost_rounds::{Contribution, Error, WeightsFile};
use tempfile::TempDir;

pub const FLOATS: [Dtype; 4] = [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64];
pub const INF: f64 = f64::INFINITY;

/// Returns a float type's largest value and its epsilon.
pub fn limits(dtype: Dtype) -> (f64, f64) {
    match dtype {
        Dtype::F16 => (f16::MAX.into(), f16::EPSILON.into()),
        Dtype::BF16 => (bf16::MAX.into(), bf16::EPSILON.into()),
        Dtype::F32 => (f32::MAX.into(), f32::EPSILON.into()),
        _ => (f64::MAX, f64::EPSILON),
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Array {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub fn floats(dtype: Dtype, values: &[f64]) -> Array {
    let encode = |&value: &f64| match dtype {
        Dtype::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f32(value as f32).to_le_bytes().to_vec(),
        Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    Array { dtype, shape: vec![values.len()], bytes: values.iter().flat_map(encode).collect() }
}

pub fn f32s(values: &[f64]) -> Array {
    floats(Dtype::F32, values)
}

pub fn integers(dtype: Dtype, values: &[i128]) -> Array {
    let encode = |value: &i128| value.to_le_bytes().into_iter().take(dtype.bitsize() / 8);
    Array { dtype, shape: vec![values.len()], bytes: values.iter().flat_map(encode).collect() }
}

impl Array {
    pub fn with_shape(self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), ..self }
    }

    pub fn values(&self) -> Vec<f64> {
        let decode = |bytes: &[u8]| match self.dtype {
            Dtype::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
            Dtype::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
            Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
            _ => f64::from_le_bytes(bytes.try_into().unwrap()),
        };
        self.bytes.chunks(self.dtype.bitsize() / 8).map(decode).collect()
    }
}

/// The contents of a safetensors file.
#[derive(Debug, Clone, PartialEq)]
pub struct Contents {
    pub tensors: BTreeMap<String, Array>,
    pub metadata: BTreeMap<String, String>,
}

pub fn model<const N: usize>(tensors: [(&str, Array); N]) -> Contents {
    let tensors = tensors.map(|(name, array)| (name.to_owned(), array)).into();
    Contents { tensors, metadata: BTreeMap::new() }
}

/// Builds a model whose only tensor is `w`.
pub fn single_tensor(array: Array) -> Contents {
    model([("w", array)])
}

impl Contents {
    pub fn with_metadata(mut self, key: &str, value: &str) -> Self {
        self.metadata.insert(key.to_owned(), value.to_owned());
        self
    }

    pub fn serialize(&self) -> Vec<u8> {
        let views = self.tensors.iter().map(|(name, array)| {
            (name, TensorView::new(array.dtype, array.shape.clone(), &array.bytes).unwrap())
        });
        safetensors::serialize(views, Some(self.metadata.clone().into_iter().collect())).unwrap()
    }

    /// Reads a file, and checks that every tensor is aligned within it.
    pub fn load(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        let tensors = tensors.into_iter().map(|(name, view)| {
            let dtype = view.dtype();
            let shape = view.shape().to_vec();
            let offset = view.data().as_ptr().addr() - bytes.as_ptr().addr();
            assert_eq!(offset % (dtype.bitsize() / 8), 0, "{name} is misaligned");
            (name, Array { dtype, shape, bytes: view.data().to_vec() })
        });
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Self { tensors: tensors.collect(), metadata }
    }
}

/// A temporary folder whose files are called `file0`, `file1` and so on.
pub struct TempFolder {
    root: TempDir,
    files: Cell<usize>,
}

impl TempFolder {
    pub fn new() -> Self {
        Self { root: TempDir::new().unwrap(), files: Cell::new(0) }
    }

    pub fn path(&self) -> &Path {
        self.root.path()
    }

    pub fn count(&self) -> usize {
        fs::read_dir(self.path()).unwrap().count()
    }

    pub fn new_path(&self) -> PathBuf {
        let number = self.files.get();
        self.files.set(number + 1);
        self.path().join(format!("file{number}"))
    }

    pub fn write(&self, bytes: &[u8]) -> PathBuf {
        let path = self.new_path();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub fn weights_file(&self, contents: &Contents) -> WeightsFile {
        WeightsFile::open(&self.write(&contents.serialize())).unwrap()
    }

    pub fn contributions(&self, inputs: &[(Contents, f64)]) -> Vec<Contribution> {
        let open = |(contents, weight): &(Contents, f64)| Contribution {
            checkpoint: self.weights_file(contents),
            weight: *weight,
        };
        inputs.iter().map(open).collect()
    }
}

/// Runs `average`, and checks that it leaves no new file apart from the output of a success.
pub fn weighted_average(inputs: &[(Contents, f64)]) -> Result<Contents, Error> {
    let folder = TempFolder::new();
    let contributions = folder.contributions(inputs);
    let output = folder.new_path();
    let outcome = schedhost_rounds::average(&contributions, &output);
    assert_eq!(folder.count(), inputs.len() + usize::from(outcome.is_ok()));
    outcome.map(|()| Contents::load(&output))
}

pub fn even_average<const N: usize>(inputs: [Contents; N]) -> Result<Contents, Error> {
    weighted_average(&inputs.map(|contents| (contents, 1.0)))
}

#[track_caller]
pub fn assert_contains(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "{text:?} lacks {expected:?}");
}
