//! The layout of a state folder.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::{fd::AsRawFd, unix::fs::DirBuilderExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use schedhost_core::{Job, JobId, MemberId, Rental};
use schedhost_fleet::Logs;
use schedhost_snapshot::Vault;
use schedhost_ssh::Rented;
use schedhost_store::Store;

use crate::models::Models;

/// The setting that tells a state folder's work from any other's, on machines and in clouds.
pub(crate) const INSTALLATION: &str = "installation";

#[derive(Clone, Debug)]
pub struct StateFolder(PathBuf);

/// The right to open the database.
pub struct Lock {
    _file: File,
}

impl StateFolder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// An empty one at `path`, for a look at this one's machines. Each such has the same folder there.
    pub fn double(&self, path: PathBuf) -> Result<Self> {
        let double = Self(path);
        let lock = double.try_lock()?.context("its folder is in use")?;
        let name = format!("a double of {}", self.0.display());
        double.open_store(&lock)?.put_setting(INSTALLATION, &name)?;
        Ok(double)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn is_in_use(&self) -> bool {
        self.0.join("lock").exists()
    }

    /// Creates the folder, for its owner alone.
    pub fn create(&self) -> Result<()> {
        let create = || -> io::Result<()> {
            if !self.0.is_dir() {
                DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
                fs::write(self.0.join(".gitignore"), "*\n")?;
            }
            Ok(())
        };
        create().with_context(|| {
            format!("cannot create {}; SCHEDHOST_STATE_DIR names another place", self.0.display())
        })
    }

    /// None while another process has it.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        self.create()?;
        let path = self.0.join("lock");
        let context = || format!("cannot lock {}", path.display());
        let file = File::options().create(true).append(true).open(&path).with_context(context)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock { _file: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(context),
        }
    }

    pub(crate) fn open_store(&self, lock: &Lock) -> Result<Store> {
        let store = self.await_store(lock)?;
        if let (0, last @ 1..) = (store.last_job_id()?, self.last_job_id(&store)?) {
            tracing::warn!(
                "the job database in {} is new, and does not know the folders there up to job \
                 {last}; `schedhost down --all` finds what those jobs rented",
                self.0.display()
            );
        }
        Ok(store)
    }

    /// A database that replaces a damaged one must not give a new job an old one's folder.
    pub(crate) fn last_job_id(&self, store: &Store) -> Result<u64> {
        if let last @ 1.. = store.last_job_id()? {
            return Ok(last);
        }
        let folders = fs::read_dir(self.0.join("jobs")).into_iter().flatten().flatten();
        let ids = folders.filter_map(|folder| folder.file_name().to_str()?.parse::<u32>().ok());
        Ok(ids.max().map_or(0, u64::from))
    }

    fn await_store(&self, _: &Lock) -> Result<Store> {
        // sled's threads may keep its own lock for a moment after the last holder let go of ours.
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
        self.0.join("db")
    }

    pub fn vault(&self) -> Result<Vault> {
        self.create()?;
        Ok(Vault::open(&self.0.join("snapshots"))?)
    }

    /// What is needed to reach rented machines.
    pub fn rentals(&self) -> PathBuf {
        self.0.join("rentals")
    }

    pub(crate) fn rental_key(&self) -> PathBuf {
        self.rentals().join("id_ed25519")
    }

    /// How to log in to a rental, once its provider has said.
    pub fn access_to(&self, rental: &Rental) -> Option<Rented> {
        let instance = rental.instance.as_ref().filter(|instance| !instance.routes.is_empty())?;
        Some(Rented {
            routes: instance.routes.clone(),
            key: self.rental_key(),
            known_hosts: self.rentals().join(format!("{}.known_hosts", rental.label)),
            host_keys: instance.host_keys.clone(),
        })
    }

    /// Where a scheduler with no terminal writes its log.
    pub fn scheduler_log(&self) -> PathBuf {
        self.0.join("scheduler.log")
    }

    /// Calls `use_path` with a name for the socket that is short enough to bind or connect to.
    pub(crate) fn with_socket<T>(
        &self,
        use_path: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        if cfg!(target_os = "linux") {
            let folder = File::open(&self.0)?;
            use_path(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()).as_ref())
        } else {
            use_path(&self.0.join("socket"))
        }
    }

    pub fn job(&self, id: JobId) -> JobFolder {
        JobFolder(self.0.join("jobs").join(id.to_string()))
    }
}

/// What has come home of one job.
#[derive(Clone, Debug)]
pub struct JobFolder(PathBuf);

impl JobFolder {
    pub fn member_logs(&self, member: MemberId) -> PathBuf {
        self.0.join("logs").join(member.index.to_string())
    }

    pub fn logs(&self, member: MemberId, process: usize) -> Logs {
        Logs::at(&self.member_logs(member).join(process.to_string()))
    }

    /// The logs of a member's set-up commands, oldest first.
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

    /// Each attempt has its own, so that a retry overwrites nothing.
    pub fn outputs(&self, attempt: usize) -> PathBuf {
        self.0.join(if attempt > 1 { format!("outputs-{attempt}") } else { "outputs".into() })
    }

    pub(crate) fn checkpoints(&self) -> PathBuf {
        self.0.join("checkpoints")
    }

    /// A slot's latest checkpoint, a folder or a file, at a path that stays the same.
    pub fn checkpoint(&self, slot: u32) -> Option<PathBuf> {
        Some(fs::read_dir(self.checkpoints().join(slot.to_string())).ok()?.next()?.ok()?.path())
    }

    /// The checkpoint of the lowest slot that has one.
    pub fn first_checkpoint(&self, job: &Job) -> Option<PathBuf> {
        job.spec.checkpoint.as_ref()?;
        (0..job.spec.slot_count()).find_map(|slot| self.checkpoint(slot))
    }

    /// Where a member's outputs wait to be merged with the others'.
    pub(crate) fn incoming(&self, member: MemberId) -> PathBuf {
        self.0.join(format!("incoming-{}", member.index))
    }

    pub(crate) fn saved_model(&self) -> PathBuf {
        self.0.join("model.safetensors")
    }

    pub(crate) fn models(&self, job: &Job) -> Models {
        Models::new(self.0.join("rounds"), job)
    }

    /// The saved model of a job that has ended, or the last round's of one that has not.
    pub fn model(&self, job: &Job) -> Option<PathBuf> {
        (job.training.committed > 0).then(|| match job.ending {
            Some(_) => self.saved_model(),
            None => self.models(job).after(job.training.committed).weights,
        })
    }
}
