//! Reads a user's file with a size limit, since the file may be of any size.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// Reads the whole file, or returns `None` if it has more than `limit` bytes.
pub fn read_with_limit(path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let file = File::open(path)?;
    if file.metadata()?.len() > limit {
        return Ok(None);
    }
    // A pipe has no size until it has been read, so the length is checked again.
    let mut bytes = Vec::new();
    let length = file.take(limit + 1).read_to_end(&mut bytes)? as u64;
    Ok((length <= limit).then_some(bytes))
}
