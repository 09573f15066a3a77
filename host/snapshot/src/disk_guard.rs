//! Stops downloads from filling the host's disk.

use std::path::{Path, PathBuf};

use crate::error::{ENTRY_OVERHEAD_BYTES, Error};

/// This many bytes stay free for the job database and for other programs. On a small disk, the
/// reserve is a twentieth of the disk instead.
const RESERVED_BYTES: u64 = 256 << 20;
/// The number of bytes that may be written between two checks of the free space.
const CHECK_INTERVAL_BYTES: u64 = 1 << 20;

/// Limits how much of the host's disk one transfer may use. Callers ask it before each write.
#[derive(Clone)]
pub struct DiskGuard {
    folder: PathBuf,
    limit: u64,
    /// The bytes of file contents so far. Only these count towards `limit`.
    content_bytes: u64,
    /// The bytes that the disk has to hold so far, including the overhead of each entry.
    disk_bytes: u64,
    /// The bytes that were free at the last check and have not been used since.
    known_free_bytes: u64,
}

impl DiskGuard {
    /// Creates a guard for the disk that holds `folder`. The folder need not exist yet.
    pub fn at(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            limit: u64::MAX,
            content_bytes: 0,
            disk_bytes: 0,
            known_free_bytes: 0,
        }
    }

    /// Limits the total size of the contents to `limit`, which is a job's `max_download`.
    #[must_use]
    pub fn within(self, limit: u64) -> Self {
        Self { limit, ..self }
    }

    /// Accounts for `bytes` of file contents. Fails if they exceed the limit or the free space.
    pub fn take(&mut self, bytes: u64) -> Result<(), Error> {
        self.content_bytes = self.content_bytes.saturating_add(bytes);
        if self.content_bytes > self.limit {
            return Err(Error::DownloadTooLarge(self.limit));
        }
        self.claim_disk_space(bytes)
    }

    /// Accounts for the overhead of `count` files, folders or links, without their contents.
    pub fn take_entries(&mut self, count: usize) -> Result<(), Error> {
        self.claim_disk_space(ENTRY_OVERHEAD_BYTES.saturating_mul(count as u64))
    }

    fn claim_disk_space(&mut self, bytes: u64) -> Result<(), Error> {
        self.disk_bytes = self.disk_bytes.saturating_add(bytes);
        if bytes > self.known_free_bytes {
            self.known_free_bytes =
                available_bytes(&self.folder).min(bytes.max(CHECK_INTERVAL_BYTES));
        }
        let full = || Error::Full { folder: self.folder.clone(), needed: self.disk_bytes };
        self.known_free_bytes = self.known_free_bytes.checked_sub(bytes).ok_or_else(full)?;
        Ok(())
    }
}

/// Returns the free space beyond the reserve. A file system that does not report its size counts as
/// unlimited.
fn available_bytes(folder: &Path) -> u64 {
    let disk = folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    disk.filter(|disk| disk.f_blocks > 0).map_or(u64::MAX, |disk| {
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let total = disk.f_blocks.saturating_mul(disk.f_frsize);
        free.saturating_sub(RESERVED_BYTES.min(total / 20))
    })
}
