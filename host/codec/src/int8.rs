//! Packs a block as an F32 scale, followed by its values as signed multiples of that scale.

pub const BLOCK_ELEMENTS: usize = 1024;
const SCALE_BYTES: usize = size_of::<f32>();
const MAX_LEVEL: f32 = i8::MAX as f32;
/// Adding this to a small float leaves the nearest integer in the low bits of the sum.
const ROUNDING_OFFSET: f32 = 1.5 * (1 << 23) as f32;

pub fn packed_bytes(elements: usize) -> usize {
    SCALE_BYTES + elements
}

#[inline(always)]
pub fn pack(values: &[f32], packed: &mut [u8]) {
    // Magnitudes sort like their bits, and a maximum of integers is vectorised.
    let largest = values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max);
    let scale = f32::from_bits(largest) / MAX_LEVEL;
    // A scale too small to have an inverse gives levels of zero.
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    let (scale_bytes, levels) = packed.split_at_mut(SCALE_BYTES);
    scale_bytes.copy_from_slice(&scale.to_le_bytes());
    for (level, value) in levels.iter_mut().zip(values) {
        *level = (value * inverse + ROUNDING_OFFSET).to_bits() as u8;
    }
}

#[inline(always)]
pub fn unpack(packed: &[u8], values: &mut [f32]) {
    let Some((&scale, levels)) = packed.split_first_chunk() else { return };
    let scale = f32::from_le_bytes(scale);
    for (value, level) in values.iter_mut().zip(levels) {
        *value = f32::from(level.cast_signed()) * scale;
    }
}
