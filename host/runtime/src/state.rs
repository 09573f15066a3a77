//! The layout of a state folder.

mod job_folder;
pub(crate) mod location;
pub(crate) mod privacy;
mod recovery;

use std::{
    fs::{self, File, Metadata, TryLockError},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
pub use job_folder::JobFolder;
pub use location::paths_of_project;
use privacy::DEFAULT_NAME;
use recovery::BackupFolder;
pub use recovery::{Orphan, orphans};
use schedhost_core::{JobId, Rental};
use schedhost_snapshot::BlobStore;
use schedhost_ssh::Rented;
use schedhost_store::{Store, settings::INSTALLATION};

#[derive(Clone, Debug)]
pub struct StateFolder {
    path: PathBuf,
    /// A scheduler knows its folder by the lock file that it holds, since the path may be reused.
    held_lock: Option<FileId>,
}

/// A device and an inode number.
type FileId = (u64, u64);

/// The state folder's lock, which gives the right to open the database.
pub struct Lock {
    _file: File,
    id: FileId,
}

impl StateFolder {
    pub fn new(path: PathBuf) -> Self {
        Self { path, held_lock: None }
    }

    /// Returns the state folder that a project has by default.
    pub fn of_project(project: &Path) -> Self {
        Self::new(project.join(DEFAULT_NAME))
    }

    /// Creates an empty state folder at `path`, for checking this state folder's machines. All such
    /// copies of one state folder have the same installation id, so they share a folder on a
    /// machine.
    pub fn scratch_copy(&self, path: PathBuf) -> Result<Self> {
        let scratch_copy = Self::new(path);
        let lock = scratch_copy.try_lock()?.context("its folder is in use")?;
        let name = format!("a double of {}", self.path.display());
        scratch_copy.open_store(&lock)?.put_setting(INSTALLATION, &name)?;
        Ok(scratch_copy)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns whether there may be records here. A folder that cannot be read counts, and so does
    /// one that was removed and can be restored.
    pub fn is_in_use(&self) -> bool {
        !self.path.join("lock").metadata().is_err_and(|error| is_absent(&error))
            || self.backup().is_some_and(|backup| backup.has_records())
    }

    /// Returns this folder as the scheduler that holds `lock` must use it.
    pub(crate) fn held_with(self, lock: &Lock) -> Self {
        Self { held_lock: Some(lock.id), ..self }
    }

    /// Returns whether the folder that this scheduler holds has been removed, moved or replaced.
    pub fn is_gone(&self) -> bool {
        let Some(held) = self.held_lock else { return false };
        let has_lost_lock = match self.path.join("lock").metadata() {
            Ok(metadata) => file_id(&metadata) != held,
            Err(error) => is_absent(&error),
        };
        has_lost_lock || self.database().metadata().is_err_and(|error| is_absent(&error))
    }

    /// Creates the folder if it is missing, and makes it private to its owner.
    pub fn create(&self) -> Result<()> {
        privacy::create(&self.path).map_err(|error| self.explain(error))
    }

    /// Takes the folder's lock. Returns `None` while another process holds it.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        self.create()?;
        let path = self.path.join("lock");
        let file = open_private_log(&path).map_err(|error| self.explain(error))?;
        let context = || format!("cannot lock {}", path.display());
        let id = file_id(&file.metadata().with_context(context)?);
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock { _file: file, id })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(context),
        }
    }

    /// Adds to `error` why the folder cannot be used, and what to do about it.
    fn explain(&self, error: io::Error) -> anyhow::Error {
        let path = self.path.display();
        let remedy = "SCHEDHOST_STATE_DIR names another place";
        let user = rustix::process::geteuid().as_raw();
        let context = match self.path.metadata() {
            Ok(folder) if error.kind() == io::ErrorKind::PermissionDenied => {
                if folder.uid() == user {
                    format!(
                        "cannot read or write the state folder {path}; \
                         check the mode and owner of it and of its files"
                    )
                } else {
                    format!(
                        "cannot read the state folder {path}, which belongs to another user \
                         (uid {}); run schedhost as that user, or {remedy}",
                        folder.uid()
                    )
                }
            }
            Err(error) if is_absent(&error) => format!("cannot create {path}; {remedy}"),
            _ => format!("cannot use the state folder {path}; {remedy}"),
        };
        anyhow::Error::from(error).context(context)
    }

    pub fn open_store(&self, lock: &Lock) -> Result<Store> {
        let store = self.await_store(lock)?;
        if store.setting(INSTALLATION)?.is_none() {
            self.restore(&store)?;
        }
        if store.last_job_id()? == 0
            && let last @ 1.. = self.last_job_id_outside(&store)?
        {
            store.skip_job_ids(last)?;
            tracing::warn!(
                "the job database in {} is new, and does not know the folders there up to job \
                 {last}; `schedhost down --all` finds what those jobs rented",
                self.path.display()
            );
        }
        if let Some(former) = location::record(&store, &self.path)?.map(Self::new)
            && !former.database().exists()
            && let Some(backup) = former.backup()
        {
            // The folder was moved, so a new one at its old path must not take over its jobs.
            backup.remove();
        }
        if let Some(backup) = self.backup() {
            store.keep_backup(backup.records_file());
        }
        Ok(store)
    }

    pub(crate) fn backup(&self) -> Option<BackupFolder> {
        BackupFolder::of(&self.path)
    }

    /// Copies the rentals' SSH key, their pinned host keys and these plugin files to the backup.
    pub(crate) fn back_up_files<'a>(&self, plugin_blobs: impl Iterator<Item = &'a str>) {
        let Some(backup) = self.backup().filter(|_| !self.is_gone()) else { return };
        let read_blob = |blob: &str| Ok(self.open_blob_store()?.get(blob)?);
        if let Err(error) = backup.save_files(&self.rentals(), plugin_blobs, read_blob) {
            tracing::debug!("cannot back up the files of {}: {error:#}", self.path.display());
        }
    }

    /// Fills a new database from the backup, if there is one.
    fn restore(&self, store: &Store) -> Result<()> {
        let Some(folder) = self.backup().filter(BackupFolder::has_records) else { return Ok(()) };
        let Some(mut backup) = folder.restore(&self.rentals(), &self.open_blob_store()?)? else {
            return Ok(());
        };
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

    /// Returns the highest job id that the job folders and the archive may have. A database that
    /// replaces a damaged one must not give a new job the folder or the records of an old one.
    fn last_job_id_outside(&self, store: &Store) -> Result<u64> {
        let folders = fs::read_dir(self.path.join("jobs")).into_iter().flatten().flatten();
        let ids = folders.filter_map(|folder| folder.file_name().to_str()?.parse::<u32>().ok());
        Ok(ids.max().map_or(0, u64::from).max(store.archived_id_limit()?))
    }

    fn await_store(&self, _: &Lock) -> Result<Store> {
        // sled's threads may keep sled's lock for a moment after the last daemon released ours.
        let deadline = Instant::now() + Duration::from_secs(10);
        loop {
            match Store::open(&self.database()) {
                Err(schedhost_store::Error::Locked(_)) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                opened => return Ok(opened?),
            }
        }
    }

    /// Returns whether it is known, without opening the store, that every job is finalized.
    pub fn is_finalized(&self, _: &Lock) -> bool {
        Store::is_finalized(&self.database())
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.path.join("db")
    }

    pub fn blob_store(&self) -> Result<BlobStore> {
        self.create()?;
        self.open_blob_store()
    }

    fn open_blob_store(&self) -> Result<BlobStore> {
        Ok(BlobStore::open(&self.path.join("snapshots"))?)
    }

    /// Returns the folder of the files that are needed to reach rented machines.
    pub fn rentals(&self) -> PathBuf {
        self.path.join("rentals")
    }

    pub(crate) fn rental_key(&self) -> PathBuf {
        self.rentals().join("id_ed25519")
    }

    /// Returns how to log in to a rental, once its provider has reported a route to it.
    pub fn access_to(&self, rental: &Rental) -> Option<Rented> {
        let instance = rental.instance.as_ref().filter(|instance| !instance.routes.is_empty())?;
        Some(Rented {
            routes: instance.routes.clone(),
            key: self.rental_key(),
            known_hosts: self.rentals().join(format!("{}.known_hosts", rental.label)),
            host_keys: instance.host_keys.clone(),
        })
    }

    /// Returns the file to which a scheduler with no terminal writes its log.
    pub fn scheduler_log(&self) -> PathBuf {
        self.path.join("scheduler.log")
    }

    pub fn open_scheduler_log(&self) -> Result<File> {
        self.create()?;
        open_private_log(&self.scheduler_log()).map_err(|error| self.explain(error))
    }

    /// Calls `use_path` with a name for the socket that is short enough to bind or connect to.
    pub fn with_socket<T>(&self, use_path: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        if cfg!(target_os = "linux") {
            let folder = File::open(&self.path)?;
            use_path(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()).as_ref())
        } else {
            use_path(&self.path.join("socket"))
        }
    }

    pub fn job(&self, id: JobId) -> JobFolder {
        // A task that has not been cancelled yet must not bring a removed folder back, or write
        // into its replacement. Nothing can be created beneath /dev/null.
        let root = if self.is_gone() { Path::new("/dev/null") } else { &self.path };
        JobFolder(root.join("jobs").join(id.to_string()))
    }
}

fn open_private_log(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}

fn file_id(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

fn is_absent(error: &io::Error) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
    matches!(error.kind(), NotFound | NotADirectory | StaleNetworkFileHandle)
}
