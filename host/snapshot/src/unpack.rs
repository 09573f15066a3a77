//! Unpacking an archive that a stranger's computer made.

use std::{
    cell::Cell,
    collections::BTreeSet,
    fs::{self, Permissions},
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use tar::{Archive, Entry, EntryType};

use crate::{
    DiskGuard, disk,
    error::{Context, Error},
    link,
};

/// The most that may precede an entry's contents or follow the last. `tar` holds it in memory.
const MAX_HEADERS: u64 = 1 << 20;
const MAX_WARNINGS: usize = 100;
/// Files, links and folders. Each costs the host an inode, and memory.
const MAX_ENTRIES: usize = 1_000_000;
const MAX_BYTES_OF_NAMES: usize = 128 << 20;

/// Whether a relative path leaves room for the host's own part of it, on any file system, and is
/// shallow enough for whatever walks the tree by recursion.
pub fn is_manageable(path: &Path) -> bool {
    path.as_os_str().len() <= 2048
        && path.iter().count() <= 100
        && path.iter().all(|name| name.len() <= 255 && !name.as_encoded_bytes().contains(&0))
}

/// Unpacks `tar` durably into `into`, which is created, and returns what it skipped and why.
///
/// Nothing is written outside `into` or through a link. Only files, folders and links that stay
/// inside are made, and of their metadata only a file's mtime and executable bit are kept.
/// A stream with no bytes is an empty archive. One that is cut short is an error, and leaves only
/// whole files. So is one that there is no `room` for.
///
/// `origins` are the absolute paths that the archive's top folder has on the machine. There may be
/// several, if a link leads there. A link to a path below one of them is made relative, so that it
/// works wherever the files are put.
pub fn unpack(
    tar: impl Read,
    into: &Path,
    origins: &[PathBuf],
    room: &mut DiskGuard,
) -> Result<Vec<String>, Error> {
    fs::create_dir_all(into).cannot("create", into)?;
    let mut stream = BufReader::new(tar);
    if stream.fill_buf().map_err(Error::Archive)?.is_empty() {
        return Ok(Vec::new());
    }
    let allowance = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(Metered { stream, allowance: &allowance });
    let mut target =
        Target { root: into, origins, written: BTreeSet::new(), room, entries: 0, names: 0 };
    let (mut warnings, mut skipped) = (Vec::new(), 0);

    for entry in archive.entries().map_err(Error::Archive)? {
        let mut entry = entry.map_err(Error::Archive)?;
        let name = entry.path().map_err(Error::Archive)?.into_owned();
        target.room.take(entry.size())?;
        if !entry.header().entry_type().is_dir() {
            target.count(&name)?;
        }
        allowance.set(entry.size());
        if let Outcome::Skipped(reason) = target.extract(&name, &mut entry)? {
            skipped += 1;
            if skipped <= MAX_WARNINGS {
                let name: String = name.to_string_lossy().chars().take(200).collect();
                warnings.push(format!("{name:?} was not downloaded: {reason}"));
            }
        }
        // Contents that were not wanted are passed over as part of the next headers.
        allowance.set(allowance.get().saturating_add(MAX_HEADERS));
    }
    if skipped > MAX_WARNINGS {
        warnings.push(format!("{} more entries were not downloaded", skipped - MAX_WARNINGS));
    }

    // `tar` stops alike at the first of the two closing blocks and at a lost connection.
    let mut rest = archive.into_inner().stream.take(MAX_HEADERS);
    if io::copy(&mut rest, &mut io::sink()).map_err(Error::Archive)? < 512 {
        return Err(cut_short());
    }
    disk::flush(into, target.written.iter())?;
    Ok(warnings)
}

fn cut_short() -> Error {
    Error::Archive(io::Error::new(io::ErrorKind::UnexpectedEof, "it ends early"))
}

/// A stream that fails once its allowance is used up.
struct Metered<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(count)
    }
}

enum Outcome {
    Done,
    Skipped(&'static str),
}

struct Target<'a> {
    root: &'a Path,
    origins: &'a [PathBuf],
    /// The files and folders to flush.
    written: BTreeSet<PathBuf>,
    room: &'a mut DiskGuard,
    entries: usize,
    /// The bytes of the entries' names.
    names: usize,
}

