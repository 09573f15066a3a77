//! Writes difference files, which say how a model differs from one that the reader has.
//!
//! Such a file has an entry for each of the model's tensors: no bytes if the tensor is unchanged, a
//! packed difference, or the tensor itself. See docs/contributing/worker-protocol.md.
//! [`WeightsFile::applied_to`] reads them.

use std::collections::BTreeMap;
use std::path::Path;

use half::bf16;
use safetensors::Dtype;

use crate::codec::Codec;
use crate::contribution::Contribution;
use crate::error::Error;
use crate::output::{Output, TensorLayout};
use crate::sink::TensorSink;
use crate::tensor::{Accumulator, Chunk, Encoding, StoredTensor};
use crate::weights_file::WeightsFile;

const CHECKSUM_KEY: &str = "crc32";

/// The difference file that takes the workers from one round's weights to those of the next.
pub(crate) struct Update<'a> {
    codec: Codec,
    file: Output<'a>,
    encodings: BTreeMap<&'a str, UpdateEncoding>,
}

/// How a tensor is sent to the workers, ordered from the least exact encoding to the most exact.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum UpdateEncoding {
    Unchanged,
    Packed,
    Whole,
}

impl<'a> Update<'a> {
    /// Starts the update file. Each tensor is sent back in the most exact encoding that any worker
    /// used for it, since the workers know what must not be rounded, such as a variance or a change
    /// from an infinity.
    pub fn open(
        codec: Codec,
        model: &'a WeightsFile,
        results: &[&Contribution],
        path: &'a Path,
    ) -> Result<Self, Error> {
        let mut encodings = BTreeMap::new();
        let mut layout = Vec::new();
        for (name, tensor) in &model.tensors {
            let copies = results.iter().filter_map(|result| result.checkpoint.tensors.get(name));
            let received = copies.map(|copy| match copy.encoding {
                Encoding::Unchanged => UpdateEncoding::Unchanged,
                Encoding::Packed(..) => UpdateEncoding::Packed,
                Encoding::Whole => UpdateEncoding::Whole,
            });
            let encoding = received.fold(UpdateEncoding::Unchanged, Ord::max);
            let (dtype, shape) = match encoding {
                UpdateEncoding::Unchanged => (Dtype::U8, vec![0]),
                UpdateEncoding::Packed => {
                    (Dtype::U8, vec![codec.packed_bytes(tensor.elements) as usize])
                }
                UpdateEncoding::Whole => (tensor.dtype, tensor.shape.clone()),
            };
            encodings.insert(name.as_str(), encoding);
            layout.push(TensorLayout { name, dtype, shape });
        }
        Ok(Self { codec, file: Output::with_layout(path, &metadata(0), layout)?, encodings })
    }

    /// Returns the packer for one tensor of the model, if that tensor is sent packed.
    pub fn packer<'b>(&'b self, base: &'b StoredTensor) -> Option<Packer<'b>> {
        let is_packed = self.encodings[base.name.as_str()] == UpdateEncoding::Packed;
        is_packed.then(|| Packer { codec: self.codec, base, sink: self.file.tensor(&base.name) })
    }

    /// Completes the file with the whole tensors and the checksum of the new `weights`, which a
    /// worker must have after it applies the update.
    pub fn commit(mut self, weights: &WeightsFile) -> Result<(), Error> {
        for (name, _) in
            self.encodings.iter().filter(|(_, encoding)| **encoding == UpdateEncoding::Whole)
        {
            weights.tensor(name)?.copy_to(self.file.tensor(name))?;
        }
        self.file.replace_metadata(metadata(weights.checksum()?))?;
        self.file.commit()
    }
}

fn metadata(checksum: u32) -> BTreeMap<String, String> {
    [(CHECKSUM_KEY.to_owned(), format!("{checksum:08x}"))].into()
}

/// A writer for the packed difference of one tensor.
pub(crate) struct Packer<'a> {
    codec: Codec,
    base: &'a StoredTensor,
    sink: TensorSink<'a>,
}

impl Packer<'_> {
    /// Writes the packed difference from the base values to `wanted`. Returns the values that a
    /// worker has after it applies that difference.
    pub fn write_difference<A: Accumulator>(
        &mut self,
        chunk: Chunk,
        wanted: &[A],
    ) -> Result<Vec<A>, Error> {
        let mut current = A::read(self.base, chunk)?;
        let max_difference = bf16::MAX.to_f32();
        let largest = A::from_elem(self.base.max_value());
        let difference = |(&wanted, &current): (&A, &A)| {
            // An infinity, as in a mask, stays as it is.
            let difference = if current.is_finite() { (wanted - current).into_f32() } else { 0.0 };
            difference.clamp(-max_difference, max_difference)
        };
        let packed = self.codec.pack(&Vec::from_iter(wanted.iter().zip(&current).map(difference)));
        self.sink.write(&packed)?;
        for (current, difference) in current.iter_mut().zip(self.codec.unpack(&packed)) {
            // A worker that overflows here finds the checksum wrong, and asks for the weights.
            if current.is_finite() {
                *current = num_traits::clamp(*current + difference.into(), -largest, largest);
            }
        }
        Ok(current)
    }
}
