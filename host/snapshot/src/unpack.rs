//! Unpacks a tar archive that comes from an untrusted machine.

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

/// The most bytes that may precede an entry's contents or follow the last entry. The limit is
/// needed because the `tar` crate keeps headers in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_WARNINGS: usize = 100;
/// The most files, links and folders in one archive. Each costs the host an inode and some memory.
const MAX_ENTRIES: usize = 1_000_000;
const MAX_NAME_BYTES: usize = 128 << 20;

/// Returns whether a relative path is short enough for any file system once the host's prefix is
/// added, and shallow enough for code that walks the tree recursively.
pub fn is_within_path_limits(path: &Path) -> bool {
    path.as_os_str().len() <= 2048
        && path.iter().count() <= 100
        && path.iter().all(|name| name.len() <= 255 && !name.as_encoded_bytes().contains(&0))
}

/// Unpacks `tar` durably into `into`, which is created. Returns warnings about skipped entries.
///
/// Nothing is written outside `into` or through a link. Only files, folders and links that stay
/// inside are created, and of their metadata only a file's mtime and executable bit are kept.
/// A stream with no bytes is an empty archive. An archive that is truncated, or that `disk_guard`
/// has no space for, is an error and leaves only complete files.
///
/// `origins` are the absolute paths that the archive's top folder has on the machine. There may be
/// several, if a link leads there. A link to a path below one of them is made relative, so that it
/// works wherever the files are put.
pub fn unpack(
    tar: impl Read,
    into: &Path,
    origins: &[PathBuf],
    disk_guard: &mut DiskGuard,
) -> Result<Vec<String>, Error> {
    fs::create_dir_all(into).cannot("create", into)?;
    let mut stream = BufReader::new(tar);
    if stream.fill_buf().map_err(Error::Archive)?.is_empty() {
        return Ok(Vec::new());
    }
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(LimitedReader { stream, allowance: &allowance });
    let mut unpacker = Unpacker {
        root: into,
        origins,
        written: BTreeSet::new(),
        disk_guard,
        entry_count: 0,
        name_bytes: 0,
    };
    let mut warnings = Vec::new();
    let mut skipped = 0;

    for entry in archive.entries().map_err(Error::Archive)? {
        let mut entry = entry.map_err(Error::Archive)?;
        let name = entry.path().map_err(Error::Archive)?.into_owned();
        unpacker.disk_guard.take(entry.size())?;
        if !entry.header().entry_type().is_dir() {
            unpacker.count_entry(&name)?;
        }
        allowance.set(entry.size());
        if let ExtractOutcome::Skipped(reason) = unpacker.extract(&name, &mut entry)? {
            skipped += 1;
            if skipped <= MAX_WARNINGS {
                let name: String = name.to_string_lossy().chars().take(200).collect();
                warnings.push(format!("{name:?} was not downloaded: {reason}"));
            }
        }
        // `tar` reads past skipped contents along with the next headers, so the allowance that is
        // left over is kept.
        allowance.set(allowance.get().saturating_add(MAX_HEADER_BYTES));
    }
    if skipped > MAX_WARNINGS {
        warnings.push(format!("{} more entries were not downloaded", skipped - MAX_WARNINGS));
    }

    // `tar` stops in the same way at the first of the two closing blocks and at a lost connection.
    // Only the second closing block shows that the archive is complete.
    let mut rest = archive.into_inner().stream.take(MAX_HEADER_BYTES);
    if io::copy(&mut rest, &mut io::sink()).map_err(Error::Archive)? < 512 {
        return Err(truncated_error());
    }
    disk::flush(into, unpacker.written.iter())?;
    Ok(warnings)
}

fn truncated_error() -> Error {
    Error::Archive(io::Error::new(io::ErrorKind::UnexpectedEof, "it is truncated"))
}

/// A reader that fails once its allowance of bytes is used up.
struct LimitedReader<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(count)
    }
}

enum ExtractOutcome {
    Done,
    Skipped(&'static str),
}

/// The state of one call of [`unpack`].
struct Unpacker<'a> {
    root: &'a Path,
    origins: &'a [PathBuf],
    /// The files and folders to flush.
    written: BTreeSet<PathBuf>,
    disk_guard: &'a mut DiskGuard,
    entry_count: usize,
    /// The total length of the entries' names.
    name_bytes: usize,
}