impl Target<'_> {
    fn count(&mut self, name: &Path) -> Result<(), Error> {
        self.entries += 1;
        self.names += name.as_os_str().len();
        if self.entries > MAX_ENTRIES || self.names > MAX_BYTES_OF_NAMES {
            return Err(Error::TooManyFiles);
        }
        self.room.take_entries(1)
    }

    fn extract(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> Result<Outcome, Error> {
        const TAKEN: Outcome = Outcome::Skipped("a file, link or folder is in its way");
        let Some(path) = link::confine(name) else {
            return Ok(Outcome::Skipped("its name leads outside"));
        };
        let linked = entry.link_name().map_err(Error::Archive)?.unwrap_or_default().into_owned();
        if !is_manageable(&path) || !is_manageable(&linked) {
            return Ok(Outcome::Skipped("its name, or its link's, is too long or too deep"));
        }
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(Outcome::Done);
        }
        if kind.is_dir() {
            return Ok(if self.make_folders(&path)? { Outcome::Done } else { TAKEN });
        }
        let Some(folder) = path.parent() else { return Ok(TAKEN) };
        let destination = self.root.join(&path);
        if !self.make_folders(folder)? || disk::inspect(&destination)?.is_some_and(|it| it.is_dir())
        {
            return Ok(TAKEN);
        }

        match kind {
            EntryType::Regular | EntryType::Continuous => {
                write_file(entry, &self.root.join(folder), &destination)?;
                self.written.insert(destination);
            }
            EntryType::Symlink => {
                let Some(target) = local_target(self.origins, folder, &linked) else {
                    return Ok(Outcome::Skipped("it is a link that may lead outside"));
                };
                self.clear(&destination)?;
                symlink(&target, &destination).cannot("create", &destination)?;
            }
            EntryType::Link => match link::confine(&linked).map(|path| self.root.join(path)) {
                // How tar stores a file that it was given twice.
                Some(original) if original == destination => {}
                Some(original) if self.written.contains(&original) && original.is_file() => {
                    self.clear(&destination)?;
                    fs::hard_link(original, &destination).cannot("create", &destination)?;
                    self.written.insert(destination);
                }
                _ => return Ok(Outcome::Skipped("it is a hard link to no file of the archive")),
            },
            _ => return Ok(Outcome::Skipped("it is not a plain file, folder or link")),
        }
        Ok(Outcome::Done)
    }

    /// Makes `folder` and its parents, unless a file or link has one of their names.
    fn make_folders(&mut self, folder: &Path) -> Result<bool, Error> {
        let mut path = self.root.to_owned();
        self.written.insert(path.clone());
        for name in folder {
            path.push(name);
            if !disk::claim_folder(&path)? {
                return Ok(false);
            }
            if self.written.insert(path.clone()) {
                self.count(folder)?;
            }
        }
        Ok(true)
    }

    fn clear(&mut self, file: &Path) -> Result<(), Error> {
        self.written.remove(file);
        fs::remove_file(file).found().cannot("replace", file).map(drop)
    }
}

/// The target to give a link in `folder` that had `target` on the machine, or none if it may lead
/// outside. See [`unpack`] for `origins`.
pub fn local_target(origins: &[PathBuf], folder: &Path, target: &Path) -> Option<PathBuf> {
    if stays_inside(folder, target) {
        return Some(target.to_owned());
    }
    if target.as_os_str().is_empty() {
        return None;
    }
    let from_root = |path: &Path| link::confine(path.strip_prefix("/").ok()?);
    origins.iter().find_map(|origin| {
        let absolute = from_root(&origin.join(folder).join(target))?;
        let inside = absolute.strip_prefix(from_root(origin)?).ok()?;
        Some(link::relative(folder, inside))
    })
}

/// Whether a link in `folder` stays inside whatever other links are made. A `..` after a name
/// never does, since that name may be a link to the top.
fn stays_inside(folder: &Path, target: &Path) -> bool {
    let mut rest = target.components().skip_while(|part| !matches!(part, Component::Normal(_)));
    !target.as_os_str().is_empty()
        && link::confine(&folder.join(target)).is_some()
        && rest.all(|part| matches!(part, Component::Normal(_)))
}

/// Gives the file its name by a rename, which replaces a link there instead of following it.
fn write_file(entry: &mut Entry<impl Read>, folder: &Path, path: &Path) -> Result<(), Error> {
    let executable = entry.header().mode().is_ok_and(|mode| mode & 0o100 != 0);
    let mtime = entry.header().mtime().ok().map(Duration::from_secs);
    let size = entry.size();
    let draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(if executable { 0o755 } else { 0o644 }))
        .tempfile_in(folder)
        .cannot("write", path)?;
    if disk::copy(entry, Error::Archive, draft.as_file(), path)? != size {
        return Err(cut_short());
    }
    if let Some(mtime) = mtime.and_then(|mtime| UNIX_EPOCH.checked_add(mtime)) {
        draft.as_file().set_modified(mtime).cannot("set the time of", path)?;
    }
    draft.persist(path).map(drop).map_err(io::Error::from).cannot("write", path)
}
