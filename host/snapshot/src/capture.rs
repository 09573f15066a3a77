//! Copying a project into the vault.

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
    Rules, Snapshot, Vault,
    cache::{self, Cache, Seen},
    disk::{self, Hashing},
    error::{Context, Error},
    snapshot::{Blob, Entry, Node},
    walk::{Found, Walk},
};

impl Vault {
    /// Stores `project` as it is now, durably, and returns it with warnings for the user.
    ///
    /// Only files that changed since the last capture of this folder are read.
    pub fn capture(&self, project: &Path, rules: &Rules) -> Result<(Snapshot, Vec<String>), Error> {
        let started = SystemTime::now();
        let Walk { project, found, warnings, .. } = Walk::new(project, rules)?;
        let _lock = self.lock_for_writing()?;
        let cache_file = self.cache_file(&project);
        let (last, mut next) = (Cache::load(&cache_file), Cache::default());
        let mut intake = Intake::new(self)?;

        let mut entries = BTreeMap::new();
        for Found { path, metadata, link_target } in found {
            let mut mtime = cache::seconds(metadata.mtime());
            let node = if let Some(target) = link_target {
                Node::Link { target: target.into() }
            } else if metadata.is_dir() {
                Node::Folder
            } else {
                let last = last.0.get(path.as_os_str());
                let known = last.and_then(|last| last.unchanged(&metadata));
                let Some(blob) = intake.take(&project.join(&path), known)? else { continue };
                let seen = Seen::new(&metadata, blob, last, started);
                next.0.insert(path.clone().into(), seen);
                mtime = seen.mtime;
                Node::File { blob, executable: metadata.mode() & 0o100 != 0 }
            };
            entries.insert(path, Entry { node, mtime });
        }

        intake.commit()?;
        let snapshot = Snapshot::new(entries);
        self.write(&self.manifests.join(snapshot.id()), &snapshot.manifest())?;
        if next != last {
            self.write(&cache_file, &next.encode())?;
        }
        Ok((snapshot, warnings))
    }
}

/// New blobs, which get their names only once they are safely on disk.
struct Intake<'a> {
    vault: &'a Vault,
    stored: HashSet<OsString>,
    staged: HashMap<PathBuf, TempPath>,
}

impl<'a> Intake<'a> {
    fn new(vault: &'a Vault) -> Result<Self, Error> {
        let stored = disk::names(&vault.blobs).cannot("list", &vault.blobs)?;
        Ok(Self { vault, stored: HashSet::from_iter(stored), staged: HashMap::new() })
    }

    fn holds(&self, blob: &Blob) -> bool {
        self.stored.contains(OsStr::new(&blob.id()))
    }

    /// Copies `source` unless its contents are `known` and stored. `None` if it has gone.
    fn take(&mut self, source: &Path, known: Option<Blob>) -> Result<Option<Blob>, Error> {
        if let Some(blob) = known.filter(|blob| self.holds(blob)) {
            return Ok(Some(blob));
        }
        let Some(file) = open(source).found().in_project(source)? else { return Ok(None) };
        let scratch = &self.vault.scratch;
        let copy = NamedTempFile::new_in(scratch).cannot("write in", scratch)?;
        // The hash is of the very bytes that are copied, whatever happens to the source meanwhile.
        let mut hasher = blake3::Hasher::new();
        let unreadable = |cause| Error::Unreadable { path: source.to_owned(), cause };
        let size = disk::copy(Hashing(file, &mut hasher), unreadable, copy.as_file(), copy.path())?;
        let blob = Blob { hash: hasher.finalize().into(), size };
        if !self.holds(&blob) {
            self.staged.insert(self.vault.blobs.join(blob.id()), copy.into_temp_path());
        }
        Ok(Some(blob))
    }

    fn commit(self) -> Result<(), Error> {
        disk::flush(&self.vault.scratch, self.staged.values())?;
        for (name, copy) in self.staged {
            copy.persist(&name).map_err(io::Error::from).cannot("write", &name)?;
        }
        disk::flush_one(&self.vault.blobs)
    }
}

/// Opens a file up to its present length, so that a growing log has an end. Should it have become
/// a link or a pipe since the walk, that is neither followed nor waited for.
fn open(path: &Path) -> io::Result<io::Take<File>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let length = file.metadata()?.len();
    Ok(file.take(length))
}
