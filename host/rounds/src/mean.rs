//! Computes the weighted mean of one chunk of a float tensor, using burn.

use burn::tensor::{Device, Tensor, TensorData};
use schedhost_codec::{Codec, Real};

use crate::error::{Error, MergeError, Problem};
use crate::tensor::{Accumulator, Chunk};
use crate::tensor_copies::TensorCopies;

/// Scaling by this is exact, and leaves room for the difference of any two finite values.
const HEADROOM: f64 = 0.25;
/// How far the workers that did not send an element are assumed to agree with those that did.
const AGREEMENT: f64 = 0.6;

/// Returns the mean of `chunk`. It is infinite only where a copy contains an accepted infinity.
///
/// `inspect` is called with each copy's index and values, so that they need not be read again.
pub(crate) fn mean<A: Accumulator>(
    copies: &TensorCopies,
    chunk: Chunk,
    mut inspect: impl FnMut(usize, &[A]),
) -> Result<Vec<A>, MergeError> {
    let mut mean = weighted_mean::<A>(copies, |index| {
        let values = A::read(copies.tensors[index], chunk)?;
        inspect(index, &values);
        Ok(to_tensor(values))
    })?;
    // Any NaN or infinity in a copy shows in the mean, so this one scan checks them all.
    if A::are_finite(&mean) {
        return Ok(mean);
    }

    let infinities = accepted_infinities::<A>(copies, chunk)?;
    let scaled = weighted_mean::<A>(copies, |index| {
        Ok(to_tensor(A::read(copies.tensors[index], chunk)?) * HEADROOM)
    })?;
    for ((value, infinity), scaled) in mean.iter_mut().zip(infinities).zip(scaled) {
        if !value.is_finite() {
            let unscaled = scaled / A::from_elem(HEADROOM);
            *value = infinity.unwrap_or(unscaled.max(A::min_value()).min(A::max_value()));
        }
    }
    Ok(mean)
}

/// Returns the mean of the packed differences in `chunk`, or `None` if some copy is not packed.
/// `changes` gets each copy's largest difference.
pub(crate) fn mean_difference(
    copies: &TensorCopies,
    chunk: Chunk,
    changes: &mut [f64],
) -> Result<Option<Vec<f32>>, MergeError> {
    let differences = copies.tensors.iter().map(|tensor| tensor.difference.as_deref());
    let Some(differences) = differences.collect::<Option<Vec<_>>>() else { return Ok(None) };
    let mut sum = None;
    let mut senders_share = None;
    for (index, (difference, &share)) in differences.iter().zip(&copies.shares).enumerate() {
        let values = difference.read(chunk)?;
        if !f32::are_finite(&values) {
            let has_nan = values.iter().any(|value| value.is_nan());
            let problem = if has_nan { Problem::NotANumber } else { Problem::Infinite };
            return Err(MergeError::Refused(vec![(index, copies.tensors[index].error(problem))]));
        }
        changes[index] = f32::largest_finite_magnitude(&values);
        if difference.codec == Codec::Sparse {
            let was_sent =
                values.iter().map(|&value| if value == 0.0 { 0.0 } else { share as f32 });
            senders_share = Some(add(senders_share, to_tensor(was_sent.collect())));
        }
        sum = Some(add(sum, to_tensor(values) * share));
    }
    Ok(sum.map(|sum| match senders_share {
        Some(share) => to_values(estimate_mean(sum, share)),
        None => to_values(sum),
    }))
}

/// Estimates the mean of all the workers' sparse differences, from the weighted `sum` of those that
/// were sent, and the `share` of the workers that sent each element.
///
/// Workers learn much the same, but each sends an element at its own time. The plain mean would
/// count the silent workers as zero, and training would crawl. So they are taken to have
/// [`AGREEMENT`] times the senders' mean. If all the workers sent an element, this is its mean.
fn estimate_mean(sum: Tensor<1>, share: Tensor<1>) -> Tensor<1> {
    // Where nobody sent anything, the sum is zero, and the floor avoids dividing that by zero.
    let share = share.clamp_min(f32::MIN_POSITIVE);
    sum * (share.recip() * AGREEMENT + (1.0 - AGREEMENT))
}

fn add(sum: Option<Tensor<1>>, term: Tensor<1>) -> Tensor<1> {
    match sum {
        Some(sum) => sum + term,
        None => term,
    }
}

pub(crate) fn to_values<A: Accumulator>(tensor: Tensor<1>) -> Vec<A> {
    tensor.into_data().try_into_vec().expect("arithmetic keeps the dtype")
}

pub(crate) fn to_tensor<A: Accumulator>(values: Vec<A>) -> Tensor<1> {
    let shape = [values.len()];
    Tensor::from_data(TensorData::new(values, shape), (&Device::flex(), A::dtype()))
}

/// Computes `a − Σ share·(a − x)`, where `a` is the heaviest copy.
///
/// Unlike `Σ share·x`, this returns exactly the same bits wherever all copies agree, even for -0.0.
fn weighted_mean<A: Accumulator>(
    copies: &TensorCopies,
    mut load: impl FnMut(usize) -> Result<Tensor<1>, Error>,
) -> Result<Vec<A>, Error> {
    let mut mean = load(copies.heaviest)?;
    let mut sum = None;
    for (index, &share) in copies.shares.iter().enumerate() {
        if index != copies.heaviest {
            let term = (mean.clone() - load(index)?) * share;
            sum = Some(add(sum, term));
        }
    }
    if let Some(sum) = sum {
        mean = mean - sum;
    }
    Ok(to_values(mean))
}

/// Returns the infinity, if any, that a copy has at each position. Refuses every copy with NaN, or
/// with an infinity that the base lacks or, if there is no base, that another copy lacks.
fn accepted_infinities<A: Accumulator>(
    copies: &TensorCopies,
    chunk: Chunk,
) -> Result<Vec<Option<A>>, MergeError> {
    let references = if copies.base.is_some() { copies.base.as_slice() } else { &copies.tensors };
    let mut allowed = A::read(references[0], chunk)?;
    for reference in &references[1..] {
        for (allowed, value) in allowed.iter_mut().zip(A::read(reference, chunk)?) {
            if *allowed != value {
                *allowed = A::zero();
            }
        }
    }

    let mut infinities = vec![None; chunk.len];
    let mut refused = Vec::new();
    for (index, tensor) in copies.tensors.iter().enumerate() {
        let values = A::read(tensor, chunk)?;
        for (position, value) in
            values.into_iter().enumerate().filter(|(_, value)| !value.is_finite())
        {
            if value != allowed[position] {
                let problem = if value.is_nan() { Problem::NotANumber } else { Problem::Infinite };
                refused.push((index, tensor.error(problem)));
                break;
            }
            infinities[position] = Some(value);
        }
    }
    if refused.is_empty() { Ok(infinities) } else { Err(MergeError::Refused(refused)) }
}
