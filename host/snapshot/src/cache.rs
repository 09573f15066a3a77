//! Remembers what the last capture of a project read, so that the next reads only changed files.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::Metadata,
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use crate::entry::Blob;

/// The coarsest timestamp resolution of any file system, which is that of FAT.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(2);

/// The metadata that shows whether a file has changed.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Stamp {
    size: u64,
    inode: u64,
    mtime: (i64, i64),
    ctime: (i64, i64),
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        Self {
            size: metadata.len(),
            inode: metadata.ino(),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// The state of one file at the time of a capture.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct CachedFile {
    /// This is `None` if the file changed so recently that another edit could leave the same stamp.
    stamp: Option<Stamp>,
    blob: Blob,
    /// The modification time that the file is given on machines.
    pub mtime: u64,
    /// Whether the scan identified by [`Cache::scan`] found no secret in the file.
    pub is_clean: bool,
}

impl CachedFile {
    /// Records a file whose `metadata` was taken after `started` and before `blob` was read.
    pub fn new(metadata: &Metadata, blob: Blob, last: Option<&Self>, started: SystemTime) -> Self {
        let ctime = seconds(metadata.ctime());
        let stable_before = started
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .saturating_sub(TIMESTAMP_RESOLUTION);
        let local_mtime = seconds(metadata.mtime());
        // Every edit must advance the mtime on machines, or `make` and Python's bytecode cache miss
        // it. The local mtime does not advance for two edits in one second, or when an old copy is
        // moved back.
        let mtime = match last {
            Some(last) if local_mtime <= last.mtime && last.blob == blob => last.mtime,
            Some(last) if local_mtime <= last.mtime => ctime.max(last.mtime.saturating_add(1)),
            _ => local_mtime,
        };
        let stamp = (ctime < stable_before.as_secs()).then(|| Stamp::of(metadata));
        Self { stamp, blob, mtime, is_clean: false }
    }

    /// Returns the file's blob if `metadata` proves that the contents have not changed.
    pub fn blob_if_unchanged(&self, metadata: &Metadata) -> Option<Blob> {
        (self.stamp == Some(Stamp::of(metadata))).then_some(self.blob)
    }
}

/// Converts a file time to the unsigned seconds that tar stores. A time before 1970 becomes 0.
pub fn seconds(time: i64) -> u64 {
    time.try_into().unwrap_or_default()
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    /// The fingerprint of the secrets that the files were searched for.
    pub scan: [u8; 32],
    /// Every file of one project, by relative path.
    pub files: BTreeMap<OsString, CachedFile>,
}

impl Cache {
    /// Decodes a cache. An unreadable one counts as empty, as that only costs time.
    pub fn decode(bytes: &[u8]) -> Self {
        postcard::from_bytes(bytes).unwrap_or_default()
    }

    /// Makes the next capture read each file again unless `is_stored` accepts its blob.
    pub fn require_blobs(&mut self, is_stored: impl Fn(&Blob) -> bool) {
        for file in self.files.values_mut().filter(|file| !is_stored(&file.blob)) {
            file.stamp = None;
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("plain data encodes into memory")
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const BLOB: Blob = Blob { hash: [7; 32], size: 0 };

    #[test]
    fn a_stamp_is_trusted_after_the_timestamp_resolution_has_passed_and_until_the_file_changes() {
        let mut file = tempfile::tempfile().unwrap();
        let metadata = file.metadata().unwrap();
        let written = metadata.modified().unwrap();
        assert_eq!(
            CachedFile::new(&metadata, BLOB, None, written + TIMESTAMP_RESOLUTION)
                .blob_if_unchanged(&metadata),
            None
        );

        let stable = CachedFile::new(&metadata, BLOB, None, written + 2 * TIMESTAMP_RESOLUTION);
        assert_eq!(stable.blob_if_unchanged(&metadata), Some(BLOB));
        file.write_all(b"edit").unwrap();
        assert_eq!(stable.blob_if_unchanged(&file.metadata().unwrap()), None);
    }
}
