//! How jobs and rentals are laid out in rows. The live database and the archive share the layout.

use itertools::Itertools;
use schedhost_core::{Event, Job, JobId, Rental, RentalId, Round};
use serde::de::DeserializeOwned;

use crate::{
    Error,
    database::{Batch, Database, Row},
    index::{STATES, Term},
    keys::{Key, Table},
    records::{self, Record},
};

/// The tables whose keys start with a job's id, and which move to the archive with that job.
const JOB_TABLES: [Table; 6] =
    [Table::Summaries, Table::Specs, Table::Members, Table::Metrics, Table::Events, Table::Rounds];

/// What writing a job changed.
pub(crate) enum Change {
    Nothing,
    MetricsOnly,
    State,
}

/// Adds those parts of a job to the batch that differ from what is stored.
pub(crate) fn write_job(batch: &mut Batch, job: &Job) -> Result<Change, Error> {
    let key = |table| Key::of_job(table, job.id);
    let records::Job { summary, spec, members, metrics } = Record::from_value(job);
    let mut has_state_changed = batch.update(&key(Table::Summaries), &summary)?;
    has_state_changed |= batch.update(&key(Table::Specs), &spec)?;
    if has_state_changed {
        index_job(batch, job)?;
    }
    for (index, member) in (0..).zip(&members) {
        has_state_changed |= batch.update(&key(Table::Members).and(index), member)?;
    }
    let have_metrics_changed = batch.update(&key(Table::Metrics), &metrics)?;
    if has_state_changed {
        batch.set_flag(&key(Table::Unfinalized), !job.is_finalized())?;
        Ok(Change::State)
    } else if have_metrics_changed {
        Ok(Change::MetricsOnly)
    } else {
        Ok(Change::Nothing)
    }
}

fn index_job(batch: &mut Batch, job: &Job) -> Result<(), Error> {
    for other in STATES.into_iter().filter(|&state| state != job.state()) {
        batch.set_flag(&Term::state(other).key(job.id), false)?;
    }
    for term in Term::all_of(job) {
        batch.set_flag(&term.key(job.id), true)?;
    }
    Ok(())
}

pub(crate) fn has_job(database: &Database, id: JobId) -> Result<bool, Error> {
    database.contains(&Key::of_job(Table::Summaries, id))
}

/// The caller must keep writers out, because a job is read from several rows.
pub(crate) fn read_job(database: &Database, id: JobId) -> Result<Option<Job>, Error> {
    let Some(summary) = database.get(&Key::of_job(Table::Summaries, id))? else { return Ok(None) };
    let members = database.records(Key::of_job(Table::Members, id));
    let record = records::Job {
        summary,
        spec: read_part(database, Table::Specs, id)?,
        members: members.map_ok(|(_, member)| member).try_collect()?,
        metrics: read_part(database, Table::Metrics, id)?,
    };
    Ok(Some(record.into_value()))
}

fn read_part<R: DeserializeOwned>(db: &Database, table: Table, id: JobId) -> Result<R, Error> {
    let part = db.get(&Key::of_job(table, id))?;
    part.ok_or_else(|| Error::damaged(db.path(), format!("a part of job {id} is missing")))
}

/// Everything that a database holds about a finalized job, for moving it to another database.
pub(crate) struct JobRows {
    pub id: JobId,
    pub terms: Vec<Term>,
    pub rows: Vec<Row>,
}

impl JobRows {
    /// This many jobs are moved with one batch. A batch blocks other writers, but each costs sled two
    /// writes to the disk.
    pub const PER_BATCH: usize = 32;

    /// Returns `None` if the database does not have the job, or the job is not finalized.
    pub fn read(database: &Database, id: JobId) -> Result<Option<Self>, Error> {
        let Some(job) = read_job(database, id)?.filter(Job::is_finalized) else { return Ok(None) };
        Ok(Some(Self { id, terms: Term::all_of(&job), rows: read_rows(database, id)? }))
    }

    /// Returns whether the database has the job exactly as it was read.
    pub fn is_stored_in(&self, database: &Database) -> Result<bool, Error> {
        Ok(read_rows(database, self.id)? == self.rows)
    }

