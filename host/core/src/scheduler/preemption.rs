//! Preempts jobs. A preempted job's claims are free at once, so that a policy's decisions apply in
//! order. The members that take over the claims are prepared meanwhile, and are launched once the
//! preempted members are gone.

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
            self.preempted_members.insert(member.id);
        }
        let ending = Ending::interruption(self.now, "it was preempted".into());
        if let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut()) {
            attempt.preempted = true;
            // An attempt that is ending anyway gives up its claims, and keeps its own ending.
            attempt.ending.get_or_insert(ending);
        }
        self.advance(id);
        Ok(())
    }

    /// Returns whether a preempted member may still be using what this member was given. After a
    /// restart that is unknown until the machine answers, by when every job has been restored.
    pub(super) fn is_blocked(&self, member: &Member) -> bool {
        let at = &member.placement;
        let Some(machine) = self.ledger.get(&at.machine) else { return false };
        let Some(needs) = self.needs_of(member) else { return false };
        let preempted = self.preempted_members.iter().filter_map(|&id| self.member(id));
        let preempted = preempted.filter(|old| old.placement.machine == at.machine).collect_vec();
        let held = || preempted.iter().filter_map(|old| self.needs_of(old));
        let cpus: u32 = held().map(|needs| needs.cpus).sum();
        let memory_mib: u64 = held().map(|needs| needs.memory_mib).sum();
        machine.link == Link::Untried
            || preempted
                .iter()
                .flat_map(|old| &old.placement.devices)
                .any(|d| at.devices.contains(d))
            || (needs.cpus > 0 && cpus > machine.free_cpus())
            || (needs.memory_mib > 0 && memory_mib > machine.free_memory_mib())
    }

    pub(super) fn preempted_member_released(&mut self, id: MemberId) {
        let was_preempted = self.preempted_members.remove(&id);
        if was_preempted {
            self.unblock();
        }
    }

    /// Advances the blocked jobs, so that they launch if they now can.
    pub(super) fn unblock(&mut self) {
        for id in std::mem::take(&mut self.blocked) {
            self.advance(id);
        }
    }

    fn needs_of(&self, member: &Member) -> Option<&Needs> {
        Some(&self.job(member.id.job)?.spec.role_of(member.slot())?.needs)
    }
}
