//! Follows an external job from its submission to its end, and decides when to poll it.

use std::time::Duration;

use super::{
    record,
    status::{POLLS_TO_CONFIRM, interpret},
};
use crate::{
    Action, ExternalCommand, ExternalJob, ExternalPhase, ExternalStatus, MemberId, Observation,
    Receipt,
    scheduler::job_handle::{JobHandle, Next},
};

/// Each pause is this much longer than the last, for as long as the job's phase stays the same.
const PAUSE_GROWTH: f64 = 1.5;

pub(super) struct Follower {
    member: MemberId,
    /// The submit command's error, which is kept until the job has been listed.
    submit_error: Option<String>,
    /// The phase that the last successful poll gave.
    phase: Option<ExternalPhase>,
    /// How many polls have failed since the job was last listed.
    failures: u32,
    /// How many polls in a row have not found the job.
    absences: u32,
    pause: Duration,
    shortest_pause: Duration,
    longest_pause: Duration,
}

impl Follower {
    pub fn new(member: MemberId, external: &ExternalJob) -> Self {
        Self {
            member,
            submit_error: None,
            phase: None,
            failures: 0,
            absences: 0,
            pause: Duration::ZERO,
            shortest_pause: external.commands.shortest_pause(),
            longest_pause: external.commands.longest_pause(),
        }
    }

    /// Handles the submit command's receipt. A submission with no clear answer is never repeated,
    /// because it may have created the job. Polls show whether it did.
    pub fn submitted(&mut self, job: &mut JobHandle, receipt: Receipt) -> Next {
        match receipt {
            Receipt::Accepted(external_id) => record::accepted(job, external_id),
            Receipt::Refused(why) => return record::refused(job, why),
            Receipt::Unsure(why) => self.submit_error = Some(why),
        }
        self.poll(job);
        Next::Wait
    }

    pub fn polled(&mut self, job: &mut JobHandle, observation: Observation) -> Next {
        let status = match interpret(observation) {
            Ok(status) => status,
            Err(why) => {
                self.poll_failed(job, why);
                return Next::Wait;
            }
        };
        if self.phase != Some(status.phase) {
            self.phase = Some(status.phase);
            self.pause = Duration::ZERO;
        }
        if status.phase == ExternalPhase::Absent {
            self.not_found(job, status);
            return Next::Wait;
        }
        self.submit_error = None;
        self.failures = 0;
        self.absences = 0;
        if status.phase.has_ended() {
            self.collect(job, status);
            return Next::Wait;
        }
        let next = record::handle_status(job, self.member, status);
        if job.is_in_progress() {
            self.poll(job);
        }
        next
    }

    /// Asks for the next poll.
    pub fn poll(&mut self, job: &mut JobHandle) {
        let pause = self.pause.mul_f64(PAUSE_GROWTH).clamp(self.shortest_pause, self.longest_pause);
        self.pause = pause;
        let command = match self.phase {
            Some(ExternalPhase::Running) => ExternalCommand::PollRunning { pause },
            _ => ExternalCommand::PollQueued { pause },
        };
        job.outbox.act(Action::External(self.member, command));
    }

    fn poll_failed(&mut self, job: &mut JobHandle, why: String) {
        self.failures += 1;
        self.absences = 0;
        if self.failures == POLLS_TO_CONFIRM {
            record::status_unavailable(job, why);
        }
        self.poll(job);
    }

    /// Handles a poll that found no trace of the job. A new job may be listed only after a while.
    fn not_found(&mut self, job: &mut JobHandle, status: ExternalStatus) {
        self.absences += 1;
        if self.absences < POLLS_TO_CONFIRM {
            return self.poll(job);
        }
        let submit_error = self.submit_error.as_ref();
        let detail = submit_error.map(|why| format!("submitting it had failed: {why}"));
        self.collect(job, ExternalStatus { detail: detail.unwrap_or_default(), ..status });
    }

    /// Has the logs of an ended job downloaded. The end is recorded only after that, so that a host
    /// which is killed in between still downloads them.
    fn collect(&self, job: &mut JobHandle, status: ExternalStatus) {
        job.outbox.act(Action::External(self.member, ExternalCommand::Collect(status)));
    }
}
