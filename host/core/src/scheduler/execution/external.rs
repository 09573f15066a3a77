//! Makes the decisions about jobs that an external scheduler runs. The runtime only carries out
//! commands, and reports what it saw.
//!
//! `follower` takes a job from its submission to its end, and `cancellation` makes sure that the job
//! of a stopping member has ended. `status` interprets a poll, and `record` updates the job's record.

mod cancellation;
mod follower;
mod record;
mod status;

use std::collections::BTreeMap;

use cancellation::Cancellation;
use follower::Follower;
pub(in crate::scheduler) use record::wait_reason;

use crate::{
    Action, ExternalCommand, ExternalJobEvent, JobSpec, Link, MemberId, Placement, Receipt, Stage,
    ledger::Ledger,
    scheduler::job_handle::{JobHandle, Next},
};

/// Returns a placement on the first of the job's submit hosts that is reachable.
pub(super) fn submit_host(spec: &JobSpec, ledger: &Ledger) -> Option<Placement> {
    let reachable = ledger.candidates(spec).filter(|machine| machine.link == Link::Up);
    let first = reachable.min_by_key(|it| spec.on.iter().position(|name| *name == it.name))?;
    Some(Placement { slot: 0, machine: first.name.clone(), devices: Vec::new() })
}

/// What has been seen of the external jobs, by member. None of it needs to be stored. It is kept
/// apart from the attempts, because a lost member's job is cancelled after its attempt has closed.
#[derive(Default)]
pub(in crate::scheduler) struct ExternalJobs {
    followers: BTreeMap<MemberId, Follower>,
    cancellations: BTreeMap<MemberId, Cancellation>,
}

impl ExternalJobs {
    pub fn handle(&mut self, job: &mut JobHandle, id: MemberId, event: ExternalJobEvent) -> Next {
        match (job.member(id).map(|member| member.stage), event) {
            (Some(Stage::Planning), ExternalJobEvent::Planned(plan, external)) => {
                record::start_submission(job, id, plan, external);
            }
            (Some(Stage::Running), event) => return self.follow(job, id, event),
            (Some(Stage::Stopping), event) => {
                if let Some(command) = self.cancel(job, id, event) {
                    job.outbox.act(Action::External(id, command));
                }
            }
            _ => {}
        }
        Next::Wait
    }

    /// Forgets a member that has been released.
    pub fn forget(&mut self, id: MemberId) {
        self.followers.remove(&id);
        self.cancellations.remove(&id);
    }

    fn follow(&mut self, job: &mut JobHandle, id: MemberId, event: ExternalJobEvent) -> Next {
        let Some(external) = job.external_job(&job.members[id.index]) else { return Next::Wait };
        let follower = self.followers.entry(id).or_insert_with(|| Follower::new(id, external));
        match event {
            ExternalJobEvent::ReadyToFollow => {
                // The record is trusted over the submit host, whose folder may have been removed.
                if external.is_accepted {
                    follower.poll(job);
                } else {
                    job.outbox.act(Action::External(id, ExternalCommand::Submit));
                }
                Next::Wait
            }
            ExternalJobEvent::Submitted(receipt) => follower.submitted(job, receipt),
            ExternalJobEvent::Polled(observation) => follower.polled(job, observation),
            ExternalJobEvent::Collected(status) => record::handle_status(job, id, status),
            _ => Next::Wait,
        }
    }

    /// Returns the answer to an event of a stopping member. An event of the task that followed the
    /// job gets no answer, since that task has been replaced.
    fn cancel(
        &mut self,
        job: &mut JobHandle,
        id: MemberId,
        event: ExternalJobEvent,
    ) -> Option<ExternalCommand> {
        match event {
            ExternalJobEvent::ReadyToCancel(None | Some(Receipt::Refused(_))) => {
                Some(ExternalCommand::SkipCancelling)
            }
            ExternalJobEvent::ReadyToCancel(Some(receipt)) => {
                let cancellation = Cancellation::new(job, id, receipt)?;
                self.cancellations.insert(id, cancellation);
                Some(Cancellation::FIRST_COMMAND)
            }
            ExternalJobEvent::CancelSent(result, observation) => {
                let cancellation = self.cancellations.get_mut(&id)?;
                cancellation.cancel_sent(result, job.now());
                Some(cancellation.polled(job, observation))
            }
            ExternalJobEvent::PolledAfterCancel(observation) => {
                Some(self.cancellations.get_mut(&id)?.polled(job, observation))
            }
            _ => None,
        }
    }
}
