//! Copies a project's files into the folder of blobs, apart from those that hold a secret.

use std::{os::unix::fs::MetadataExt, path::Path, time::SystemTime};

use tempfile::TempPath;

use crate::{
    cache::{self, Cache, CachedFile},
    disk::{self, HashingReader},
    entry::{Blob, Entries, Node, SnapshotEntry},
    error::{Context, Error},
    rules::{Excluded, Secrets},
    snapshot::Snapshot,
    store_folder::Batch,
    walk::FoundEntry,
};

/// A capture in progress.
pub struct Capture<'a> {
    project: &'a Path,
    secrets: Secrets<'a>,
    last_cache: &'a Cache,
    started: SystemTime,
    blobs: Batch<'a>,
    entries: Entries,
    cache: Cache,
    secret_files: Vec<Excluded>,
}

/// The result of a capture, whose blobs are on disk.
pub struct Captured {
    pub snapshot: Snapshot,
    /// The cache for the next capture of this project.
    pub cache: Cache,
    /// The files that were left out because they hold a secret.
    pub secret_files: Vec<Excluded>,
}

/// The contents of a file that is part of the snapshot.
struct Contents {
    blob: Blob,
    /// Whether a scan for the current secrets has found none in the file.
    is_clean: bool,
}

/// A project file that has been copied to the scratch folder. Dropping it removes the copy.
struct ScratchCopy {
    file: TempPath,
    blob: Blob,
    /// A description of the secret that the file contains, if any.
    secret: Option<String>,
}

impl<'a> Capture<'a> {
    /// Begins a capture of the entries that a walk found after the time `started`.
    pub fn new(
        project: &'a Path,
        secrets: Secrets<'a>,
        last_cache: &'a Cache,
        started: SystemTime,
        blobs: Batch<'a>,
    ) -> Self {
        Self {
            project,
            cache: Cache { scan: secrets.fingerprint(), ..Cache::default() },
            secrets,
            last_cache,
            started,
            blobs,
            entries: Entries::new(),
            secret_files: Vec::new(),
        }
    }

    pub fn add(&mut self, found: FoundEntry) -> Result<(), Error> {
        let node = match found.link_target {
            Some(target) => Node::Link { target: target.into() },
            None if found.metadata.is_dir() => Node::Folder,
            None => return self.add_file(found),
        };
        let mtime = cache::seconds(found.metadata.mtime());
        self.entries.insert(found.path, SnapshotEntry { node, mtime });
        Ok(())
    }

    pub fn commit(self) -> Result<Captured, Error> {
        self.blobs.commit()?;
        let snapshot = Snapshot::new(self.entries);
        Ok(Captured { snapshot, cache: self.cache, secret_files: self.secret_files })
    }

    fn add_file(&mut self, file: FoundEntry) -> Result<(), Error> {
        let last = self.last_cache.files.get(file.path.as_os_str());
        let contents = match last.and_then(|last| self.cached_contents(&file, last)) {
            Some(contents) => Some(contents),
            None => self.store_contents(&file)?,
        };
        let Some(Contents { blob, is_clean }) = contents else { return Ok(()) };

        let mut cached = CachedFile::new(&file.metadata, blob, last, self.started);
        cached.is_clean = is_clean;
        self.cache.files.insert(file.path.clone().into(), cached);
        let node = Node::File { blob, executable: file.metadata.mode() & 0o100 != 0 };
        self.entries.insert(file.path, SnapshotEntry { node, mtime: cached.mtime });
        Ok(())
    }

    /// Returns what the last capture found in a file, if the file need not be read again.
    fn cached_contents(&self, file: &FoundEntry, last: &CachedFile) -> Option<Contents> {
        let blob = last.blob_if_unchanged(&file.metadata)?;
        let is_clean = last.is_clean && self.last_cache.scan == self.cache.scan;
        let may_be_sent = is_clean || file.is_explicitly_included;
        (may_be_sent && self.blobs.is_stored(&blob.id())).then_some(Contents { blob, is_clean })
    }

    /// Reads a file and stages its blob. Returns `None` if the file has gone or is left out.
    fn store_contents(&mut self, file: &FoundEntry) -> Result<Option<Contents>, Error> {
        let Some(copy) = self.copy(&self.project.join(&file.path))? else { return Ok(None) };
        if let Some(what) = &copy.secret
            && !file.is_explicitly_included
        {
            self.secret_files.push(Excluded::secret(file.path.clone(), what));
            return Ok(None);
        }
        self.blobs.stage(&copy.blob.id(), copy.file);
        Ok(Some(Contents { blob: copy.blob, is_clean: copy.secret.is_none() }))
    }

    /// Copies `source` to the scratch folder. Returns `None` if `source` no longer exists.
    fn copy(&self, source: &Path) -> Result<Option<ScratchCopy>, Error> {
        let file = disk::open_project_file(source).optional().in_project(source)?;
        let Some(file) = file else { return Ok(None) };
        let copy = self.blobs.temp_file()?;
        // One read feeds the copy, the hash and the scan, so they agree even if the source changes.
        let mut hasher = blake3::Hasher::new();
        let mut scan = self.secrets.scan(HashingReader(file, &mut hasher));
        let unreadable = |cause| Error::Unreadable { path: source.to_owned(), cause };
        let size = disk::copy(&mut scan, unreadable, copy.as_file(), copy.path())?;
        let secret = scan.finish();
        let blob = Blob { hash: hasher.finalize().into(), size };
        Ok(Some(ScratchCopy { file: copy.into_temp_path(), blob, secret }))
    }
}
