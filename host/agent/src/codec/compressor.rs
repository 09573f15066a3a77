//! Writes results as differences, and carries what the codec leaves out into the next result.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, Write},
};

use safetensors::Dtype;
use schedhost_codec::{Codec, DIFFERENCES_ENTRY, ENCODINGS_KEY, Encoding, Header, TensorLayout};

use super::{
    floats::{self, CHUNK_ELEMENTS, Floats},
    model::{Model, Tensor},
    stream::mismatch,
};

pub struct Compressor {
    pub codec: Codec,
    /// For each packed tensor, the changes that have been neither sent nor left in the weights.
    residuals: HashMap<String, Vec<f32>>,
    /// The starting values of one tensor. The memory is used again for the next.
    start: Tensor,
}

/// A result's differences from the job's model, as far as they have been packed.
#[derive(Default)]
pub struct Differences {
    letters: String,
    bytes: Vec<u8>,
    /// The frozen tensors that have just changed. They are not in the job's model yet.
    added: Model,
}

impl Compressor {
    pub fn new(codec: Codec) -> Self {
        Self { codec, residuals: HashMap::new(), start: Tensor::default() }
    }

    pub fn drop_residuals(&mut self) {
        self.residuals.clear();
    }

    /// Adds a tensor to `differences`. The tensors must come in their storage order.
    pub fn add(
        &mut self,
        differences: &mut Differences,
        tensor: &Tensor,
        global: &Model,
        buffers: &BTreeSet<String>,
    ) -> io::Result<()> {
        let name = &tensor.layout.name;
        let Some(base) = global.counterpart(&tensor.layout)? else {
            differences.added.tensors.insert(name.clone(), tensor.clone());
            return Ok(());
        };
        // A buffer is not rounded, since that could push a variance below zero.
        let floats = floats::of(tensor.layout.dtype).filter(|_| !buffers.contains(name));
        let output = &mut differences.bytes;
        let encoding = if floats.is_some_and(|floats| self.pack(floats, tensor, base, output)) {
            Encoding::Packed
        } else if tensor.bytes() == base.bytes() {
            Encoding::Unchanged
        } else {
            output.extend_from_slice(tensor.bytes());
            Encoding::Whole
        };
        differences.letters.push(encoding.letter());
        Ok(())
    }

    /// Appends the packed difference from `base` to `tensor`, unless that is not finite.
    fn pack(
        &mut self,
        floats: &dyn Floats,
        tensor: &Tensor,
        base: &Tensor,
        output: &mut Vec<u8>,
    ) -> bool {
        let TensorLayout { name, .. } = &tensor.layout;
        let new_residual = || vec![0.0; tensor.layout.elements()];
        let residual = self.residuals.entry(name.clone()).or_insert_with(new_residual);
        let start = output.len();
        let new = tensor.bytes().chunks(floats.chunk_bytes());
        let old = base.bytes().chunks(floats.chunk_bytes());
        for ((changes, new), old) in residual.chunks_mut(CHUNK_ELEMENTS).zip(new).zip(old) {
            if !floats.add_change(changes, new, old) {
                self.residuals.remove(name);
                output.truncate(start);
                return false;
            }
            self.codec.take(changes, output);
        }
        true
    }

    /// Returns the values from which the worker trains a tensor, if they are not those of the job's
    /// model. The codec may move some of the residual into them, from where the next result takes it.
    pub fn starting_values(&mut self, global: &Tensor) -> Option<&Tensor> {
        let share = self.codec.feedback().in_weights;
        let residual = self.residuals.get_mut(&global.layout.name).filter(|_| share > 0.0)?;
        let floats = floats::of(global.layout.dtype)?;
        self.start.reshape(global.layout.clone());
        let new = self.start.bytes_mut().chunks_mut(floats.chunk_bytes());
        let old = global.bytes().chunks(floats.chunk_bytes());
        let mut moved = Vec::new();
        for ((residual, new), old) in residual.chunks_mut(CHUNK_ELEMENTS).zip(new).zip(old) {
            schedhost_codec::scale(residual, share, &mut moved);
            new.copy_from_slice(old);
            floats.apply(new, &moved);
            floats.add_change(residual, old, new);
        }
        Some(&self.start)
    }
}

impl Differences {
    /// Begins another result, and keeps the memory.
    pub fn clear(&mut self) {
        self.letters.clear();
        self.bytes.clear();
        self.added = Model::default();
    }

    /// Writes the difference file. `ties` maps each alias to the name of its tensor.
    pub fn write(
        &self,
        global: &Model,
        mut ties: BTreeMap<String, String>,
        output: &mut impl Write,
    ) -> io::Result<()> {
        if self.letters.len() != global.tensors.len() {
            return Err(mismatch());
        }
        ties.retain(|_, name| self.added.tensors.contains_key(name));
        ties.insert(ENCODINGS_KEY.into(), self.letters.clone());
        let mut entries =
            Vec::from_iter(self.added.tensors.values().map(|it| (it.layout.clone(), it.bytes())));
        let shape = vec![self.bytes.len()];
        entries.push((
            TensorLayout { name: DIFFERENCES_ENTRY.into(), dtype: Dtype::U8, shape },
            &self.bytes,
        ));

        let header = Header::new(ties, entries.iter().map(|(layout, _)| layout.clone()).collect());
        entries.sort_by_key(|(layout, _)| header.offset(&layout.name));
        output.write_all(&header.encode())?;
        entries.iter().try_for_each(|(_, bytes)| output.write_all(bytes))
    }
}
