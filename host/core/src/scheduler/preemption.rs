//! Preemption. A preempted job's claims are free at once, so that a policy's answers apply in order;
//! the members that take them are prepared meanwhile, and launched once it is gone.

use itertools::Itertools;

use super::Scheduler;
use crate::{Ending, Job, JobId, Link, Member, MemberId, Needs, PlacementError};

impl Scheduler {
    pub(super) fn preempt(&mut self, id: JobId) -> Result<(), PlacementError> {
        let has_claims = |job: &&Job| job.open_attempt().is_some_and(|attempt| !attempt.preempted);
        let job = self.jobs.get(&id).map(|entry| &entry.job).filter(has_claims);
        let job = job
            .filter(|job| job.spec.delegation.is_none())
            .ok_or(PlacementError::NotRunning(id))?;
        for member in job.latest_members().filter(|member| job.has_claim(member)) {
            if let Some(role) = job.spec.role_of(member.slot()) {
                self.ledger.release(&role.needs, &member.placement);
            }
            self.yielding.insert(member.id);
        }
        let ending = Ending::interruption(self.now, "it was preempted".into());
        if let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut()) {
            attempt.preempted = true;
            // One that is ending anyway gives up its claims, and keeps its own ending.
            attempt.ending.get_or_insert(ending);
        }
        self.advance(id);
        Ok(())
    }

    /// Whether a preempted member may still have what this one was given. After a restart that is
    /// known once its machine has answered, since by then every job has been restored.
    pub(super) fn is_blocked(&self, member: &Member) -> bool {
        let at = &member.placement;
        let (Some(machine), Some(needs)) = (self.ledger.get(&at.machine), self.needs_of(member))
        else {
            return false;
        };
        let leavers = self.yielding.iter().filter_map(|&id| self.member(id));
        let leavers = leavers.filter(|old| old.placement.machine == at.machine).collect_vec();
        let held = || leavers.iter().filter_map(|old| self.needs_of(old));
        let cpus: u32 = held().map(|needs| needs.cpus).sum();
        let memory_mib: u64 = held().map(|needs| needs.memory_mib).sum();
        machine.link == Link::Untried
            || leavers.iter().flat_map(|old| &old.placement.devices).any(|d| at.devices.contains(d))
            || (needs.cpus > 0 && cpus > machine.free_cpus())
            || (needs.memory_mib > 0 && memory_mib > machine.free_memory_mib())
    }

    pub(super) fn yielded(&mut self, id: MemberId) {
        if self.yielding.remove(&id) {
            self.unblock();
        }
    }

    /// Lets the jobs that waited go ahead, if they now can.
    pub(super) fn unblock(&mut self) {
        for id in std::mem::take(&mut self.blocked) {
            self.advance(id);
        }
    }

    fn needs_of(&self, member: &Member) -> Option<&Needs> {
        Some(&self.job(member.id.job)?.spec.role_of(member.slot())?.needs)
    }
}
