//! Reading a user's file, which may be of any size.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// All of its bytes, or `None` if there are more than `limit`.
pub fn read_within(path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    // A pipe has no size until it has been read.
    let fits = file.metadata()?.len() <= limit
        && file.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit;
    Ok(fits.then_some(bytes))
}
