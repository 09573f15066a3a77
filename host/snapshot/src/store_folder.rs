//! One folder of the blob store, in which a file gets its name only when it is complete and on disk.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ffi::{OsStr, OsString},
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use tempfile::{NamedTempFile, TempPath};

use crate::{
    disk,
    error::{Context, Error},
};

/// The name of the folder that holds unfinished files, for itself and for the folders beside it.
pub const SCRATCH: &str = "scratch";

#[derive(Clone, Debug)]
pub struct StoreFolder {
    path: PathBuf,
    scratch: PathBuf,
}

impl StoreFolder {
    /// Opens the folder `name` of `store`. A missing one is created for the owner's access only.
    pub fn open(store: &Path, name: &str) -> Result<Self, Error> {
        let path = store.join(name);
        if !path.is_dir() {
            DirBuilder::new().recursive(true).mode(0o700).create(&path).cannot("create", &path)?;
            disk::flush_one(store)?;
        }
        Ok(Self { path, scratch: store.join(SCRATCH) })
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Reads the file that is named by the hash `id`. Any other text counts as a missing id.
    pub fn read(&self, id: &str) -> Result<Vec<u8>, Error> {
        let missing = || Error::Missing(id.chars().take(2 * blake3::OUT_LEN).collect());
        if !blake3::Hash::from_hex(id).is_ok_and(|hash| hash.to_string() == id) {
            return Err(missing());
        }
        let file = self.path_of(id);
        fs::read(&file).optional().cannot("read", &file)?.ok_or_else(missing)
    }

    /// Replaces a file atomically and durably. The file then counts as new in a sweep.
    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let file = self.path_of(name);
        let replace = || -> io::Result<()> {
            let mut temp_file = NamedTempFile::new_in(&self.scratch)?;
            temp_file.write_all(bytes)?;
            temp_file.as_file().sync_all()?;
            temp_file.persist(&file)?;
            Ok(())
        };
        replace().cannot("write", &file)?;
        disk::flush_one(&self.path)
    }

    pub fn batch(&self) -> Result<Batch<'_>, Error> {
        Ok(Batch { folder: self, stored: self.stored_names()?, staged: HashMap::new() })
    }

    pub fn stored_names(&self) -> Result<HashSet<OsString>, Error> {
        Ok(HashSet::from_iter(self.names()?))
    }

    /// Deletes the files that are neither `needed` nor newer than `cutoff`. Returns the names of the
    /// files that remain.
    pub fn sweep(
        &self,
        needed: &BTreeSet<String>,
        cutoff: SystemTime,
    ) -> Result<Vec<String>, Error> {
        let mut kept = Vec::new();
        for name in self.names()? {
            let file = self.path.join(&name);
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

    fn names(&self) -> Result<Vec<OsString>, Error> {
        disk::sorted_names(&self.path).cannot("list", &self.path)
    }
}

/// New files that are flushed together, which is much faster than writing them one by one.
pub struct Batch<'a> {
    folder: &'a StoreFolder,
    stored: HashSet<OsString>,
    staged: HashMap<PathBuf, TempPath>,
}

impl Batch<'_> {
    /// Returns whether the folder will have this file once the batch is committed.
    pub fn contains(&self, name: &str) -> bool {
        self.stored.contains(OsStr::new(name))
            || self.staged.contains_key(&self.folder.path_of(name))
    }

    /// Creates a file that can be filled and then staged. Dropping the file removes it.
    pub fn temp_file(&self) -> Result<NamedTempFile, Error> {
        let scratch = &self.folder.scratch;
        NamedTempFile::new_in(scratch).cannot("write in", scratch)
    }

    /// Adds `file` to the batch, unless the folder has a file of that name already.
    pub fn stage(&mut self, name: &str, file: TempPath) {
        if !self.contains(name) {
            self.staged.insert(self.folder.path_of(name), file);
        }
    }

    pub fn commit(self) -> Result<(), Error> {
        disk::flush(&self.folder.scratch, self.staged.values())?;
        for (path, file) in self.staged {
            file.persist(&path).map_err(io::Error::from).cannot("write", &path)?;
        }
        disk::flush_one(&self.folder.path)
    }
}
