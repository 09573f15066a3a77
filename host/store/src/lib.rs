//! The state folder's database: versioned records in sled. It decides nothing.

mod backup;
mod ballast;
mod durability;
mod error;
mod record;
mod seal;
mod spare;
mod witness;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

pub use backup::Backup;
use ballast::Ballast;
use durability::Syncer;
pub use error::Error;
use record::{Key, Table};
pub use record::{decode, encode};
use schedhost_core::{Effects, Event, Job, JobId, Rental, RentalId, Round};
use serde::{Serialize, de::DeserializeOwned};
use spare::Spare;
use witness::Witness;

/// sled admits one process, so the caller must see to it that no other has the folder open.
#[derive(Clone)]
pub struct Store {
    db: sled::Db,
    path: PathBuf,
    disk: Arc<Mutex<(Syncer, Witness)>>,
    backup: Arc<Mutex<Option<backup::Writer>>>,
    ballast: Ballast,
}

impl Store {
    /// Opens or creates the database. One that is damaged, or has lost records, is refused, and
    /// its files are kept beside it as they were found.
    pub fn open(path: &Path) -> Result<Self, Error> {
        seal::break_seal(path);
        let ballast = Ballast::beside(path);
        ballast.trim();
        // sled writes as it opens, and its failing to might pass for damage.
        if ballast.is_disk_full() {
            return Err(Error::Full(path.to_owned()));
        }
        let spare = Spare::of(path).filter(|_| !ballast.is_disk_full());
        let opened = Self::recover(path, ballast.clone());
        match (&opened, spare) {
            (Ok(_), _) => Spare::forget(path),
            (Err(Error::Damaged { .. }), Some(spare)) => spare.keep(path),
            (Err(Error::Full(_)), _) => ballast.release(),
            _ => {}
        }
        opened
    }

