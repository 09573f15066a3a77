//! Replaces the live database with a new one, to migrate it or to make its files small again.
//!
//! The new database is filled, flushed and checked as `db.rebuilding`, while the old one keeps its
//! records. Then the old one is renamed to `db.replaced`, and the new one takes its place. So after
//! a crash, the new one is complete exactly if `db.replaced` exists.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use crate::{
    Error,
    database::{Batch, Database, Row},
    disk_reserve::DiskReserve,
    durability::sync_folder,
    keys::Table,
};

/// How many rows are copied in one batch.
const BATCH_ROWS: usize = 256;

/// Replaces a database with one that has only its rows, and none of sled's unused space.
pub(crate) fn compact(old: Database) -> Result<(), Error> {
    rebuild(old, |_, (key, value), batch| {
        if !key.is_in(Table::NeedsCompaction) {
            batch.put_bytes(&key, value);
        }
        Ok(())
    })
}

/// Replaces `old` with a database that has whatever `convert` writes for each of the old rows.
pub(crate) fn rebuild(
    old: Database,
    convert: impl Fn(&Database, Row, &mut Batch) -> Result<(), Error>,
) -> Result<(), Error> {
    let path = old.path().to_owned();
    let Folders { rebuilding, replaced } = Folders::beside(&path);
    let filled = fill(&old, &rebuilding, convert).and_then(|()| verify(&rebuilding, old.reserve()));
    drop(old);
    let closed = Database::wait_until_closed(&rebuilding);
    let closed = closed.and_then(|()| Database::wait_until_closed(&path));
    if let Err(error) = filled.and(closed) {
        // The unfinished copy may be what has filled the disk.
        fs::remove_dir_all(&rebuilding).ok();
        return Err(error);
    }
    rename(&path, &replaced).map_err(|error| Error::from_io(&path, error))?;
    finish_or_discard(&path)
}

/// Finishes a rebuild whose new database is complete, and removes the remains of any other.
pub(crate) fn finish_or_discard(path: &Path) -> Result<(), Error> {
    let Folders { rebuilding, replaced } = Folders::beside(path);
    let io_error = |error| Error::from_io(path, error);
    if replaced.exists() && rebuilding.exists() {
        rename(&rebuilding, path).map_err(io_error)?;
    } else if replaced.exists() && !Database::exists(path) {
        // Somebody has removed the new database after a crash, so the old one is the only copy.
        rename(&replaced, path).map_err(io_error)?;
    }
    for folder in [rebuilding, replaced].iter().filter(|folder| folder.exists()) {
        fs::remove_dir_all(folder).map_err(io_error)?;
    }
    Ok(())
}

fn fill(
    old: &Database,
    path: &Path,
    convert: impl Fn(&Database, Row, &mut Batch) -> Result<(), Error>,
) -> Result<(), Error> {
    let new = Database::open(path, old.reserve())?;
    for rows in &old.rows([]).chunks(BATCH_ROWS) {
        let mut batch = new.batch();
        for row in rows {
            convert(old, row?, &mut batch)?;
        }
        batch.apply()?;
    }
    // sled's ids start again in the new database, and event numbers must go on rising.
    new.put_number(Table::EventOffset, old.next_event_number()?)?;
    new.flush()
}

/// Opens the new database once, so that the old one is not given up for one that sled cannot read.
fn verify(path: &Path, reserve: &DiskReserve) -> Result<(), Error> {
    Database::wait_until_closed(path)?;
    Database::open(path, reserve).map(drop)
}

/// The parent is synced, so that a power cut cannot keep a later step and lose this one.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    to.parent().map_or(Ok(()), sync_folder)
}

struct Folders {
    rebuilding: PathBuf,
    replaced: PathBuf,
}

impl Folders {
    fn beside(database: &Path) -> Self {
        Self {
            rebuilding: database.with_extension("rebuilding"),
            replaced: database.with_extension("replaced"),
        }
    }
}
