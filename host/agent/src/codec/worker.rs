//! Keeps a worker's copies of the model between requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Write},
    path::Path,
};

use safetensors::Dtype;
use schedhost_codec::Codec;
use serde::{Deserialize, Serialize};

use super::{
    compressor::{Compressor, Differences},
    floats,
    model::{Model, Tensor},
    stream::{self, TensorReader, mismatch, overwrite},
    update,
};

/// The first line that the worker sends.
#[derive(Deserialize)]
pub struct Settings {
    codec: Option<Codec>,
    /// The tensors that training changes without gradients.
    buffers: BTreeSet<String>,
}

/// How a worker's tensors differ from those at the start of its round.
#[derive(Default, Serialize)]
pub struct Comparison {
    changed: Vec<String>,
    /// The tensors that have gained a NaN or an infinity.
    non_finite: Vec<String>,
}

pub struct Worker {
    buffers: BTreeSet<String>,
    compressor: Option<Compressor>,
    /// The job's model, as last received.
    global: Model,
    /// With overlap, the weights from which the worker went on: its last result, or the last merge.
    kept: Option<Model>,
    /// The checksum of each tensor that the worker was given with other values than the job's.
    start_checksums: BTreeMap<String, u32>,
    /// The tensor and the result that are being handled. Their memory is used again for the next,
    /// because fresh pages would take longer than the arithmetic.
    current: Tensor,
    differences: Differences,
}

impl Worker {
    pub fn new(Settings { codec, buffers }: Settings) -> Self {
        Self {
            buffers,
            compressor: codec.map(Compressor::new),
            global: Model::default(),
            kept: None,
            start_checksums: BTreeMap::new(),
            current: Tensor::default(),
            differences: Differences::default(),
        }
    }

    pub fn read_weights(&mut self, mut weights: TensorReader<impl Read>) -> io::Result<()> {
        self.global.read(&mut weights)
    }

    /// Returns whether the update led to the host's model.
    pub fn read_update(&mut self, path: &Path) -> bool {
        let Some(compressor) = &self.compressor else { return false };
        stream::open(path)
            .and_then(|file| update::apply(&mut self.global, compressor.codec, file))
            .is_ok()
    }

    pub fn drop_residuals(&mut self) {
        self.compressor.iter_mut().for_each(Compressor::drop_residuals);
    }

    pub fn write_weights(&mut self, is_final: bool, output: &mut impl Write) -> io::Result<()> {
        self.kept = None;
        self.start_checksums.clear();
        output.write_all(&self.global.header(BTreeMap::new()).encode())?;
        for global in self.global.in_storage_order() {
            let compressor = self.compressor.as_mut().filter(|_| !is_final);
            let start = compressor.and_then(|compressor| compressor.starting_values(global));
            if let Some(start) = start {
                self.start_checksums
                    .insert(start.layout.name.clone(), crc32fast::hash(start.bytes()));
            }
            output.write_all(start.unwrap_or(global).bytes())?;
        }
        Ok(())
    }

    pub fn write_result(
        &mut self,
        mut local: TensorReader<impl Read>,
        path: &Path,
        keep: bool,
    ) -> io::Result<()> {
        let ties = std::mem::take(&mut local.metadata);
        // The copy is taken first, because the worker goes on training as soon as it has been read.
        let kept = if keep { Some(self.kept.get_or_insert_default()) } else { None };
        let kept = kept.map(|kept| kept.read(&mut local).map(|()| &*kept)).transpose()?;
        let Some(compressor) = &mut self.compressor else {
            return overwrite(path, |file| kept.ok_or_else(mismatch)?.write(ties, file));
        };
        let differences = &mut self.differences;
        differences.clear();
        for tensor in kept.iter().flat_map(|kept| kept.in_storage_order()) {
            compressor.add(differences, tensor, &self.global, &self.buffers)?;
        }
        while let Some(layout) = local.next_tensor() {
            self.current.read(layout, &mut local)?;
            compressor.add(differences, &self.current, &self.global, &self.buffers)?;
        }
        overwrite(path, |file| differences.write(&self.global, ties, file))
    }

