//! Lays out a safetensors file, and encodes its header.

use std::{cmp::Reverse, collections::BTreeMap};

use safetensors::Dtype;
use serde::Serialize;

/// A file starts with the length of its header, in this many bytes.
pub const LENGTH_BYTES: usize = size_of::<u64>();

/// Returns the key by which a file's tensors are sorted. With the widest elements first, every
/// tensor is aligned and none needs padding.
pub fn storage_order(name: &str, dtype: Dtype) -> impl Ord + use<'_> {
    (Reverse(dtype.bitsize()), name)
}

/// The name, dtype and shape of a tensor that a file has space for.
#[derive(Clone, PartialEq)]
pub struct TensorLayout {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl TensorLayout {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * (self.dtype.bitsize() / 8)
    }
}

/// A safetensors header. The library's own type is not used, because it would write the metadata in
/// a random order.
#[derive(Serialize)]
pub struct Header {
    #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    entries: BTreeMap<String, Entry>,
    #[serde(skip)]
    data_bytes: u64,
}

#[derive(Serialize)]
struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

impl Header {
    pub fn new(metadata: BTreeMap<String, String>, mut layout: Vec<TensorLayout>) -> Self {
        layout
            .sort_by(|a, b| storage_order(&a.name, a.dtype).cmp(&storage_order(&b.name, b.dtype)));
        let mut end = 0;
        let mut entries = BTreeMap::new();
        for tensor in layout {
            let start = end;
            end += tensor.bytes() as u64;
            let TensorLayout { name, dtype, shape } = tensor;
            entries.insert(name, Entry { dtype, shape, data_offsets: (start, end) });
        }
        Self { metadata, entries, data_bytes: end }
    }

    /// Returns the bytes with which the file starts. The tensors follow them.
    pub fn encode(&self) -> Vec<u8> {
        let mut json = serde_json::to_vec(self).expect("a header has only strings and numbers");
        json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
        [&(json.len() as u64).to_le_bytes()[..], &json].concat()
    }

    pub fn data_bytes(&self) -> u64 {
        self.data_bytes
    }

    /// Returns where a tensor of the layout starts, counted from the end of the header.
    pub fn offset(&self, name: &str) -> u64 {
        self.entries[name].data_offsets.0
    }
}
