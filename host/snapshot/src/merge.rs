//! Merges the output files of several processes into one folder, without losing any.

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
/// A file that is already there with the same bytes is dropped. A file that differs in contents or
/// type goes under `clashes` at the same relative path, with `.1`, `.2` and so on appended if that
/// name is taken too. Links are moved, never followed. The merge is safe to run again after a
/// crash, and `from` may be absent.
pub fn merge(from: &Path, into: &Path, clashes: &Path) -> Result<(), Error> {
    if disk::inspect(from)?.is_none() {
        return Ok(());
    }
    fs::create_dir_all(into).cannot("create", into)?;
    // Without the lock, two concurrent merges could both find the same name free.
    let folder = File::open(into).cannot("open", into)?;
    folder.lock().cannot("lock", into)?;
    let _lock = Lock(folder);

    let mut merge = Merge { from, into, clashes, changed: Vec::new() };
    merge.move_folder(Path::new(""), true)?;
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
    /// Moves the contents of a folder of `from`, and removes the folder. If `has_target` is false,
    /// `into` has no such folder because a file or link is in the way, so all goes to `clashes`.
    fn move_folder(&mut self, folder: &Path, has_target: bool) -> Result<(), Error> {
        let origin = self.from.join(folder);
        let destination =
            if has_target { self.into.join(folder) } else { self.make_clash_folder(folder)? };
        self.changed.push(destination.clone());
        for name in disk::sorted_names(&origin).cannot("list", &origin)? {
            let source = origin.join(&name);
            let target = destination.join(&name);
            let metadata = fs::symlink_metadata(&source).cannot("inspect", &source)?;
            if metadata.is_dir() {
                let child_has_target = has_target && disk::ensure_folder(&target)?;
                self.move_folder(&folder.join(name), child_has_target)?;
                continue;
            }
            let was_moved = try_move(&source, &metadata, &target)?;
            if !was_moved {
                let clash_folder = self.make_clash_folder(folder)?;
                claim_numbered_path(&clash_folder.join(name), |target| {
                    try_move(&source, &metadata, target)
                })?;
                self.changed.push(clash_folder);
            }
        }
        fs::remove_dir(&origin).cannot("remove", &origin)
    }

    /// Creates the folder under `clashes` that corresponds to `folder`, and returns its path.
    fn make_clash_folder(&self, folder: &Path) -> Result<PathBuf, Error> {
        fs::create_dir_all(self.clashes).cannot("create", self.clashes)?;
        let descend =
            |parent: PathBuf, name| claim_numbered_path(&parent.join(name), disk::ensure_folder);
        folder.iter().try_fold(self.clashes.to_owned(), descend)
    }
}

/// Returns the first of `path`, `path.1`, `path.2` and so on that `claim` accepts.
fn claim_numbered_path(
    path: &Path,
    claim: impl Fn(&Path) -> Result<bool, Error>,
) -> Result<PathBuf, Error> {
    let mut candidate = path.to_owned();
    let mut number = 0_u64;
    while !claim(&candidate)? {
        number += 1;
        candidate = path.with_added_extension(number.to_string());
    }
    Ok(candidate)
}

/// Moves a file or link to `target`, or deletes it if an identical one is there. Returns false, and
/// leaves `source` alone, if something different is at `target`.
fn try_move(source: &Path, metadata: &Metadata, target: &Path) -> Result<bool, Error> {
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
