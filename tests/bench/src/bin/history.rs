//! Fills a job database with copies of its first job, as if that many jobs had been run.
//!
//! Usage: `history DATABASE JOBS`. Each copy has a name of its own, `job-ID`, which is the worst
//! case for a search by name. Every tenth copy is marked as failed.

use std::{env, path::Path, sync::Arc};

use anyhow::{Context, Result, bail};
use schedhost_core::{Effects, Job, JobId, Outcome};
use schedhost_store::Store;

const JOBS_PER_COMMIT: usize = 1000;

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [database, count] = arguments.as_slice() else { bail!("usage: history DATABASE JOBS") };
    let store = Store::open(Path::new(database))?;
    let first = store.job(JobId(1))?.context("the database has no job to copy")?;
    let events = store.events(first.id)?;

    let ids: Vec<JobId> = (store.last_job_id()? + 1..=count.parse()?).map(JobId).collect();
    for ids in ids.chunks(JOBS_PER_COMMIT) {
        let mut effects = Effects::default();
        for &id in ids {
            effects.jobs.push(copy_of(&first, id));
            effects.events.extend(events.iter().map(|(_, event)| (id, event.clone())));
        }
        store.commit(&effects)?;
        if store.is_archiving_due() {
            store.archive_old_jobs()?;
        }
    }
    store.close();
    Ok(())
}

fn copy_of(original: &Job, id: JobId) -> Job {
    let mut job = Job { id, batch: id, ..original.clone() };
    Arc::make_mut(&mut job.spec).name = format!("job-{id}");
    for member in &mut job.members {
        member.id.job = id;
    }
    if let Some(ending) = job.ending.as_mut().filter(|_| id.0.is_multiple_of(10)) {
        ending.outcome = Outcome::Failed;
    }
    job
}
