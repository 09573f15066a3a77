//! Room that is set aside in good times, so that on a full disk jobs can still be listed and
//! cancelled, and rentals given back.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::{FallocateFlags, fallocate, statvfs};

const BYTES: u64 = 8 << 20;
/// With less than this free, the disk counts as full.
const LOW: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Ballast(PathBuf);

impl Ballast {
    pub fn beside(database: &Path) -> Self {
        Self(database.with_extension("reserve"))
    }

    /// Gives the room up if the disk is full, and takes it back when there is plenty.
    pub fn trim(&self) {
        match self.free_bytes() {
            Some(..LOW) => self.release(),
            Some(free) if free > 3 * BYTES && !self.0.exists() => {
                let take = |file| Ok(fallocate(file, FallocateFlags::empty(), 0, BYTES)?);
                // Where that fails, the empty file stands for having tried.
                File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(&self.0)
                    .and_then(take)
                    .ok();
            }
            _ => {}
        }
    }

    pub fn release(&self) {
        fs::remove_file(&self.0).ok();
    }

    pub fn is_disk_full(&self) -> bool {
        self.free_bytes().is_some_and(|free| free < LOW)
    }

    fn free_bytes(&self) -> Option<u64> {
        let disk = statvfs(self.0.parent()?).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}
