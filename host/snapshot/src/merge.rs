//! Joining the files of several processes in one folder, without losing any.

use std::{
    fs::{self, File, Metadata},
    io,
    path::{Path, PathBuf},
};

use crate::{
    disk::{self, Lock},
    error::{Context, Error},
};

/// Moves the folder `from` into `into`. All three paths must be on one file system.
///
/// A file that is already there with the same bytes is dropped. One that differs, or clashes in
/// type, goes under `clashes` at the same relative path, with `.1`, `.2` and so on appended if that
/// too is taken. Links are moved, never followed. It is safe to run again after a crash, and
/// `from` may be absent.
pub fn merge(from: &Path, into: &Path, clashes: &Path) -> Result<(), Error> {
    if disk::inspect(from)?.is_none() {
        return Ok(());
    }
    fs::create_dir_all(into).cannot("create", into)?;
    // Two merges at once could both find a name free.
    let folder = File::open(into).cannot("open", into)?;
    folder.lock().cannot("lock", into)?;
    let _lock = Lock(folder);

    let mut merge = Merge { from, into, clashes, changed: Vec::new() };
    merge.folder(Path::new(""), true)?;
    merge.changed.dedup();
    disk::flush(into, merge.changed.iter())
}

struct Merge<'a> {
    from: &'a Path,
    into: &'a Path,
    clashes: &'a Path,
    /// The folders to flush.
    changed: Vec<PathBuf>,
}

impl Merge<'_> {
    /// Empties and removes a folder of `from`. Unless it `fits`, `into` has no room for it.
    fn folder(&mut self, folder: &Path, fits: bool) -> Result<(), Error> {
        let origin = self.from.join(folder);
        let home = if fits { self.into.join(folder) } else { self.shelf(folder)? };
        self.changed.push(home.clone());
        for name in disk::names(&origin).cannot("list", &origin)? {
            let (source, target) = (origin.join(&name), home.join(&name));
            let metadata = fs::symlink_metadata(&source).cannot("inspect", &source)?;
            if metadata.is_dir() {
                self.folder(&folder.join(name), fits && disk::claim_folder(&target)?)?;
            } else if !place(&source, &metadata, &target)? {
                let shelf = self.shelf(folder)?;
                first_fit(&shelf.join(name), |target| place(&source, &metadata, target))?;
                self.changed.push(shelf);
            }
        }
        fs::remove_dir(&origin).cannot("remove", &origin)
    }

    /// Makes the folder under `clashes` that stands for `folder`.
    fn shelf(&self, folder: &Path) -> Result<PathBuf, Error> {
        fs::create_dir_all(self.clashes).cannot("create", self.clashes)?;
        let descend = |shelf: PathBuf, name| first_fit(&shelf.join(name), disk::claim_folder);
        folder.iter().try_fold(self.clashes.to_owned(), descend)
    }
}

/// The first of `path`, `path.1`, `path.2` and so on that `claim` accepts.
fn first_fit(path: &Path, claim: impl Fn(&Path) -> Result<bool, Error>) -> Result<PathBuf, Error> {
    let mut candidate = path.to_owned();
    let mut number = 0_u64;
    while !claim(&candidate)? {
        number += 1;
        candidate = path.with_added_extension(number.to_string());
    }
    Ok(candidate)
}

/// Moves a file or link to `target`, unless something different is there.
fn place(source: &Path, metadata: &Metadata, target: &Path) -> Result<bool, Error> {
    let Some(existing) = disk::inspect(target)? else {
        return fs::rename(source, target).cannot("move a file to", target).map(|()| true);
    };
    let same = if metadata.is_symlink() && existing.is_symlink() {
        let read = |link| fs::read_link(link).cannot("read", link);
        read(source)? == read(target)?
    } else if metadata.is_file() && existing.is_file() && metadata.len() == existing.len() {
        hash(source).cannot("read", source)? == hash(target).cannot("read", target)?
    } else {
        false
    };
    if same {
        fs::remove_file(source).cannot("remove", source)?;
    }
    Ok(same)
}

fn hash(file: &Path) -> io::Result<blake3::Hash> {
    Ok(blake3::Hasher::new().update_reader(File::open(file)?)?.finalize())
}