    pub fn insert(&self, batch: &mut Batch) {
        for (key, value) in &self.rows {
            batch.put_bytes(key, value);
        }
        for term in &self.terms {
            batch.put_bytes(&term.key(self.id), &[]);
        }
    }

    pub fn remove(&self, batch: &mut Batch) {
        for (key, _) in &self.rows {
            batch.remove(key);
        }
        for term in &self.terms {
            batch.remove(&term.key(self.id));
        }
    }
}

fn read_rows(database: &Database, id: JobId) -> Result<Vec<Row>, Error> {
    JOB_TABLES.into_iter().flat_map(|table| database.rows(Key::of_job(table, id))).collect()
}

pub(crate) fn write_event(
    batch: &mut Batch,
    job: JobId,
    number: u64,
    event: &Event,
) -> Result<(), Error> {
    batch.put(&Key::of_job(Table::Events, job).and(number), &records::Event::from_value(event))
}

pub(crate) fn read_events(
    database: &Database,
    job: JobId,
    first: u64,
) -> Result<Vec<(u64, Event)>, Error> {
    let events = database.records_from::<records::Event>(Key::of_job(Table::Events, job), first);
    events.map_ok(|(number, event)| (number, event.into_value())).collect()
}

pub(crate) fn write_round(batch: &mut Batch, job: JobId, round: &Round) -> Result<(), Error> {
    let key = Key::of_job(Table::Rounds, job).and(round.number.into());
    batch.put(&key, &records::Round::from_value(round))
}

pub(crate) fn read_rounds(
    database: &Database,
    job: JobId,
    first: u64,
) -> Result<Vec<Round>, Error> {
    let rounds = database.records_from::<records::Round>(Key::of_job(Table::Rounds, job), first);
    rounds.map_ok(|(_, round)| round.into_value()).collect()
}

pub(crate) fn write_rental(batch: &mut Batch, rental: &Rental) -> Result<(), Error> {
    for job in rental.assignments.iter().map(|assignment| assignment.job).dedup() {
        batch.set_flag(&Key::of_job(Table::RentalsByJob, job).and(rental.id.0), true)?;
    }
    batch.put(&Key::from(Table::Rentals).and(rental.id.0), &records::Rental::from_value(rental))
}

pub(crate) fn read_rental(database: &Database, id: RentalId) -> Result<Option<Rental>, Error> {
    let record: Option<records::Rental> = database.get(&Key::from(Table::Rentals).and(id.0))?;
    Ok(record.map(Record::into_value))
}

pub(crate) fn read_rentals(database: &Database) -> Result<Vec<Rental>, Error> {
    let rentals = database.records::<records::Rental>(Table::Rentals.into());
    rentals.map_ok(|(_, rental)| rental.into_value()).collect()
}

/// Returns the jobs that have not ended or still hold something on a machine, oldest first.
pub(crate) fn read_unfinalized_jobs(database: &Database) -> Result<Vec<Job>, Error> {
    let mut jobs = Vec::new();
    for id in database.ids(Table::Unfinalized.into()) {
        jobs.extend(read_job(database, JobId(id?))?);
    }
    Ok(jobs)
}

/// Returns the ids of the other jobs, oldest first.
pub(crate) fn finalized_job_ids(database: &Database) -> Result<Vec<JobId>, Error> {
    let mut ids = Vec::new();
    for state in STATES.into_iter().filter(|state| state.has_ended()) {
        for id in database.ids(Term::state(state).prefix().clone()) {
            let id = JobId(id?);
            if !database.contains(&Key::of_job(Table::Unfinalized, id))? {
                ids.push(id);
            }
        }
    }
    ids.sort();
    Ok(ids)
}

/// Returns the highest job id that the database has used, or 0. The newest job is never archived.
pub(crate) fn last_job_id(database: &Database) -> Result<u64, Error> {
    let last = database.ids(Table::Summaries.into()).next_back().transpose()?;
    Ok(last.max(database.number(Table::UsedJobIds)?).unwrap_or(0))
}
