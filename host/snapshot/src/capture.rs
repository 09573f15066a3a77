//! Copies a project into the blob store.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use rustix::fs::{Mode, OFlags};
use tempfile::{NamedTempFile, TempPath};

use crate::{
    BlobStore, IgnoreRules, Snapshot, Survey,
    cache::{self, Cache, CachedFile},
    disk::{self, HashingReader},
    error::{Context, Error},
    rules::{Excluded, Secrets},
    snapshot::{Blob, Node, SnapshotEntry},
    walk::{FoundEntry, Walk},
};

impl BlobStore {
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
        let cache_file = self.cache_file(&project);
        let secrets = Secrets::new(rules);
        let last = Cache::load(&cache_file);
        let mut next = Cache { scan: secrets.fingerprint(), ..Cache::default() };
        let is_same_scan = last.scan == next.scan;
        let mut batch = BlobBatch::new(self)?;

        let mut entries = BTreeMap::new();
        for FoundEntry { path, metadata, link_target, is_explicitly_included } in found {
            let mut mtime = cache::seconds(metadata.mtime());
            let node = if let Some(target) = link_target {
                Node::Link { target: target.into() }
            } else if metadata.is_dir() {
                Node::Folder
            } else {
                let last = last.files.get(path.as_os_str());
                let was_clean = is_same_scan && last.is_some_and(|last| last.is_clean);
                let known = last.and_then(|last| last.blob_if_unchanged(&metadata));
                let (blob, is_clean) = match known {
                    Some(blob)
                        if batch.is_stored(&blob) && (was_clean || is_explicitly_included) =>
                    {
                        (blob, was_clean)
                    }
                    _ => {
                        let Some(copy) = batch.copy(&project.join(&path), &secrets)? else {
                            continue;
                        };
                        if let Some(what) = copy.secret.as_ref().filter(|_| !is_explicitly_included)
                        {
                            excluded.push(Excluded::secret(path, what));
                            continue;
                        }
                        batch.stage(&copy.blob, copy.file);
                        (copy.blob, copy.secret.is_none())
                    }
                };
                let mut cached = CachedFile::new(&metadata, blob, last, started);
                cached.is_clean = is_clean;
                next.files.insert(path.clone().into(), cached);
                mtime = cached.mtime;
                Node::File { blob, executable: metadata.mode() & 0o100 != 0 }
            };
            entries.insert(path, SnapshotEntry { node, mtime });
        }

        batch.commit()?;
        let snapshot = Snapshot::new(entries);
        self.write(&self.manifests.join(snapshot.id()), &snapshot.manifest())?;
        if next != last {
            self.write(&cache_file, &next.encode())?;
        }
        self.store_excluded(snapshot.id(), &excluded)?;
        warnings.extend(Excluded::warnings(&excluded));
        Ok((snapshot, warnings))
    }

    /// Does the same as [`survey`](crate::survey), but reads only what a capture would.
    pub fn survey(&self, project: &Path, rules: &IgnoreRules) -> Result<Survey, Error> {
        let walk = Walk::new(project, rules)?;
        let cache = Cache::load(&self.cache_file(&walk.project));
        walk.survey(rules, &cache)
    }
}

/// A project file that has been copied to the scratch folder. Dropping it removes the copy.
struct ScratchCopy {
    file: TempPath,
    blob: Blob,
    /// A description of the secret that the file contains, if any.
    secret: Option<String>,
}

/// A batch of new blobs, which get their final names only once they are safely on disk.
struct BlobBatch<'a> {
    blob_store: &'a BlobStore,
    stored: HashSet<OsString>,
    staged: HashMap<PathBuf, TempPath>,
}

impl<'a> BlobBatch<'a> {
    fn new(blob_store: &'a BlobStore) -> Result<Self, Error> {
        let stored = disk::sorted_names(&blob_store.blobs).cannot("list", &blob_store.blobs)?;
        Ok(Self { blob_store, stored: HashSet::from_iter(stored), staged: HashMap::new() })
    }

    fn is_stored(&self, blob: &Blob) -> bool {
        self.stored.contains(OsStr::new(&blob.id()))
    }

    /// Copies `source` to the scratch folder. Returns `None` if `source` no longer exists.
    fn copy(&self, source: &Path, secrets: &Secrets) -> Result<Option<ScratchCopy>, Error> {
        let Some(file) = open(source).optional().in_project(source)? else { return Ok(None) };
        let scratch = &self.blob_store.scratch;
        let copy = NamedTempFile::new_in(scratch).cannot("write in", scratch)?;
        // One read feeds the copy, the hash and the scan, so they agree even if the source changes.
        let mut hasher = blake3::Hasher::new();
        let mut scan = secrets.scan(HashingReader(file, &mut hasher));
        let unreadable = |cause| Error::Unreadable { path: source.to_owned(), cause };
        let size = disk::copy(&mut scan, unreadable, copy.as_file(), copy.path())?;
        let secret = scan.finish();
        let blob = Blob { hash: hasher.finalize().into(), size };
        Ok(Some(ScratchCopy { file: copy.into_temp_path(), blob, secret }))
    }

    fn stage(&mut self, blob: &Blob, file: TempPath) {
        if !self.is_stored(blob) {
            self.staged.insert(self.blob_store.blobs.join(blob.id()), file);
        }
    }

    fn commit(self) -> Result<(), Error> {
        disk::flush(&self.blob_store.scratch, self.staged.values())?;
        for (name, copy) in self.staged {
            copy.persist(&name).map_err(io::Error::from).cannot("write", &name)?;
        }
        disk::flush_one(&self.blob_store.blobs)
    }
}

/// Opens a file for reading up to its current length, so that reading a growing log ends. If the
/// file has become a link or a pipe since the walk, this neither follows it nor blocks on it.
pub(crate) fn open(path: &Path) -> io::Result<io::Take<File>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let length = file.metadata()?.len();
    Ok(file.take(length))
}
