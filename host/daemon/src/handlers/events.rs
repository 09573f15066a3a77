//! Streams what happens to some jobs. The engine only says which jobs have changed, and their
//! records are then read from the store, so a slow client costs the engine no time and no memory.
//! Of a log that grows, only the size is sent, and the client reads the bytes at its own pace.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    mem::take,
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
use schedhost_runtime::{Commits, LogSubscription, StateFolder};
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
    views::{history, job::JobViews, logs},
};

/// The most jobs that are read for one chunk of the response.
const JOBS_PER_CHUNK: usize = 256;
/// The pause before the next read is this long for each job that was read, up to a limit. Most states
/// of a short job are then skipped, which saves most of the cost of following a sweep. A change after
/// a quiet time is read at once.
const PAUSE_PER_JOB: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);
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
    /// The jobs whose cost is still growing.
    renting: BTreeSet<JobId>,
    next_cost_update: Instant,
    next_read: Instant,
    /// This is `None` if the client did not ask for logs.
    logs: Option<Arc<LogSubscription>>,
    ending: Option<StreamEnding>,
}

#[derive(Clone, Copy, Default)]
struct Sent {
    last_event: Option<u64>,
    last_round: u32,
    /// Whether the job's cost is still growing.
    is_renting: bool,
    /// Whether the logs that the job had before the stream began are still to be sent.
    needs_log_list: bool,
}

/// Why the stream ends once the changes so far have been sent.
enum StreamEnding {
    Halted(String),
    EngineExited,
}

impl Watcher {
    fn new(scheduler: &RunningScheduler, Watch { jobs, after, logs }: Watch) -> Self {
        let mut commits = scheduler.engine.commits();
        let (position, last_event) = {
            let commits = commits.borrow();
            (commits.position(), commits.last_event())
        };
        // The first wait returns at once, so that a halt that has already happened is seen.
        commits.mark_changed();
        let sent = Sent { last_event: after, needs_log_list: logs, ..Sent::default() };
        let jobs = BTreeSet::from_iter(jobs);
        let logs = logs.then(|| scheduler.engine.log_growth().subscribe(jobs.clone()));
        Self {
            records: scheduler.records.clone(),
            commits,
            position,
            sent: jobs.iter().map(|&id| (id, sent)).collect(),
            changed: jobs,
            cursor: after.max(last_event),
            renting: BTreeSet::new(),
            next_cost_update: Instant::now() + COST_INTERVAL,
            next_read: Instant::now(),
            logs,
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
            if self.changed.is_empty() {
                let grown = self.take_grown_logs();
                if !grown.is_empty() {
                    return Some(grown);
                }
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

    /// Returns the logs that have grown, except those that their job's first list will include.
    fn take_grown_logs(&self) -> Vec<Update> {
        let grown = self.logs.iter().flat_map(|logs| logs.take_grown());
        let is_listed = |job: JobId| self.sent.get(&job).is_some_and(|sent| !sent.needs_log_list);
        grown.filter(|log| is_listed(log.job)).map(Update::Log).collect()
    }

    fn halt(&mut self, reason: String) -> Vec<Update> {
        self.changed.clear();
        self.ending = Some(StreamEnding::EngineExited);
        vec![Update::Halted(reason)]
    }

    async fn wait_for_changes(&mut self) {
        let next_commit = async {
            if Instant::now() < self.next_read {
                sleep_until(self.next_read).await;
            }
            self.commits.changed().await
        };
        let log_growth = async {
            match &self.logs {
                Some(logs) => logs.wait().await,
                None => pending().await,
            }
        };
        // The logs come last, so that a flood of output cannot hold back a job's changes.
        let has_exited = tokio::select! {
            biased;
            () = sleep_until(self.next_cost_update), if !self.renting.is_empty() => {
                self.next_cost_update = Instant::now() + COST_INTERVAL;
                self.changed.extend(&self.renting);
                return;
            }
            changed = next_commit => changed.is_err(),
            () = log_growth => return,
        };
        let commits = self.commits.borrow_and_update();
        match commits.jobs_changed_since(self.position) {
            Some(jobs) => self.changed.extend(jobs.iter().filter(|id| self.sent.contains_key(id))),
            None => self.changed.extend(self.sent.keys()),
        }
        let pause = PAUSE_PER_JOB.saturating_mul(self.changed.len().max(1) as u32).min(MAX_PAUSE);
        self.next_read = Instant::now() + pause;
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
        let (mut updates, jobs) = self.records.read(read).await?;
        for (id, sent) in jobs {
            if sent.is_renting {
                self.renting.insert(id);
            } else {
                self.renting.remove(&id);
            }
            self.sent.insert(id, sent);
        }
        // Growth is taken after the records were read, so that no output follows its job's end.
        let listed = updates.iter().take_while(|update| matches!(update, Update::Log(_))).count();
        updates.splice(listed..listed, self.take_grown_logs());
        Ok(updates)
    }
}

/// Returns the jobs' unlisted logs, then their new events in the order in which they happened, and
/// then their other updates. A job's record is read first and returned last, so that no output or
/// event that led to it is missing.
fn read_updates(
    store: &Store,
    state: &StateFolder,
    commits: &watch::Receiver<Commits>,
    jobs: &mut [(JobId, Sent)],
) -> Result<Vec<Update>> {
    let mut views = JobViews::new(store, state);
    let mut listed = Vec::new();
    let mut events = BTreeMap::new();
    let mut others = Vec::new();
    for (id, sent) in jobs {
        let Some(job) = store.job(*id)? else { continue };
        let is_awaiting_hints = commits.borrow().is_awaiting_hints(job.id);
        if take(&mut sent.needs_log_list) && !job.members.is_empty() {
            let views = logs::of_job(job.id, &state.job(job.id), None);
            listed.extend(views.into_iter().map(Update::Log));
        }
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
    Ok(listed.into_iter().chain(events.into_values()).chain(others).collect())
}
