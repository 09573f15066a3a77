//! Gives a handler one job to work on. The handler cannot reach any other job.

use std::ops::Deref;

use super::{cluster::Cluster, job_table::JobChanges, outbox::Outbox};
use crate::{
    Action, Attempt, Ending, EventKind, Job, Member, MemberId, Plan, Process, Reason, Signal,
    Stage, Timestamp, ending::EndCause,
};

/// Reads as the [`Job`] itself. Changes go through the `edit` methods, so that they are stored.
pub(super) struct JobHandle<'a> {
    job: &'a mut Job,
    changes: &'a mut JobChanges,
    pub cluster: &'a Cluster,
    pub outbox: &'a mut Outbox,
}

/// What the scheduler must do after a handler has changed a job.
#[must_use]
pub(super) enum Next {
    Wait,
    /// Take every step that the job's attempt is now ready for.
    Advance,
    /// Advance, and send this action after those that advancing produces.
    AdvanceAndThen(Box<Action>),
    /// Accept the attempt's unconfirmed exits as genuine.
    ConfirmExits,
}

impl Deref for JobHandle<'_> {
    type Target = Job;

    fn deref(&self) -> &Job {
        self.job
    }
}

impl<'a> JobHandle<'a> {
    pub fn new(
        job: &'a mut Job,
        changes: &'a mut JobChanges,
        cluster: &'a Cluster,
        outbox: &'a mut Outbox,
    ) -> Self {
        Self { job, changes, cluster, outbox }
    }

    pub fn now(&self) -> Timestamp {
        self.outbox.now()
    }

    /// Returns the job for changing, and marks it to be stored and sent to the policies.
    pub fn edit(&mut self) -> &mut Job {
        self.changes.mark(self.job.id);
        self.job
    }

    /// Returns the job for a change that need not be stored.
    pub fn edit_without_saving(&mut self) -> &mut Job {
        self.job
    }

    /// Returns the open attempt for changing.
    pub fn edit_attempt(&mut self) -> Option<&mut Attempt> {
        self.edit().open_attempt_mut()
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.members.get(id.index)
    }

    /// Returns the member for changing, if it is at `stage`.
    pub fn edit_member(&mut self, id: MemberId, stage: Stage) -> Option<&mut Member> {
        self.member(id).filter(|member| member.stage == stage)?;
        self.edit().members.get_mut(id.index)
    }

    pub fn add_event(&mut self, what: EventKind) {
        self.outbox.add_event(self.job.id, what);
    }

    /// Adds a cause to the open attempt's ending.
    pub fn add_cause(&mut self, cause: EndCause) {
        if let Some(attempt) = self.edit_attempt() {
            attempt.add_cause(cause);
        }
    }

    /// Ends the open attempt, unless it has an earlier ending.
    pub fn end(&mut self, ending: Ending) -> Next {
        self.add_cause(EndCause::Observed(ending));
        Next::Advance
    }

    /// Ends the open attempt with a failure at the present time.
    pub fn fail(&mut self, reason: Reason) -> Next {
        self.end(Ending::failure(self.now(), reason))
    }

    /// Records a member's planned processes and starts them, if the member waits for its plan.
    pub fn start_member(&mut self, id: MemberId, plan: &Plan) {
        let now = self.now();
        let Some(member) = self.edit_member(id, Stage::Planning) else { return };
        let own = plan.processes.iter().filter(|process| process.slot == member.slot());
        member.processes = own.map(|plan| Process { plan: plan.clone(), exit: None }).collect();
        member.stage = Stage::Running;
        member.launched = Some(now);
        self.outbox.act(Action::Start(id));
    }

    pub fn stop_member(&mut self, id: MemberId) {
        let signal = self.stop_signal();
        let member = &mut self.edit().members[id.index];
        if member.stage < Stage::Stopping {
            member.stage = Stage::Stopping;
            self.outbox.act(Action::Stop(id, signal));
        }
    }

    pub fn stop_signal(&self) -> Signal {
        self.open_attempt().and_then(|attempt| attempt.cancelled).unwrap_or(Signal::Term)
    }
}
