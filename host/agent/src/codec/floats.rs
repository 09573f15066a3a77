//! Does arithmetic on the bytes of float tensors, in the type that the host uses for each dtype.

use std::borrow::Cow;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use safetensors::Dtype;
use schedhost_codec::{Codec, Real};

/// Tensors are worked on in chunks, so that temporary values stay in the processor's cache.
pub const CHUNK_ELEMENTS: usize = Codec::CHUNK_ALIGNMENT;

/// The operations on one float dtype. All the slices of a call have the same number of elements.
pub trait Floats {
    fn chunk_bytes(&self) -> usize;

    /// See [`Real::add_change`].
    fn add_change(&self, sums: &mut [f32], new: &[u8], old: &[u8]) -> bool;

    /// See [`Real::apply`].
    fn apply(&self, values: &mut [u8], difference: &[f32]);

    /// See [`Real::rebase`].
    fn rebase(&self, old: &mut [u8], new: &[u8], base: &[u8]);

    /// Sets `values` to the mean of `left` and `right`.
    fn set_to_mean(&self, values: &mut [u8], left: &[u8], right: &[u8]);

    /// Returns whether `new` has a NaN, or an infinity that `old` lacks.
    fn has_become_non_finite(&self, new: &[u8], old: &[u8]) -> bool;
}

/// Returns the operations for a dtype, if that is a float that can be averaged.
pub fn of(dtype: Dtype) -> Option<&'static dyn Floats> {
    match dtype {
        Dtype::F16 => Some(&f16::ZERO),
        Dtype::BF16 => Some(&bf16::ZERO),
        Dtype::F32 => Some(&0_f32),
        Dtype::F64 => Some(&0_f64),
        _ => None,
    }
}

/// A type in which floats are stored.
trait Stored: Pod {
    const DTYPE: Dtype;
    type Computed: Real;

    fn widen(bytes: &[u8]) -> Cow<'_, [Self::Computed]>;

    fn modify(bytes: &mut [u8], change: impl FnOnce(&mut [Self::Computed]));
}

macro_rules! stored_as_computed {
    ($float:ty, $dtype:ident) => {
        impl Stored for $float {
            const DTYPE: Dtype = Dtype::$dtype;
            type Computed = Self;

            fn widen(bytes: &[u8]) -> Cow<'_, [Self]> {
                cast_slice(bytes).into()
            }

            fn modify(bytes: &mut [u8], change: impl FnOnce(&mut [Self])) {
                change(cast_slice_mut(bytes));
            }
        }
    };
}

macro_rules! stored_as_half {
    ($float:ty, $dtype:ident) => {
        impl Stored for $float {
            const DTYPE: Dtype = Dtype::$dtype;
            type Computed = f32;

            fn widen(bytes: &[u8]) -> Cow<'_, [f32]> {
                cast_slice::<_, Self>(bytes).to_f32_vec().into()
            }

            fn modify(bytes: &mut [u8], change: impl FnOnce(&mut [f32])) {
                let stored = cast_slice_mut::<_, Self>(bytes);
                let mut values = stored.to_f32_vec();
                change(&mut values);
                stored.convert_from_f32_slice(&values);
            }
        }
    };
}

stored_as_computed!(f32, F32);
stored_as_computed!(f64, F64);
stored_as_half!(f16, F16);
stored_as_half!(bf16, BF16);

impl<S: Stored> Floats for S {
    fn chunk_bytes(&self) -> usize {
        CHUNK_ELEMENTS * size_of::<S>()
    }

    fn add_change(&self, sums: &mut [f32], new: &[u8], old: &[u8]) -> bool {
        Real::add_change(sums, &S::widen(new), &S::widen(old))
    }

    fn apply(&self, values: &mut [u8], difference: &[f32]) {
        S::modify(values, |values| Real::apply(values, difference, S::DTYPE));
    }

    fn rebase(&self, old: &mut [u8], new: &[u8], base: &[u8]) {
        S::modify(old, |old| Real::rebase(old, &S::widen(new), &S::widen(base)));
    }

    fn set_to_mean(&self, values: &mut [u8], left: &[u8], right: &[u8]) {
        let half = S::Computed::from(0.5);
        S::modify(values, |values| {
            for ((value, &left), &right) in
                values.iter_mut().zip(&*S::widen(left)).zip(&*S::widen(right))
            {
                *value = left * half + right * half;
            }
        });
    }

    fn has_become_non_finite(&self, new: &[u8], old: &[u8]) -> bool {
        let new = S::widen(new);
        let is_bad = |(&new, &old)| new != old && !Real::are_finite(&[new]);
        !Real::are_finite(&new) && new.iter().zip(&*S::widen(old)).any(is_bad)
    }
}
