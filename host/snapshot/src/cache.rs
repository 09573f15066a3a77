//! What the last capture of a project read, so that the next reads only what changed.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use crate::snapshot::Blob;

/// The coarsest step of a file system's clock (FAT's).
const TICK: Duration = Duration::from_secs(2);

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

/// One file as a capture found it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    /// `None` for a file so fresh that another edit could leave its stamp as it is.
    stamp: Option<Stamp>,
    blob: Blob,
    /// The time that the file has on machines.
    pub mtime: u64,
    /// Whether the scan that the cache names found no secret in it.
    pub is_clean: bool,
}

impl Seen {
    /// Records a file whose `metadata` was taken after `started` and before `blob` was read.
    pub fn new(metadata: &Metadata, blob: Blob, last: Option<&Self>, started: SystemTime) -> Self {
        let changed = seconds(metadata.ctime());
        let settled = started.duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(TICK);
        let own = seconds(metadata.mtime());
        // `make` and Python's bytecode cache miss an edit that does not advance the time, such as
        // two in one second or an old copy moved back.
        let mtime = match last {
            Some(last) if own <= last.mtime && last.blob == blob => last.mtime,
            Some(last) if own <= last.mtime => changed.max(last.mtime.saturating_add(1)),
            _ => own,
        };
        let stamp = (changed < settled.as_secs()).then(|| Stamp::of(metadata));
        Self { stamp, blob, mtime, is_clean: false }
    }

    /// The file's contents, if they are sure not to have changed.
    pub fn unchanged(&self, metadata: &Metadata) -> Option<Blob> {
        (self.stamp == Some(Stamp::of(metadata))).then_some(self.blob)
    }
}

/// A file's time as tar can carry it.
pub fn seconds(time: i64) -> u64 {
    time.try_into().unwrap_or_default()
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    /// The fingerprint of the secrets that the files were searched for.
    pub scan: [u8; 32],
    /// Every file of one project, by relative path.
    pub files: BTreeMap<OsString, Seen>,
}

impl Cache {
    /// A cache that cannot be read only costs time, so it counts as empty.
    pub fn load(file: &Path) -> Self {
        fs::read(file).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default()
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
    fn a_stamp_is_trusted_once_its_tick_is_over_and_until_the_file_changes() {
        let mut file = tempfile::tempfile().unwrap();
        let metadata = file.metadata().unwrap();
        let written = metadata.modified().unwrap();
        assert_eq!(Seen::new(&metadata, BLOB, None, written + TICK).unchanged(&metadata), None);

        let settled = Seen::new(&metadata, BLOB, None, written + 2 * TICK);
        assert_eq!(settled.unchanged(&metadata), Some(BLOB));
        file.write_all(b"edit").unwrap();
        assert_eq!(settled.unchanged(&file.metadata().unwrap()), None);
    }
}
