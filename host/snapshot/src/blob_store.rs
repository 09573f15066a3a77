//! Manages the folder that stores snapshots and the contents of their files.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;
use tempfile::NamedTempFile;

use crate::{
    Excluded, Snapshot,
    disk::{self, Lock},
    error::{Context, Error},
    snapshot::SnapshotEntry,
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
    pub(crate) blobs: PathBuf,
    pub(crate) manifests: PathBuf,
    pub(crate) scratch: PathBuf,
    caches: PathBuf,
    /// This folder lists the paths that were left out of each snapshot, under the snapshot's id.
    excluded: PathBuf,
    lock: PathBuf,
}

impl BlobStore {
    /// Opens the blob store in `folder`. Missing folders are created for the owner's access only.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let folder = std::path::absolute(folder).cannot("find", folder)?;
        let blobs = folder.join("blobs");
        let manifests = folder.join("manifests");
        let scratch = folder.join("scratch");
        let caches = folder.join("caches");
        let excluded = folder.join("excluded");
        let lock = folder.join("lock");
        for part in [&blobs, &manifests, &scratch, &caches, &excluded] {
            if !part.is_dir() {
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(part)
                    .cannot("create", part)?;
                disk::flush_one(&folder)?;
            }
        }
        Ok(Self { blobs, manifests, scratch, caches, excluded, lock })
    }

    /// Loads the snapshot with this id. The id may be any text: see [`Error::is_missing`].
    pub fn load(&self, id: &str) -> Result<Snapshot, Error> {
        let (file, manifest) = read_by_id(&self.manifests, id)?;
        Snapshot::from_manifest(&manifest, &file)
    }

    /// Returns what was left out when this snapshot was last captured, if that is known.
    pub fn excluded(&self, id: &str) -> Vec<Excluded> {
        let bytes = read_by_id(&self.excluded, id).map(|(_, bytes)| bytes).unwrap_or_default();
        let entries: Vec<(OsString, String)> = postcard::from_bytes(&bytes).unwrap_or_default();
        entries.into_iter().map(|(path, rule)| Excluded { path: path.into(), rule }).collect()
    }

    pub(crate) fn store_excluded(&self, id: &str, excluded: &[Excluded]) -> Result<(), Error> {
        if self.excluded(id) == excluded {
            return Ok(());
        }
        let entries =
            Vec::from_iter(excluded.iter().map(|entry| (entry.path.as_os_str(), &entry.rule)));
        let bytes = postcard::to_allocvec(&entries).expect("plain data encodes into memory");
        self.write(&self.excluded.join(id), &bytes)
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
        self.write(&self.blobs.join(&id), bytes)?;
        Ok(id)
    }

    /// Reads the blob with this id, and checks that its hash matches the id.
    pub fn get(&self, id: &str) -> Result<Vec<u8>, Error> {
        let (file, bytes) = read_by_id(&self.blobs, id)?;
        if blake3::hash(&bytes).to_string() == id { Ok(bytes) } else { Err(Error::Damaged(file)) }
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
        for id in sweep(&self.manifests, ids, cutoff)? {
            match self.load(&id) {
                Ok(snapshot) => {
                    let blobs = snapshot.entries.values().filter_map(SnapshotEntry::blob);
                    needed.extend(blobs.map(|blob| blob.id()));
                }
                // The folder may contain a stray file, such as .DS_Store.
                Err(error) if error.is_missing() => {}
                Err(error) => return Err(error),
            }
        }
        sweep(&self.blobs, &needed, cutoff)?;
        sweep(&self.excluded, ids, cutoff)?;
        sweep(&self.scratch, &BTreeSet::new(), cutoff)?;
        Ok(())
    }

    /// Returns the path of the capture cache for `project`. The number in the file name must change
    /// whenever the cache's format does.
    pub(crate) fn cache_file(&self, project: &Path) -> PathBuf {
        self.caches.join(format!("2-{}", blake3::hash(project.as_os_str().as_bytes())))
    }

    pub(crate) fn lock_for_writing(&self) -> Result<Lock, Error> {
        let lock = self.lock_file()?;
        lock.lock_shared().cannot("lock", &self.lock)?;
        Ok(Lock(lock))
    }

    fn lock_file(&self) -> Result<File, Error> {
        // NFS grants a shared lock only to a reader, and an exclusive one only to a writer.
        let file = File::options().read(true).append(true).create(true).open(&self.lock);
        file.cannot("open", &self.lock)
    }

    /// Replaces `file` atomically and durably, which also restarts its grace period.
    pub(crate) fn write(&self, file: &Path, bytes: &[u8]) -> Result<(), Error> {
        let replace = || -> io::Result<()> {
            let mut temp_file = NamedTempFile::new_in(&self.scratch)?;
            temp_file.write_all(bytes)?;
            temp_file.as_file().sync_all()?;
            temp_file.persist(file)?;
            Ok(())
        };
        replace().cannot("write", file)?;
        file.parent().map_or(Ok(()), disk::flush_one)
    }
}

fn read_by_id(folder: &Path, id: &str) -> Result<(PathBuf, Vec<u8>), Error> {
    let missing = || Error::Missing(id.chars().take(2 * blake3::OUT_LEN).collect());
    if !blake3::Hash::from_hex(id).is_ok_and(|hash| hash.to_string() == id) {
        return Err(missing());
    }
    let file = folder.join(id);
    let bytes = fs::read(&file).optional().cannot("read", &file)?.ok_or_else(missing)?;
    Ok((file, bytes))
}

/// Deletes the files that are neither `needed` nor newer than `cutoff`. Returns the names of the
/// files that remain.
fn sweep(
    folder: &Path,
    needed: &BTreeSet<String>,
    cutoff: SystemTime,
) -> Result<Vec<String>, Error> {
    let mut kept = Vec::new();
    for name in disk::sorted_names(folder).cannot("list", folder)? {
        let file = folder.join(&name);
        let name = name.to_string_lossy().into_owned();
        let modified = || fs::symlink_metadata(&file).and_then(|metadata| metadata.modified());
        if needed.contains(&name) || modified().cannot("inspect", &file)? > cutoff {
            kept.push(name);
        } else {
            fs::remove_file(&file).cannot("remove", &file)?;
        }
    }
    Ok(kept)
}
