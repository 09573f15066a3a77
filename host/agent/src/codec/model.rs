//! Holds a copy of a model's tensors in memory.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
};

use safetensors::Dtype;
use schedhost_codec::{Header, TensorLayout, storage_order};

use super::stream::{TensorReader, mismatch};

#[derive(Clone)]
pub struct Tensor {
    pub layout: TensorLayout,
    /// The bytes are kept in words, so that they are aligned for every dtype.
    words: Vec<u64>,
}

impl Default for Tensor {
    fn default() -> Self {
        let layout = TensorLayout { name: String::new(), dtype: Dtype::U8, shape: vec![0] };
        Self { layout, words: Vec::new() }
    }
}

impl Tensor {
    /// Replaces this tensor with the reader's next one, and keeps the memory.
    pub fn read(
        &mut self,
        layout: TensorLayout,
        input: &mut TensorReader<impl Read>,
    ) -> io::Result<()> {
        self.reshape(layout);
        input.read(self.bytes_mut())
    }

    /// Makes room for another tensor, whose bytes the caller must fill in.
    pub fn reshape(&mut self, layout: TensorLayout) {
        let words = layout.bytes().div_ceil(size_of::<u64>());
        if words > self.words.len() {
            self.words = vec![0; words];
        }
        self.layout = layout;
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.layout.bytes()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.layout.bytes()]
    }
}

#[derive(Default)]
pub struct Model {
    pub tensors: BTreeMap<String, Tensor>,
}

impl Model {
    /// Replaces the tensors with those of `input`, and keeps the memory of those that remain.
    pub fn read(&mut self, input: &mut TensorReader<impl Read>) -> io::Result<()> {
        let mut old = std::mem::take(&mut self.tensors);
        while let Some(layout) = input.next_tensor() {
            let (name, mut tensor) = old
                .remove_entry(&layout.name)
                .unwrap_or_else(|| (layout.name.clone(), Tensor::default()));
            tensor.read(layout, input)?;
            self.tensors.insert(name, tensor);
        }
        Ok(())
    }

    /// Returns this model's version of a tensor. It is an error if that has another dtype or shape.
    pub fn counterpart(&self, layout: &TensorLayout) -> io::Result<Option<&Tensor>> {
        match self.tensors.get(&layout.name) {
            Some(tensor) if tensor.layout != *layout => Err(mismatch()),
            found => Ok(found),
        }
    }

    pub fn in_storage_order(&self) -> Vec<&Tensor> {
        let mut tensors = Vec::from_iter(self.tensors.values());
        tensors.sort_by_key(|tensor| storage_order(&tensor.layout.name, tensor.layout.dtype));
        tensors
    }

    pub fn header(&self, metadata: BTreeMap<String, String>) -> Header {
        Header::new(metadata, self.tensors.values().map(|tensor| tensor.layout.clone()).collect())
    }

    pub fn write(
        &self,
        metadata: BTreeMap<String, String>,
        output: &mut impl Write,
    ) -> io::Result<()> {
        output.write_all(&self.header(metadata).encode())?;
        self.in_storage_order().iter().try_for_each(|tensor| output.write_all(tensor.bytes()))
    }
}
