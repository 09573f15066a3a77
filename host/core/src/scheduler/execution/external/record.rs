//! Keeps the stored record of an external job in step with what is known about the job.
//!
//! The job's limits are enforced from the external scheduler's status reports and not by timers,
//! since the job may have started, or ended in time, while the host was away.

use crate::{
    Ending, EventKind, Exit, ExternalJob, ExternalPhase, ExternalStatus, Job, MemberId, Outcome,
    Phase, Plan, Reason, Span, WaitReason,
    ending::EndCause,
    scheduler::job_handle::{JobHandle, Next},
};

/// Returns why a delegated job that has been placed is not running in its external scheduler.
pub(in crate::scheduler) fn wait_reason(job: &Job) -> Option<WaitReason> {
    let delegation = job.spec.delegation.as_ref().filter(|_| job.is_in_progress())?;
    let scheduler = delegation.scheduler.clone();
    match external_job(job) {
        Some(ExternalJob { status_error: Some(why), .. }) => {
            Some(WaitReason::ExternalStatus { scheduler, why: why.clone() })
        }
        Some(external) if external.phase == ExternalPhase::Running => None,
        Some(external) if external.is_accepted => {
            Some(WaitReason::ExternalQueue { scheduler, detail: external.detail.clone() })
        }
        _ => Some(WaitReason::ExternalSubmission { scheduler }),
    }
}

/// Starts the member that submits the job. The attempt counts as launched only once the external
/// scheduler has started the job.
pub(super) fn start_submission(
    job: &mut JobHandle,
    id: MemberId,
    mut plan: Plan,
    external: Box<ExternalJob>,
) {
    // The one member downloads the logs of all the processes.
    for process in &mut plan.processes {
        process.slot = 0;
    }
    job.start_member(id, &plan);
    if let Some(attempt) = job.edit_attempt() {
        attempt.external = Some(external);
    }
}

pub(super) fn accepted(job: &mut JobHandle, external_id: Option<String>) {
    let is_new = external_job(job).is_some_and(|external| !external.is_accepted);
    update(job, |external| {
        external.is_accepted = true;
        external.id = external.id.take().or(external_id);
    });
    if is_new {
        let title = title(job);
        job.add_event(EventKind::ExternalSubmitted { title });
    }
}

pub(super) fn refused(job: &mut JobHandle, why: String) -> Next {
    update(job, |external| external.phase = ExternalPhase::Failed);
    let scheduler = scheduler_name(job);
    job.fail(Reason::ExternalRefused { scheduler, why })
}

pub(super) fn status_unavailable(job: &mut JobHandle, why: String) {
    if external_job(job).is_some_and(|external| external.status_error.is_none()) {
        let scheduler = scheduler_name(job);
        job.add_event(EventKind::ExternalStatusUnavailable { scheduler, why: why.clone() });
        update(job, |external| external.status_error = Some(why));
    }
}

/// Records a status, and ends the attempt if the job has ended or has exceeded a limit.
pub(super) fn handle_status(job: &mut JobHandle, id: MemberId, status: ExternalStatus) -> Next {
    if status.phase != ExternalPhase::Absent {
        accepted(job, status.id.clone());
    }
    let Some(before) = external_job(job).cloned() else { return Next::Wait };
    update(job, |external| {
        external.phase = status.phase;
        external.status_error = None;
        external.detail.clone_from(&status.detail);
    });
    record_transition(job, id, &before, &status);
    let cause = if status.phase.has_ended() {
        Some(record_ending(job, id, status))
    } else {
        exceeded_limit(job, &status)
    };
    let Some(cause) = cause else { return Next::Wait };
    end_span(job, id);
    job.add_cause(cause);
    Next::Advance
}

/// Records that the job has started, has been requeued, or waits for a new reason.
fn record_transition(
    job: &mut JobHandle,
    id: MemberId,
    before: &ExternalJob,
    status: &ExternalStatus,
) {
    let now = job.now();
    let title = title(job);
    let detail = status.detail.clone();
    match (before.phase, status.phase) {
        (ExternalPhase::Running, ExternalPhase::Waiting) => {
            job.add_event(EventKind::ExternalRequeued { title, detail });
            end_span(job, id);
            job.edit().queued = now;
            if let Some(attempt) = job.edit_attempt() {
                attempt.launched = None;
            }
        }
        (_, ExternalPhase::Waiting) if detail != before.detail && !detail.is_empty() => {
            job.add_event(EventKind::ExternalWaiting { title, detail });
        }
        (_, ExternalPhase::Waiting) => {}
        (ExternalPhase::Waiting, phase) => {
            // If the job started and ended between two polls, only its duration may be known.
            let ran = status.ran.or((phase == ExternalPhase::Running).then(Default::default));
            if let Some(attempt) = job.edit_attempt() {
                attempt.launched = ran.map(|ran| now.before(ran).max(attempt.placed));
            }
            if phase == ExternalPhase::Running {
                job.add_event(EventKind::ExternalStarted { title });
            }
        }
        _ => {}
    }
}

