//! Makes what sled has flushed survive a power cut.
//!
//! On Linux, sled 0.34 flushes its log with `sync_file_range`, which writes no metadata and leaves
//! the drive's cache alone. It writes large pages to files in `blobs`, and never syncs those.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

/// The name of the file in which sled keeps its data.
pub(crate) const LOG_FILE: &str = "db";
/// A blob that is this much older than the last flush was complete by then, on any file system's
/// clock.
const CLOCK_MARGIN: Duration = Duration::from_secs(2);

pub(crate) struct Syncer {
    folder: PathBuf,
    log: File,
    /// The time of the previous process's last flush, until this process has made one.
    inherited: Option<SystemTime>,
    /// These blobs are complete and on disk.
    synced: HashSet<OsString>,
    /// These were synced last time, at this length. Another thread may still have been writing one.
    recent: HashMap<OsString, u64>,
}

impl Syncer {
    pub fn open(folder: &Path, last_flush: SystemTime) -> io::Result<Self> {
        Ok(Self {
            folder: folder.to_owned(),
            log: File::options().write(true).open(folder.join(LOG_FILE))?,
            inherited: Some(last_flush),
            synced: HashSet::new(),
            recent: HashMap::new(),
        })
    }

    /// Blobs go first, because the log refers to them.
    pub fn sync(&mut self) -> io::Result<()> {
        self.sync_blobs()?;
        self.log.sync_data()?;
        if self.inherited.is_some() {
            self.sync_layout()?;
            self.inherited = None;
        }
        Ok(())
    }

    pub fn sync_blobs(&mut self) -> io::Result<()> {
        let blobs = self.folder.join("blobs");
        let mut synced = HashSet::with_capacity(self.synced.len());
        let mut recent = HashMap::new();
        for entry in fs::read_dir(&blobs)? {
            let name = entry?.file_name();
            if self.synced.contains(&name) {
                synced.insert(name);
                continue;
            }
            let file = match File::open(blobs.join(&name)) {
                // sled removes a blob once its page has been rewritten.
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => file?,
            };
            let metadata = file.metadata()?;
            let complete_by = metadata.modified()? + CLOCK_MARGIN;
            let is_old = self.inherited.is_some_and(|last_flush| complete_by < last_flush);
            if is_old || self.recent.get(&name) == Some(&metadata.len()) {
                synced.insert(name);
            } else {
                file.sync_data()?;
                recent.insert(name, metadata.len());
            }
        }
        if !recent.is_empty() {
            sync_folder(&blobs)?;
        }
        self.synced = synced;
        self.recent = recent;
        Ok(())
    }

    /// Syncs what sled creates or renames as it opens, and the names that lead to the database.
    fn sync_layout(&self) -> io::Result<()> {
        File::open(self.folder.join("conf"))?.sync_data()?;
        sync_folder(&self.folder)?;
        // The folders above may be closed to this user, who then did not create anything in them.
        for above in self.folder.ancestors().skip(1).take(2) {
            sync_folder(above).ok();
        }
        Ok(())
    }
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some network file systems cannot sync a folder.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        outcome => outcome,
    }
}
