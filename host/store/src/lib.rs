//! The records of a state folder, in sled. The store owns their format, and decides nothing about
//! jobs.
//!
//! Unfinalized and recent jobs, rentals and settings are in the live database. Older jobs move to an
//! archive beside it, so that opening the store takes no longer as the history grows. The series of
//! the jobs' metrics are kept apart from both, for the same reason.

mod archive;
mod archiver;
mod backup;
mod database;
mod database_cache;
mod disk_reserve;
mod durability;
mod error;
mod finalized_marker;
mod flush_counter;
mod index;
mod keys;
mod migration;
mod pre_open_backup;
mod rebuild;
mod records;
mod series;
mod tables;

use std::{
    cmp::Ordering,
    path::{Path, PathBuf},
    sync::Arc,
};

use archive::Archive;
use archiver::Archiver;
pub use backup::Backup;
use backup::BackupWriter;
use database::Database;
use disk_reserve::DiskReserve;
pub use error::Error;
pub use index::Filter;
use index::Query;
use itertools::{EitherOrBoth, Itertools};
use keys::{Key, Table};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
pub use records::{round_trip_job, round_trip_rental, settings};
use schedhost_core::{Effects, Event, Job, JobId, Rental, RentalId, Round};
pub use series::MetricSeries;
use series::SeriesStore;
use settings::Setting;
use tables::Change;

/// A handle to the records. sled admits one process, so the caller must keep others out.
#[derive(Clone)]
pub struct Store(Arc<Parts>);

struct Parts {
    /// A job has several rows, so a reader must not see a commit between two of them.
    live: RwLock<Database>,
    archive: Archive,
    archiver: Archiver,
    series: SeriesStore,
    backup: Mutex<Option<BackupWriter>>,
}

impl Store {
    /// Opens or creates the database at `path`, and converts one that an earlier release wrote.
    pub fn open(path: &Path) -> Result<Self, Error> {
        rebuild::finish_or_discard(path)?;
        finalized_marker::remove(path);
        let reserve = DiskReserve::beside(path);
        let mut live = Database::open(path, &reserve)?;
        if live.version() < records::VERSION {
            migration::migrate(live)?;
            live = Database::open(path, &reserve)?;
        }
        let archive = Archive::beside(path, reserve.clone());
        Ok(Self(Arc::new(Parts {
            archiver: Archiver::new(&live, &archive)?,
            archive,
            series: SeriesStore::beside(path, reserve),
            backup: Mutex::default(),
            live: RwLock::new(live),
        })))
    }

    /// Tidies up so that the next opening is fast. A store that is only dropped loses nothing.
    pub fn close(self) {
        if let Err(error) = self.try_close() {
            tracing::debug!("cannot tidy up the job database: {error}");
        }
    }

    fn try_close(self) -> Result<(), Error> {
        self.with_backup(BackupWriter::refresh);
        self.0.series.write_queued();
        if self.is_archiving_due()
            && let Err(error) = self.archive_old_jobs()
        {
            tracing::warn!("cannot archive old jobs, so they stay where they are: {error}");
        }
        self.0.live.read().write_out()?;
        // The files must not be replaced or described while another handle can write to them.
        let Some(parts) = Arc::into_inner(self.0) else { return Ok(()) };
        let live = parts.live.into_inner();
        let path = live.path().to_owned();
        let is_finalized = live.ids(Table::Unfinalized.into()).next().is_none();
        if live.contains(&Table::NeedsCompaction.into())? && live.reserve().has_room() {
            rebuild::compact(live)?;
        } else {
            drop(live);
        }
        if is_finalized {
            finalized_marker::write(&path);
        }
        Ok(())
    }

    /// Returns whether a closed database is known, without opening it, to have no unfinalized job.
    pub fn is_finalized(path: &Path) -> bool {
        finalized_marker::is_valid(path)
    }

