//! Preemption. A preempted job's claims are free at once, so that a policy's answers apply in order;
//! the members that take them are prepared meanwhile, and launched once it is gone.

use super::Scheduler;
use crate::{Ending, JobId, Member, MemberId, Refusal, State};

impl Scheduler {
    pub(super) fn preempt(&mut self, id: JobId) -> Result<(), Refusal> {
        let job = self.job(id).filter(|job| job.state() == State::Running);
        let job = job.ok_or(Refusal::NotRunning(id))?.clone();
        for member in job.latest_members().filter(|member| job.has_claim(member)) {
            if let Some(role) = job.spec.role_of(member.slot()) {
                self.ledger.release(&role.needs, &member.placement);
            }
            self.note_yielding(member);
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

    pub(super) fn note_yielding(&mut self, member: &Member) {
        self.yielding.insert(member.id, member.placement.clone());
    }

    /// Whether a preempted member still has what this one was given.
    pub(super) fn is_blocked(&self, Member { placement, .. }: &Member) -> bool {
        self.yielding.values().any(|old| {
            let shares_a_device = old.devices.iter().any(|d| placement.devices.contains(d));
            old.machine == placement.machine
                && (shares_a_device || old.devices.is_empty() || placement.devices.is_empty())
        })
    }

    /// Lets those that waited for a member go ahead.
    pub(super) fn yielded(&mut self, id: MemberId) {
        if self.yielding.remove(&id).is_some() {
            for id in std::mem::take(&mut self.blocked) {
                self.advance(id);
            }
        }
    }
}
