//! Implements DiLoCo's outer step, which treats the change in the mean as a gradient and follows it
//! with Nesterov momentum.

use std::collections::BTreeSet;
use std::path::Path;

use schedhost_codec::largest_finite;

use crate::error::Error;
use crate::mean::{to_tensor, to_values};
use crate::sidecar::Sidecar;
use crate::sink::TensorSink;
use crate::tensor::{Accumulator, Chunk, MergeRule, StoredTensor};
use crate::weights_file::WeightsFile;

/// The settings of the outer step, which matches PyTorch's `SGD(lr, momentum, nesterov=True)`.
#[derive(Debug, Clone, PartialEq)]
pub struct Nesterov {
    pub rate: f64,
    pub momentum: f64,
    /// These tensors get the plain mean, since momentum could push a variance below zero.
    pub buffers: BTreeSet<String>,
}

/// The momentum of all the model's tensors, as read from the last round and written for the next.
pub(crate) struct Momenta<'a> {
    settings: &'a Nesterov,
    pub files: Sidecar,
}

impl<'a> Momenta<'a> {
    pub fn open(
        settings: &'a Nesterov,
        model: &WeightsFile,
        last: &Path,
        next: &Path,
    ) -> Result<Self, Error> {
        Ok(Self {
            settings,
            files: Sidecar::open(model, last, next, |tensor| is_stepped(settings, tensor))?,
        })
    }

    /// Returns the momentum of one tensor, or `None` if that tensor gets the plain mean.
    pub fn for_tensor<'b>(&'b self, base: &'b StoredTensor) -> Result<Option<Momentum<'b>>, Error> {
        let files = is_stepped(self.settings, base).then(|| self.files.for_tensor(base));
        Ok(files.transpose()?.map(|(last, next)| Momentum {
            settings: self.settings,
            base,
            last,
            next,
        }))
    }
}

pub(crate) struct Momentum<'a> {
    settings: &'a Nesterov,
    base: &'a StoredTensor,
    last: Option<&'a StoredTensor>,
    next: TensorSink<'a>,
}

impl Momentum<'_> {
    /// Returns the chunk's new weights, and writes its new momentum.
    pub fn step<A: Accumulator>(
        &self,
        chunk: Chunk,
        before: &[A],
        mean: Vec<A>,
    ) -> Result<Vec<A>, Error> {
        let base = to_tensor(before.to_vec());
        let gradient = base.clone() - to_tensor(mean.clone());
        let momentum = match self.last {
            Some(last) => {
                to_tensor(A::read(last, chunk)?) * self.settings.momentum + gradient.clone()
            }
            None => gradient.clone(),
        };
        let step = (gradient + momentum.clone() * self.settings.momentum) * self.settings.rate;
        let mut weights = to_values::<A>(base - step);
        let mut momentum = to_values::<A>(momentum);

        // An infinity, as in a mask, has no gradient, and a step must not overflow into one. Such
        // elements get the plain mean.
        let largest = A::from_elem(largest_finite(self.base.dtype));
        for ((weight, momentum), mean) in weights.iter_mut().zip(&mut momentum).zip(mean) {
            if !weight.is_finite() || weight.abs() > largest {
                *weight = mean;
                *momentum = A::zero();
            }
        }
        self.next.write(chunk.first, &momentum)?;
        Ok(weights)
    }
}

fn is_stepped(settings: &Nesterov, tensor: &StoredTensor) -> bool {
    tensor.rule == MergeRule::Mean && !settings.buffers.contains(&tensor.name)
}
