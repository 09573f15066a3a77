//! Reading jobs' records without starting a scheduler: from the holder, or else from the store.

use std::time::Instant;

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{Job, Rental, State};
use schedhost_runtime::{
    Client, Closed, Records, StateFolder,
    protocol::{History, JobStatus, Selection},
};

use crate::{output::terminal::warn, session::pause};

/// A job as commands show it.
pub struct Entry {
    pub job: Job,
    pub waiting: Option<String>,
    pub rentals: Vec<Rental>,
    /// Empty unless it was asked for.
    pub history: History,
}

impl From<JobStatus> for Entry {
    fn from(JobStatus { job, waiting, rentals }: JobStatus) -> Self {
        Self { job, waiting, rentals, history: History::default() }
    }
}

/// For showing: it warns if nothing keeps the records up to date.
pub async fn read(
    state: &StateFolder,
    selection: &Selection,
    wants_history: fn(&Job) -> bool,
) -> Result<Vec<Entry>> {
    let (entries, is_held) = fetch(state, selection, wants_history).await?;
    if !is_held && entries.iter().any(|entry| entry.job.ending.is_none()) {
        warn(
            "no scheduler is running, so this is what was last known; `schedhost wait` reattaches",
        );
    }
    Ok(entries)
}

/// For a command that is about to start a scheduler if there is none.
pub async fn peek(state: &StateFolder, selection: &Selection) -> Result<Vec<Entry>> {
    Ok(fetch(state, selection, |_| false).await?.0)
}

/// All that has been rented for some jobs, oldest first.
pub async fn rentals(state: &StateFolder, selection: &Selection) -> Result<Vec<Rental>> {
    let entries = read(state, selection, |_| false).await?;
    let all = entries.into_iter().flat_map(|entry| entry.rentals);
    Ok(all.unique_by(|rental| rental.id).sorted_by_key(|rental| rental.id).collect())
}

/// For a command that has nothing to do without a job.
pub fn some(state: &StateFolder, entries: Vec<Entry>) -> Result<Vec<Entry>> {
    match entries.is_empty() {
        false => Ok(entries),
        true if state.is_in_use() => bail!("no job matches; `schedhost ps --all` lists them"),
        true => no_state(state),
    }
}

/// Also says whether there is a holder.
async fn fetch(
    state: &StateFolder,
    selection: &Selection,
    wants_history: fn(&Job) -> bool,
) -> Result<(Vec<Entry>, bool)> {
    if !state.is_in_use() {
        return if selection.names.is_empty() { Ok((Vec::new(), false)) } else { no_state(state) };
    }
    let began = Instant::now();
    loop {
        match from_holder(state, selection, wants_history).await {
            Err(error) if error.is::<Closed>() => {}
            entries => return Ok((entries?, true)),
        }
        if let Some(lock) = state.try_lock()? {
            if Records::rule_out(state, &lock, selection) {
                return Ok((Vec::new(), false));
            }
            let records = Records::open(state, &lock)?;
            let jobs = records.statuses(selection)?;
            let entry = |JobStatus { job, rentals, .. }| {
                let history =
                    if wants_history(&job) { records.history(job.id)? } else { History::default() };
                let waiting =
                    (job.state() == State::Queued).then(|| "waits for a scheduler".into());
                Ok(Entry { job, waiting, rentals, history })
            };
            let entries = jobs.into_iter().map(entry).collect::<Result<_>>()?;
            records.close();
            return Ok((entries, false));
        }
        pause(state, began).await?;
    }
}

fn no_state<T>(state: &StateFolder) -> Result<T> {
    bail!(
        "no job has been run here, as there is no {}; -C names another project",
        state.path().display()
    )
}

async fn from_holder(
    state: &StateFolder,
    selection: &Selection,
    wants_history: fn(&Job) -> bool,
) -> Result<Vec<Entry>> {
    let (client, mut entries) = (Client::connect(state).await?, Vec::new());
    for JobStatus { job, waiting, rentals } in client.jobs(selection.clone()).await? {
        let history =
            if wants_history(&job) { client.history(job.id).await? } else { History::default() };
        entries.push(Entry { job, waiting, rentals, history });
    }
    Ok(entries)
}
