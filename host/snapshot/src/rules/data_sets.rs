//! Looks for keys in a data set, which is uploaded whole or not at all.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use super::{Excluded, Secrets};
use crate::{
    Listing,
    error::{Context, Error},
};

/// A data set is too large to read at each submission. Key files and config files are small, and
/// they rarely lie among the samples, so the search is limited by size and by count.
const MAX_FILE_BYTES: u64 = 64 << 10;
const MAX_FILES: usize = 1000;
const KEY_EXTENSIONS: [&str; 10] =
    ["asc", "der", "env", "gpg", "jks", "key", "p12", "pem", "pfx", "ppk"];

/// Finds a secret file in the data set at `source`, which a job sees at `link`. A file is skipped if
/// `is_allowed` accepts its path beneath `link`.
pub fn find_secret(
    secrets: &Secrets,
    link: &Path,
    source: &Path,
    listing: &Listing,
    is_allowed: impl Fn(&Path) -> bool,
) -> Result<Option<Excluded>, Error> {
    for name in likeliest_files(listing) {
        let path = beneath(link, name);
        if is_allowed(&path) {
            continue;
        }
        let file = beneath(source, name);
        let mut scan = secrets.scan(File::open(&file).cannot("read", &file)?);
        io::copy(&mut scan, &mut io::sink()).cannot("read", &file)?;
        if let Some(what) = scan.finish() {
            return Ok(Some(Excluded::secret(path, &what)));
        }
    }
    Ok(None)
}

/// Returns the small files, with those that are named like keys first and then the shallowest.
fn likeliest_files(listing: &Listing) -> Vec<&Path> {
    let is_named_like_key = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let extension = name.rsplit('.').next().unwrap_or_default();
        name.starts_with('.') || name.starts_with("id_") || KEY_EXTENSIONS.contains(&extension)
    };
    let small = listing.files().filter(|(_, size)| *size <= MAX_FILE_BYTES);
    let mut files: Vec<_> = small.map(|(path, _)| path).collect();
    files.sort_by_cached_key(|path| (!is_named_like_key(path), path.iter().count()));
    files.truncate(MAX_FILES);
    files
}

/// Joins `name` to `root`. A data set of one file lists that file under the empty name, for which
/// `Path::join` would add a trailing slash.
fn beneath(root: &Path, name: &Path) -> PathBuf {
    root.iter().chain(name).collect()
}
