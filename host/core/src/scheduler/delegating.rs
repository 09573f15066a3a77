//! Follows the jobs that an external scheduler runs. They are hidden from the policies.
//!
//! Their limits are enforced from the external scheduler's status reports and not by timers, since
//! a job may have started, or ended in time, while the host was away.

use super::{JobEntry, Scheduler, attempts::timed_out};
use crate::{
    Ending, Event, EventKind, Exit, ExternalJob, ExternalJobEvent, ExternalPhase, ExternalStatus,
    Job, JobId, Level, Link, MemberId, Phase, Placement, Span, Stage, format_duration,
};

impl Scheduler {
    /// Places a delegated job that is ready on the first of its submit hosts that is reachable.
    pub(super) fn place_if_delegated(&mut self, id: JobId) {
        let Some(job) = self.job(id).filter(|job| job.spec.delegation.is_some()) else { return };
        let reachable = self.ledger.candidates(&job.spec).filter(|it| it.link == Link::Up);
        let first = reachable.min_by_key(|it| job.spec.on.iter().position(|on| *on == it.name));
        if let Some(machine) = first.map(|machine| machine.name.clone()) {
            self.place(id, vec![Placement { slot: 0, machine, devices: Vec::new() }], Vec::new());
        }
    }

    pub(super) fn handle_external_event(&mut self, id: MemberId, event: ExternalJobEvent) {
        let Some(stage) = self.member(id).map(|member| member.stage) else { return };
        match (stage, event) {
            (Stage::Planning, ExternalJobEvent::Planned(mut plan, external)) => {
                for process in &mut plan.processes {
                    process.slot = 0;
                }
                self.planned(&[id], Ok(plan));
                if let Some(attempt) = self.edit(id.job).and_then(|it| it.job.open_attempt_mut()) {
                    attempt.launched = None;
                    attempt.external = Some(external);
                }
            }
            (Stage::Running, ExternalJobEvent::Accepted(external_id)) => {
                self.accepted(id.job, external_id)
            }
            (Stage::Running, ExternalJobEvent::Refused(why)) => {
                self.update_external_job(id.job, |external| external.phase = ExternalPhase::Failed);
                let reason =
                    format!("{} did not accept the job: {why}", self.scheduler_name(id.job));
                self.end_attempt(id.job, Ending::failure(self.now, reason));
            }
            (Stage::Running, ExternalJobEvent::Status(status)) => self.handle_status(id, status),
            (Stage::Running, ExternalJobEvent::StatusUnavailable(why))
                if self.external(id.job).is_some_and(|external| external.silence.is_none()) =>
            {
                let text = format!(
                    "{} does not report the job's status, so the job is left as it is: {why}",
                    self.scheduler_name(id.job)
                );
                self.note(id.job, Level::Warning, text);
                self.update_external_job(id.job, |external| external.silence = Some(why));
            }
            _ => {}
        }
    }

    /// Returns why a delegated job that has been placed is not running in its external scheduler.
    pub(super) fn why_waiting_externally(&self, job: &Job) -> Option<String> {
        let scheduler_name = &job.spec.delegation.as_ref().filter(|_| job.is_in_progress())?.engine;
        match job.open_attempt()?.external.as_deref() {
            Some(ExternalJob { silence: Some(why), .. }) => {
                Some(format!("waits for a status from {scheduler_name}: {why}"))
            }
            Some(external) if external.phase == ExternalPhase::Running => None,
            Some(external) if external.is_accepted => Some(format!(
                "waits in {scheduler_name}'s queue{}",
                in_parentheses(&external.detail)
            )),
            _ => Some(format!("is being handed to {scheduler_name}")),
        }
    }

    fn accepted(&mut self, id: JobId, external_id: Option<String>) {
        let is_new = self.external(id).is_some_and(|external| !external.is_accepted);
        self.update_external_job(id, |external| {
            external.is_accepted = true;
            external.id = external.id.take().or(external_id);
        });
        if is_new {
            self.note(id, Level::Info, format!("submitted as {}", self.title(id)));
        }
    }

    fn handle_status(&mut self, member: MemberId, status: ExternalStatus) {
        let id = member.job;
        let now = self.now;
        if status.phase != ExternalPhase::Absent {
            self.accepted(id, status.id.clone());
        }
        let Some(before) = self.external(id) else { return };
        let previous_phase = before.phase;
        let is_new_detail = before.detail != status.detail;
        self.update_external_job(id, |external| {
            external.phase = status.phase;
            external.silence = None;
            external.detail.clone_from(&status.detail);
        });
        let title = self.title(id);
        let detail = in_parentheses(&status.detail);
        match (previous_phase, status.phase) {
            (ExternalPhase::Running, ExternalPhase::Waiting) => {
                self.note(id, Level::Warning, format!("{title} is back in the queue{detail}"));
                self.end_span(member);
                if let Some(JobEntry { job, .. }) = self.edit(id) {
                    job.queued = now;
                    if let Some(attempt) = job.open_attempt_mut() {
                        attempt.launched = None;
                    }
                }
            }
            (_, ExternalPhase::Waiting) if is_new_detail && !detail.is_empty() => {
                self.note(id, Level::Info, format!("{title} waits{detail}"));
            }
            (_, ExternalPhase::Waiting) => {}
            (ExternalPhase::Waiting, phase) => {
                // If the job started and ended between two polls, only its duration may be known.
                let ran = status.ran.or((phase == ExternalPhase::Running).then(Default::default));
                if let Some(attempt) = self.edit(id).and_then(|it| it.job.open_attempt_mut()) {
                    attempt.launched = ran.map(|ran| now.before(ran).max(attempt.placed));
                }
                if phase == ExternalPhase::Running {
                    self.note(id, Level::Info, format!("{title} has started"));
                }
            }
            _ => {}
        }
        let ending = if status.phase.has_ended() {
            Some(self.record_external_ending(member, status))
        } else {
            self.enforce_external_limits(id, &status)
        };
        if let Some(ending) = ending {
            self.end_span(member);
            self.end_attempt(id, ending);
        }
    }

