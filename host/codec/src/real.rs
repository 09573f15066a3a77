//! Computes and applies differences between runs of weights.

use bytemuck::Pod;
use half::{bf16, f16};
use num_traits::Float;
use safetensors::Dtype;

use crate::{Codec, simd::vectorized};

/// Returns the largest finite value of a float dtype.
pub fn largest_finite(dtype: Dtype) -> f64 {
    match dtype {
        Dtype::F16 => f16::MAX.to_f64(),
        Dtype::BF16 => bf16::MAX.to_f64(),
        Dtype::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

/// Replaces `products` with the values times `factor`.
pub fn scale(values: &[f32], factor: f32, products: &mut Vec<f32>) {
    products.clear();
    products.extend(values.iter().map(|value| value * factor));
}

/// A type in which weights are computed: `f64` for F64 tensors, and `f32` for the other floats.
///
/// An infinity, as in a mask, has not changed if it is the same on both sides, and no difference
/// moves it.
pub trait Real: Float + Pod + From<f32> {
    /// Adds `new - old` to `sums`. Returns whether all the sums can be packed, which a NaN or a
    /// changed infinity rules out.
    fn add_change(sums: &mut [f32], new: &[Self], old: &[Self]) -> bool;

    /// Returns `wanted - current`, limited to what can be packed.
    fn limited_difference(wanted: &[Self], current: &[Self]) -> Vec<f32>;

    /// Adds `difference` to the values of a tensor of this dtype, whose range they do not leave.
    fn apply(values: &mut [Self], difference: &[f32], dtype: Dtype);

    /// Adds what rounding has held back to the finite values, which do not pass `largest`.
    fn add_residual(values: &mut [Self], residuals: &[Self], largest: Self);

    /// Subtracts `sent` from the finite values and scales them, and sets the others to zero.
    fn subtract_finite(values: &mut [Self], sent: &[Self], scale: f32);

    /// Replaces each of `old` with `base + (new - old)`.
    fn rebase(old: &mut [Self], new: &[Self], base: &[Self]);

    /// Returns the largest finite difference between corresponding elements. A difference that
    /// overflows, or that comes from an infinity or NaN, is ignored.
    fn largest_difference(left: &[Self], right: &[Self]) -> f64;

    fn largest_finite_magnitude(values: &[Self]) -> f64;

    fn are_finite(values: &[Self]) -> bool;
}

/// The methods are not generic, so that they are compiled with this crate's optimisations.
macro_rules! implement_real {
    ($float:ty, $bits:ty) => {
        impl Real for $float {
            fn add_change(sums: &mut [f32], new: &[Self], old: &[Self]) -> bool {
                let rows = sums.iter_mut().zip(new).zip(old);
                vectorized!(rows.fold(true, |can_be_packed, ((sum, &new), &old)| {
                    *sum += change(new, old) as f32;
                    can_be_packed & (sum.abs() <= Codec::MAX_VALUE)
                }))
            }

            fn limited_difference(wanted: &[Self], current: &[Self]) -> Vec<f32> {
                let mut differences = vec![0.0; wanted.len()];
                let rows = differences.iter_mut().zip(wanted).zip(current);
                vectorized!(for ((difference, wanted), current) in rows {
                    let exact = if current.is_finite() { (wanted - current) as f32 } else { 0.0 };
                    *difference = exact.clamp(-Codec::MAX_VALUE, Codec::MAX_VALUE);
                });
                differences
            }

            fn apply(values: &mut [Self], difference: &[f32], dtype: Dtype) {
                let largest = largest_finite(dtype) as Self;
                vectorized!(for (value, &difference) in values.iter_mut().zip(difference) {
                    let sum = num_traits::clamp(*value + Self::from(difference), -largest, largest);
                    *value = if value.is_finite() { sum } else { *value };
                });
            }

            fn add_residual(values: &mut [Self], residuals: &[Self], largest: Self) {
                vectorized!(for (value, &residual) in values.iter_mut().zip(residuals) {
                    // Adding zero would lose the sign of -0.0.
                    let sum = if residual == 0.0 { *value } else { *value + residual };
                    let sum = num_traits::clamp(sum, -largest, largest);
                    *value = if value.is_finite() { sum } else { *value };
                });
            }

            fn subtract_finite(values: &mut [Self], sent: &[Self], scale: f32) {
                let scale = Self::from(scale);
                vectorized!(for (value, &sent) in values.iter_mut().zip(sent) {
                    let rest = (*value - sent) * scale;
                    *value = if value.is_finite() { rest } else { 0.0 };
                });
            }

            fn rebase(old: &mut [Self], new: &[Self], base: &[Self]) {
                vectorized!(for ((old, &new), base) in old.iter_mut().zip(new).zip(base) {
                    *old = base + change(new, *old);
                });
            }

            fn largest_difference(left: &[Self], right: &[Self]) -> f64 {
                let differences = left.iter().zip(right).map(|(left, right)| left - right);
                implement_real!(@largest differences, $bits)
            }

            fn largest_finite_magnitude(values: &[Self]) -> f64 {
                implement_real!(@largest values.iter().copied(), $bits)
            }

            fn are_finite(values: &[Self]) -> bool {
                vectorized!(values.iter().fold(true, |all, value| all & value.is_finite()))
            }
        }
    };
    // Magnitudes sort like their bits, and a maximum of integers is vectorised.
    (@largest $values:expr, $bits:ty) => {{
        // This offset makes an infinity or a NaN wrap around to a negative number.
        let offset = <$bits>::MAX - Self::MAX.to_bits().cast_signed();
        let key = move |value: Self| value.abs().to_bits().cast_signed().wrapping_add(offset);
        let largest = vectorized!($values.map(key).fold(offset, <$bits>::max));
        Self::from_bits((largest - offset).cast_unsigned()).into()
    }};
}

implement_real!(f32, i32);
implement_real!(f64, i64);

#[inline(always)]
fn change<F: Float>(new: F, old: F) -> F {
    if new == old { F::zero() } else { new - old }
}
