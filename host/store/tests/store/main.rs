//! The store, on real files.
#![allow(clippy::unwrap_used)]

mod archive;
mod durability;
mod migration;
mod records;
mod series;

use std::path::Path;

use schedhost_core::{
    Effects, Event, EventKind, Job, JobId, JobSpec, Level, MachineRules, Role, Scheduler,
    Submission, Timestamp,
};
use schedhost_store::{Error, Filter, Store};

/// Retries, because sled's threads may hold its lock for a moment after the last handle is dropped.
fn open(path: &Path) -> Result<Store, Error> {
    loop {
        match Store::open(path) {
            Err(Error::Locked(_)) => std::thread::yield_now(),
            opened => return opened,
        }
    }
}

/// Returns a scheduler with `count` queued jobs.
fn queue(count: usize) -> Scheduler {
    let mut scheduler = Scheduler::default();
    scheduler
        .register_machine("lab", MachineRules { lost_after: Default::default(), reserved: false });
    let roles = vec![Role { slots: 1, ..Role::default() }];
    let specs = vec![JobSpec { name: "näme".into(), roles, ..JobSpec::default() }; count];
    scheduler.submit(vec![Submission { specs, max_parallel: None, after: vec![] }], |_| None);
    scheduler
}

fn note(job: u64, text: impl ToString) -> (JobId, Event) {
    (JobId(job), Event { at: Timestamp(0), what: EventKind::Note(Level::Info, text.to_string()) })
}

fn commit_jobs(store: &Store, jobs: Vec<Job>) {
    store.commit(&Effects { jobs, ..Effects::default() }).unwrap();
}

/// Returns every job, oldest first.
fn all_jobs(store: &Store) -> Result<Vec<Job>, Error> {
    let mut jobs = store.find(&Filter::default())?.collect::<Result<Vec<_>, _>>()?;
    jobs.reverse();
    Ok(jobs)
}

/// Returns how many times the database has been synced.
fn flushes(database: &Path) -> u64 {
    u64::from_le_bytes(std::fs::read(database.join("witness")).unwrap().try_into().unwrap())
}
