//! The number of the last flush, kept outside sled's own files.
//!
//! sled takes damage in its log for a write that a crash cut short, and opens without the records
//! from there on. Such a database is behind its witness.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path, time::SystemTime};

pub(crate) struct Witness(File);

impl Witness {
    /// It lies in the database's folder, so that the two are moved aside together.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).open(folder.join("witness")).map(Self)
    }

    /// Zero, if nothing has been written.
    pub fn read(&self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_at(&mut bytes, 0).map(|_| u64::from_le_bytes(bytes))
    }

    /// Returns the time of the last flush, or of the database's creation.
    pub fn written(&self) -> io::Result<SystemTime> {
        self.0.metadata()?.modified()
    }

    /// Needs no flush of its own: a witness that is behind accuses nobody.
    pub fn write(&self, number: u64) -> io::Result<()> {
        self.0.write_all_at(&number.to_le_bytes(), 0)
    }
}