    fn recover(path: &Path, ballast: Ballast) -> Result<Self, Error> {
        let config = sled::Config::new().path(path).cache_capacity(32 << 20).flush_every_ms(None);
        // sled panics on some kinds of damage.
        let db = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| config.open()))
            .map_err(|_| Error::Damaged {
                path: path.to_owned(),
                why: "sled gave up on it".into(),
            })?
            .map_err(|error| Error::from_sled(path, error))?;
        let io = |why| Error::Io { path: path.to_owned(), why };
        let witness = Witness::open(path).map_err(io)?;
        let seen = witness.read().map_err(io)?;
        let syncer = Syncer::open(path, witness.written().map_err(io)?).map_err(io)?;
        let disk = Arc::new(Mutex::new((syncer, witness)));
        let store = Self { db, path: path.to_owned(), disk, backup: Arc::default(), ballast };
        if store.get(Table::LastFlush.into())?.unwrap_or(0) < seen {
            let why = "records that were stored in it are gone".into();
            return Err(Error::Damaged { path: store.path, why });
        }
        Ok(store)
    }

    /// Stores the records of `effects`, all or none, and returns when they are on disk. Gives each
    /// event's number, which rises within a job.
    pub fn commit(&self, effects: &Effects) -> Result<Vec<u64>, Error> {
        let mut batch = self.batch_of(effects)?;
        let mut numbers = Vec::new();
        for (id, event) in &effects.events {
            let number = self.checked(self.db.generate_id())?;
            batch.insert(Key::new(Table::Events, *id).and(number), self.encode(event)?);
            numbers.push(number);
        }
        self.checked(self.db.apply_batch(batch))?;
        // Nothing is decided from events, so they can wait for the next flush.
        if !effects.jobs.is_empty() || !effects.rentals.is_empty() {
            self.flush()?;
            self.back_up_effects(effects);
        }
        Ok(numbers)
    }

    /// Returns a batch that stores the jobs, rounds and rentals of `effects`.
    fn batch_of(&self, effects: &Effects) -> Result<sled::Batch, Error> {
        let mut batch = sled::Batch::default();
        for job in &effects.jobs {
            batch.insert(Key::new(Table::Jobs, job.id), self.encode(job)?);
            if job.is_settled() {
                batch.remove(Key::new(Table::Unsettled, job.id));
            } else {
                batch.insert(Key::new(Table::Unsettled, job.id), &[]);
            }
        }
        for (id, round) in &effects.rounds {
            batch
                .insert(Key::new(Table::Rounds, *id).and(round.number.into()), self.encode(round)?);
        }
        for rental in &effects.rentals {
            batch.insert(Key::from(Table::Rentals).and(rental.id.0), self.encode(rental)?);
        }
        Ok(batch)
    }

    /// Returns when all that has been stored is on disk.
    pub fn flush(&self) -> Result<(), Error> {
        let mut disk = self.disk.lock().unwrap_or_else(PoisonError::into_inner);
        let (syncer, witness) = &mut *disk;
        let number = self.get(Table::LastFlush.into())?.unwrap_or(0u64) + 1;
        self.ballast.trim();
        self.checked(self.db.insert(Key::from(Table::LastFlush), self.encode(&number)?))?;
        self.checked(self.db.flush())?;
        self.checked(syncer.sync().map_err(sled::Error::Io))?;
        // The records are on disk, whatever becomes of this.
        witness.write(number).ok();
        Ok(())
    }

    pub fn job(&self, id: JobId) -> Result<Option<Job>, Error> {
        self.get(Key::new(Table::Jobs, id))
    }

    /// Every job, oldest first.
    pub fn jobs(&self) -> impl DoubleEndedIterator<Item = Result<Job, Error>> {
        self.scan(Table::Jobs.into()).map(|entry| Ok(entry?.1))
    }

    /// The jobs that have not ended or still hold something on a machine, oldest first.
    pub fn unsettled_jobs(&self) -> Result<Vec<Job>, Error> {
        let keys = self.db.scan_prefix(Key::from(Table::Unsettled)).keys();
        let ids = keys.map(|key| Ok(JobId(Key::last_number(&self.checked(key)?))));
        ids.filter_map(|id| id.and_then(|id| self.job(id)).transpose()).collect()
    }

    /// The highest job id so far, or 0.
    pub fn last_job_id(&self) -> Result<u64, Error> {
        let last = self.db.scan_prefix(Key::from(Table::Jobs)).keys().next_back().transpose();
        let last = self.checked(last)?.map_or(0, |key| Key::last_number(&key));
        Ok(last.max(self.get(Table::UsedJobIds.into())?.unwrap_or(0)))
    }

    /// A job's events in order, each with its number.
    pub fn events(&self, id: JobId) -> Result<Vec<(u64, Event)>, Error> {
        self.scan(Key::new(Table::Events, id)).collect()
    }

    pub fn rounds(&self, id: JobId) -> Result<Vec<Round>, Error> {
        self.scan(Key::new(Table::Rounds, id)).map(|entry| Ok(entry?.1)).collect()
    }

    pub fn rental(&self, id: RentalId) -> Result<Option<Rental>, Error> {
        self.get(Key::from(Table::Rentals).and(id.0))
    }

    /// Every rental, oldest first.
    pub fn rentals(&self) -> Result<Vec<Rental>, Error> {
        self.scan(Table::Rentals.into()).map(|entry| Ok(entry?.1)).collect()
    }

    /// A record that there is one of, such as the fleet.
    pub fn setting<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        self.get(Key::named(name))
    }

    pub fn put_setting(&self, name: &str, value: &impl Serialize) -> Result<(), Error> {
        self.checked(self.db.insert(Key::named(name), self.encode(value)?))?;
        self.flush()?;
        self.back_up_setting(name, value);
        Ok(())
    }

    fn get<T: DeserializeOwned>(&self, key: Key) -> Result<Option<T>, Error> {
        self.checked(self.db.get(key))?.map(|bytes| decode(&self.path, &bytes)).transpose()
    }

    fn scan<T: DeserializeOwned>(
        &self,
        prefix: Key,
    ) -> impl DoubleEndedIterator<Item = Result<(u64, T), Error>> {
        self.db.scan_prefix(prefix).map(|entry| {
            let (key, bytes) = self.checked(entry)?;
            Ok((Key::last_number(&key), decode(&self.path, &bytes)?))
        })
    }

    fn encode(&self, value: &impl Serialize) -> Result<Vec<u8>, Error> {
        encode(value).map_err(Error::Unstorable)
    }

    fn checked<T>(&self, result: sled::Result<T>) -> Result<T, Error> {
        result.map_err(|error| Error::from_sled(&self.path, error)).inspect_err(|error| {
            // A quota does not show in what is free.
            if let Error::Full(_) = error {
                self.ballast.release();
            }
        })
    }
}