    pub fn merge(
        &mut self,
        mut local: TensorReader<impl Read>,
        output: &mut impl Write,
    ) -> io::Result<()> {
        let kept = self.kept.as_mut().ok_or_else(mismatch)?;
        let mut sent = std::mem::take(&mut kept.tensors);
        while let Some(layout) = local.next_tensor() {
            self.current.read(layout, &mut local)?;
            let Some(global) = self.global.counterpart(&self.current.layout)? else { continue };
            let name = &global.layout.name;
            let Some(mut tensor) = sent.remove(name) else { continue };
            let start = self.compressor.as_mut().and_then(|it| it.starting_values(global));
            merge_tensor(
                &mut tensor,
                &self.current,
                start.unwrap_or(global),
                self.buffers.contains(name),
            );
            kept.tensors.insert(name.clone(), tensor);
        }
        // Any other tensor was frozen here, and another worker has changed it.
        for (name, global) in &self.global.tensors {
            kept.tensors.entry(name.clone()).or_insert_with(|| global.clone());
        }
        kept.write(BTreeMap::new(), output)
    }

    /// `start_file` has the weights from which the round began, if this process has never had them.
    pub fn compare(
        &mut self,
        mut local: TensorReader<impl Read>,
        start_file: &Path,
    ) -> io::Result<Comparison> {
        let mut from_file = Model::default();
        let start = match &self.kept {
            Some(kept) => kept,
            None if self.compressor.is_some() => &self.global,
            None => from_file.read(&mut stream::open(start_file)?).map(|()| &from_file)?,
        };
        let mut comparison = Comparison::default();
        while let Some(layout) = local.next_tensor() {
            self.current.read(layout, &mut local)?;
            let Tensor { layout, .. } = &self.current;
            let Some(old) = start.counterpart(layout)?.map(Tensor::bytes) else { continue };
            let new = self.current.bytes();
            let has_changed = match self.start_checksums.get(&layout.name) {
                Some(&checksum) if self.kept.is_none() => checksum != crc32fast::hash(new),
                _ => new != old,
            };
            if has_changed {
                comparison.changed.push(layout.name.clone());
            }
            if let Some(floats) = floats::of(layout.dtype) {
                let mut chunks =
                    new.chunks(floats.chunk_bytes()).zip(old.chunks(floats.chunk_bytes()));
                if chunks.any(|(new, old)| floats.has_become_non_finite(new, old)) {
                    comparison.non_finite.push(layout.name.clone());
                }
            }
        }
        Ok(comparison)
    }
}

/// Sets `sent` to `average`, plus the change from its old values to `local`.
fn merge_tensor(sent: &mut Tensor, local: &Tensor, average: &Tensor, is_buffer: bool) {
    let dtype = local.layout.dtype;
    let is_counter = local.layout.elements() == 1 && dtype != Dtype::BOOL;
    let (sent, local, average) = (sent.bytes_mut(), local.bytes(), average.bytes());
    if let Some(floats) = floats::of(dtype) {
        let size = floats.chunk_bytes();
        for ((sent, local), average) in
            sent.chunks_mut(size).zip(local.chunks(size)).zip(average.chunks(size))
        {
            if is_buffer {
                // Adding a change to a running variance could push it below zero.
                floats.set_to_mean(sent, local, average);
            } else {
                floats.rebase(sent, local, average);
            }
        }
    } else if is_counter {
        // Wrapping arithmetic gives the right bytes for every width, signed or not.
        let value =
            |bytes: &[u8]| bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
        let sum = value(average).wrapping_add(value(local)).wrapping_sub(value(sent));
        sent.copy_from_slice(&sum.to_le_bytes()[..local.len()]);
    } else {
        let newer = if sent == average { local } else { average };
        sent.copy_from_slice(newer);
    }
}
