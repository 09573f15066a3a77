//! Rebuilds a state folder that was removed while it had running jobs or rented machines.
//!
//! Each state folder has a backup folder in the user's `~/.local/state/schedhost`. It holds the
//! store's backup, and the files without which a rented machine could not be reached or destroyed.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use schedhost_snapshot::BlobStore;
use schedhost_store::{Backup, settings::LOCATIONS};

use super::{location::stable_path, privacy::create_private};
use crate::{now, user_folders::backups_folder};

const RECORDS: &str = "records";
/// How long the scheduler of the removed folder gets to notice and exit. One that is suspended
/// checks for its folder before it does anything more.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// A state folder that has been removed, and the work that it left behind.
pub struct Orphan {
    pub state: PathBuf,
    pub jobs: usize,
    pub rentals: usize,
}

/// Lists this user's removed state folders that still have jobs or rented machines.
pub fn orphans() -> Vec<Orphan> {
    let entries = backups_folder().and_then(|folder| fs::read_dir(folder).ok());
    let orphan = |entry: fs::DirEntry| {
        let backup = Backup::read(&entry.path().join(RECORDS))?;
        let state = backup.setting(LOCATIONS)?.pop()?;
        let is_orphan = !state.join("db").exists() && BackupFolder::of(&state)?.0 == entry.path();
        is_orphan.then(|| Orphan { state, jobs: backup.jobs.len(), rentals: backup.rented() })
    };
    entries.into_iter().flatten().flatten().filter_map(orphan).collect()
}

/// The folder that holds one state folder's backup.
pub(crate) struct BackupFolder(PathBuf);

impl BackupFolder {
    /// On Linux the host's name is part of the key, because computers that share a home folder can
    /// each have a different state folder at one path.
    pub(super) fn of(state_folder: &Path) -> Option<Self> {
        let mut key = blake3::Hasher::new();
        key.update(&fs::read("/proc/sys/kernel/hostname").unwrap_or_default());
        key.update(stable_path(state_folder).as_os_str().as_bytes());
        Some(Self(backups_folder()?.join(&key.finalize().to_hex()[..32])))
    }

    pub(super) fn records_file(&self) -> PathBuf {
        self.0.join(RECORDS)
    }

    pub(super) fn has_records(&self) -> bool {
        Backup::read(&self.records_file()).is_some()
    }

    /// Locks the backup folder. The scheduler holds this lock while it runs, so that a successor
    /// can wait for it to exit even though the state folder's own lock was removed.
    pub fn lock(&self) -> Option<File> {
        create_private(&self.0).ok()?;
        let file = File::create(self.0.join("lock")).ok()?;
        file.try_lock().ok().map(|()| file)
    }

    /// Copies the files of the folder `rentals`, and these plugin files, to the backup.
    pub(super) fn save_files<'a>(
        &self,
        rentals: &Path,
        plugin_blobs: impl Iterator<Item = &'a str>,
        read_blob: impl Fn(&str) -> Result<Vec<u8>>,
    ) -> Result<()> {
        copy_files(rentals, &self.0.join("rentals"))?;
        let plugins = self.0.join("plugins");
        for blob in plugin_blobs.filter(|blob| !plugins.join(blob).exists()) {
            create_private(&plugins)?;
            fs::write(plugins.join(blob), read_blob(blob)?)?;
        }
        Ok(())
    }

    /// Removes the backup folder if the store has nothing in it.
    pub fn remove_if_empty(&self) {
        if !self.records_file().exists() {
            self.remove();
        }
    }

    pub(super) fn remove(&self) {
        fs::remove_dir_all(&self.0).ok();
    }

    /// Copies the saved files back, and returns the records with which to fill a new database.
    pub(super) fn restore(&self, rentals: &Path, blob_store: &BlobStore) -> Result<Option<Backup>> {
        await_unlocked(&self.0.join("lock"));
        let Some(mut backup) = Backup::read(&self.records_file()) else { return Ok(None) };
        let restore_files = || -> Result<()> {
            copy_files(&self.0.join("rentals"), rentals)?;
            for plugin in fs::read_dir(self.0.join("plugins")).into_iter().flatten() {
                blob_store.put(&fs::read(plugin?.path())?)?;
            }
            Ok(())
        };
        restore_files().with_context(|| format!("cannot restore from {}", self.0.display()))?;
        for job in backup.jobs.values_mut() {
            job.prevent_new_attempts(now());
        }
        Ok(Some(backup))
    }
}

fn await_unlocked(lock: &Path) {
    let Ok(file) = File::options().append(true).open(lock) else { return };
    let deadline = Instant::now() + EXIT_TIMEOUT;
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Copies the plain files of a folder, with their modes, unless they have been copied already.
fn copy_files(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from).into_iter().flatten() {
        let entry = entry?;
        let metadata = entry.metadata()?;
        let copy = to.join(entry.file_name());
        let is_copied = copy.metadata().is_ok_and(|copy| copy.len() == metadata.len());
        if metadata.is_file() && !is_copied {
            create_private(to)?;
            fs::copy(entry.path(), copy)?;
        }
    }
    Ok(())
}
