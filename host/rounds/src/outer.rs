//! DiLoCo's outer step: the change in the mean is taken for a gradient, and followed with Nesterov
//! momentum.

use std::collections::BTreeSet;
use std::path::Path;

use burn::tensor::{Device, Tensor, TensorData};

use crate::checkpoint::WeightsFile;
use crate::error::Error;
use crate::output::Sink;
use crate::sidecar::Sidecar;
use crate::tensor::{Chunk, Rule, StoredTensor, Wide};

/// As PyTorch's `SGD(lr, momentum, nesterov=True)`.
#[derive(Debug, Clone, PartialEq)]
pub struct Nesterov {
    pub rate: f64,
    pub momentum: f64,
    /// These get the plain mean, since momentum could push a variance below zero.
    pub buffers: BTreeSet<String>,
}

pub(crate) struct Momenta<'a> {
    rule: &'a Nesterov,
    pub files: Sidecar<'a>,
}

impl<'a> Momenta<'a> {
    pub fn open(
        rule: &'a Nesterov,
        model: &'a WeightsFile,
        last: &Path,
        next: &'a Path,
    ) -> Result<Self, Error> {
        Ok(Self { rule, files: Sidecar::open(model, last, next, |it| is_stepped(rule, it))? })
    }

    /// For one tensor of the model, unless it gets the plain mean.
    pub fn of<'b>(&'b self, base: &'b StoredTensor) -> Result<Option<Momentum<'b>>, Error> {
        let files = is_stepped(self.rule, base).then(|| self.files.of(base));
        Ok(files.transpose()?.map(|(last, next)| Momentum { rule: self.rule, base, last, next }))
    }
}

pub(crate) struct Momentum<'a> {
    rule: &'a Nesterov,
    base: &'a StoredTensor,
    last: Option<&'a StoredTensor>,
    next: Sink<'a>,
}

impl Momentum<'_> {
    /// Gives the chunk's new weights, and records its new momentum.
    pub fn step<W: Wide>(&mut self, chunk: Chunk, mean: Vec<W>) -> Result<Vec<W>, Error> {
        let tensor = |values: Vec<W>| -> Tensor<1> {
            Tensor::from_data(TensorData::new(values, [chunk.len]), (&Device::flex(), W::dtype()))
        };
        let values = |tensor: Tensor<1>| -> Vec<W> {
            tensor.into_data().try_into_vec().expect("arithmetic keeps the dtype")
        };
        let base = tensor(W::read(self.base, chunk)?);
        let gradient = base.clone() - tensor(mean.clone());
        let momentum = match self.last {
            Some(last) => tensor(W::read(last, chunk)?) * self.rule.momentum + gradient.clone(),
            None => gradient.clone(),
        };
        let step = (gradient + momentum.clone() * self.rule.momentum) * self.rule.rate;
        let (mut weights, mut momentum) = (values(base - step), values(momentum));

        // An infinity, as in a mask, has no gradient; and a step must not make one.
        let largest = W::from_elem(self.base.largest());
        for ((weight, momentum), mean) in weights.iter_mut().zip(&mut momentum).zip(mean) {
            if !weight.is_finite() || weight.abs() > largest {
                (*weight, *momentum) = (mean, W::zero());
            }
        }
        self.next.write(&momentum)?;
        Ok(weights)
    }
}

fn is_stepped(rule: &Nesterov, tensor: &StoredTensor) -> bool {
    tensor.rule == Rule::Mean && !rule.buffers.contains(&tensor.name)
}
