//! Packs only the largest values of a block, in two bits each, with their positions.
//!
//! The positions are in Elias-Fano form, which takes six bits for each and has a fixed size. The
//! block is cut into buckets of 16 positions, and is stored in three parts:
//!
//! 1. A string of bits. The value with index `i`, in bucket `b`, sets bit `b + i`.
//! 2. Each value's position within its bucket, in four bits.
//! 3. The values, as an [`int2`] block.
//!
//! Zeros are never kept, so the parts may have unused room at their ends.

use crate::int2;

pub const BLOCK_ELEMENTS: usize = 4096;
const BUCKET_ELEMENTS: usize = 16;
const MAX_KEPT: usize = BLOCK_ELEMENTS / BUCKET_ELEMENTS;
/// A small tensor, such as a bias, matters more than its size suggests, and costs little.
const MIN_KEPT: usize = 64;
/// A block of up to this size is an [`int2`] block, which is no larger than its sparse form.
const MAX_DENSE_ELEMENTS: usize = 256;

/// The sizes of a block's parts.
struct Layout {
    kept: usize,
    bucket_bytes: usize,
    offset_bytes: usize,
}

impl Layout {
    fn of(elements: usize) -> Option<Self> {
        let buckets = elements.div_ceil(BUCKET_ELEMENTS);
        let kept = buckets.max(MIN_KEPT);
        let bucket_bytes = (buckets + kept).div_ceil(8);
        let layout = Self { kept, bucket_bytes, offset_bytes: kept.div_ceil(2) };
        (elements > MAX_DENSE_ELEMENTS).then_some(layout)
    }
}

pub fn packed_bytes(elements: usize) -> usize {
    match Layout::of(elements) {
        Some(layout) => layout.bucket_bytes + layout.offset_bytes + int2::packed_bytes(layout.kept),
        None => int2::packed_bytes(elements),
    }
}

#[inline(always)]
pub fn pack(values: &[f32], packed: &mut [u8]) {
    let Some(layout) = Layout::of(values.len()) else { return int2::pack(values, packed) };
    packed.fill(0);
    let (buckets, rest) = packed.split_at_mut(layout.bucket_bytes);
    let (offsets, levels) = rest.split_at_mut(layout.offset_bytes);

    let mut kept = [0.0; MAX_KEPT];
    let mut count = 0;
    for_each_largest(
        values,
        layout.kept,
        #[inline(always)]
        |position| {
            let bit = position / BUCKET_ELEMENTS + count;
            buckets[bit / 8] |= 1 << (bit % 8);
            offsets[count / 2] |= ((position % BUCKET_ELEMENTS) as u8) << (count % 2 * 4);
            kept[count] = values[position];
            count += 1;
        },
    );
    int2::pack(&kept[..count], &mut levels[..int2::packed_bytes(count)]);
}

/// Visits, in order, the positions of up to `count` values with the largest magnitudes.
///
/// Magnitudes are compared by their top 15 bits, of which a register holds many. Among equal ones
/// the first win, and error feedback gives the others their turn in a later round.
#[inline(always)]
fn for_each_largest(values: &[f32], count: usize, mut visit: impl FnMut(usize)) {
    let mut keys = [0_i16; BLOCK_ELEMENTS];
    for (key, value) in keys.iter_mut().zip(values) {
        *key = (value.abs().to_bits() >> 16) as i16;
    }
    let keys = &keys[..values.len().next_multiple_of(u64::BITS as usize)];

    // A binary search finds the largest threshold that `count` keys reach.
    let mut threshold = 0;
    for bit in (0..15).rev() {
        let candidate = threshold | 1 << bit;
        if count_above(keys, candidate - 1) >= count {
            threshold = candidate;
        }
    }
    let mut room_for_ties = count - count_above(keys, threshold);
    let least = threshold.max(1);

    for (row, row_keys) in keys.as_chunks::<{ u64::BITS as usize }>().0.iter().enumerate() {
        let mut candidates = bit_mask(row_keys.map(|key| u8::from(key >= least)));
        while candidates != 0 {
            let column = candidates.trailing_zeros() as usize;
            candidates &= candidates - 1;
            let is_tie = row_keys[column] == threshold;
            if !is_tie || room_for_ties > 0 {
                room_for_ties -= usize::from(is_tie);
                visit(row * row_keys.len() + column);
            }
        }
    }
}

#[inline(always)]
fn count_above(keys: &[i16], threshold: i16) -> usize {
    keys.iter().map(|&key| u16::from(key > threshold)).sum::<u16>().into()
}

/// Turns bytes that are 0 or 1 into one bit each.
#[inline(always)]
fn bit_mask(flags: [u8; 64]) -> u64 {
    // The product with this number has the lowest bit of each byte in its top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let words: [u64; 8] = bytemuck::cast(flags);
    u64::from_le_bytes(words.map(|word| (word.wrapping_mul(GATHER) >> 56) as u8))
}

/// The bytes may come from a stranger's machine, so surplus bits and positions are ignored.
#[inline(always)]
pub fn unpack(packed: &[u8], values: &mut [f32]) {
    let Some(layout) = Layout::of(values.len()) else { return int2::unpack(packed, values) };
    let (buckets, rest) = packed.split_at(layout.bucket_bytes);
    let (offsets, levels) = rest.split_at(layout.offset_bytes);
    let count = buckets.iter().map(|byte| byte.count_ones() as usize).sum::<usize>();
    let mut kept = [0.0; MAX_KEPT];
    let kept = &mut kept[..count.min(layout.kept)];
    int2::unpack(&levels[..int2::packed_bytes(kept.len())], kept);

    values.fill(0.0);
    let mut index = 0;
    for (word_index, bytes) in buckets.chunks(size_of::<u64>()).enumerate() {
        let mut word = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        while word != 0 && index < kept.len() {
            let bit = word_index * u64::BITS as usize + word.trailing_zeros() as usize;
            word &= word - 1;
            let offset = usize::from(offsets[index / 2] >> (index % 2 * 4)) % BUCKET_ELEMENTS;
            if let Some(value) = values.get_mut((bit - index) * BUCKET_ELEMENTS + offset) {
                *value = kept[index];
            }
            index += 1;
        }
    }
}