/// Returns a failure if the job has exceeded `max_run` or `max_wait`. Exceeding `max_wait` also
/// rules out a retry.
fn exceeded_limit(job: &JobHandle, status: &ExternalStatus) -> Option<EndCause> {
    let now = job.now();
    if let Some(start) = job.open_attempt()?.launched {
        let ran = status.ran.unwrap_or(now.since(start));
        let limit = job.spec.max_run.filter(|limit| *limit <= ran)?;
        return Some(EndCause::Observed(Ending::failure(now, Reason::RunLimit { limit })));
    }
    let limit = job.spec.max_wait.filter(|limit| job.queued + *limit <= now)?;
    let why = wait_reason(job)?.to_string();
    Some(EndCause::Fatal(Ending::failure(now, Reason::WaitLimit { limit, why })))
}

/// Records the exits of an external job that has ended, and returns the cause of the attempt's end.
fn record_ending(job: &mut JobHandle, id: MemberId, status: ExternalStatus) -> EndCause {
    let ExternalStatus { phase, detail, exit_code, failed_process, error_line, .. } = status;
    let now = job.now();
    let title = title(job);
    let code = if phase == ExternalPhase::Succeeded { Some(0) } else { exit_code };
    let exit = Exit { code, at: now, error_line, follows_memory_kill: false };
    let mut rank = None;
    for (index, process) in job.edit().members[id.index].processes.iter_mut().enumerate() {
        if code.is_some() && (exit.is_success() || index == failed_process.unwrap_or(0)) {
            process.exit = Some(exit.clone());
            rank = failed_process.map(|_| process.plan.rank);
        }
    }
    let ending = match phase {
        ExternalPhase::Succeeded => Ending::success(now),
        ExternalPhase::Preempted => {
            Ending::new(Outcome::Interrupted, now, Reason::ExternalPreempted { title })
        }
        ExternalPhase::Cancelled => {
            Ending::new(Outcome::Cancelled, now, Reason::ExternalCancelled { title })
        }
        ExternalPhase::Absent => {
            let scheduler = scheduler_name(job);
            let reason = Reason::ExternalAbsent { scheduler, detail, job: job.id };
            return EndCause::Fatal(Ending::failure(now, reason));
        }
        _ => {
            let reason = Reason::ExternalFailed { title, detail, rank, exit };
            Ending { exit_code, ..Ending::failure(now, reason) }
        }
    };
    EndCause::Observed(ending)
}

/// Records the time since the external job started as a span on the job's chart.
fn end_span(job: &mut JobHandle, member: MemberId) {
    if let Some(start) = job.open_attempt().and_then(|attempt| attempt.launched) {
        let span = Span { member, phase: Phase::Train, round: None, start, end: job.now() };
        job.add_event(EventKind::Span(span));
    }
}

fn external_job(job: &Job) -> Option<&ExternalJob> {
    job.open_attempt()?.external.as_deref()
}

/// Applies `change` to the external job. Most reports change nothing, and then the job's record is
/// not stored again.
fn update(job: &mut JobHandle, change: impl FnOnce(&mut ExternalJob)) {
    let Some(mut external) = external_job(job).cloned() else { return };
    change(&mut external);
    if external_job(job) != Some(&external)
        && let Some(attempt) = job.edit_attempt()
    {
        attempt.external = Some(Box::new(external));
    }
}

pub(super) fn scheduler_name(job: &Job) -> String {
    job.spec.delegation.as_ref().map(|delegation| delegation.scheduler.clone()).unwrap_or_default()
}

/// Returns a name such as `slurm job 42`.
fn title(job: &Job) -> String {
    let external = external_job(job);
    external.map(|external| format!("{} {external}", scheduler_name(job))).unwrap_or_default()
}
