//! Cancels an external job until its scheduler says that the job has ended. If cancelling keeps
//! failing, it is given up only after the user has asked for KILL.

use std::time::Duration;

use super::{
    record,
    status::{POLLS_TO_CONFIRM, interpret},
};
use crate::{
    EventKind, ExternalCommand, ExternalPhase, Job, MemberId, Observation, Receipt, Signal,
    Timestamp, scheduler::job_handle::JobHandle,
};

/// How long a job has to end before it is cancelled again.
const CANCEL_RETRY_PERIOD: Duration = Duration::from_secs(30);
const MAX_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Cancellation {
    member: MemberId,
    /// The job's name in messages, such as `slurm job 42`.
    title: String,
    /// Whether the submit command gave no clear answer, so that the job may be on its way to the
    /// queue.
    is_submission_unconfirmed: bool,
    /// When the cancel command last succeeded, unless it has to be run again at once.
    cancelled_at: Option<Timestamp>,
    /// The cancel command's error, if its last run failed.
    cancel_error: Option<String>,
    /// How many times the cancel command or the poll after it has failed.
    failures: u32,
    /// How many polls have not found the job.
    absences: u32,
    next_pause: Duration,
}

impl Cancellation {
    pub const FIRST_COMMAND: ExternalCommand = ExternalCommand::Cancel { pause: Duration::ZERO };

    /// Returns `None` if the member has no external job.
    pub fn new(job: &Job, member: MemberId, receipt: Receipt) -> Option<Self> {
        let mut external = job.external_job(&job.members[member.index])?.clone();
        let is_submission_unconfirmed = matches!(receipt, Receipt::Unsure(_));
        if let Receipt::Accepted(external_id) = receipt {
            external.id = external.id.or(external_id);
        }
        Some(Self {
            member,
            title: format!("{} {external}", record::scheduler_name(job)),
            is_submission_unconfirmed,
            cancelled_at: None,
            cancel_error: None,
            failures: 0,
            absences: 0,
            next_pause: external.commands.shortest_pause(),
        })
    }

    pub fn cancel_sent(&mut self, result: Result<(), String>, now: Timestamp) {
        self.cancelled_at = result.is_ok().then_some(now);
        self.cancel_error = result.err();
    }

    pub fn polled(&mut self, job: &mut JobHandle, observation: Observation) -> ExternalCommand {
        let error = match interpret(observation).map(|status| status.phase) {
            Ok(ExternalPhase::Absent) if self.may_still_arrive() => {
                self.absences += 1;
                self.cancelled_at = None;
                None
            }
            Ok(phase) if phase.has_ended() => return ExternalCommand::FinishCancelling,
            Ok(_) => self.cancel_error.clone(),
            Err(why) => self.cancel_error.clone().or(Some(why)),
        };
        if let Some(why) = error {
            self.failures += 1;
            let title = self.title.clone();
            if self.failures >= POLLS_TO_CONFIRM && self.is_killed(job) {
                job.add_event(EventKind::ExternalCancelGivenUp { title, why });
                return ExternalCommand::FinishCancelling;
            }
            if self.failures == POLLS_TO_CONFIRM {
                let retry_period = MAX_PAUSE;
                let id = job.id;
                job.add_event(EventKind::ExternalCancelFailed {
                    title,
                    why,
                    retry_period,
                    job: id,
                });
            }
        }
        self.retry(job.now())
    }

    /// Returns whether a job that the latest poll has not found may yet appear in the queue.
    fn may_still_arrive(&self) -> bool {
        self.is_submission_unconfirmed && self.absences + 1 < POLLS_TO_CONFIRM
    }

    /// Returns whether the user has asked for KILL during the member's attempt.
    fn is_killed(&self, job: &Job) -> bool {
        let attempt = job.members[self.member.index].attempt;
        job.attempts[attempt - 1].cancelled == Some(Signal::Kill)
    }

    /// Asks for another poll, and for the cancel command before it if that is due by then.
    fn retry(&mut self, now: Timestamp) -> ExternalCommand {
        let pause = self.next_pause;
        self.next_pause = (pause * 2).min(MAX_PAUSE);
        if self.cancelled_at.is_none_or(|at| at + CANCEL_RETRY_PERIOD < now + pause) {
            ExternalCommand::Cancel { pause }
        } else {
            ExternalCommand::PollCancelled { pause }
        }
    }
}
