//! Manages the folder that stores snapshots and the contents of their files.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::{File, TryLockError},
    io::Write,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;

use crate::{
    Delta, Excluded, IgnoreRules, Listing, Snapshot, Survey,
    cache::Cache,
    capture::{Capture, Captured},
    disk::Lock,
    error::{Context, Error},
    store_folder::{SCRATCH, StoreFolder},
    tar_stream,
    walk::Walk,
};

/// New files are kept for this long, so that a process has time to submit the job that needs them.
const GRACE_PERIOD: Duration = Duration::from_secs(60 * 60);
const MAX_READ_BYTES: u64 = 64 << 20;

/// A store of snapshots and blobs, each named by its hash. Any number of processes may share it.
///
/// A file gets its final name only when it is complete and on disk. Writers hold a shared lock,
/// which [`retain`](Self::retain) takes exclusively. Readers need no lock.
#[derive(Clone, Debug)]
pub struct BlobStore {
    blobs: StoreFolder,
    manifests: StoreFolder,
    scratch: StoreFolder,
    caches: StoreFolder,
    /// This folder lists the paths that were left out of each snapshot, under the snapshot's id.
    excluded: StoreFolder,
    lock: PathBuf,
}

impl BlobStore {
    /// Opens the blob store in `folder`. Missing folders are created for the owner's access only.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let folder = std::path::absolute(folder).cannot("find", folder)?;
        Ok(Self {
            blobs: StoreFolder::open(&folder, "blobs")?,
            manifests: StoreFolder::open(&folder, "manifests")?,
            scratch: StoreFolder::open(&folder, SCRATCH)?,
            caches: StoreFolder::open(&folder, "caches")?,
            excluded: StoreFolder::open(&folder, "excluded")?,
            lock: folder.join("lock"),
        })
    }

    /// Stores `project` durably as it is now. Returns the snapshot and warnings for the user.
    ///
    /// Only files that changed since the last capture of this folder are read, unless the
    /// credentials to look for have changed.
    pub fn capture(
        &self,
        project: &Path,
        rules: &IgnoreRules,
    ) -> Result<(Snapshot, Vec<String>), Error> {
        let started = SystemTime::now();
        let Walk { project, found, mut warnings, mut excluded, .. } = Walk::new(project, rules)?;
        let _lock = self.lock_for_writing()?;
        let last_cache = self.load_cache(&project);
        let blobs = self.blobs.batch()?;
        let mut capture = Capture::new(&project, rules.secrets(), &last_cache, started, blobs);
        for entry in found {
            capture.add(entry)?;
        }
        let Captured { snapshot, cache, secret_files } = capture.commit()?;

        self.manifests.write(snapshot.id(), &snapshot.manifest())?;
        if cache != last_cache {
            self.caches.write(&cache_name(&project), &cache.encode())?;
        }
        excluded.extend(secret_files);
        self.store_excluded(snapshot.id(), &excluded)?;
        warnings.extend(Excluded::warnings(&excluded));
        Ok((snapshot, warnings))
    }

    /// Does the same as [`survey`](crate::survey), but reads only what a capture would.
    pub fn survey(&self, project: &Path, rules: &IgnoreRules) -> Result<Survey, Error> {
        let walk = Walk::new(project, rules)?;
        let cache = self.load_cache(&walk.project);
        walk.survey(rules, &cache)
    }

    /// Streams what `delta` sends as a GNU tar archive, with modes 644 and 755 and owner 0.
    ///
    /// After an error, what was written must not be used, even if it unpacks.
    pub fn write_tar(&self, delta: &Delta, out: impl Write) -> Result<(), Error> {
        tar_stream::write(delta.entries_to_send(), &self.blobs, out)
    }

    /// Loads the snapshot with this id. The id may be any text: see [`Error::is_missing`].
    pub fn load(&self, id: &str) -> Result<Snapshot, Error> {
        Snapshot::from_manifest(&self.manifests.read(id)?, &self.manifests.path_of(id))
    }

    /// Returns what was left out when this snapshot was last captured, if that is known.
    pub fn excluded(&self, id: &str) -> Vec<Excluded> {
        let bytes = self.excluded.read(id).unwrap_or_default();
        let entries: Vec<(OsString, String)> = postcard::from_bytes(&bytes).unwrap_or_default();
        entries.into_iter().map(|(path, rule)| Excluded { path: path.into(), rule }).collect()
    }

    fn store_excluded(&self, id: &str, excluded: &[Excluded]) -> Result<(), Error> {
        if self.excluded(id) == excluded {
            return Ok(());
        }
        let entries =
            Vec::from_iter(excluded.iter().map(|entry| (entry.path.as_os_str(), &entry.rule)));
        let bytes = postcard::to_allocvec(&entries).expect("plain data encodes into memory");
        self.excluded.write(id, &bytes)
    }

    /// Reads a file of up to 64 MiB from `snapshot`, following links within the snapshot. Returns
    /// `None` if `path` does not lead to a file.
    pub fn read(&self, snapshot: &Snapshot, path: &Path) -> Result<Option<Vec<u8>>, Error> {
        let Some(blob) = snapshot.blob(path) else { return Ok(None) };
        if blob.size > MAX_READ_BYTES {
            let limit = ByteSize(MAX_READ_BYTES).to_string();
            return Err(Error::FileTooLarge { path: path.to_owned(), limit });
        }
        self.get(&blob.id()).map(Some)
    }

    /// Stores one blob durably and returns its id.
    pub fn put(&self, bytes: &[u8]) -> Result<String, Error> {
        let id = blake3::hash(bytes).to_string();
        let _lock = self.lock_for_writing()?;
        self.blobs.write(&id, bytes)?;
        Ok(id)
    }

    /// Reads the blob with this id, and checks that its hash matches the id.
    pub fn get(&self, id: &str) -> Result<Vec<u8>, Error> {
        let bytes = self.blobs.read(id)?;
        if blake3::hash(&bytes).to_string() == id {
            Ok(bytes)
        } else {
            Err(Error::Damaged(self.blobs.path_of(id)))
        }
    }

    /// Stores a listing durably and returns its id.
    pub fn put_listing(&self, listing: &Listing) -> Result<String, Error> {
        self.put(&listing.encode())
    }

    pub fn listing(&self, id: &str) -> Result<Listing, Error> {
        postcard::from_bytes(&self.get(id)?).map_err(|_| Error::Damaged(self.blobs.path_of(id)))
    }

    /// Deletes the snapshots and blobs that `ids` do not need. An id may name a snapshot or a blob.
    ///
    /// Anything that was stored in the last hour is kept, since another process may be about to
    /// submit it. If a writer holds the lock, this deletes nothing and leaves the work to a later
    /// call.
    pub fn retain(&self, ids: &BTreeSet<String>) -> Result<(), Error> {
        let lock = self.lock_file()?;
        let _lock = match lock.try_lock() {
            Ok(()) => Lock(lock),
            Err(TryLockError::WouldBlock) => return Ok(()),
            Err(TryLockError::Error(cause)) => return Err(cause).cannot("lock", &self.lock),
        };
        let cutoff = SystemTime::now() - GRACE_PERIOD;
        let mut needed = ids.clone();
        for id in self.manifests.sweep(ids, cutoff)? {
            match self.load(&id) {
                Ok(snapshot) => needed.extend(snapshot.blobs().map(|blob| blob.id())),
                // The folder may contain a stray file, such as .DS_Store.
                Err(error) if error.is_missing() => {}
                Err(error) => return Err(error),
            }
        }
        self.blobs.sweep(&needed, cutoff)?;
        self.excluded.sweep(ids, cutoff)?;
        self.scratch.sweep(&BTreeSet::new(), cutoff)?;
        Ok(())
    }

    fn load_cache(&self, project: &Path) -> Cache {
        Cache::load(&self.caches.path_of(&cache_name(project)))
    }

    fn lock_for_writing(&self) -> Result<Lock, Error> {
        let lock = self.lock_file()?;
        lock.lock_shared().cannot("lock", &self.lock)?;
        Ok(Lock(lock))
    }

    fn lock_file(&self) -> Result<File, Error> {
        // NFS grants a shared lock only to a reader, and an exclusive one only to a writer.
        let file = File::options().read(true).append(true).create(true).open(&self.lock);
        file.cannot("open", &self.lock)
    }
}

/// Returns the name of the capture cache for `project`. The number in the name must change whenever
/// the cache's format does.
fn cache_name(project: &Path) -> String {
    format!("2-{}", blake3::hash(project.as_os_str().as_bytes()))
}
