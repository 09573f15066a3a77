//! The folder that holds snapshots and the contents of their files.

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
    snapshot::Entry,
};

/// How long a process has between storing something and submitting the job that needs it.
const GRACE: Duration = Duration::from_secs(60 * 60);
const MAX_READ: u64 = 64 << 20;

/// Snapshots and blobs, each named by its hash. Any number of processes may share one.
///
/// A file gets its name only when it is whole and on disk. Writers share a lock that
/// [`retain`](Self::retain) takes alone, and readers need none.
#[derive(Clone, Debug)]
pub struct BlobStore {
    pub(crate) blobs: PathBuf,
    pub(crate) manifests: PathBuf,
    pub(crate) scratch: PathBuf,
    caches: PathBuf,
    /// It lists what was left out of each snapshot, under the snapshot's id.
    excluded: PathBuf,
    lock: PathBuf,
}

impl BlobStore {
    /// Opens the vault in `folder`, creating it for its owner alone if need be.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let folder = std::path::absolute(folder).cannot("find", folder)?;
        let [blobs, manifests, scratch, caches, excluded, lock] =
            ["blobs", "manifests", "scratch", "caches", "excluded", "lock"]
                .map(|name| folder.join(name));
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

    /// The snapshot with this id, which may be any text: see [`Error::is_missing`].
    pub fn load(&self, id: &str) -> Result<Snapshot, Error> {
        let (file, manifest) = fetch(&self.manifests, id)?;
        Snapshot::from_manifest(&manifest, &file)
    }

    /// Returns what was left out when this snapshot was last captured, if that is known.
    pub fn excluded(&self, id: &str) -> Vec<Excluded> {
        let bytes = fetch(&self.excluded, id).map(|(_, bytes)| bytes).unwrap_or_default();
        let entries: Vec<(OsString, String)> = postcard::from_bytes(&bytes).unwrap_or_default();
        entries.into_iter().map(|(path, rule)| Excluded { path: path.into(), rule }).collect()
    }

    pub(crate) fn store_excluded(&self, id: &str, excluded: &[Excluded]) -> Result<(), Error> {
        if self.excluded(id) == excluded {
            return Ok(());
        }
        let entries = Vec::from_iter(excluded.iter().map(|it| (it.path.as_os_str(), &it.rule)));
        let bytes = postcard::to_allocvec(&entries).expect("plain data encodes into memory");
        self.write(&self.excluded.join(id), &bytes)
    }

    /// A file of up to 64 MiB, through internal links. `None` if `path` leads to no file.
    pub fn read(&self, snapshot: &Snapshot, path: &Path) -> Result<Option<Vec<u8>>, Error> {
        let Some(blob) = snapshot.blob(path) else { return Ok(None) };
        if blob.size > MAX_READ {
            let limit = ByteSize(MAX_READ).to_string();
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

    /// The blob with this id, checked against it.
    pub fn get(&self, id: &str) -> Result<Vec<u8>, Error> {
        let (file, bytes) = fetch(&self.blobs, id)?;
        if blake3::hash(&bytes).to_string() == id { Ok(bytes) } else { Err(Error::Damaged(file)) }
    }

    /// Drops the snapshots and blobs that `ids`, of either sort, do not need.
    ///
    /// What was captured or put in the last hour is spared, since another process may be about to
    /// submit it. While something is being stored, all is left for a later call.
    pub fn retain(&self, ids: &BTreeSet<String>) -> Result<(), Error> {
        let lock = self.lock_file()?;
        let _lock = match lock.try_lock() {
            Ok(()) => Lock(lock),
            Err(TryLockError::WouldBlock) => return Ok(()),
            Err(TryLockError::Error(cause)) => return Err(cause).cannot("lock", &self.lock),
        };
        let cutoff = SystemTime::now() - GRACE;
        let mut needed = ids.clone();
        for id in sweep(&self.manifests, ids, cutoff)? {
            match self.load(&id) {
                Ok(snapshot) => {
                    let blobs = snapshot.entries.values().filter_map(Entry::blob);
                    needed.extend(blobs.map(|blob| blob.id()));
                }
                // A stray file, such as .DS_Store.
                Err(error) if error.is_missing() => {}
                Err(error) => return Err(error),
            }
        }
        sweep(&self.blobs, &needed, cutoff)?;
        sweep(&self.excluded, ids, cutoff)?;
        sweep(&self.scratch, &BTreeSet::new(), cutoff)?;
        Ok(())
    }

    /// The number in the name changes with the cache's format.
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

    /// Replaces `file` atomically and durably, which also renews its hour of grace.
    pub(crate) fn write(&self, file: &Path, bytes: &[u8]) -> Result<(), Error> {
        let replace = || -> io::Result<()> {
            let mut draft = NamedTempFile::new_in(&self.scratch)?;
            draft.write_all(bytes)?;
            draft.as_file().sync_all()?;
            draft.persist(file)?;
            Ok(())
        };
        replace().cannot("write", file)?;
        file.parent().map_or(Ok(()), disk::flush_one)
    }
}

fn fetch(folder: &Path, id: &str) -> Result<(PathBuf, Vec<u8>), Error> {
    let missing = || Error::Missing(id.chars().take(2 * blake3::OUT_LEN).collect());
    if !blake3::Hash::from_hex(id).is_ok_and(|hash| hash.to_string() == id) {
        return Err(missing());
    }
    let file = folder.join(id);
    let bytes = fs::read(&file).found().cannot("read", &file)?.ok_or_else(missing)?;
    Ok((file, bytes))
}

/// Deletes the files that are neither `needed` nor newer than `cutoff`, and names the rest.
fn sweep(
    folder: &Path,
    needed: &BTreeSet<String>,
    cutoff: SystemTime,
) -> Result<Vec<String>, Error> {
    let mut kept = Vec::new();
    for name in disk::names(folder).cannot("list", folder)? {
        let (file, name) = (folder.join(&name), name.to_string_lossy().into_owned());
        let modified = || fs::symlink_metadata(&file).and_then(|metadata| metadata.modified());
        if needed.contains(&name) || modified().cannot("inspect", &file)? > cutoff {
            kept.push(name);
        } else {
            fs::remove_file(&file).cannot("remove", &file)?;
        }
    }
    Ok(kept)
}
