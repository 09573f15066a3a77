//! The weighted mean of one chunk of a float tensor, through burn.

use burn::tensor::{Device, Tensor, TensorData};

use crate::error::{Error, Problem};
use crate::merge::{Copies, Stop};
use crate::tensor::{Chunk, Wide};

/// Scaling by this is exact, and leaves room for the difference of any two finite values.
const HEADROOM: f64 = 0.25;

/// The mean of `chunk`, which is infinite only where a copy holds an accepted infinity.
///
/// `inspect` is shown each copy's values with its index, so that they need not be read again.
pub(crate) fn mean<W: Wide>(
    copies: &Copies,
    chunk: Chunk,
    mut inspect: impl FnMut(usize, &[W]),
) -> Result<Vec<W>, Stop> {
    let mut mean = weighted::<W>(copies, |index| {
        let values = W::read(copies.tensors[index], chunk)?;
        inspect(index, &values);
        Ok(to_tensor(values))
    })?;
    // Any NaN or infinity in a copy shows in the mean, so this one scan checks them all.
    // It has no early exit, so that it is vectorised.
    if mean.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Ok(mean);
    }

    let infinities = accepted_infinities::<W>(copies, chunk)?;
    let scaled = weighted::<W>(copies, |index| {
        Ok(to_tensor(W::read(copies.tensors[index], chunk)?) * HEADROOM)
    })?;
    for ((value, infinity), scaled) in mean.iter_mut().zip(infinities).zip(scaled) {
        if !value.is_finite() {
            let unscaled = scaled / W::from_elem(HEADROOM);
            *value = infinity.unwrap_or(unscaled.max(W::min_value()).min(W::max_value()));
        }
    }
    Ok(mean)
}

fn to_tensor<W: Wide>(values: Vec<W>) -> Tensor<1> {
    let shape = [values.len()];
    Tensor::from_data(TensorData::new(values, shape), (&Device::flex(), W::dtype()))
}

/// Computes `a − Σ share·(a − x)`, where `a` is the heaviest copy.
///
/// Unlike `Σ share·x`, this returns the very bits on which all copies agree, even -0.0.
fn weighted<W: Wide>(
    copies: &Copies,
    mut load: impl FnMut(usize) -> Result<Tensor<1>, Error>,
) -> Result<Vec<W>, Error> {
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

/// The infinity, if any, that a copy holds at each place. Refuses every copy with NaN, or with an
/// infinity that the base lacks or, where there is no base, that another copy lacks.
fn accepted_infinities<W: Wide>(copies: &Copies, chunk: Chunk) -> Result<Vec<Option<W>>, Stop> {
    let witnesses = if copies.base.is_some() { copies.base.as_slice() } else { &copies.tensors };
    let mut allowed = W::read(witnesses[0], chunk)?;
    for witness in &witnesses[1..] {
        for (allowed, value) in allowed.iter_mut().zip(W::read(witness, chunk)?) {
            if *allowed != value {
                *allowed = W::zero();
            }
        }
    }

    let mut infinities = vec![None; chunk.len];
    let mut refused = Vec::new();
    for (index, tensor) in copies.tensors.iter().enumerate() {
        let values = W::read(tensor, chunk)?;
        for (place, value) in values.into_iter().enumerate().filter(|(_, it)| !it.is_finite()) {
            if value != allowed[place] {
                let problem = if value.is_nan() { Problem::NotANumber } else { Problem::Infinite };
                refused.push((index, tensor.error(problem)));
                break;
            }
            infinities[place] = Some(value);
        }
    }
    if refused.is_empty() { Ok(infinities) } else { Err(Stop::Refused(refused)) }
}
