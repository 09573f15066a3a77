//! What the engine publishes about its commits. Watchers read the records themselves, from the store.

use std::collections::{BTreeSet, VecDeque};

use schedhost_core::{Effects, JobId, Rental};

/// The most changes to jobs that are remembered. A watcher that is further behind rereads its jobs.
const MAX_RECENT_CHANGES: usize = 4096;

#[derive(Default)]
pub struct Commits {
    /// The number of changes to jobs that this engine has committed.
    change_count: u64,
    recent_changes: VecDeque<JobId>,
    last_event: Option<u64>,
    awaiting_hints: BTreeSet<JobId>,
    halt_reason: Option<String>,
}

impl Commits {
    /// Returns the position to pass to a later call of [`jobs_changed_since`](Self::jobs_changed_since).
    pub fn position(&self) -> u64 {
        self.change_count
    }

    /// Returns the jobs whose record, events, rounds or current rentals have changed since `position`, or
    /// `None` if that is too long ago to say.
    pub fn jobs_changed_since(&self, position: u64) -> Option<BTreeSet<JobId>> {
        let count = usize::try_from(self.change_count.checked_sub(position)?).ok()?;
        let first = self.recent_changes.len().checked_sub(count)?;
        Some(self.recent_changes.range(first..).copied().collect())
    }

    /// Returns the number of the last event that this engine has stored.
    pub fn last_event(&self) -> Option<u64> {
        self.last_event
    }

    /// Returns whether the job has failed, and hints at the cause may still be added to its events.
    /// A watcher should hold back the job's end until then. The job then counts as changed again.
    pub fn is_awaiting_hints(&self, job: JobId) -> bool {
        self.awaiting_hints.contains(&job)
    }

    /// Returns why the scheduler is exiting, if no other should be started in its place.
    pub fn halt_reason(&self) -> Option<&str> {
        self.halt_reason.as_deref()
    }

    pub(super) fn halt(&mut self, reason: String) {
        self.halt_reason = Some(reason);
    }

    pub(super) fn expect_hints(&mut self, job: JobId) {
        self.awaiting_hints.insert(job);
    }

    /// Records a commit, which has stored the hints of `hinted`. Returns whether any job changed.
    pub(super) fn record(
        &mut self,
        effects: &Effects,
        event_numbers: &[u64],
        hinted: &[JobId],
    ) -> bool {
        let mut changed = BTreeSet::from_iter(hinted.iter().copied());
        changed.extend(effects.jobs.iter().map(|job| job.id));
        changed.extend(effects.events.iter().map(|(job, _)| *job));
        changed.extend(effects.rounds.iter().map(|(job, _)| *job));
        let assignments = effects.rentals.iter().flat_map(Rental::current_assignments);
        changed.extend(assignments.map(|assignment| assignment.job));

        self.awaiting_hints.retain(|job| !hinted.contains(job));
        self.last_event = event_numbers.last().copied().or(self.last_event);
        self.change_count += changed.len() as u64;
        self.recent_changes.extend(&changed);
        self.recent_changes.drain(..self.recent_changes.len().saturating_sub(MAX_RECENT_CHANGES));
        !changed.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watcher_learns_what_changed_unless_it_is_too_far_behind() {
        let mut commits = Commits::default();
        let many: Vec<_> = (1..=MAX_RECENT_CHANGES as u64).map(JobId).collect();
        commits.record(&Effects::default(), &[], &many);
        let position = commits.position();
        assert_eq!(commits.jobs_changed_since(position), Some(BTreeSet::new()));
        commits.record(&Effects::default(), &[], &[JobId(7)]);
        assert_eq!(commits.jobs_changed_since(position), Some([JobId(7)].into()));
        assert_eq!(commits.jobs_changed_since(0), None);
    }
}
