//! Handles outputs that could not be downloaded, and decides what follows a closed attempt.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::fallback::{self, NextTry};
use crate::{
    Attempt, AttemptState, Ending, EventKind, Job, Member, MemberId, Reason, Results, Retry, State,
    ending::EndCause,
    scheduler::job_handle::{JobHandle, Next},
};

/// What becomes of a job after one of its attempts.
pub(super) enum Sequel {
    EndJob(Box<Ending>),
    Requeue,
}

/// Closes the open attempt, if it has an ending. `explained_metrics` need no further warning.
pub(super) fn close(job: &mut JobHandle, explained_metrics: &BTreeSet<String>) -> Option<Sequel> {
    let now = job.now();
    let record = job.edit();
    let next_try = fallback::decide_rejected_saves(record);
    let has_lost_member = record.latest_members().any(|member| member.lost);
    let has_retries_left = record.has_retries_left();
    let attempt = record.open_attempt_mut()?;
    let ending = attempt.ending()?.clone();
    attempt.state = AttemptState::Closed { ending: ending.clone(), at: now };
    if ending.is_interruption() {
        attempt.results = Results::NoneLeft;
    }
    let may_retry =
        ending.state() == State::Failed && !attempt.is_last() && !attempt.has_left_results();
    // Nothing has run, so losing a machine during set-up uses up no retry.
    let was_lost_in_setup = attempt.launched.is_none() && has_lost_member;
    let is_free = ending.is_interruption() || next_try.is_some() || was_lost_in_setup;
    if !may_retry || !(is_free || has_retries_left) {
        if ending.is_success() {
            warn_of_missing_metrics(job, explained_metrics);
        }
        return Some(Sequel::EndJob(Box::new(Ending { at: now, ..ending })));
    }

    if !attempt.was_turned_away() {
        record.queued = now;
    }
    record.retries_used += u32::from(!is_free);
    let reason = ending.into_reason();
    let event = match next_try {
        Some(NextTry::SameSave) => EventKind::RequeuedWithSameSave { reason },
        Some(NextTry::WithoutSave) => EventKind::RequeuedWithoutSave { reason },
        None if is_free => EventKind::Requeued { reason },
        None => {
            EventKind::Retried { retry: record.retries_used, retries: record.spec.retries, reason }
        }
    };
    job.add_event(event);
    Some(Sequel::Requeue)
}

fn warn_of_missing_metrics(job: &mut JobHandle, explained: &BTreeSet<String>) {
    let declared = job.spec.log_metrics.iter().map(|metric| &metric.name);
    let missing = declared.filter(|name| !job.metrics.contains_key(*name));
    let names = missing.filter(|name| !explained.contains(*name)).cloned().collect_vec();
    if !names.is_empty() {
        job.add_event(EventKind::MetricsMissing { names });
    }
}

/// Handles a released member whose logs or outputs could not be downloaded.
pub(super) fn download_failed(job: &mut JobHandle, id: MemberId, problem: String) -> Next {
    if holds_results(job, &job.members[id.index])
        && let Some(attempt) = job.edit_attempt()
    {
        attempt.results = Results::LeftOnMachine;
    }
    handle_missing_outputs(job, id, Reason::Text(problem))
}

/// Returns whether what a member wrote is worth more than running the job again. A clean exit is
/// not enough, because a process that is told to stop may exit cleanly with its work unfinished.
fn holds_results(job: &Job, member: &Member) -> bool {
    let attempt = job.open_attempt();
    let is_final = match attempt.and_then(Attempt::ending) {
        Some(ending) if ending.state() == State::Failed => {
            !job.has_retries_left() || attempt.is_some_and(|it| it.retry == Retry::RuledOut)
        }
        Some(_) => true,
        None => job.training.leader.is_some(),
    };
    is_final && member.exited_cleanly() && job.has_results_on(member)
}

/// Handles a member whose outputs are missing. A job with a leader can do without the other
/// workers' outputs, but not without the leader's.
pub(super) fn handle_missing_outputs(job: &mut JobHandle, id: MemberId, reason: Reason) -> Next {
    let member = &job.members[id.index];
    if !job.has_results_on(member) {
        job.add_event(EventKind::OutputsMissing { reason });
    } else if job.training.leader.is_some() && job.is_in_progress() && member.exited_cleanly() {
        return job.fail(reason);
    } else {
        fail_for_missing_outputs(job, reason);
    }
    Next::Wait
}

/// Turns a success into a failure, because its results were not downloaded. If the attempt has not
/// succeeded, the problem is only a warning.
pub(super) fn fail_for_missing_outputs(job: &mut JobHandle, reason: Reason) {
    if !job.is_about_to_succeed() {
        job.add_event(EventKind::OutputsMissing { reason: reason.clone() });
    }
    job.add_cause(EndCause::OutputsMissing(reason));
}
