//! Keeping the last of the host's disk from what machines send.

use std::path::{Path, PathBuf};

use crate::Error;

/// So much stays free for the job database and for other programs, or a twentieth of a small disk.
const RESERVE: u64 = 256 << 20;
/// How much may be written between two looks at the disk.
const STRIDE: u64 = 1 << 20;
/// About what a file, folder or link takes besides its contents.
pub(crate) const ENTRY: u64 = 4096;

/// What one transfer may take of the host's disk. It is asked before anything is written.
#[derive(Clone)]
pub struct DiskGuard {
    folder: PathBuf,
    limit: u64,
    /// The bytes that count towards the limit, and those that the disk has to hold.
    contents: u64,
    taken: u64,
    /// What was seen to be free, and is not yet taken.
    credit: u64,
}

impl DiskGuard {
    /// On the disk of `folder`, which need not exist yet.
    pub fn at(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), limit: u64::MAX, contents: 0, taken: 0, credit: 0 }
    }

    /// `limit` is a job's `max_download`.
    #[must_use]
    pub fn within(self, limit: u64) -> Self {
        Self { limit, ..self }
    }

    pub fn take(&mut self, bytes: u64) -> Result<(), Error> {
        self.contents = self.contents.saturating_add(bytes);
        if self.contents > self.limit {
            return Err(Error::DownloadTooLarge(self.limit));
        }
        self.occupy(bytes)
    }

    /// For so many files, folders or links, apart from their contents.
    pub fn take_entries(&mut self, count: usize) -> Result<(), Error> {
        self.occupy(ENTRY.saturating_mul(count as u64))
    }

    fn occupy(&mut self, bytes: u64) -> Result<(), Error> {
        self.taken = self.taken.saturating_add(bytes);
        if bytes > self.credit {
            self.credit = spare_bytes(&self.folder).min(bytes.max(STRIDE));
        }
        let full = || Error::Full { folder: self.folder.clone(), needed: self.taken };
        self.credit = self.credit.checked_sub(bytes).ok_or_else(full)?;
        Ok(())
    }
}

/// What is free beyond the reserve. A file system that does not tell counts as endless.
fn spare_bytes(folder: &Path) -> u64 {
    let disk = folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    disk.filter(|disk| disk.f_blocks > 0).map_or(u64::MAX, |disk| {
        let [free, all] = [disk.f_bavail, disk.f_blocks].map(|n| n.saturating_mul(disk.f_frsize));
        free.saturating_sub(RESERVE.min(all / 20))
    })
}
