//! Computes the weighted mean of one chunk of a float tensor, using burn.

use burn::tensor::{Device, Tensor, TensorData};

use crate::error::{Error, MergeError, Problem};
use crate::tensor::{Accumulator, Chunk};
use crate::tensor_copies::TensorCopies;

/// Scaling by this is exact, and leaves room for the difference of any two finite values.
const HEADROOM: f64 = 0.25;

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
    // The scan has no early exit, so that the compiler can vectorise it.
    if mean.iter().fold(true, |finite, value| finite & value.is_finite()) {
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

fn to_tensor<A: Accumulator>(values: Vec<A>) -> Tensor<1> {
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
            sum = Some(match sum {
                Some(sum) => sum + term,
                None => term,
            });
        }
    }
    if let Some(sum) = sum {
        mean = mean - sum;
    }
    Ok(mean.into_data().try_into_vec().expect("arithmetic keeps the dtype"))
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
