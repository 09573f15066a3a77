//! Answers the runtime's questions about how a job and its attempts end, so that no other module
//! reads the fields of an attempt or of an ending.

use schedhost_core::{Job, Member, Signal, State};

/// Returns the state in which the job's open attempt is ending, if it has begun to end.
pub(crate) fn open_attempt_outcome(job: &Job) -> Option<State> {
    Some(job.open_attempt()?.ending()?.state())
}

/// Returns whether the user has asked for KILL during the member's attempt.
pub(crate) fn is_attempt_killed(job: &Job, member: &Member) -> bool {
    let attempt = job.attempts.get(member.attempt - 1);
    attempt.is_some_and(|attempt| attempt.cancelled == Some(Signal::Kill))
}

pub(crate) fn is_attempt_cancelled_or_closed(job: &Job, member: &Member) -> bool {
    let attempt = job.attempts.get(member.attempt - 1);
    attempt.is_some_and(|attempt| attempt.cancelled.is_some() || attempt.closed().is_some())
}

/// Returns why the job has ended, if it has ended and a reason was given.
pub(crate) fn reason(job: &Job) -> Option<String> {
    job.ending.as_ref()?.reason_text()
}
