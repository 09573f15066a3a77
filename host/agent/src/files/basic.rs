//! Provides the small file operations that the other modules share.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Component, Path, PathBuf},
    process,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps, UTIME_NOW};

use crate::failure::{Context, Result};

pub fn now() -> Duration {
    since_1970(SystemTime::now())
}

pub fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub fn modified_of(metadata: &Metadata) -> Duration {
    metadata.modified().map(since_1970).unwrap_or_default()
}

pub fn modified(path: &Path) -> Option<Duration> {
    fs::metadata(path).ok().as_ref().map(modified_of)
}

/// Works like `join`, but adds no slash for the empty path, since `root` may be a file.
pub fn within(root: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { root.to_owned() } else { root.join(path) }
}

/// Opens a file for reading. A job may have put a FIFO in its place, which must not block.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)
}

/// Returns options that refuse a link. A container may have put one in its member's folder, to make
/// the agent write outside.
pub fn without_links() -> fs::OpenOptions {
    let mut options = File::options();
    options.custom_flags(OFlags::NOFOLLOW.bits() as i32);
    options
}

/// Returns a small file's text, which is empty if the file cannot be read.
pub fn read_text(path: &Path) -> String {
    const MAX_BYTES: u64 = 16 << 20;
    let mut bytes = Vec::with_capacity(256);
    open(path)
        .and_then(|file| io::Read::read_to_end(&mut io::Read::take(file, MAX_BYTES), &mut bytes))
        .ok();
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn create_folder(folder: &Path) -> Result {
    fs::create_dir_all(folder).cannot("create", folder)
}

/// Writes a file that nobody reads yet.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result {
    let file = without_links().write(true).create(true).truncate(true).open(path);
    file.and_then(|mut file| file.write_all(contents.as_ref()))
        .cannot("write", path)
        .inspect_err(|_| _ = fs::remove_file(path))
}

/// Replaces a file, whole or not at all.
pub fn replace(path: &Path, contents: impl AsRef<[u8]>) -> Result {
    let draft = draft_of(path);
    write(&draft, contents)?;
    fs::rename(&draft, path).cannot("replace", path)
}

/// Returns a name beside `path` that no other thread or process uses.
pub fn draft_of(path: &Path) -> PathBuf {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let count = COUNT.fetch_add(1, Ordering::Relaxed);
    path.with_file_name(format!(".draft-{}-{count}", process::id()))
}

/// Writes over the start of a file, which needs no new disk block once the file has one.
pub fn overwrite(path: &Path, text: &str) -> Result {
    let file = File::options().write(true).create(true).truncate(false).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes())).cannot("write", path)
}

pub fn append(path: &Path, text: &str) -> Result {
    let file = without_links().append(true).create(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes())).cannot("write", path)
}

/// Creates a file if it is missing, and otherwise sets its time to now.
pub fn touch(path: &Path) -> Result {
    match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => set_time_to_now(path),
        created => created.map(drop),
    }
    .cannot("write", path)
}

/// Sets a file's time to now, if the file exists.
pub fn refresh(path: &Path) {
    set_time_to_now(path).ok();
}

/// This uses the file system's own clock, which on a network disk is the server's.
fn set_time_to_now(path: &Path) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())?)
}

/// Writes a line to a FIFO. That is only a hint, so it does not matter if nobody reads it.
pub fn wake(fifo: &Path, line: &[u8]) {
    let fifo = File::options().write(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(fifo);
    fifo.and_then(|mut fifo| fifo.write(&[line, b"\n"].concat())).ok();
}

/// Removes a file, a link or a whole folder, even one that a job has made read-only.
pub fn remove(path: &Path) -> Result {
    let Some(found) = fs::symlink_metadata(path).optional().cannot("remove", path)? else {
        return Ok(());
    };
    let removed = if found.is_dir() {
        fs::remove_dir_all(path).or_else(|_| {
            make_writable(path);
            fs::remove_dir_all(path)
        })
    } else {
        fs::remove_file(path)
    };
    removed.optional().map(drop).cannot("remove", path)
}

/// Removes as much as possible of what is in a folder.
pub fn empty_folder(folder: &Path) -> Result {
    let removals: Vec<_> = children(folder).iter().map(|path| remove(path)).collect();
    removals.into_iter().collect()
}

/// Returns the entries of a folder, of which one that cannot be read has none.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn make_writable(top: &Path) {
    let mut pending = vec![top.to_owned()];
    while let Some(folder) = pending.pop() {
        fs::set_permissions(&folder, Permissions::from_mode(0o700)).ok();
        pending.extend(children(&folder).into_iter().filter(|path| is_real_folder(path)));
    }
}

pub fn is_real_folder(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir())
}

/// Replaces `to`, unless `from` is gone. One file replaces another in a single step.
pub fn rename(from: &Path, to: &Path) -> Result {
    if fs::symlink_metadata(from).is_err() || fs::rename(from, to).is_ok() {
        return Ok(());
    }
    remove(to)?;
    fs::rename(from, to).cannot("replace", to)
}

/// Creates the folders that lead to `path` within `tree`, frees its name, and returns where it is.
/// A link that leads out of `tree` is replaced by a folder, so nothing outside is changed.
pub fn make_room(tree: &Path, path: &Path) -> Result<PathBuf> {
    let top = fs::canonicalize(tree).cannot("enter", tree)?;
    let mut place = top.clone();
    let parents = path.parent().into_iter().flat_map(Path::components);
    for part in parents.filter(|part| matches!(part, Component::Normal(_))) {
        place.push(part);
        match fs::canonicalize(&place) {
            Ok(real) if real.starts_with(&top) && real.is_dir() => place = real,
            _ => {
                remove(&place)?;
                create_folder(&place)?;
            }
        }
    }
    place.push(path.file_name().ok_or(ErrorKind::InvalidInput).cannot("replace", path)?);
    remove(&place)?;
    Ok(place)
}
