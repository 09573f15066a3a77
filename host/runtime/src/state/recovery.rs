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
use schedhost_core::{Ending, Job, State};
use schedhost_store::{Backup, Store, settings::LOCATIONS};

use super::{StateFolder, privacy::create_private};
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
        let state = StateFolder::new(backup.setting(LOCATIONS)?.pop()?);
        let is_orphan = !state.database().exists() && state.backup_folder()? == entry.path();
        is_orphan.then(|| Orphan {
            state: state.path,
            jobs: backup.jobs.len(),
            rentals: backup.rented(),
        })
    };
    entries.into_iter().flatten().flatten().filter_map(orphan).collect()
}

impl StateFolder {
    /// On Linux the host's name is part of the key, because computers that share a home folder can
    /// each have a different state folder at one path.
    fn backup_folder(&self) -> Option<PathBuf> {
        let mut key = blake3::Hasher::new();
        key.update(&fs::read("/proc/sys/kernel/hostname").unwrap_or_default());
        key.update(self.location().as_os_str().as_bytes());
        Some(backups_folder()?.join(&key.finalize().to_hex()[..32]))
    }

    pub(super) fn backup_file(&self) -> Option<PathBuf> {
        Some(self.backup_folder()?.join(RECORDS))
    }

    pub(super) fn has_backup(&self) -> bool {
        self.backup_file().and_then(|file| Backup::read(&file)).is_some()
    }

    /// Locks the backup folder. The scheduler holds this lock while it runs, so that a successor
    /// can wait for it to exit even though the state folder's own lock was removed.
    pub(crate) fn lock_backup(&self) -> Option<File> {
        let folder = self.backup_folder()?;
        create_private(&folder).ok()?;
        let file = File::create(folder.join("lock")).ok()?;
        file.try_lock().ok().map(|()| file)
    }

    /// Copies the rentals' SSH key, their pinned host keys and these plugin files to the backup.
    pub(crate) fn back_up_files<'a>(&self, plugin_blobs: impl Iterator<Item = &'a str>) {
        let Some(backup) = self.backup_folder() else { return };
        let copy = || -> Result<()> {
            copy_files(&self.rentals(), &backup.join("rentals"))?;
            let plugins = backup.join("plugins");
            for blob in plugin_blobs.filter(|blob| !plugins.join(blob).exists()) {
                create_private(&plugins)?;
                fs::write(plugins.join(blob), self.open_blob_store()?.get(blob)?)?;
            }
            Ok(())
        };
        if let Err(error) = copy() {
            tracing::debug!("cannot back up to {}: {error:#}", backup.display());
        }
    }

    /// Removes the backup folder if the store has nothing in it.
    pub(crate) fn tidy_backup(&self) {
        if self.backup_file().is_some_and(|file| !file.exists()) {
            self.remove_backup();
        }
    }

    pub(super) fn remove_backup(&self) {
        if let Some(folder) = self.backup_folder() {
            fs::remove_dir_all(folder).ok();
        }
    }

    /// Fills a new database from the backup, if there is one.
    pub(super) fn restore(&self, store: &Store) -> Result<()> {
        let Some(folder) = self.backup_folder().filter(|_| self.has_backup()) else {
            return Ok(());
        };
        await_unlocked(&folder.join("lock"));
        let Some(mut backup) = Backup::read(&folder.join(RECORDS)) else { return Ok(()) };
        let blob_store = self.open_blob_store()?;
        let restore_files = || -> Result<()> {
            copy_files(&folder.join("rentals"), &self.rentals())?;
            for plugin in fs::read_dir(folder.join("plugins")).into_iter().flatten() {
                blob_store.put(&fs::read(plugin?.path())?)?;
            }
            Ok(())
        };
        restore_files().with_context(|| format!("cannot restore from {}", folder.display()))?;
        backup.jobs.values_mut().for_each(prevent_new_attempts);
        let jobs = backup.jobs.values().filter(|job| !job.is_finalized()).count();
        let rentals = backup.rented();
        backup.last_job_id = backup.last_job_id.max(self.last_job_id_outside(store)?);
        store.restore(&backup)?;
        tracing::warn!(
            "the records in {} were removed, and those of unfinished work have been restored \
             (jobs: {jobs}, rented machines: {rentals}); `schedhost ps` lists the jobs, and \
             `wait`, `kill` and `down` work as before",
            self.path.display()
        );
        Ok(())
    }
}

/// Keeps a restored job from starting again. Its snapshot and checkpoints were removed with the
/// folder, so it could not start properly, and it must not rent a machine to find that out.
fn prevent_new_attempts(job: &mut Job) {
    if let Some(attempt) = job.attempts.last_mut().filter(|attempt| attempt.closed.is_none()) {
        attempt.is_last = true;
    } else if job.ending.is_none() {
        job.ending = Some(Ending {
            state: State::Cancelled,
            exit_code: None,
            reason: Some("it was queued when its records were removed; submit it again".into()),
            at: now(),
            bad_request: false,
            interrupted: false,
        });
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
