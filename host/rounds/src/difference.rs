//! Writes the update, which is the difference file from one round's weights to those of the next.
//!
//! See docs/contributing/worker-protocol.md. [`WeightsFile::as_result`] reads difference files.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use schedhost_codec::{Codec, DIFFERENCES_ENTRY, ENCODINGS_KEY, Encoding, Header, TensorLayout};

use crate::contribution::Contribution;
use crate::error::Error;
use crate::output::Output;
use crate::sink::TensorSink;
use crate::tensor::{Accumulator, Chunk};
use crate::weights_file::WeightsFile;

pub(crate) struct Update {
    codec: Codec,
    pub file: Output,
    /// How each tensor of the last model is sent, and where it starts among the differences.
    places: BTreeMap<String, (Encoding, u64)>,
    checksum_offset: u64,
}

impl Update {
    /// Starts the update from `last` to a model with the tensors of `layout`. Each tensor is sent
    /// back in the most exact encoding that any worker used for it, since the workers know what
    /// must not be rounded, such as a variance or a change from an infinity.
    pub fn open(
        codec: Codec,
        last: &WeightsFile,
        layout: &WeightsFile,
        results: &[&Contribution],
        path: &Path,
    ) -> Result<Self, Error> {
        let mut places = BTreeMap::new();
        let mut letters = String::new();
        let mut offset = 0;
        for (name, tensor) in last.in_storage_order() {
            let received = results.iter().map(|result| result.checkpoint.tensors[name].encoding);
            let encoding = received.fold(Encoding::Unchanged, Ord::max);
            places.insert(name.clone(), (encoding, offset));
            letters.push(encoding.letter());
            offset += tensor.bytes_as(encoding, codec);
        }

        let shape = vec![offset as usize + size_of::<u32>()];
        let mut entries =
            vec![TensorLayout { name: DIFFERENCES_ENTRY.into(), dtype: Dtype::U8, shape }];
        for (name, tensor) in layout.tensors.iter().filter(|(name, _)| !places.contains_key(*name))
        {
            let shape = tensor.shape.clone();
            entries.push(TensorLayout { name: name.clone(), dtype: tensor.dtype, shape });
        }
        let header = Header::new([(ENCODINGS_KEY.into(), letters)].into(), entries);
        let file = Output::with_header(path, header)?;
        Ok(Self { codec, file, places, checksum_offset: offset })
    }

    /// Returns where a tensor of the new model goes, unless it is unchanged.
    pub fn for_tensor(&self, name: &str) -> Option<UpdateSink<'_>> {
        let differences = self.file.tensor(DIFFERENCES_ENTRY);
        match self.places.get(name) {
            Some((Encoding::Unchanged, _)) => None,
            Some(&(Encoding::Packed, offset)) => {
                let sink = differences.after(offset);
                Some(UpdateSink::Packed(Packer { codec: self.codec, sink }))
            }
            Some(&(Encoding::Whole, offset)) => Some(UpdateSink::Whole(differences.after(offset))),
            None => Some(UpdateSink::Whole(self.file.tensor(name))),
        }
    }

    /// Completes the file with the checksum that a worker's weights must have after the update.
    pub fn finish(&self, checksum: u32) -> Result<(), Error> {
        self.file.tensor(DIFFERENCES_ENTRY).after(self.checksum_offset).write(0, &[checksum])
    }
}

pub(crate) enum UpdateSink<'a> {
    Packed(Packer<'a>),
    Whole(TensorSink<'a>),
}

/// A writer for the packed difference of one tensor.
pub(crate) struct Packer<'a> {
    pub codec: Codec,
    sink: TensorSink<'a>,
}

impl Packer<'_> {
    /// Writes the packed difference from `current` to `wanted`. Returns the values that a worker
    /// has after it applies that difference to a tensor of this dtype.
    pub fn write_difference<A: Accumulator>(
        &self,
        chunk: Chunk,
        mut current: Vec<A>,
        wanted: &[A],
        dtype: Dtype,
    ) -> Result<Vec<A>, Error> {
        let mut difference = A::limited_difference(wanted, &current);
        let mut packed = Vec::new();
        self.codec.pack(&difference, &mut packed);
        self.sink.write(self.codec.packed_bytes(chunk.first), &packed)?;
        self.codec.unpack(&packed, &mut difference);
        A::apply(&mut current, &difference, dtype);
        Ok(current)
    }
}
