//! What follows from a job's fields.

use super::Job;
use crate::{Needs, Role, Timestamp};

impl Job {
    /// What the member in `slot` needs.
    pub fn needs(&self, slot: u32) -> Option<&Needs> {
        self.role_of(slot).map(|(role, _)| &role.needs)
    }

    /// Whether it cannot start without `slot`.
    pub fn requires(&self, slot: u32) -> bool {
        self.role_of(slot).is_some_and(|(role, position)| position < role.min_slots)
    }

    /// Whether it has members, and the claims that go with them.
    pub fn is_running(&self) -> bool {
        self.started.is_some()
    }

    /// Whether it has been preempted, and cannot start again until its members are gone.
    pub fn is_stopping(&self) -> bool {
        self.started.is_none() && self.vacant.is_empty()
    }

    /// The GPUs of all its slots together, in thousandths.
    pub fn gpu_milli(&self) -> u64 {
        let each = |needs: &Needs| u64::from(needs.gpus) * u64::from(needs.gpu_share);
        self.roles.iter().map(|role| u64::from(role.slots) * each(&role.needs)).sum()
    }

    /// For how many milliseconds it has run, in all its attempts.
    pub fn time_run(&self, now: Timestamp) -> u64 {
        self.progress.ran + self.stint(now)
    }

    /// For how many more it must run, if it gave an estimate: none, once it has outrun that.
    /// Work that an earlier attempt did not save is still to do.
    pub fn time_left(&self, now: Timestamp) -> Option<u64> {
        Some(self.progress.estimate?.saturating_sub(self.progress.kept + self.stint(now)))
    }

    /// The slots that it must be given to start, now or once it has stopped.
    pub(super) fn wanted_slots(&self) -> Vec<u32> {
        let all = 0..self.roles.iter().map(|role| role.slots).sum();
        let mut slots = if self.is_stopping() { all.collect() } else { self.vacant.clone() };
        slots.retain(|&slot| self.requires(slot));
        slots
    }

    /// Makes it what the host will say that it is, once it has been preempted.
    pub(super) fn mark_stopping(&mut self, now: Timestamp) {
        self.progress.ran = self.time_run(now);
        (self.started, self.progress.running_since) = (None, None);
        self.placed.clear();
        self.vacant.clear();
    }

    fn stint(&self, now: Timestamp) -> u64 {
        self.progress.running_since.map_or(0, |since| now.saturating_sub(since))
    }

    /// With the slot's position in the role.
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
