//! One sled database, with what sled lacks: flushes that survive a power cut, and reports of damage.

use std::{
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use sled::IVec;

use crate::{
    Error,
    disk_reserve::DiskReserve,
    durability::{LOG_FILE, Syncer},
    flush_counter::FlushCounter,
    keys::{Key, Table},
    pre_open_backup::PreOpenBackup,
    records::{VERSION, encode, json_of},
};

const CACHE_BYTES: u64 = 32 << 20;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Row = (Key, IVec);

pub(crate) struct Database {
    db: sled::Db,
    path: PathBuf,
    /// The version of the format that its records are in.
    version: u8,
    syncer: Mutex<Syncer>,
    flush_counter: FlushCounter,
    reserve: DiskReserve,
}

impl Database {
    /// Opens or creates a database. One that is damaged, or has lost records, is refused, and its
    /// files are kept beside it as they were found.
    pub fn open(path: &Path, reserve: &DiskReserve) -> Result<Self, Error> {
        reserve.adjust();
        // sled writes as it opens, and a failed write could be mistaken for damage.
        if reserve.is_disk_full() {
            return Err(Error::Full(path.to_owned()));
        }
        let backup = PreOpenBackup::create(path).filter(|_| !reserve.is_disk_full());
        let opened = Self::open_and_verify(path, reserve);
        match (&opened, backup) {
            (Ok(_), _) => PreOpenBackup::mark_as_sound(path),
            (Err(Error::Damaged { .. }), Some(backup)) => backup.keep(path),
            (Err(Error::Full(_)), _) => reserve.release(),
            _ => {}
        }
        opened
    }

    fn open_and_verify(path: &Path, reserve: &DiskReserve) -> Result<Self, Error> {
        let io_error = |error| Error::from_io(path, error);
        let sled_error = |error| Error::from_sled(path, error);
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(io_error)?;
        let config =
            sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        // sled panics on some kinds of damage.
        let db = catch_unwind(AssertUnwindSafe(|| config.open()))
            .map_err(|_| Error::damaged(path, "it could not be recovered"))?
            .map_err(sled_error)?;

        let version = version_of(&db).map_err(sled_error)?;
        if version > VERSION {
            return Err(Error::NewerVersion { path: path.to_owned(), version, supported: VERSION });
        }
        let flush_counter = FlushCounter::open(path).map_err(io_error)?;
        let flushes = flush_counter.read().map_err(io_error)?;
        let last_flush = flush_counter.last_written().map_err(io_error)?;
        let database = Self {
            db,
            path: path.to_owned(),
            version,
            syncer: Mutex::new(Syncer::open(path, last_flush).map_err(io_error)?),
            flush_counter,
            reserve: reserve.clone(),
        };
        if database.number(Table::LastFlush)?.unwrap_or(0) < flushes {
            return Err(Error::damaged(path, "records that were stored in it are gone"));
        }
        Ok(database)
    }

    pub fn exists(path: &Path) -> bool {
        path.join(LOG_FILE).exists()
    }

    /// Waits for sled's threads, which keep a database's files open for a moment after it is dropped.
    pub fn wait_until_closed(path: &Path) -> Result<(), Error> {
        let Ok(log) = File::options().write(true).open(path.join(LOG_FILE)) else { return Ok(()) };
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        while matches!(log.try_lock(), Err(TryLockError::WouldBlock)) {
            if Instant::now() > deadline {
                return Err(Error::Locked(path.to_owned()));
            }
            thread::sleep(Duration::from_millis(1));
        }
        // Closing the file is not enough, because a child that is being started may share it.
        log.unlock().ok();
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn version(&self) -> u8 {
        self.version
    }

    pub fn reserve(&self) -> &DiskReserve {
        &self.reserve
    }

    pub fn contains(&self, key: &Key) -> Result<bool, Error> {
        self.check(self.db.contains_key(key))
    }

    pub fn get<R: DeserializeOwned>(&self, key: &Key) -> Result<Option<R>, Error> {
        self.check(self.db.get(key))?.map(|bytes| self.decode(&bytes)).transpose()
    }

    /// Reads the value of a table that holds one number.
    pub fn number(&self, table: Table) -> Result<Option<u64>, Error> {
        self.get(&table.into())
    }

    /// Writes one record. Like a batch, it is on disk only after the next flush.
    pub fn put(&self, key: &Key, record: &impl Serialize) -> Result<(), Error> {
        self.check(self.db.insert(key.as_ref(), encode(record)?)).map(drop)
    }

    /// Writes the value of a table that holds one number.
    pub fn put_number(&self, table: Table, number: u64) -> Result<(), Error> {
        self.put(&table.into(), &number)
    }

    pub fn decode<R: DeserializeOwned>(&self, bytes: &[u8]) -> Result<R, Error> {
        serde_json::from_slice(json_of(bytes)).map_err(|error| Error::damaged(&self.path, error))
    }

    /// Iterates over the rows whose keys start with `prefix`, in the order of their keys.
    pub fn rows<P: AsRef<[u8]>>(
        &self,
        prefix: P,
    ) -> impl DoubleEndedIterator<Item = Result<Row, Error>> {
        self.db.scan_prefix(prefix).map(|row| {
            let (key, value) = self.check(row)?;
            Ok((key.into(), value))
        })
    }

    /// Iterates over the last number of each key that starts with `prefix`.
    pub fn ids(&self, prefix: Key) -> impl DoubleEndedIterator<Item = Result<u64, Error>> {
        self.rows(prefix).map(|row| Ok(row?.0.last_number()))
    }

    /// Iterates over the records under `prefix`, each with the last number of its key.
    pub fn records<R: DeserializeOwned>(
        &self,
        prefix: Key,
    ) -> impl Iterator<Item = Result<(u64, R), Error>> {
        self.records_from(prefix, 0)
    }

    /// Does the same as [`records`](Self::records), but skips the numbers below `first`.
    pub fn records_from<R: DeserializeOwned>(
        &self,
        prefix: Key,
        first: u64,
    ) -> impl Iterator<Item = Result<(u64, R), Error>> {
        self.db.range(prefix.clone().and(first)..=prefix.and(u64::MAX)).map(|row| {
            let (key, bytes) = self.check(row)?;
            Ok((Key::from(key).last_number(), self.decode(&bytes)?))
        })
    }

    /// Returns a number that is higher than any it returned before, even before a crash or a rebuild.
    pub fn next_event_number(&self) -> Result<u64, Error> {
        let offset = self.number(Table::EventOffset)?.unwrap_or(0);
        Ok(offset + self.check(self.db.generate_id())?)
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch { database: self, changes: sled::Batch::default() }
    }

    /// Hands all changes to the operating system. They then survive a crash, but not a power cut.
    pub fn write_out(&self) -> Result<(), Error> {
        let mut syncer = self.syncer.lock();
        self.check(self.db.flush())?;
        self.check(syncer.sync_blobs().map_err(sled::Error::Io))
    }

    /// Returns when all changes are on disk.
    pub fn flush(&self) -> Result<(), Error> {
        let mut syncer = self.syncer.lock();
        let number = self.number(Table::LastFlush)?.unwrap_or(0) + 1;
        self.reserve.adjust();
        self.put_number(Table::LastFlush, number)?;
        self.check(self.db.flush())?;
        self.check(syncer.sync().map_err(sled::Error::Io))?;
        // The records are on disk, so a failure to count the flush loses nothing.
        self.flush_counter.write(number).ok();
        Ok(())
    }

    fn check<T>(&self, result: sled::Result<T>) -> Result<T, Error> {
        result.map_err(|error| Error::from_sled(&self.path, error)).inspect_err(|error| {
            // A quota does not show in the free space, so the reserve may not have been released.
            if let Error::Full(_) = error {
                self.reserve.release();
            }
        })
    }
}

/// All records of a database have the same version. An empty database gets the current one.
fn version_of(db: &sled::Db) -> sled::Result<u8> {
    for value in db.iter().values() {
        if let Some(&version) = value?.first() {
            return Ok(version);
        }
    }
    Ok(VERSION)
}

/// Changes that are applied together or not at all.
pub(crate) struct Batch<'a> {
    database: &'a Database,
    changes: sled::Batch,
}

impl Batch<'_> {
    pub fn put(&mut self, key: &Key, record: &impl Serialize) -> Result<(), Error> {
        self.put_bytes(key, encode(record)?);
        Ok(())
    }

    pub fn put_bytes(&mut self, key: &Key, bytes: impl Into<IVec>) {
        self.changes.insert(key.as_ref(), bytes);
    }

    pub fn remove(&mut self, key: &Key) {
        self.changes.remove(key.as_ref());
    }

    /// Writes a record only if it differs from the stored one, and returns whether it does.
    pub fn update(&mut self, key: &Key, record: &impl Serialize) -> Result<bool, Error> {
        let bytes = encode(record)?;
        let stored = self.database.check(self.database.db.get(key))?;
        let has_changed = stored.is_none_or(|stored| *stored != *bytes);
        if has_changed {
            self.put_bytes(key, bytes);
        }
        Ok(has_changed)
    }

    /// Makes a key with no value present or absent, and writes nothing if it is so already.
    pub fn set_flag(&mut self, key: &Key, is_set: bool) -> Result<(), Error> {
        match (self.database.contains(key)?, is_set) {
            (false, true) => self.put_bytes(key, &[]),
            (true, false) => self.remove(key),
            _ => {}
        }
        Ok(())
    }

    /// sled blocks every database of the process meanwhile, so background work keeps batches small.
    pub fn apply(self) -> Result<(), Error> {
        self.database.check(self.database.db.apply_batch(self.changes))
    }
}
