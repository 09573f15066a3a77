//! The layout of a state folder.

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
pub use recovery::{Orphan, orphans};
use schedhost_core::{Job, JobId, MemberId, Rental};
use schedhost_fleet::Logs;
use schedhost_snapshot::BlobStore;
use schedhost_ssh::Rented;
use schedhost_store::{Store, settings::INSTALLATION};

use crate::models::Models;

/// The name of a project's own state folder.
const DEFAULT_NAME: &str = ".schedhost";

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
            || self.has_backup()
    }

    /// Returns this folder as the scheduler that holds `lock` must use it.
    pub(crate) fn held_with(self, lock: &Lock) -> Self {
        Self { held_lock: Some(lock.id), ..self }
    }

    /// Returns whether the folder that this scheduler holds has been removed, moved or replaced.
    pub(crate) fn is_gone(&self) -> bool {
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

    pub(crate) fn open_store(&self, lock: &Lock) -> Result<Store> {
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
        self.record_location(&store)?;
        if let Some(file) = self.backup_file() {
            store.keep_backup(file);
        }
        Ok(store)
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
    pub(crate) fn with_socket<T>(
        &self,
        use_path: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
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

/// The host's folder for one job's downloaded logs, outputs, checkpoints and models.
#[derive(Clone, Debug)]
pub struct JobFolder(PathBuf);

impl JobFolder {
    pub fn member_logs(&self, member: MemberId) -> PathBuf {
        self.0.join("logs").join(member.index.to_string())
    }

    pub fn logs(&self, member: MemberId, process: usize) -> Logs {
        Logs::at(&self.member_logs(member).join(process.to_string()))
    }

    /// Returns the logs of a member's set-up commands, oldest first.
    pub fn setup_logs(&self, member: MemberId) -> Vec<Logs> {
        let entries = fs::read_dir(self.member_logs(member)).into_iter().flatten().flatten();
        let mut files: Vec<_> =
            entries.filter(|e| e.file_name().as_encoded_bytes().starts_with(b"setup-")).collect();
        files.sort_by_cached_key(|file| {
            file.metadata().and_then(|metadata| metadata.modified()).ok()
        });
        let stems = files.iter().map(|file| file.path().with_extension(""));
        itertools::Itertools::unique(stems).map(|stem| Logs::at(&stem)).collect()
    }

    /// Returns an attempt's output folder. Each attempt has its own, so a retry overwrites nothing.
    pub fn outputs(&self, attempt: usize) -> PathBuf {
        self.0.join(if attempt > 1 { format!("outputs-{attempt}") } else { "outputs".into() })
    }

    pub(crate) fn checkpoints(&self) -> PathBuf {
        self.0.join("checkpoints")
    }

    /// Returns the path of a slot's latest checkpoint, which is a folder or a file. The path stays
    /// the same from one checkpoint to the next.
    pub fn checkpoint(&self, slot: u32) -> Option<PathBuf> {
        Some(fs::read_dir(self.checkpoints().join(slot.to_string())).ok()?.next()?.ok()?.path())
    }

    /// Returns the checkpoint of the lowest slot that has one.
    pub fn first_checkpoint(&self, job: &Job) -> Option<PathBuf> {
        job.spec.checkpoint.as_ref()?;
        (0..job.spec.slot_count()).find_map(|slot| self.checkpoint(slot))
    }

    /// Returns the folder where a member's outputs wait to be merged with the other members'.
    pub(crate) fn incoming(&self, member: MemberId) -> PathBuf {
        self.0.join(format!("incoming-{}", member.index))
    }

    pub(crate) fn saved_model(&self) -> PathBuf {
        self.0.join("model.safetensors")
    }

    pub(crate) fn models(&self, job: &Job) -> Models {
        Models::new(self.0.join("rounds"), job)
    }

    /// Returns the saved model of a job that has ended, or the last round's model of a running job.
    pub fn model(&self, job: &Job) -> Option<PathBuf> {
        (job.training.committed > 0).then(|| match job.ending {
            Some(_) => self.saved_model(),
            None => self.models(job).after(job.training.committed).weights,
        })
    }
}