impl Unpacker<'_> {
    /// Counts one more entry against the limits and the disk guard.
    fn count_entry(&mut self, name: &Path) -> Result<(), Error> {
        self.entry_count += 1;
        self.name_bytes += name.as_os_str().len();
        if self.entry_count > MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES {
            return Err(Error::TooManyFiles);
        }
        self.disk_guard.take_entries(1)
    }

    fn extract(
        &mut self,
        name: &Path,
        entry: &mut Entry<impl Read>,
    ) -> Result<ExtractOutcome, Error> {
        const NAME_TAKEN: ExtractOutcome =
            ExtractOutcome::Skipped("a file, link or folder already has its path");
        let Some(path) = link::confine(name) else {
            return Ok(ExtractOutcome::Skipped("its name leads outside"));
        };
        let link_target =
            entry.link_name().map_err(Error::Archive)?.unwrap_or_default().into_owned();
        if !is_within_path_limits(&path) || !is_within_path_limits(&link_target) {
            return Ok(ExtractOutcome::Skipped("its name, or its link's, is too long or too deep"));
        }
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(ExtractOutcome::Done);
        }
        if kind.is_dir() {
            let was_made = self.make_folders(&path)?;
            return Ok(if was_made { ExtractOutcome::Done } else { NAME_TAKEN });
        }
        let Some(folder) = path.parent() else { return Ok(NAME_TAKEN) };
        let destination = self.root.join(&path);
        let has_parent = self.make_folders(folder)?;
        if !has_parent || disk::inspect(&destination)?.is_some_and(|existing| existing.is_dir()) {
            return Ok(NAME_TAKEN);
        }

        match kind {
            EntryType::Regular | EntryType::Continuous => {
                write_file(entry, &self.root.join(folder), &destination)?;
                self.written.insert(destination);
            }
            EntryType::Symlink => {
                let Some(target) = local_target(self.origins, folder, &link_target) else {
                    return Ok(ExtractOutcome::Skipped("it is a link that may lead outside"));
                };
                self.remove_existing(&destination)?;
                symlink(&target, &destination).cannot("create", &destination)?;
            }
            EntryType::Link => match link::confine(&link_target).map(|path| self.root.join(path)) {
                // tar stores a file that it was given twice as a hard link to itself.
                Some(original) if original == destination => {}
                Some(original) if self.written.contains(&original) && original.is_file() => {
                    self.remove_existing(&destination)?;
                    fs::hard_link(original, &destination).cannot("create", &destination)?;
                    self.written.insert(destination);
                }
                _ => {
                    return Ok(ExtractOutcome::Skipped(
                        "it is a hard link to no file of the archive",
                    ));
                }
            },
            _ => return Ok(ExtractOutcome::Skipped("it is not a plain file, folder or link")),
        }
        Ok(ExtractOutcome::Done)
    }

    /// Creates `folder` and its parents. Returns false if a file or link has one of their names.
    fn make_folders(&mut self, folder: &Path) -> Result<bool, Error> {
        let mut path = self.root.to_owned();
        self.written.insert(path.clone());
        for name in folder {
            path.push(name);
            let is_folder = disk::ensure_folder(&path)?;
            if !is_folder {
                return Ok(false);
            }
            let is_new = self.written.insert(path.clone());
            if is_new {
                self.count_entry(folder)?;
            }
        }
        Ok(true)
    }

    fn remove_existing(&mut self, file: &Path) -> Result<(), Error> {
        self.written.remove(file);
        fs::remove_file(file).optional().cannot("replace", file).map(drop)
    }
}

/// Returns the target to use on the host for a link in `folder` that had `target` on the machine,
/// or `None` if the link may lead outside. See [`unpack`] for `origins`.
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

/// Returns whether a link in `folder` stays inside, whatever other links are created. A `..` after
/// a name is never safe, since that name may be a link to the top folder.
fn stays_inside(folder: &Path, target: &Path) -> bool {
    let mut rest = target.components().skip_while(|part| !matches!(part, Component::Normal(_)));
    !target.as_os_str().is_empty()
        && link::confine(&folder.join(target)).is_some()
        && rest.all(|part| matches!(part, Component::Normal(_)))
}

/// Writes an entry to a temporary file and renames that to `path`. The rename replaces a link at
/// `path` instead of following it.
fn write_file(entry: &mut Entry<impl Read>, folder: &Path, path: &Path) -> Result<(), Error> {
    let executable = entry.header().mode().is_ok_and(|mode| mode & 0o100 != 0);
    let mtime = entry.header().mtime().ok().map(Duration::from_secs);
    let size = entry.size();
    let temp_file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(if executable { 0o755 } else { 0o644 }))
        .tempfile_in(folder)
        .cannot("write", path)?;
    let unwritable = |cause| Error::io("write", path, cause);
    if disk::copy(entry, Error::Archive, temp_file.as_file(), unwritable)? != size {
        return Err(truncated_error());
    }
    if let Some(mtime) = mtime.and_then(|mtime| UNIX_EPOCH.checked_add(mtime)) {
        temp_file.as_file().set_modified(mtime).cannot("set the time of", path)?;
    }
    temp_file.persist(path).map(drop).map_err(io::Error::from).cannot("write", path)
}
