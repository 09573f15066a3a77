//! Converts between F32 and BF16, which is its upper half.

pub const BYTES: usize = 2;

/// Rounds to the nearest value, with ties to even. `value` must not be NaN.
#[inline(always)]
pub fn encode(value: f32) -> [u8; BYTES] {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
    (rounded as u16).to_le_bytes()
}

#[inline(always)]
pub fn decode(bytes: [u8; BYTES]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

#[inline(always)]
pub fn pack(values: &[f32], packed: &mut [u8]) {
    for (bytes, &value) in packed.as_chunks_mut().0.iter_mut().zip(values) {
        *bytes = encode(value);
    }
}

#[inline(always)]
pub fn unpack(packed: &[u8], values: &mut [f32]) {
    for (value, &bytes) in values.iter_mut().zip(packed.as_chunks().0) {
        *value = decode(bytes);
    }
}
