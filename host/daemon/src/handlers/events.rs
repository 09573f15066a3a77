//! Streams what happens to some jobs. The engine only says which jobs have changed, and their
//! records are then read from the store, so a slow client costs the engine no time and no memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use axum::{body::Body, extract::State};
use futures::stream;
use itertools::Itertools;
use schedhost_api::{
    Update,
    requests::{Detail, Watch},
};
use schedhost_core::{JobId, RentalStage};
use schedhost_runtime::{Commits, StateFolder};
use schedhost_store::Store;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::{
    error::{Error, Result},
    records::Records,
    routing::JsonBody,
    scheduler::RunningScheduler,
    views::{history, job::JobViews},
};

/// The most jobs that are read for one chunk of the response.
const JOBS_PER_CHUNK: usize = 256;
/// How often a job that has a rented machine is sent again, because its cost grows with time.
const COST_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn watch(
    State(scheduler): State<Arc<RunningScheduler>>,
    JsonBody(request): JsonBody<Watch>,
) -> Body {
    let watcher = Watcher::new(&scheduler, request);
    Body::from_stream(stream::try_unfold(watcher, async |mut watcher| {
        let Some(updates) = watcher.next_updates().await else { return Ok(None) };
        let mut lines = Vec::new();
        for update in updates {
            serde_json::to_writer(&mut lines, &update)?;
            lines.push(b'\n');
        }
        Ok::<_, serde_json::Error>(Some((lines, watcher)))
    }))
}

struct Watcher {
    records: Records,
    commits: watch::Receiver<Commits>,
    /// The position in `commits` up to which changes have been added to `changed`.
    position: u64,
    /// How much of each watched job has been sent.
    sent: BTreeMap<JobId, Sent>,
    /// The jobs that are to be read again.
    changed: BTreeSet<JobId>,
    /// The cursor that holds once all of `changed` have been sent.
    cursor: Option<u64>,
    next_cost_update: Instant,
    ending: Option<StreamEnding>,
}

#[derive(Clone, Copy, Default)]
struct Sent {
    last_event: Option<u64>,
    last_round: u32,
    /// Whether the job's cost is still growing.
    is_renting: bool,
}

/// Why the stream ends once the changes so far have been sent.
enum StreamEnding {
    Halted(String),
    EngineExited,
}

impl Watcher {
    fn new(scheduler: &RunningScheduler, Watch { jobs, after }: Watch) -> Self {
        let mut commits = scheduler.engine.commits();
        let (position, last_event) = {
            let commits = commits.borrow();
            (commits.position(), commits.last_event())
        };
        // The first wait returns at once, so that a halt that has already happened is seen.
        commits.mark_changed();
        let sent = Sent { last_event: after, ..Sent::default() };
        Self {
            records: scheduler.records.clone(),
            commits,
            position,
            sent: jobs.iter().map(|&id| (id, sent)).collect(),
            changed: jobs.into_iter().collect(),
            cursor: after.max(last_event),
            next_cost_update: Instant::now() + COST_INTERVAL,
            ending: None,
        }
    }

    /// Waits for the next updates. Returns `None` when the stream has ended.
    async fn next_updates(&mut self) -> Option<Vec<Update>> {
        while self.changed.is_empty() {
            match self.ending.take() {
                None => self.wait_for_changes().await,
                Some(StreamEnding::EngineExited) => return None,
                Some(StreamEnding::Halted(reason)) => return Some(self.halt(reason)),
            }
        }
        match self.read_changed_jobs().await {
            Ok(mut updates) => {
                if self.changed.is_empty() {
                    updates.extend(self.cursor.map(Update::Cursor));
                }
                Some(updates)
            }
            // A client that only saw the stream end would reconnect and fail again, for ever.
            Err(Error(error)) => Some(self.halt(error.message)),
        }
    }

    fn halt(&mut self, reason: String) -> Vec<Update> {
        self.changed.clear();
        self.ending = Some(StreamEnding::EngineExited);
        vec![Update::Halted(reason)]
    }

    async fn wait_for_changes(&mut self) {
        let has_exited = tokio::select! {
            biased;
            () = sleep_until(self.next_cost_update) => {
                self.next_cost_update = Instant::now() + COST_INTERVAL;
                let renting = self.sent.iter().filter(|(_, sent)| sent.is_renting);
                self.changed.extend(renting.map(|(id, _)| id));
                return;
            }
            changed = self.commits.changed() => changed.is_err(),
        };
        let commits = self.commits.borrow_and_update();
        match commits.jobs_changed_since(self.position) {
            Some(jobs) => self.changed.extend(jobs.iter().filter(|id| self.sent.contains_key(id))),
            None => self.changed.extend(self.sent.keys()),
        }
        self.position = commits.position();
        self.cursor = self.cursor.max(commits.last_event());
        self.ending = match commits.halt_reason() {
            Some(reason) => Some(StreamEnding::Halted(reason.to_owned())),
            None => has_exited.then_some(StreamEnding::EngineExited),
        };
    }

    async fn read_changed_jobs(&mut self) -> Result<Vec<Update>> {
        let ids = std::iter::from_fn(|| self.changed.pop_first()).take(JOBS_PER_CHUNK);
        let mut jobs = ids.map(|id| (id, self.sent[&id])).collect_vec();
        let commits = self.commits.clone();
        let read = move |store: &Store, state: &StateFolder| {
            let updates = read_updates(store, state, &commits, &mut jobs)?;
            Ok((updates, jobs))
        };
        let (updates, jobs) = self.records.read(read).await?;
        self.sent.extend(jobs);
        Ok(updates)
    }
}

/// Returns the jobs' new events in the order in which they happened, and then their other updates.
/// A job's record is read first and returned last, so that no event that led to it is missing.
fn read_updates(
    store: &Store,
    state: &StateFolder,
    commits: &watch::Receiver<Commits>,
    jobs: &mut [(JobId, Sent)],
) -> Result<Vec<Update>> {
    let mut views = JobViews::new(store, state);
    let mut events = BTreeMap::new();
    let mut others = Vec::new();
    for (id, sent) in jobs {
        let Some(job) = store.job(*id)? else { continue };
        let is_awaiting_hints = commits.borrow().is_awaiting_hints(job.id);
        for (number, event) in store.events_after(job.id, sent.last_event)? {
            sent.last_event = Some(number);
            let event = history::event(&job, number, &event);
            events.insert((number, job.id), Update::Event { job: job.id, event });
        }
        for round in store.rounds_after(job.id, sent.last_round)? {
            sent.last_round = round.number;
            others.push(Update::Round { job: job.id, round: history::round(&round) });
        }
        // A client stops listening at a job's end, so a failure waits for the hints at its cause.
        if !is_awaiting_hints {
            let view = views.view(&job, Detail::Summary)?;
            let has_live_rental =
                view.rentals.iter().any(|rental| rental.stage != RentalStage::Ended);
            sent.is_renting = has_live_rental && !view.has_ended();
            others.push(Update::Job(Box::new(view)));
        }
    }
    Ok(events.into_values().chain(others).collect())
}