    /// Stores all the records of `effects` or none, and returns each event's number. The numbers rise.
    ///
    /// A change to a job's state, a round or a rental is on disk when this returns. Metrics and events
    /// are not synced for their own sake, because no action depends on them. Metric points are only
    /// queued, and a failure to write them is not an error.
    pub fn commit(&self, effects: &Effects) -> Result<Vec<u64>, Error> {
        let Effects { jobs, events, rounds, metric_points, rentals, .. } = effects;
        if jobs.is_empty() && events.is_empty() && rounds.is_empty() && rentals.is_empty() {
            return Ok(Vec::new());
        }
        let live = self.0.live.write();
        let ids = jobs.iter().map(|job| job.id).chain(events.iter().map(|(id, _)| *id));
        for id in ids.dedup() {
            archiver::unarchive(&live, &self.0.archive, id)?;
        }

        let mut batch = live.batch();
        let mut changed_jobs = Vec::new();
        let mut have_metrics_changed = false;
        for job in jobs {
            match tables::write_job(&mut batch, job)? {
                Change::State => changed_jobs.push(job),
                Change::MetricsOnly => have_metrics_changed = true,
                Change::Nothing => {}
            }
        }
        let mut numbers = Vec::new();
        for (id, event) in events {
            let number = live.next_event_number()?;
            tables::write_event(&mut batch, *id, number, event)?;
            numbers.push(number);
        }
        for (id, round) in rounds {
            tables::write_round(&mut batch, *id, round)?;
        }
        for rental in rentals {
            tables::write_rental(&mut batch, rental)?;
        }
        batch.apply()?;

        let live = RwLockWriteGuard::downgrade(live);
        if !changed_jobs.is_empty() || !rounds.is_empty() || !rentals.is_empty() {
            live.flush()?;
            drop(live);
            self.with_backup(|backup, live| backup.add_records(live, &changed_jobs, rentals));
        } else if have_metrics_changed {
            live.write_out()?;
        }
        self.0.series.enqueue(jobs, metric_points);
        self.0
            .archiver
            .count_finalized(changed_jobs.iter().filter(|job| job.is_finalized()).count());
        Ok(numbers)
    }

    /// Returns when all records are on disk. Metric points are written, but not synced.
    pub fn flush(&self) -> Result<(), Error> {
        self.0.series.write_queued();
        self.0.live.read().flush()
    }

    /// Returns whether enough jobs have ended to call [`archive_old_jobs`](Self::archive_old_jobs).
    pub fn is_archiving_due(&self) -> bool {
        self.0.archiver.is_due()
    }

    /// Moves all but the newest finalized jobs to the archive. This is slow, but blocks nobody for long.
    pub fn archive_old_jobs(&self) -> Result<(), Error> {
        self.0.archiver.archive(&self.0.live, &self.0.archive)
    }

    pub fn job(&self, id: JobId) -> Result<Option<Job>, Error> {
        self.read_where_stored(id, tables::read_job)
    }

    /// Returns a job's events in order, each with its number.
    pub fn events(&self, id: JobId) -> Result<Vec<(u64, Event)>, Error> {
        self.events_after(id, None)
    }

    /// Returns those of a job's events whose numbers are above `last`.
    pub fn events_after(&self, id: JobId, last: Option<u64>) -> Result<Vec<(u64, Event)>, Error> {
        let first = last.map_or(0, |last| last.saturating_add(1));
        self.read_where_stored(id, |database, id| tables::read_events(database, id, first))
    }

    pub fn rounds(&self, id: JobId) -> Result<Vec<Round>, Error> {
        self.rounds_after(id, 0)
    }

    /// Returns those of a job's rounds whose numbers are above `last`.
    pub fn rounds_after(&self, id: JobId, last: u32) -> Result<Vec<Round>, Error> {
        let first = u64::from(last) + 1;
        self.read_where_stored(id, |database, id| tables::read_rounds(database, id, first))
    }

    /// Returns the values that a job has reported, in all its attempts. A long series is thinned.
    pub fn metric_series(&self, id: JobId) -> Result<MetricSeries, Error> {
        let Some(job) = self.job(id)? else { return Ok(MetricSeries::new()) };
        self.0.series.read(&job)
    }

    /// Iterates over the jobs that match, newest first. The archive is read only as far as needed.
    pub fn find(
        &self,
        filter: &Filter,
    ) -> Result<impl Iterator<Item = Result<Job, Error>> + use<'_>, Error> {
        let query = Query::new(filter);
        let live = self.0.live.read();
        let live_ids = query.search(&live)?;
        let last_archived = archiver::last_archived(&live)?;
        drop(live);

