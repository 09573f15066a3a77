//! Files that say how a model differs from one that their reader holds.
//!
//! They have an entry for each of the model's tensors: no bytes if it is unchanged, a packed
//! difference, or the tensor itself. See docs/worker-protocol.md.

use std::collections::BTreeMap;
use std::path::Path;

use half::bf16;
use safetensors::Dtype;

use crate::checkpoint::WeightsFile;
use crate::codec::Codec;
use crate::error::Error;
use crate::merge::Contribution;
use crate::output::{Layout, Output, Sink};
use crate::tensor::{Chunk, Encoding, Rule, StoredTensor, Wide};

const CHECKSUM: &str = "crc32";

impl WeightsFile {
    /// The model that this file of differences makes of `base`. It is worked out as it is read.
    ///
    /// An entry that is no difference of the right length is left for
    /// [`check_matches`](Self::check_matches) to judge.
    pub fn applied_to(&self, base: &WeightsFile, codec: Codec) -> Self {
        let mut model = self.clone();
        for (name, entry) in model.tensors.iter_mut().filter(|(_, it)| it.dtype == Dtype::U8) {
            let Some(held) = base.tensors.get(name) else { continue };
            if entry.elements == 0 {
                *entry = held.carried(Encoding::Unchanged);
            } else if held.rule == Rule::Mean && entry.elements == codec.packed_bytes(held.elements)
            {
                *entry = held.carried(Encoding::Packed(codec, Box::new(entry.clone())));
            }
        }
        model
    }

    /// Of all the tensors' bytes, in the order of their names.
    pub fn checksum(&self) -> Result<u32, Error> {
        let mut hasher = crc32fast::Hasher::new();
        for tensor in self.tensors.values() {
            for chunk in tensor.chunks() {
                hasher.update(&tensor.read::<u8>(chunk)?);
            }
        }
        Ok(hasher.finalize())
    }
}

/// The differences that take the workers from one round's weights to the next's.
pub(crate) struct Update<'a> {
    codec: Codec,
    file: Output<'a>,
    ways: BTreeMap<&'a str, Way>,
}

/// How a tensor travels, from the least exact way to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Unchanged,
    Packed,
    Whole,
}

impl<'a> Update<'a> {
    /// Each tensor goes back in the most exact way in which it came, since its worker knows what
    /// must not be rounded: a variance, or a change from an infinity.
    pub fn open(
        codec: Codec,
        model: &'a WeightsFile,
        results: &[&Contribution],
        path: &'a Path,
    ) -> Result<Self, Error> {
        let (mut ways, mut layout) = (BTreeMap::new(), Vec::new());
        for (name, tensor) in &model.tensors {
            let copies = results.iter().filter_map(|it| it.checkpoint.tensors.get(name));
            let came = copies.map(|copy| match copy.carriage {
                Encoding::Unchanged => Way::Unchanged,
                Encoding::Packed(..) => Way::Packed,
                Encoding::Whole => Way::Whole,
            });
            let way = came.fold(Way::Unchanged, Ord::max);
            let (dtype, shape) = match way {
                Way::Unchanged => (Dtype::U8, vec![0]),
                Way::Packed => (Dtype::U8, vec![codec.packed_bytes(tensor.elements) as usize]),
                Way::Whole => (tensor.dtype, tensor.shape.clone()),
            };
            ways.insert(name.as_str(), way);
            layout.push(Layout { name, dtype, shape });
        }
        Ok(Self { codec, file: Output::laid_out(path, &metadata(0), layout)?, ways })
    }

    /// For one tensor of the model, if it travels packed.
    pub fn packer<'b>(&'b self, held: &'b StoredTensor) -> Option<Packer<'b>> {
        let is_packed = self.ways[held.name.as_str()] == Way::Packed;
        is_packed.then(|| Packer { codec: self.codec, held, sink: self.file.tensor(&held.name) })
    }

    /// `weights` are the new ones, at which a worker is to arrive.
    pub fn commit(mut self, weights: &WeightsFile) -> Result<(), Error> {
        for (name, _) in self.ways.iter().filter(|(_, way)| **way == Way::Whole) {
            self.file.tensor(name).copy(weights.tensor(name)?)?;
        }
        self.file.revise(metadata(weights.checksum()?))?;
        self.file.commit()
    }
}

fn metadata(checksum: u32) -> BTreeMap<String, String> {
    [(CHECKSUM.to_owned(), format!("{checksum:08x}"))].into()
}

pub(crate) struct Packer<'a> {
    codec: Codec,
    held: &'a StoredTensor,
    sink: Sink<'a>,
}

impl Packer<'_> {
    /// Records the way to `wanted`, and gives the values at which that arrives.
    pub fn approach<W: Wide>(&mut self, chunk: Chunk, wanted: &[W]) -> Result<Vec<W>, Error> {
        let mut held = W::read(self.held, chunk)?;
        let (farthest, largest) = (bf16::MAX.to_f32(), W::from_elem(self.held.largest()));
        let difference = |(&wanted, &held): (&W, &W)| {
            // An infinity, as in a mask, stays as it is.
            let difference = if held.is_finite() { (wanted - held).narrowed() } else { 0.0 };
            difference.clamp(-farthest, farthest)
        };
        let packed = self.codec.pack(&Vec::from_iter(wanted.iter().zip(&held).map(difference)));
        self.sink.write(&packed)?;
        for (held, difference) in held.iter_mut().zip(self.codec.unpack(&packed)) {
            // A worker that overflows here finds the checksum wrong, and asks for the weights.
            if held.is_finite() {
                *held = num_traits::clamp(*held + difference.into(), -largest, largest);
            }
        }
        Ok(held)
    }
}
