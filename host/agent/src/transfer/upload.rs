//! Writes what the host uploads, and records how far it has come.

use std::{
    fs::{self, File, FileTimes},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, OpenOptionsExt, symlink},
    path::Path,
    process,
    time::{Duration, UNIX_EPOCH},
};

use schedhost_protocol::{
    Failure, decode,
    transfer::{Batch, Content, FileAttributes, Journal, Piece, Position, ReadProgress, Upload},
};

use crate::{
    call::Call,
    failure::{Context, Result},
    files::{basic, lock::Lock, operations::carry_out_all},
    process::table::boot_id,
};

/// A journal's line has this length, so that each one can be written over the last.
const LINE_BYTES: usize = 256;

pub fn read_progress(ReadProgress(journal): ReadProgress) -> Result<Position> {
    if !journal.path.exists() {
        return Ok(Position::default());
    }
    // The agent of a lost connection may still be writing its last batch.
    Ok(recorded(&line_of(&Lock::wait(&journal.path)?), &journal).unwrap_or_default())
}

pub fn receive(upload: &Upload, call: &Call) -> Result {
    let Upload { folder, journal, start, before, after, overwrites } = upload;
    let writer = format!("{}-{}", process::id(), basic::now().as_nanos());
    let record = |lock: &Lock, Position { entry, offset }| {
        let line = format!("{writer} {} {} {entry} {offset}", boot_id(), journal.id);
        let line = format!("{line:<LINE_BYTES$}");
        lock.0.write_all_at(line.as_bytes(), 0).cannot("write", &journal.path.0)
    };
    let superseded = || Failure::new("another upload has taken the place of this one");

    let lock = Lock::wait(&journal.path)?;
    if call.is_cancelled() {
        return Err(superseded());
    }
    if *start == Position::default() {
        record(&lock, *start)?;
        carry_out_all(before)?;
        basic::create_folder(folder)?;
    } else if recorded(&line_of(&lock), journal).is_some() {
        record(&lock, *start)?;
    } else {
        return Err(superseded());
    }
    drop(lock);

    loop {
        let message = call.receive()?;
        let Batch { pieces, next } = decode(&message)?;
        // The lock is free while a batch is awaited, since a dead connection may never deliver one.
        let lock = Lock::wait(&journal.path)?;
        if line_of(&lock).split(' ').next() != Some(&writer) || call.is_cancelled() {
            return Err(superseded());
        }
        pieces.iter().try_for_each(|piece| write_piece(folder, piece, *overwrites))?;
        match next {
            Some(next) => record(&lock, next)?,
            None => {
                lock.0.set_len(0).cannot("write", &journal.path.0)?;
                return carry_out_all(after);
            }
        }
    }
}

fn line_of(lock: &Lock) -> String {
    let mut line = [0; LINE_BYTES];
    let length = lock.0.read_at(&mut line, 0).unwrap_or(0);
    String::from_utf8_lossy(&line[..length]).into_owned()
}

/// Reads a journal's line. Nothing is synced, so progress from before a reboot does not count.
fn recorded(line: &str, journal: &Journal) -> Option<Position> {
    let [_, boot, id, entry, offset] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let position = Position { entry: entry.parse().ok()?, offset: offset.parse().ok()? };
    (boot == boot_id() && id == journal.id).then_some(position)
}

fn write_piece(folder: &Path, Piece { path, content }: &Piece, overwrites: bool) -> Result {
    let path = &basic::within(folder, path);
    match content {
        Content::Folder => create(path, |path| match fs::create_dir(path) {
            Err(_) if basic::is_real_folder(path) => Ok(()),
            created => created,
        }),
        Content::FolderTime(seconds) => {
            File::open(path).map(|folder| set_modified(&folder, *seconds)).cannot("write", path)
        }
        Content::Link(target) => create(path, |path| symlink(&target.0, path)),
        Content::SameAs(first) => create(path, |path| fs::hard_link(folder.join(&first.0), path)),
        Content::File { attributes, offset, bytes } => {
            write_file(path, *attributes, *offset, bytes, overwrites)
        }
    }
}

fn write_file(
    path: &Path,
    FileAttributes { size, is_executable, modified }: FileAttributes,
    offset: u64,
    bytes: &[u8],
    overwrites: bool,
) -> Result {
    let mut options = basic::without_links();
    options.write(true).mode(if is_executable { 0o755 } else { 0o644 });
    let file = match offset {
        0 if overwrites => options.create(true).truncate(false).open(path).cannot("write", path)?,
        0 => create(path, |path| options.clone().create_new(true).open(path))?,
        _ => options.open(path).cannot("write", path)?,
    };
    file.write_all_at(bytes, offset).cannot("write", path)?;
    if offset + bytes.len() as u64 == size {
        if overwrites {
            file.set_len(size).cannot("write", path)?;
        }
        if let Some(seconds) = modified {
            set_modified(&file, seconds);
        }
    }
    Ok(())
}

/// Creates an entry in place of whatever has its name, and its folder if that is missing. So nothing
/// is written through a link, or into a file that has other names.
fn create<T>(path: &Path, make: impl Fn(&Path) -> io::Result<T>) -> Result<T> {
    match make(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => basic::remove(path)?,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            path.parent().map_or(Ok(()), basic::create_folder)?;
        }
        made => return made.cannot("write", path),
    }
    make(path).cannot("write", path)
}

/// Some file systems refuse to set times.
fn set_modified(file: &File, seconds: u64) {
    if let Some(time) = UNIX_EPOCH.checked_add(Duration::from_secs(seconds)) {
        file.set_times(FileTimes::new().set_modified(time)).ok();
    }
}
