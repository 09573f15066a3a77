//! Reading a file that a user names, which may be huge or endless.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// None if it has more than `limit` bytes.
pub fn read_up_to(path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    // A pipe or a device has no length to go by.
    let fits = file.metadata()?.len() <= limit
        && file.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit;
    Ok(fits.then_some(bytes))
}
