//! Compares what the host does with delegated jobs with what the external scheduler really has.

use schedhost_core::{
    Effects, EventKind, ExternalPhase, Job, JobId, Member, MemberId, Signal, Stage, State,
};

use super::{
    invariants::{Invariant, assert_invariant},
    world::{Counter, World},
};

impl World {
    /// Checks a run of the submit command just before it starts.
    pub fn check_submission(&self, id: MemberId) {
        let (job, member) = self.record_of(id);
        assert_invariant!(
            Invariant::NoSubmissionTwice,
            job.external_job(member).is_some(),
            "{id} is submitted with no record"
        );
        for (&other, queued) in self.external.jobs.iter().filter(|(other, _)| other.job == id.job) {
            assert_invariant!(Invariant::NoSubmissionTwice, other != id, "{id} is submitted again");
            // A cancelled job may be resumed while its earlier submit host is still unreachable.
            let was_cancelled = self.user.receipts.get(&id.job).is_some_and(|it| it.was_cancelled);
            assert_invariant!(
                Invariant::NoSubmissionTwice,
                queued.has_ended(self.now) || was_cancelled,
                "{id} is submitted while {other} runs"
            );
        }
    }

    /// Checks a step's effects on delegated jobs just before they are stored.
    pub fn check_external_effects(&mut self, effects: &Effects) {
        for (job, event) in &effects.events {
            match event.what {
                EventKind::ExternalRequeued { .. } => self.increment(Counter::ExternalRequeues),
                EventKind::ExternalStatusUnavailable { .. } => {
                    self.increment(Counter::StatusOutages);
                }
                EventKind::ExternalCancelFailed { .. } => {
                    self.increment(Counter::FailedCancellations);
                }
                EventKind::ExternalCancelGivenUp { .. } => self.leave_to_user(*job),
                _ => {}
            }
        }
        for job in effects.jobs.iter().filter(|job| job.spec.delegation.is_some()) {
            for member in &job.members {
                self.check_recorded_end(job, member);
                self.check_release(member);
            }
            if job.state() == State::Succeeded {
                self.check_external_success(job);
            }
        }
    }

    /// Excuses the external jobs of those of a job's attempts that the user has killed.
    fn leave_to_user(&mut self, id: JobId) {
        let job = self.host.scheduler.job(id).unwrap();
        for member in &job.members {
            if job.attempts[member.attempt - 1].cancelled == Some(Signal::Kill)
                && let Some(queued) = self.external.jobs.get_mut(&member.id)
            {
                queued.is_left_to_user = true;
            }
        }
    }

    fn check_recorded_end(&mut self, job: &Job, member: &Member) {
        let Some(recorded) = job.external_job(member).map(|external| external.phase) else {
            return;
        };
        let stored = self
            .disk
            .jobs
            .get(&job.id)
            .and_then(|stored| stored.external_job(stored.members.get(member.id.index)?));
        if stored.is_some_and(|external| external.phase == recorded) {
            return;
        }
        let queued = self.external.jobs.get(&member.id);
        let real = queued.map(|queued| queued.phase(self.now).1);
        let is_true = match (recorded, queued) {
            (ExternalPhase::Waiting | ExternalPhase::Running, _) => return,
            (ExternalPhase::Absent | ExternalPhase::Failed, None) => true,
            (ExternalPhase::Absent, Some(queued)) => {
                queued.has_ended(self.now) && !self.is_external_end_on_record(queued)
            }
            _ => real == Some(recorded),
        };
        let id = member.id;
        assert_invariant!(
            Invariant::ExternalResultIsTrue,
            is_true,
            "{id} is recorded as {recorded:?}, and is {real:?}"
        );
        match recorded {
            ExternalPhase::Absent => self.increment(Counter::UnknownOutcomes),
            ExternalPhase::Preempted => self.increment(Counter::ExternalPreemptions),
            _ => {}
        }
    }

    fn check_release(&self, member: &Member) {
        let Some(queued) = self.external.jobs.get(&member.id) else { return };
        assert_invariant!(
            Invariant::NoExternalJobLeft,
            member.stage != Stage::Released || queued.has_ended(self.now) || queued.is_left_to_user,
            "{} is released, and its external job has not ended",
            member.id
        );
    }

    fn check_external_success(&mut self, job: &Job) {
        let queued = job.members.last().and_then(|member| self.external.jobs.get(&member.id));
        assert_invariant!(
            Invariant::ExternalResultIsTrue,
            queued.is_some_and(|queued| queued.phase(self.now).1 == ExternalPhase::Succeeded),
            "job {} succeeded, and its external job did not",
            job.id
        );
        self.increment(Counter::ExternalSuccesses);
    }
}
