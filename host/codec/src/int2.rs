//! Packs a block in two bits for each value: its sign, and which of two magnitudes it has.
//!
//! The block starts with the low and the high magnitude, as BF16. Each is the mean of the values
//! that it stands for, so the error is always smaller than the block itself, and error feedback
//! cannot run away. Then come the codes. The first quarter of the values takes the lowest two bits
//! of every byte, the second quarter the next two, and so on, so that no loop has to shuffle.

use crate::{brain_float, simd::sum};

pub const BLOCK_ELEMENTS: usize = 2048;
const MAGNITUDES_BYTES: usize = 2 * brain_float::BYTES;
const CODES_PER_BYTE: usize = 4;
const HIGH_BIT: u32 = 1;
const SIGN_BIT: u32 = 2;

pub fn packed_bytes(elements: usize) -> usize {
    MAGNITUDES_BYTES + elements.div_ceil(CODES_PER_BYTE)
}

#[inline(always)]
pub fn pack(values: &[f32], packed: &mut [u8]) {
    let (magnitudes, codes) = packed.split_at_mut(MAGNITUDES_BYTES);
    // The root mean square is close to the best threshold, for normal values and for heavier tails.
    let threshold = (sum(values, |value| value * value) / values.len() as f32).sqrt();
    let is_high = |value: f32| value.abs() > threshold;
    let low = mean_magnitude(values, |value| !is_high(value));
    let high = mean_magnitude(values, is_high);
    magnitudes.copy_from_slice([low, high].map(brain_float::encode).as_flattened());

    codes.fill(0);
    for (index, quarter) in values.chunks(codes.len().max(1)).enumerate() {
        for (byte, &value) in codes.iter_mut().zip(quarter) {
            let sign = value.to_bits() >> 30 & SIGN_BIT;
            *byte |= ((sign | u32::from(is_high(value))) << (2 * index)) as u8;
        }
    }
}

#[inline(always)]
fn mean_magnitude(values: &[f32], is_counted: impl Fn(f32) -> bool) -> f32 {
    let count: u32 = values.iter().map(|&value| u32::from(is_counted(value))).sum();
    // Each term is divided first, so that the sum cannot overflow.
    let share = (count.max(1) as f32).recip();
    sum(values, |value| if is_counted(value) { value.abs() * share } else { 0.0 })
}

#[inline(always)]
pub fn unpack(packed: &[u8], values: &mut [f32]) {
    let (magnitudes, codes) = packed.split_at(MAGNITUDES_BYTES);
    let &[low, high] = magnitudes.as_chunks().0 else { return };
    let [low, high] = [low, high].map(|bytes| brain_float::decode(bytes).to_bits());
    for (index, quarter) in values.chunks_mut(codes.len().max(1)).enumerate() {
        for (value, &byte) in quarter.iter_mut().zip(codes) {
            let code = u32::from(byte) >> (2 * index);
            let magnitude = if code & HIGH_BIT == 0 { low } else { high };
            *value = f32::from_bits(magnitude ^ (code & SIGN_BIT) << 30);
        }
    }
}
