//! Moves jobs between the live database and the archive.
//!
//! A job is on disk in the archive before it leaves the live database, so a crash can only leave it
//! in both. The live copy is then the one that counts.

use std::sync::atomic::{AtomicUsize, Ordering};

use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
use schedhost_core::JobId;

use crate::{
    Error,
    archive::{Archive, Shard},
    database::Database,
    keys::{Key, Table},
    tables::{self, JobRows},
};

/// This many of the newest finalized jobs stay in the live database, because users ask for them most.
const KEPT_LIVE: usize = 100;
/// Archiving is due when the live database has more finalized jobs than this.
const MAX_LIVE: usize = 400;

pub(crate) struct Archiver {
    /// An estimate of the number of finalized jobs in the live database.
    finalized_jobs: AtomicUsize,
    /// Two moves at once could replace an archived job with an older copy.
    moving: Mutex<()>,
}

impl Archiver {
    pub fn new(live: &Database, archive: &Archive) -> Result<Self, Error> {
        // A new database may replace a damaged one, and then it inherits that one's archive.
        if live.number(Table::LastArchived)?.is_none() {
            live.put_number(Table::LastArchived, archive.id_limit()?)?;
        }
        let finalized_jobs = tables::finalized_job_ids(live)?.len().into();
        Ok(Self { finalized_jobs, moving: Mutex::default() })
    }

    pub fn count_finalized(&self, jobs: usize) {
        self.finalized_jobs.fetch_add(jobs, Ordering::Relaxed);
    }

    pub fn is_due(&self) -> bool {
        self.finalized_jobs.load(Ordering::Relaxed) > MAX_LIVE
    }

    /// Moves all but the newest finalized jobs to the archive. Commits may go on meanwhile.
    ///
    /// A shard that cannot be written keeps only its own jobs live. Its error is returned at the end.
    pub fn archive(&self, live: &RwLock<Database>, archive: &Archive) -> Result<(), Error> {
        let _moving = self.moving.lock();
        // The count is reset first, so that a failure is not retried until more jobs have ended.
        self.finalized_jobs.store(KEPT_LIVE, Ordering::Relaxed);
        let mut ids = tables::finalized_job_ids(&live.read())?;
        ids.truncate(ids.len().saturating_sub(KEPT_LIVE));
        let mut result = Ok(());
        for (shard, ids) in &ids.into_iter().chunk_by(|&id| Shard::of(id)) {
            if !live.read().reserve().has_room() {
                break;
            }
            let jobs: Vec<_> =
                ids.filter_map(|id| JobRows::read(&live.read(), id).transpose()).try_collect()?;
            if let Err(error) = archive.store(shard, &jobs) {
                result = Err(error);
                continue;
            }
            for jobs in jobs.chunks(JobRows::PER_BATCH) {
                remove_unchanged(&live.write(), jobs)?;
            }
        }
        result
    }
}

/// A job that was resumed while it was being copied stays live.
fn remove_unchanged(live: &Database, jobs: &[JobRows]) -> Result<(), Error> {
    let mut last_archived = last_archived(live)?;
    let mut batch = live.batch();
    for job in jobs {
        if job.is_stored_in(live)? {
            job.remove(&mut batch);
            last_archived = last_archived.max(job.id);
        }
    }
    batch.put(&Table::LastArchived.into(), &last_archived.0)?;
    batch.set_flag(&Table::NeedsCompaction.into(), true)?;
    batch.apply()
}

/// Returns an id that no archived job exceeds.
pub(crate) fn last_archived(live: &Database) -> Result<JobId, Error> {
    Ok(JobId(live.number(Table::LastArchived)?.unwrap_or(0)))
}

/// Copies a job back from the archive, if it is only there, so that it can be changed.
///
/// Its events get new numbers, because a database that has replaced a damaged one may give the
/// next event a lower number than theirs.
pub(crate) fn unarchive(live: &Database, archive: &Archive, id: JobId) -> Result<(), Error> {
    if tables::has_job(live, id)? || id > last_archived(live)? {
        return Ok(());
    }
    let Some(mut job) = archive.read(id, |shard| JobRows::read(shard, id))? else { return Ok(()) };
    for (key, _) in job.rows.iter_mut().filter(|(key, _)| key.is_in(Table::Events)) {
        *key = Key::of_job(Table::Events, id).and(live.next_event_number()?);
    }
    let mut batch = live.batch();
    job.insert(&mut batch);
    batch.apply()
}
