//! Reads a project's files and uploads them, apart from those that hold a secret. This is the
//! client's half of making a snapshot.

use std::{
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
    time::SystemTime,
};

use crate::{
    cache::{self, Cache, CachedFile},
    disk::{self, HashingReader},
    entry::{Blob, Entries, Node, SnapshotEntry},
    error::{Context, Error},
    rules::{Excluded, IgnoreRules, Secrets},
    snapshot::Snapshot,
    upload::{Summary, UploadWriter},
    walk::{FoundEntry, Walk},
};

/// Writes `project` as it is now to `out`, as an upload for
/// [`BlobStore::receive`](crate::BlobStore::receive). Returns the snapshot and warnings for the user.
///
/// `last_capture` comes from [`BlobStore::last_capture`](crate::BlobStore::last_capture). Only files
/// that have changed since then are read, unless the credentials to look for have changed.
pub fn capture(
    project: &Path,
    rules: &IgnoreRules,
    last_capture: &[u8],
    out: impl Write,
) -> Result<(Snapshot, Vec<String>), Error> {
    let started = SystemTime::now();
    let Walk { project: folder, found, mut warnings, mut excluded, .. } =
        Walk::new(project, rules)?;
    let secrets = rules.secrets();
    let mut capture = Capture {
        project: &folder,
        cache: Cache { scan: secrets.fingerprint(), ..Cache::default() },
        secrets,
        last_cache: Cache::decode(last_capture),
        started,
        upload: UploadWriter(out),
        entries: Entries::new(),
        secret_files: Vec::new(),
    };
    for entry in found {
        capture.add(entry)?;
    }

    let Capture { upload, entries, cache, secret_files, .. } = capture;
    let snapshot = Snapshot::new(entries);
    excluded.extend(secret_files);
    warnings.extend(Excluded::warnings(&excluded));
    upload.finish(&Summary {
        project: project.into(),
        manifest: snapshot.manifest(),
        cache,
        excluded: excluded.into_iter().map(|entry| (entry.path.into(), entry.rule)).collect(),
    })?;
    Ok((snapshot, warnings))
}

/// A capture in progress.
struct Capture<'a, W> {
    project: &'a Path,
    secrets: Secrets<'a>,
    last_cache: Cache,
    /// A time before the walk that found the entries.
    started: SystemTime,
    upload: UploadWriter<W>,
    entries: Entries,
    /// The cache for the next capture of this project.
    cache: Cache,
    /// The files that were left out because they hold a secret.
    secret_files: Vec<Excluded>,
}

/// The contents of a file that is part of the snapshot.
struct Contents {
    blob: Blob,
    /// Whether a scan for the current secrets has found none in the file.
    is_clean: bool,
}

impl<W: Write> Capture<'_, W> {
    fn add(&mut self, found: FoundEntry) -> Result<(), Error> {
        let node = match found.link_target {
            Some(target) => Node::Link { target: target.into() },
            None if found.metadata.is_dir() => Node::Folder,
            None => return self.add_file(found),
        };
        let mtime = cache::seconds(found.metadata.mtime());
        self.entries.insert(found.path, SnapshotEntry { node, mtime });
        Ok(())
    }

    fn add_file(&mut self, file: FoundEntry) -> Result<(), Error> {
        let last = self.last_cache.files.get(file.path.as_os_str()).copied();
        let contents = match last.and_then(|last| self.cached_contents(&file, &last)) {
            Some(contents) => Some(contents),
            None => self.upload_contents(&file)?,
        };
        let Some(Contents { blob, is_clean }) = contents else { return Ok(()) };

        let mut cached = CachedFile::new(&file.metadata, blob, last.as_ref(), self.started);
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
        may_be_sent.then_some(Contents { blob, is_clean })
    }

    /// Reads a file and uploads it. Returns `None` if the file has gone or is left out.
    fn upload_contents(&mut self, file: &FoundEntry) -> Result<Option<Contents>, Error> {
        let source = self.project.join(&file.path);
        let Some(reader) = disk::open_project_file(&source).optional().in_project(&source)? else {
            return Ok(None);
        };
        // One read feeds the upload, the hash and the scan, so they agree even if the file changes.
        let mut hasher = blake3::Hasher::new();
        let mut scan = self.secrets.scan(HashingReader(reader, &mut hasher));
        let unreadable = |cause: io::Error| Error::Unreadable { path: source.clone(), cause };
        let size = disk::copy(&mut scan, unreadable, &mut self.upload, Error::Send)?;
        let secret = scan.finish();
        if let Some(what) = &secret
            && !file.is_explicitly_included
        {
            self.upload.discard_file()?;
            self.secret_files.push(Excluded::secret(file.path.clone(), what));
            return Ok(None);
        }
        self.upload.keep_file()?;
        let blob = Blob { hash: hasher.finalize().into(), size };
        Ok(Some(Contents { blob, is_clean: secret.is_none() }))
    }
}
