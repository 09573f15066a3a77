//! Queries on one job, for placement policies.

use super::Job;
use crate::{Needs, Role, Timestamp};

impl Job {
    /// Returns the needs of the member in `slot`.
    pub fn needs(&self, slot: u32) -> Option<&Needs> {
        self.role_of(slot).map(|(role, _)| &role.needs)
    }

    /// Returns whether the job needs `slot` in order to start.
    pub fn requires(&self, slot: u32) -> bool {
        self.role_of(slot).is_some_and(|(role, position)| position < role.min_slots)
    }

    /// Returns whether the job has members, and so holds resources.
    pub fn is_running(&self) -> bool {
        self.started.is_some()
    }

    /// Returns whether the job has been preempted, and cannot start again until its members are
    /// gone.
    pub fn is_stopping(&self) -> bool {
        self.started.is_none() && self.vacant.is_empty()
    }

    /// Returns the GPUs of all the job's slots together, in thousandths.
    pub fn gpu_milli(&self) -> u64 {
        let each = |needs: &Needs| u64::from(needs.gpus) * u64::from(needs.gpu_share);
        self.roles.iter().map(|role| u64::from(role.slots) * each(&role.needs)).sum()
    }

    /// Returns the milliseconds that the job has run, in all its attempts.
    pub fn time_run(&self, now: Timestamp) -> u64 {
        self.progress.ran + self.current_run_time(now)
    }

    /// Returns the milliseconds that the job must still run, if it has an estimate. The result is 0
    /// once the job has outrun the estimate. Work that an earlier attempt did not save is still to
    /// do.
    pub fn time_left(&self, now: Timestamp) -> Option<u64> {
        Some(
            self.progress.estimate?.saturating_sub(self.progress.kept + self.current_run_time(now)),
        )
    }

    /// Returns the slots that the job needs in order to start, now or once it has stopped.
    pub(super) fn wanted_slots(&self) -> Vec<u32> {
        let all = 0..self.roles.iter().map(|role| role.slots).sum();
        let mut slots = if self.is_stopping() { all.collect() } else { self.vacant.clone() };
        slots.retain(|&slot| self.requires(slot));
        slots
    }

    /// Updates the job to the state that the host will report once it has been preempted.
    pub(super) fn mark_stopping(&mut self, now: Timestamp) {
        self.progress.ran = self.time_run(now);
        self.started = None;
        self.progress.running_since = None;
        self.placed.clear();
        self.vacant.clear();
    }

    fn current_run_time(&self, now: Timestamp) -> u64 {
        self.progress.running_since.map_or(0, |since| now.saturating_sub(since))
    }

    /// Returns the role of `slot`, and the slot's position in that role.
    fn role_of(&self, mut slot: u32) -> Option<(&Role, u32)> {
        for role in &self.roles {
            match slot.checked_sub(role.slots) {
                Some(rest) => slot = rest,
                None => return Some((role, slot)),
            }
        }
        None
    }
}
