//! Reads and validates the header of a safetensors file.
//!
//! The file consists of the header's length in eight bytes, the JSON header, and the data.

use safetensors::tensor::Metadata;
use schedhost_codec::LENGTH_BYTES;

use crate::error::Problem;
use crate::source::SourceFile;

/// This limit is enough for about 250,000 tensors.
const MAX_HEADER_MIB: u64 = 32;
/// JSON items are limited too, because a parsed item takes many times its size in the file. A
/// tensor has about nine items.
const MAX_ITEMS: usize = 2_500_000;
/// The next three limits are far above any real model. They bound what a hostile file can cost.
const MAX_METADATA_KEYS: usize = 250_000;
const MAX_NAME_BYTES: usize = 1024;
const MAX_DIMENSIONS: usize = 64;

/// Reads the header of a file, and returns it with the offset of the data.
pub(crate) fn read(file: &SourceFile) -> Result<(Metadata, u64), Problem> {
    let size = file.size;
    // The prefix is the header's length, and the header's first byte, which should be `{`.
    let mut prefix = [0; LENGTH_BYTES + 1];
    if size < prefix.len() as u64 {
        return Err(Problem::NotSafetensors);
    }
    file.read(&mut prefix, 0)?;
    let [length @ .., _] = prefix;
    let length = u64::from_le_bytes(length);
    let data_start = length.saturating_add(LENGTH_BYTES as u64);

    let too_large = length > MAX_HEADER_MIB << 20;
    if too_large || data_start > size {
        // A safetensors length can start with a pickle's magic bytes, so `{` is looked for first.
        return Err(match prefix {
            [.., b'{'] if too_large => {
                Problem::HeaderTooLarge { bytes: length, limit_mib: MAX_HEADER_MIB }
            }
            [.., b'{'] => Problem::Truncated { found: size, needed: data_start },
            // torch.save writes a zip file, or in older versions a pickle of protocol 2 to 5.
            [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => Problem::Pickle,
            _ => Problem::NotSafetensors,
        });
    }

    let mut json = vec![0; length as usize];
    file.read(&mut json, LENGTH_BYTES as u64)?;
    let header = parse(&json).map_err(Problem::Header)?;

    let needed = data_start.saturating_add(header.data_len() as u64);
    match size.checked_sub(needed) {
        Some(extra @ 1..) if !file.is_growing() => Err(Problem::TrailingBytes(extra)),
        Some(_) => Ok((header, data_start)),
        None => Err(Problem::Truncated { found: size, needed }),
    }
}

fn parse(json: &[u8]) -> Result<Metadata, String> {
    // Each item follows a separator, so counting those can refuse a header before it is parsed.
    let separators = json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{'));
    if separators.count() > MAX_ITEMS {
        return Err(format!("it has over {MAX_ITEMS} items"));
    }
    // Parsing also checks that the tensors are contiguous and as long as their shapes say.
    let header: Metadata = serde_json::from_slice(json).map_err(|error| {
        // The error may quote the untrusted file, so it is shortened and sanitized.
        let sanitize = |c: char| if c.is_ascii_graphic() { c } else { ' ' };
        error.to_string().chars().take(300).map(sanitize).collect::<String>()
    })?;
    let tensors = header.tensors();
    if tensors.keys().any(|name| name.len() > MAX_NAME_BYTES) {
        Err(format!("a tensor's name is over {MAX_NAME_BYTES} bytes long"))
    } else if tensors.values().any(|tensor| tensor.shape.len() > MAX_DIMENSIONS) {
        Err(format!("a tensor has over {MAX_DIMENSIONS} dimensions"))
    } else if header.metadata().as_ref().is_some_and(|keys| keys.len() > MAX_METADATA_KEYS) {
        Err(format!("its metadata has over {MAX_METADATA_KEYS} keys"))
    } else {
        Ok(header)
    }
}
