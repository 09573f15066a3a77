//! Gathers the inputs' copies of one tensor, and chooses among copies that cannot be averaged.

use std::cmp::Reverse;

use crate::contribution::Contribution;
use crate::error::{Error, MergeError, Problem};
use crate::tensor::StoredTensor;

/// The inputs' copies of one tensor.
pub(crate) struct TensorCopies<'a> {
    pub tensors: Vec<&'a StoredTensor>,
    /// The inputs' weights, scaled to sum to one.
    pub shares: Vec<f64>,
    /// The index of the largest share.
    pub heaviest: usize,
    /// The tensor as it was before the round.
    pub base: Option<&'a StoredTensor>,
}

impl<'a> TensorCopies<'a> {
    /// Gathers the tensor `name`, which every one of `inputs` must have.
    pub fn new(name: &str, inputs: &[&'a Contribution], base: Option<&'a StoredTensor>) -> Self {
        let tensors = inputs.iter().map(|input| &input.checkpoint.tensors[name]).collect();
        let (shares, heaviest) = shares(inputs);
        Self { tensors, shares, heaviest, base }
    }

    /// Returns the highest counter among the inputs whose weight is above zero.
    pub fn maximum(&self) -> Result<&'a StoredTensor, Error> {
        let mut highest = (i128::MIN, self.tensors[self.heaviest]);
        for (&tensor, &share) in self.tensors.iter().zip(&self.shares) {
            let count = tensor.read_counter()?;
            if share > 0.0 && count > highest.0 {
                highest = (count, tensor);
            }
        }
        Ok(highest.1)
    }

    /// Returns the value that all copies have. If they differ, this refuses all copies but those with
    /// the most common value. A tie goes to the value of the base, and then to the earliest copy.
    pub fn agreed_value(&self) -> Result<&'a StoredTensor, MergeError> {
        let tensors = &self.tensors;
        let mut groups: Vec<Vec<usize>> = Vec::new();
        'copies: for (index, tensor) in tensors.iter().enumerate() {
            for group in &mut groups {
                if tensor.same_as(tensors[group[0]])? {
                    group.push(index);
                    continue 'copies;
                }
            }
            groups.push(vec![index]);
        }
        if groups.len() == 1 {
            return Ok(tensors[0]);
        }

        let mut ranking = Vec::new();
        for group in groups {
            let unchanged = self.base.map_or(Ok(false), |base| base.same_as(tensors[group[0]]))?;
            ranking.push((Reverse(group.len()), !unchanged, group));
        }
        ranking.sort();
        let (_, _, winners) = &ranking[0];
        let losers = (0..tensors.len()).filter(|index| !winners.contains(index));
        Err(MergeError::Refused(
            losers.map(|index| (index, tensors[index].error(Problem::Disagrees))).collect(),
        ))
    }
}

/// Returns the inputs' weights scaled to sum to one, and the index of the largest.
fn shares(inputs: &[&Contribution]) -> (Vec<f64>, usize) {
    let weight = |index: usize| inputs[index].weight;
    let heaviest = (0..inputs.len()).fold(0, |a, b| if weight(b) > weight(a) { b } else { a });
    // Dividing by the largest first keeps the total finite.
    let relative = inputs.iter().map(|input| input.weight / weight(heaviest));
    let total: f64 = relative.clone().sum();
    (relative.map(|weight| weight / total).collect(), heaviest)
}
