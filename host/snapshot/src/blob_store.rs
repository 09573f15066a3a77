//! Manages the folder that stores snapshots and the contents of their files.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;

use crate::{
    Blob, Excluded, Listing, Snapshot,
    cache::Cache,
    disk::Lock,
    error::{Context, Error},
    store_folder::{Batch, SCRATCH, StoreFolder},
    upload::{Frame, Summary, read_frame},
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

    /// Returns what [`capture`](crate::capture) needs to leave out the files that are stored already.
    pub fn last_capture(&self, project: &Path) -> Result<Vec<u8>, Error> {
        let mut cache = Cache::decode(&self.stored_cache(project));
        let stored = self.blobs.stored_names()?;
        cache.require_blobs(|blob| stored.contains(OsStr::new(&blob.id())));
        Ok(cache.encode())
    }

    /// Stores an uploaded snapshot durably. Each file is stored under the hash of what arrived.
    ///
    /// Fails with [`Error::Missing`] if a file was left out of the upload and is not stored, as when
    /// it was deleted after [`last_capture`](Self::last_capture). Another upload then succeeds.
    pub fn receive(&self, mut upload: impl Read) -> Result<(), Error> {
        let _lock = self.lock_for_writing()?;
        let mut blobs = self.blobs.batch()?;
        let Summary { project, manifest, cache, excluded } =
            receive_files(&mut upload, &mut blobs)?;
        let snapshot = Snapshot::from_manifest(&manifest, Path::new("the manifest"))
            .map_err(|_| Error::Upload(io::Error::other("its manifest is invalid")))?;
        if let Some(missing) = snapshot.blobs().find(|blob| !blobs.contains(&blob.id())) {
            return Err(Error::Missing(missing.id()));
        }
        blobs.commit()?;

        self.manifests.write(snapshot.id(), &manifest)?;
        let project = Path::new(&project);
        let cache = cache.encode();
        if cache != self.stored_cache(project) {
            self.caches.write(&cache_name(project), &cache)?;
        }
        if excluded != self.stored_exclusions(snapshot.id()) {
            let bytes = postcard::to_allocvec(&excluded).expect("plain data encodes into memory");
            self.excluded.write(snapshot.id(), &bytes)?;
        }
        Ok(())
    }

    /// Returns the file that holds a blob. Its reader must check it against the blob's hash.
    pub fn path_of(&self, blob: &Blob) -> PathBuf {
        self.blobs.path_of(&blob.id())
    }

    /// Loads the snapshot with this id. The id may be any text: see [`Error::is_missing`].
    pub fn load(&self, id: &str) -> Result<Snapshot, Error> {
        let manifest = self.manifests.read(id)?;
        let file = self.manifests.path_of(id);
        let snapshot = Snapshot::from_manifest(&manifest, &file)?;
        if snapshot.id() == id { Ok(snapshot) } else { Err(Error::Damaged(file)) }
    }

    /// Returns what was left out when this snapshot was last captured, if that is known.
    pub fn excluded(&self, id: &str) -> Vec<Excluded> {
        let entries = self.stored_exclusions(id).into_iter();
        entries.map(|(path, rule)| Excluded { path: path.into(), rule }).collect()
    }

    fn stored_exclusions(&self, id: &str) -> Vec<(OsString, String)> {
        postcard::from_bytes(&self.excluded.read(id).unwrap_or_default()).unwrap_or_default()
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

    /// Returns the id that a blob with these bytes has.
    pub fn id_of(bytes: &[u8]) -> String {
        blake3::hash(bytes).to_string()
    }

    /// Stores one blob durably and returns its id.
    pub fn put(&self, bytes: &[u8]) -> Result<String, Error> {
        let id = Self::id_of(bytes);
        let _lock = self.lock_for_writing()?;
        self.blobs.write(&id, bytes)?;
        Ok(id)
    }

    /// Reads the blob with this id, and checks that its hash matches the id.
    pub fn get(&self, id: &str) -> Result<Vec<u8>, Error> {
        let bytes = self.blobs.read(id)?;
        if Self::id_of(&bytes) == id {
            Ok(bytes)
        } else {
            Err(Error::Damaged(self.blobs.path_of(id)))
        }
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

    fn stored_cache(&self, project: &Path) -> Vec<u8> {
        fs::read(self.caches.path_of(&cache_name(project))).unwrap_or_default()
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

/// Stages the files of an upload, and returns the summary that follows them.
fn receive_files(upload: &mut impl Read, blobs: &mut Batch) -> Result<Summary, Error> {
    let mut frame = read_frame(upload)?;
    loop {
        if let Frame::Summary(summary) = frame {
            return Ok(summary);
        }
        let mut file = blobs.temp_file()?;
        let mut hasher = blake3::Hasher::new();
        while let Frame::Chunk(bytes) = &frame {
            hasher.update(bytes);
            file.as_file_mut().write_all(bytes).cannot("write", file.path())?;
            frame = read_frame(upload)?;
        }
        if let Frame::Keep = frame {
            blobs.stage(&hasher.finalize().to_hex(), file.into_temp_path());
        }
        frame = read_frame(upload)?;
    }
}

/// Returns the name of the capture cache for `project`. The number in the name must change whenever
/// the cache's format does.
fn cache_name(project: &Path) -> String {
    format!("2-{}", blake3::hash(project.as_os_str().as_bytes()))
}