        let needs_archive = query.wants_ended_jobs && *query.ids.start() <= last_archived;
        let archived_ids = needs_archive.then(|| self.0.archive.search(query.clone()));
        let ids = merge_ids(live_ids, archived_ids.into_iter().flatten(), last_archived);
        // The archive indexes a resumed job by its earlier state, so each job is checked again.
        let jobs = ids.map(|id| self.job(id?)).flatten_ok();
        Ok(jobs.filter_ok(move |job| query.matches(job)))
    }

    /// Returns the jobs that have not ended or still hold something on a machine, oldest first.
    pub fn unfinalized_jobs(&self) -> Result<Vec<Job>, Error> {
        tables::read_unfinalized_jobs(&self.0.live.read())
    }

    /// Returns the highest job id that the live database has used, or 0.
    pub fn last_job_id(&self) -> Result<u64, Error> {
        tables::last_job_id(&self.0.live.read())
    }

    /// Records that the job ids up to `last` were used by a database that this one replaces.
    pub fn skip_job_ids(&self, last: u64) -> Result<(), Error> {
        let live = self.0.live.read();
        live.put_number(Table::UsedJobIds, last)?;
        live.flush()
    }

    /// Returns an id that no archived job exceeds, or 0. The archive outlives a damaged database.
    pub fn archived_id_limit(&self) -> Result<u64, Error> {
        Ok(archiver::last_archived(&self.0.live.read())?.0)
    }

    pub fn rental(&self, id: RentalId) -> Result<Option<Rental>, Error> {
        tables::read_rental(&self.0.live.read(), id)
    }

    /// Returns every rental, oldest first.
    pub fn rentals(&self) -> Result<Vec<Rental>, Error> {
        tables::read_rentals(&self.0.live.read())
    }

    /// Returns the rentals that a job is or was assigned to, oldest first.
    pub fn rental_ids_of(&self, job: JobId) -> Result<Vec<RentalId>, Error> {
        self.0.live.read().ids(Key::of_job(Table::RentalsByJob, job)).map_ok(RentalId).collect()
    }

    pub fn setting<T>(&self, setting: Setting<T>) -> Result<Option<T>, Error> {
        let live = self.0.live.read();
        let Some(json) = live.get(&Key::of_setting(setting.name))? else { return Ok(None) };
        (setting.from_json)(&json).map(Some).map_err(|error| Error::damaged(live.path(), error))
    }

    /// Returns when the value is on disk.
    pub fn put_setting<T>(&self, setting: Setting<T>, value: &T) -> Result<(), Error> {
        let json = (setting.to_json)(value).map_err(Error::Unstorable)?;
        let live = self.0.live.read();
        live.put(&Key::of_setting(setting.name), &json)?;
        live.flush()?;
        drop(live);
        self.with_backup(|backup, live| backup.add_setting(live, setting.name, json));
        Ok(())
    }

    /// From now on, keeps a backup in `file` whenever a job is unfinalized or a machine is rented.
    pub fn keep_backup(&self, file: PathBuf) {
        *self.0.backup.lock() = Some(BackupWriter::new(file));
        self.with_backup(BackupWriter::refresh);
    }

    /// Fills a new database from a backup, with all of its records or none.
    pub fn restore(&self, backup: &Backup) -> Result<(), Error> {
        let live = self.0.live.write();
        // The backup has no events or rounds, but the archive has those of a job that was resumed.
        for &id in backup.jobs.keys() {
            archiver::unarchive(&live, &self.0.archive, id)?;
        }
        backup.restore_into(&live)
    }

    /// Calls `read` with the database that has the job.
    fn read_where_stored<T: Default>(
        &self,
        id: JobId,
        read: impl Fn(&Database, JobId) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let live = self.0.live.read();
        if tables::has_job(&live, id)? || id > archiver::last_archived(&live)? {
            return read(&live, id);
        }
        drop(live);
        self.0.archive.read(id, |shard| read(shard, id))
    }

    /// The caller must not hold the live database's lock.
    fn with_backup(&self, update: impl FnOnce(&mut BackupWriter, &Database)) {
        if let Some(backup) = self.0.backup.lock().as_mut() {
            update(backup, &self.0.live.read());
        }
    }
}

/// Merges live and archived ids, both newest first, and yields an id that is in both only once.
///
/// `archived` is not read before the ids above `last_archived` are used up, because reading it opens
/// the archive.
fn merge_ids(
    live: Vec<JobId>,
    archived: impl Iterator<Item = Result<JobId, Error>>,
    last_archived: JobId,
) -> impl Iterator<Item = Result<JobId, Error>> {
    let (newer, older): (Vec<_>, Vec<_>) = live.into_iter().partition(|&id| id > last_archived);
    // The archive may have newer jobs already, but those were still live and are in `newer`.
    let archived = archived.filter_ok(move |&id| id <= last_archived);
    let older = older.into_iter().merge_join_by(archived, |live, archived| match archived {
        Ok(archived) => archived.cmp(live),
        // An error goes first, because it may stand for newer jobs.
        Err(_) => Ordering::Greater,
    });
    newer.into_iter().map(Ok).chain(older.map(|id| match id {
        EitherOrBoth::Left(id) | EitherOrBoth::Both(id, _) => Ok(id),
        EitherOrBoth::Right(archived) => archived,
    }))
}
