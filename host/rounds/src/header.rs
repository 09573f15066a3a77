//! A safetensors file is the length of a JSON header in eight bytes, that header, and the data.

use std::fs::File;
use std::os::unix::fs::FileExt;

use safetensors::tensor::Metadata;

use crate::error::Problem;

/// Room for about 250,000 tensors.
pub(crate) const MAX_HEADER_MIB: u64 = 32;
pub(crate) const LENGTH_BYTES: usize = size_of::<u64>();

/// Reads the header of a file of `size` bytes, and returns it with the offset of the data.
pub(crate) fn read(file: &File, size: u64) -> Result<(Metadata, u64), Problem> {
    let mut opening = [0; LENGTH_BYTES + 1];
    if size < opening.len() as u64 {
        return Err(Problem::NotSafetensors);
    }
    file.read_exact_at(&mut opening, 0).map_err(Problem::Read)?;
    let [length @ .., _] = opening;
    let length = u64::from_le_bytes(length);
    let data_start = length.saturating_add(LENGTH_BYTES as u64);

    let too_large = length > MAX_HEADER_MIB << 20;
    if too_large || data_start > size {
        // A real length can begin like a pickle, so the header's brace comes first.
        return Err(match opening {
            [.., b'{'] if too_large => Problem::HeaderTooLarge(length),
            [.., b'{'] => Problem::Truncated { found: size, needed: data_start },
            [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => Problem::Pickle,
            _ => Problem::NotSafetensors,
        });
    }

    let mut json = vec![0; length as usize];
    file.read_exact_at(&mut json, LENGTH_BYTES as u64).map_err(Problem::Read)?;
    // Parsing also checks that the tensors are contiguous and as long as their shapes say.
    let header: Metadata = serde_json::from_slice(&json).map_err(Problem::Header)?;

    let needed = data_start.saturating_add(header.data_len() as u64);
    match size.checked_sub(needed) {
        Some(0) => Ok((header, data_start)),
        Some(extra) => Err(Problem::TrailingBytes(extra)),
        None => Err(Problem::Truncated { found: size, needed }),
    }
}
