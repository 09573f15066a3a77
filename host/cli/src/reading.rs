//! Reads jobs' records without starting a scheduler: from the daemon, or else from the store.

use std::time::Instant;

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{Job, Rental, State};
use schedhost_runtime::{
    Client, Closed, Records, StateFolder,
    protocol::{History, JobStatus, Selection},
};

use crate::{output::terminal::warn, session::wait_before_retry};

/// A job as commands show it.
pub struct JobView {
    pub job: Job,
    pub waiting: Option<String>,
    pub rentals: Vec<Rental>,
    /// The job's events and rounds. They are empty unless the caller asked for them.
    pub history: History,
}

impl From<JobStatus> for JobView {
    fn from(JobStatus { job, waiting, rentals }: JobStatus) -> Self {
        Self { job, waiting, rentals, history: History::default() }
    }
}

/// Reads jobs for display, and warns if no daemon is keeping their records up to date.
pub async fn read(
    state: &StateFolder,
    selection: &Selection,
    wants_history: fn(&Job) -> bool,
) -> Result<Vec<JobView>> {
    let (entries, has_daemon) = fetch(state, selection, wants_history).await?;
    if !has_daemon && entries.iter().any(|entry| entry.job.ending.is_none()) {
        warn(
            "no scheduler is running, so this is what was last known; `schedhost wait` reattaches",
        );
    }
    Ok(entries)
}

/// Reads jobs without that warning, for a command that will start a scheduler if there is none.
pub async fn peek(state: &StateFolder, selection: &Selection) -> Result<Vec<JobView>> {
    Ok(fetch(state, selection, |_| false).await?.0)
}

/// Returns every rental of the selected jobs, oldest first.
pub async fn rentals(state: &StateFolder, selection: &Selection) -> Result<Vec<Rental>> {
    let entries = read(state, selection, |_| false).await?;
    let all = entries.into_iter().flat_map(|entry| entry.rentals);
    Ok(all.unique_by(|rental| rental.id).sorted_by_key(|rental| rental.id).collect())
}

/// Fails if `entries` is empty, for a command that has nothing to do without a job.
pub fn require_jobs(state: &StateFolder, entries: Vec<JobView>) -> Result<Vec<JobView>> {
    if !entries.is_empty() {
        Ok(entries)
    } else if state.is_in_use() {
        bail!("no job matches; `schedhost ps --all` lists them")
    } else {
        no_state(state)
    }
}

/// Returns the selected jobs, and whether a running daemon supplied them.
async fn fetch(
    state: &StateFolder,
    selection: &Selection,
    wants_history: fn(&Job) -> bool,
) -> Result<(Vec<JobView>, bool)> {
    if !state.is_in_use() {
        return if selection.names.is_empty() { Ok((Vec::new(), false)) } else { no_state(state) };
    }
    let began = Instant::now();
    loop {
        match from_daemon(state, selection, wants_history).await {
            Err(error) if error.is::<Closed>() => {}
            entries => return Ok((entries?, true)),
        }
        if let Some(lock) = state.try_lock()? {
            if Records::is_known_empty(state, &lock, selection) {
                return Ok((Vec::new(), false));
            }
            let records = Records::open(state, &lock)?;
            let jobs = records.statuses(selection)?;
            let entry = |JobStatus { job, rentals, .. }| {
                let history =
                    if wants_history(&job) { records.history(job.id)? } else { History::default() };
                let waiting =
                    (job.state() == State::Queued).then(|| "waits for a scheduler".into());
                Ok(JobView { job, waiting, rentals, history })
            };
            let entries = jobs.into_iter().map(entry).collect::<Result<_>>()?;
            records.close();
            return Ok((entries, false));
        }
        wait_before_retry(state, began).await?;
    }
}

fn no_state<T>(state: &StateFolder) -> Result<T> {
    bail!(
        "no job has been run here, as there is no {}; -C names another project",
        state.path().display()
    )
}

async fn from_daemon(
    state: &StateFolder,
    selection: &Selection,
    wants_history: fn(&Job) -> bool,
) -> Result<Vec<JobView>> {
    let client = Client::connect(state).await?;
    let mut entries = Vec::new();
    for JobStatus { job, waiting, rentals } in client.jobs(selection.clone()).await? {
        let history =
            if wants_history(&job) { client.history(job.id).await? } else { History::default() };
        entries.push(JobView { job, waiting, rentals, history });
    }
    Ok(entries)
}
