//! A file that reserves disk space. It is deleted when the disk is full, so that jobs can still be
//! listed and cancelled, and rented machines released.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::{FallocateFlags, fallocate, statvfs};

const RESERVED_BYTES: u64 = 8 << 20;
/// The disk counts as full when it has less than this free.
const FULL_BELOW: u64 = 1 << 20;
/// The reserve is taken only when the disk has more than this free.
const ROOMY_ABOVE: u64 = 3 * RESERVED_BYTES;

#[derive(Clone)]
pub(crate) struct DiskReserve(PathBuf);

impl DiskReserve {
    pub fn beside(database: &Path) -> Self {
        Self(database.with_extension("reserve"))
    }

    /// Releases the space if the disk is full, and reserves it again once there is plenty.
    pub fn adjust(&self) {
        match self.free_bytes() {
            Some(..FULL_BELOW) => self.release(),
            Some(free) if free > ROOMY_ABOVE && !self.0.exists() => {
                // If the file system cannot reserve space, the empty file prevents further tries.
                self.take().ok();
            }
            _ => {}
        }
    }

    pub fn release(&self) {
        fs::remove_file(&self.0).ok();
    }

    pub fn is_disk_full(&self) -> bool {
        self.free_bytes().is_some_and(|free| free < FULL_BELOW)
    }

    /// Returns whether work that can wait may use disk space now.
    pub fn has_room(&self) -> bool {
        self.free_bytes().is_none_or(|free| free > ROOMY_ABOVE)
    }

    fn take(&self) -> io::Result<()> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(&self.0)?;
        Ok(fallocate(file, FallocateFlags::empty(), 0, RESERVED_BYTES)?)
    }

    fn free_bytes(&self) -> Option<u64> {
        let disk = statvfs(self.0.parent()?).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}