    /// Returns a failure if the job has exceeded `max_run` or `max_wait`. Exceeding `max_wait` also
    /// rules out a retry.
    fn enforce_external_limits(&mut self, id: JobId, status: &ExternalStatus) -> Option<Ending> {
        let job = self.job(id)?;
        let reason = match job.open_attempt()?.launched {
            Some(start) => {
                let ran = status.ran.unwrap_or(self.now.since(start));
                timed_out(job.spec.max_run.filter(|limit| *limit <= ran)?)
            }
            None => {
                let limit = job.spec.max_wait.filter(|limit| job.queued + *limit <= self.now)?;
                let why = self.why_waiting_externally(job)?;
                self.rule_out_retry(id);
                format!("not started within its max_wait of {} (it {why})", format_duration(limit))
            }
        };
        Some(Ending::failure(self.now, reason))
    }

    /// Records the exits of an external job that has ended, and returns the attempt's ending.
    fn record_external_ending(&mut self, member: MemberId, status: ExternalStatus) -> Ending {
        let ExternalStatus { phase, detail, exit_code, failed_process, error_line, .. } = status;
        let id = member.job;
        let now = self.now;
        let title = self.title(id);
        let detail = in_parentheses(&detail);
        let code = if phase == ExternalPhase::Succeeded { Some(0) } else { exit_code };
        let exit = Exit { code, at: now, error_line };
        let mut rank = None;
        if let Some(JobEntry { job, .. }) = self.edit(id).filter(|_| code.is_some()) {
            let processes = &mut job.members[member.index].processes;
            let is_named = |index| exit.is_success() || index == failed_process.unwrap_or(0);
            for (_, process) in processes.iter_mut().enumerate().filter(|(at, _)| is_named(*at)) {
                process.exit = Some(exit.clone());
                rank = failed_process.map(|_| process.plan.rank);
            }
        }
        match phase {
            ExternalPhase::Succeeded => Ending::success(now),
            ExternalPhase::Preempted => Ending::interruption(now, format!("{title} was preempted")),
            ExternalPhase::Cancelled => {
                Ending::cancellation(now, format!("{title} was cancelled outside schedhost"))
            }
            ExternalPhase::Absent => {
                self.rule_out_retry(id);
                let remedy = format!("if it must run again, `schedhost resume {id}` does that");
                let scheduler_name = self.scheduler_name(id);
                let reason = format!(
                    "outcome unknown: {scheduler_name} has no record of the job{detail}; \
                        {remedy}"
                );
                Ending::failure(now, reason)
            }
            _ => {
                let how = match (rank, code, &exit.error_line) {
                    (Some(rank), ..) => format!(": rank {rank} {exit}"),
                    (None, Some(_), _) => format!(": it {exit}"),
                    (None, None, Some(line)) => format!(": {line}"),
                    (None, None, None) => String::new(),
                };
                Ending { exit_code, ..Ending::failure(now, format!("{title} failed{detail}{how}")) }
            }
        }
    }

    /// Records the time since the external job started as a span on the job's chart.
    fn end_span(&mut self, member: MemberId) {
        let attempt = self.job(member.job).and_then(Job::open_attempt);
        if let Some(start) = attempt.and_then(|attempt| attempt.launched) {
            let span = Span { member, phase: Phase::Train, round: None, start, end: self.now };
            let event = Event { at: self.now, what: EventKind::Span(span) };
            self.effects.events.push((member.job, event));
        }
    }

    fn external(&self, id: JobId) -> Option<&ExternalJob> {
        self.job(id)?.open_attempt()?.external.as_deref()
    }

    /// Applies `change` to the external job. Most reports change nothing, and then the job's record
    /// is not stored again.
    fn update_external_job(&mut self, id: JobId, change: impl FnOnce(&mut ExternalJob)) {
        let Some(mut external) = self.external(id).cloned() else { return };
        change(&mut external);
        if self.external(id) != Some(&external)
            && let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut())
        {
            attempt.external = Some(Box::new(external));
        }
    }

    fn scheduler_name(&self, id: JobId) -> &str {
        let delegation = self.job(id).and_then(|job| job.spec.delegation.as_ref());
        delegation.map_or("", |delegation| &delegation.engine)
    }

    /// Returns a name such as `slurm job 42`.
    fn title(&self, id: JobId) -> String {
        self.external(id)
            .map(|job| format!("{} {job}", self.scheduler_name(id)))
            .unwrap_or_default()
    }
}

fn in_parentheses(detail: &str) -> String {
    if detail.is_empty() { String::new() } else { format!(" ({detail})") }
}
