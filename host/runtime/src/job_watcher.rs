//! Follows some jobs by reading their records from the store after each commit.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use schedhost_core::{JobId, Rental, RentalId};
use schedhost_store::Store;
use tokio::sync::watch;

use crate::{engine::Commits, protocol::Update, tasks::run_blocking};

pub struct JobWatcher {
    commits: watch::Receiver<Commits>,
    /// The position in `commits` up to which the store has been read.
    position: Option<u64>,
    ids: BTreeSet<JobId>,
    /// This is `None` once the watch has ended.
    reader: Option<UpdateReader>,
}

impl JobWatcher {
    pub fn new(store: Store, commits: watch::Receiver<Commits>, ids: Vec<JobId>) -> Self {
        let reader = UpdateReader {
            store,
            commits: commits.clone(),
            cursors: BTreeMap::new(),
            rentals: BTreeMap::new(),
        };
        Self { commits, position: None, ids: ids.into_iter().collect(), reader: Some(reader) }
    }

    /// Waits for the next updates, which begin with each job's history. Returns `None` once the
    /// engine has exited or halted. Dropping the future may end the watch.
    pub async fn next_updates(&mut self) -> Result<Option<Vec<Update>>> {
        while self.reader.is_some() {
            let has_exited = match self.position {
                Some(_) => self.commits.changed().await.is_err(),
                None => false,
            };
            let (changed, halt_reason) = self.take_changes();
            let mut updates = self.read(changed).await?;
            if has_exited || halt_reason.is_some() {
                self.reader = None;
            }
            updates.extend(halt_reason.map(Update::Halted));
            if !updates.is_empty() {
                return Ok(Some(updates));
            }
        }
        Ok(None)
    }

    /// Returns the watched jobs that may have changed, and the reason if the engine has halted.
    fn take_changes(&mut self) -> (BTreeSet<JobId>, Option<String>) {
        let commits = self.commits.borrow_and_update();
        let changed = match self.position.and_then(|since| commits.jobs_changed_since(since)) {
            Some(changed) => &changed & &self.ids,
            None => self.ids.clone(),
        };
        self.position = Some(commits.position());
        (changed, commits.halt_reason().map(str::to_owned))
    }

    async fn read(&mut self, ids: BTreeSet<JobId>) -> Result<Vec<Update>> {
        let Some(mut reader) = self.reader.take_if(|_| !ids.is_empty()) else {
            return Ok(Vec::new());
        };
        let (updates, reader) = run_blocking(move || (reader.read(ids), reader)).await?;
        self.reader = Some(reader);
        updates
    }
}

/// Reads from the store what it has not yet read of a job.
struct UpdateReader {
    store: Store,
    commits: watch::Receiver<Commits>,
    cursors: BTreeMap<JobId, Cursor>,
    /// Each rental as it was last read.
    rentals: BTreeMap<RentalId, Rental>,
}

#[derive(Default)]
struct Cursor {
    last_event: Option<u64>,
    round_count: usize,
}

impl UpdateReader {
    /// Returns the events of all the jobs in the order in which they happened, and then their other
    /// updates. A job's record is read first and returned last, so a watcher that sees the job end
    /// has had all of its events.
    fn read(&mut self, ids: BTreeSet<JobId>) -> Result<Vec<Update>> {
        let mut events = BTreeMap::new();
        let mut others = Vec::new();
        for id in ids {
            let Some(job) = self.store.job(id)? else { continue };
            let is_awaiting_hints = self.commits.borrow().is_awaiting_hints(id);
            let cursor = self.cursors.entry(id).or_default();
            for (number, event) in self.store.events(id)? {
                if Some(number) > cursor.last_event {
                    cursor.last_event = Some(number);
                    events.insert((number, id), Update::Event(id, number, event));
                }
            }
            for round in self.store.rounds(id)?.into_iter().skip(cursor.round_count) {
                cursor.round_count += 1;
                others.push(Update::Round(id, round));
            }
            for rental_id in self.store.rental_ids_of(id)? {
                let Some(rental) = self.store.rental(rental_id)? else { continue };
                if self.rentals.get(&rental_id) != Some(&rental) {
                    self.rentals.insert(rental_id, rental.clone());
                    others.push(Update::Rental(Box::new(rental)));
                }
            }
            if !is_awaiting_hints {
                others.push(Update::Job(Box::new(job)));
            }
        }
        Ok(events.into_values().chain(others).collect())
    }
}
