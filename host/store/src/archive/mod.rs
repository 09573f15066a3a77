//! Old finalized jobs, kept apart because sled takes time in proportion to a database's size to open.
//!
//! The archive is a folder of shards. A shard is a sled database for one range of job ids, with a
//! [`TermSet`] that lets a search skip the shard without opening it.

mod term_set;

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use itertools::{Either, Itertools};
use parking_lot::Mutex;
use schedhost_core::JobId;
use term_set::TermSet;

use crate::{
    Error, database::Database, database_cache::DatabaseCache, disk_reserve::DiskReserve,
    index::Query, tables::JobRows,
};

/// How many job ids a shard covers. This is part of the stored format.
const SHARD_SIZE: u64 = 1024;
/// How many shards stay open, so that readers of different shards do not keep closing each other's.
const MAX_OPEN_SHARDS: usize = 4;

/// A shard's number. Its folder is named after its first job id.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Shard(u64);

impl Shard {
    pub fn of(job: JobId) -> Self {
        Self(job.0 / SHARD_SIZE)
    }

    fn first_id(self) -> u64 {
        self.0 * SHARD_SIZE
    }
}

pub(crate) struct Archive {
    folder: PathBuf,
    /// The lock also keeps readers and the writer apart.
    open_shards: Mutex<DatabaseCache>,
    /// The term sets that have been read. A shard whose set is missing or damaged has `None`.
    term_sets: Mutex<HashMap<Shard, Option<TermSet>>>,
}

impl Archive {
    pub fn beside(database: &Path, reserve: DiskReserve) -> Self {
        Self {
            folder: database.with_extension("archive"),
            open_shards: Mutex::new(DatabaseCache::new(MAX_OPEN_SHARDS, reserve)),
            term_sets: Mutex::default(),
        }
    }

    /// Returns an id that no archived job exceeds, or 0 if there is no archive.
    pub fn id_limit(&self) -> Result<u64, Error> {
        Ok(self.shards()?.last().map_or(0, |shard| shard.first_id() + SHARD_SIZE - 1))
    }

    /// Calls `read` with the shard that covers a job. Returns the default if there is no such shard.
    pub fn read<T: Default>(
        &self,
        job: JobId,
        read: impl FnOnce(&Database) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let shard = Shard::of(job);
        if !self.path_of(shard).exists() {
            return Ok(T::default());
        }
        self.with_shard(shard, read)
    }

    /// Iterates over the ids of the matching jobs, newest first. It reads nothing before it must.
    pub fn search(&self, query: Query) -> impl Iterator<Item = Result<JobId, Error>> {
        let wanted = Shard::of(*query.ids.start())..=Shard::of(*query.ids.end());
        let shards = std::iter::once_with(|| self.shards()).flat_map(|shards| match shards {
            Ok(shards) => Either::Left(shards.into_iter().rev().map(Ok)),
            Err(error) => Either::Right(std::iter::once(Err(error))),
        });
        let search_shard = move |shard: Result<Shard, Error>| {
            let shard = shard?;
            if !wanted.contains(&shard) || !self.may_match(shard, &query) {
                return Ok(Vec::new());
            }
            self.with_shard(shard, |database| query.search(database))
        };
        shards.map(search_shard).flatten_ok()
    }

    /// Stores jobs of one shard, in place of earlier copies, and returns when they are on disk.
    pub fn store(&self, shard: Shard, jobs: &[JobRows]) -> Result<(), Error> {
        // The shard must stay open from the first write to the flush, or a failed write could go unseen.
        let terms = self.with_shard(shard, |database| {
            for jobs in jobs.chunks(JobRows::PER_BATCH) {
                let mut batch = database.batch();
                for job in jobs {
                    if let Some(earlier_copy) = JobRows::read(database, job.id)? {
                        earlier_copy.remove(&mut batch);
                    }
                    job.insert(&mut batch);
                }
                batch.apply()?;
            }
            database.flush()?;
            TermSet::of(database)
        })?;
        let path = self.path_of(shard);
        terms.write(&path).map_err(|error| Error::from_io(&path, error))?;
        self.term_sets.lock().insert(shard, Some(terms));
        Ok(())
    }

    /// Returns the shards that exist, oldest first.
    fn shards(&self) -> Result<Vec<Shard>, Error> {
        let io_error = |error| Error::from_io(&self.folder, error);
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(io_error)?,
        };
        let mut shards = Vec::new();
        for entry in entries {
            let name = entry.map_err(io_error)?.file_name();
            let first_id = name.to_str().and_then(|name| name.parse::<u64>().ok());
            let first_id = first_id.filter(|id| id % SHARD_SIZE == 0);
            shards.extend(first_id.map(|id| Shard::of(JobId(id))));
        }
        Ok(shards.into_iter().sorted().dedup().collect())
    }

    fn may_match(&self, shard: Shard, query: &Query) -> bool {
        let mut term_sets = self.term_sets.lock();
        let terms = term_sets.entry(shard).or_insert_with(|| TermSet::read(&self.path_of(shard)));
        terms.as_ref().is_none_or(|terms| query.is_met(|term| terms.may_contain(term)))
    }

    /// Opens or creates a shard, and calls `work` with it.
    fn with_shard<T>(
        &self,
        shard: Shard,
        work: impl FnOnce(&Database) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.open_shards.lock().with_database(&self.path_of(shard), work).map_err(Error::in_archive)
    }

    fn path_of(&self, shard: Shard) -> PathBuf {
        self.folder.join(shard.first_id().to_string())
    }
}
