//! Jobs that an outside engine runs. No policy hears of them.
//!
//! Their limits are enforced on the engine's word and not by timers, since a job may have started,
//! or ended in time, while the host was away.

use super::{Entry, Scheduler, attempts::timed_out};
use crate::{
    Ending, Event, EventKind, Exit, ExternalJob, ExternalJobEvent, ExternalPhase, ExternalStatus,
    Job, JobId, Level, Link, MemberId, Phase, Placement, Span, Stage, brief,
};

impl Scheduler {
    /// Puts a delegated job that is ready on the first of its machines that is in reach.
    pub(super) fn place_if_delegated(&mut self, id: JobId) {
        let Some(job) = self.job(id).filter(|job| job.spec.delegation.is_some()) else { return };
        let reachable = self.ledger.candidates(&job.spec).filter(|it| it.link == Link::Up);
        let first = reachable.min_by_key(|it| job.spec.on.iter().position(|on| *on == it.name));
        if let Some(machine) = first.map(|machine| machine.name.clone()) {
            self.place(id, vec![Placement { slot: 0, machine, devices: Vec::new() }], Vec::new());
        }
    }

    pub(super) fn bulletin(&mut self, id: MemberId, bulletin: ExternalJobEvent) {
        let Some(stage) = self.member(id).map(|member| member.stage) else { return };
        match (stage, bulletin) {
            (Stage::Planning, ExternalJobEvent::Planned(mut plan, external)) => {
                plan.processes.iter_mut().for_each(|process| process.slot = 0);
                self.planned(&[id], Ok(plan));
                if let Some(attempt) = self.edit(id.job).and_then(|it| it.job.open_attempt_mut()) {
                    (attempt.launched, attempt.external) = (None, Some(external));
                }
            }
            (Stage::Running, ExternalJobEvent::Accepted(outside_id)) => {
                self.accepted(id.job, outside_id)
            }
            (Stage::Running, ExternalJobEvent::Refused(why)) => {
                self.change_outside(id.job, |external| external.phase = ExternalPhase::Failed);
                let reason = format!("{} did not take it: {why}", self.engine(id.job));
                self.end_attempt(id.job, Ending::failure(self.now, reason));
            }
            (Stage::Running, ExternalJobEvent::Status(status)) => self.take_status(id, status),
            (Stage::Running, ExternalJobEvent::Silence(why))
                if self.external(id.job).is_some_and(|external| external.silence.is_none()) =>
            {
                let text = format!(
                    "{} gives no account of it, so it is left alone: {why}",
                    self.engine(id.job)
                );
                self.note(id.job, Level::Warning, text);
                self.change_outside(id.job, |external| external.silence = Some(why));
            }
            _ => {}
        }
    }

    /// Why a job that has been placed is not running, as far as its engine is concerned.
    pub(super) fn why_outside(&self, job: &Job) -> Option<String> {
        let engine = &job.spec.delegation.as_ref().filter(|_| job.is_in_progress())?.engine;
        match job.open_attempt()?.external.as_deref() {
            Some(ExternalJob { silence: Some(why), .. }) => {
                Some(format!("waits for word from {engine}: {why}"))
            }
            Some(external) if external.phase == ExternalPhase::Running => None,
            Some(external) if external.is_accepted => {
                Some(format!("waits in {engine}'s queue{}", aside(&external.detail)))
            }
            _ => Some(format!("is being handed to {engine}")),
        }
    }

    fn accepted(&mut self, id: JobId, outside_id: Option<String>) {
        let is_news = self.external(id).is_some_and(|external| !external.is_accepted);
        self.change_outside(id, |external| {
            external.is_accepted = true;
            external.id = external.id.take().or(outside_id);
        });
        if is_news {
            self.note(id, Level::Info, format!("submitted as {}", self.title(id)));
        }
    }

    fn take_status(&mut self, member: MemberId, status: ExternalStatus) {
        let (id, now) = (member.job, self.now);
        if status.phase != ExternalPhase::Absent {
            self.accepted(id, status.id.clone());
        }
        let Some(before) = self.external(id) else { return };
        let (was, is_news) = (before.phase, before.detail != status.detail);
        self.change_outside(id, |external| {
            (external.phase, external.silence) = (status.phase, None);
            external.detail.clone_from(&status.detail);
        });
        let (title, detail) = (self.title(id), aside(&status.detail));
        match (was, status.phase) {
            (ExternalPhase::Running, ExternalPhase::Waiting) => {
                self.note(id, Level::Warning, format!("{title} is back in the queue{detail}"));
                self.end_span(member);
                if let Some(Entry { job, .. }) = self.edit(id) {
                    job.queued = now;
                    job.open_attempt_mut().into_iter().for_each(|attempt| attempt.launched = None);
                }
            }
            (_, ExternalPhase::Waiting) if is_news && !detail.is_empty() => {
                self.note(id, Level::Info, format!("{title} waits{detail}"));
            }
            (_, ExternalPhase::Waiting) => {}
            (ExternalPhase::Waiting, phase) => {
                // Of one that has ended unseen, only its length may be known.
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
        let ending = match status.phase.has_ended() {
            true => Some(self.outside_ending(member, status)),
            false => self.overdue(id, &status),
        };
        if let Some(ending) = ending {
            self.end_span(member);
            self.end_attempt(id, ending);
        }
    }

    fn overdue(&mut self, id: JobId, status: &ExternalStatus) -> Option<Ending> {
        let job = self.job(id)?;
        let reason = match job.open_attempt()?.launched {
            Some(start) => {
                let ran = status.ran.unwrap_or(self.now.since(start));
                timed_out(job.spec.max_run.filter(|limit| *limit <= ran)?)
            }
            None => {
                let limit = job.spec.max_wait.filter(|limit| job.queued + *limit <= self.now)?;
                let why = self.why_outside(job)?;
                self.rule_out_retry(id);
                format!("not started within its max_wait of {} (it {why})", brief(limit))
            }
        };
        Some(Ending::failure(self.now, reason))
    }

    fn outside_ending(&mut self, member: MemberId, status: ExternalStatus) -> Ending {
        let ExternalStatus { phase, detail, exit_code, culprit, error_line, .. } = status;
        let (id, now) = (member.job, self.now);
        let (title, detail) = (self.title(id), aside(&detail));
        let code = if phase == ExternalPhase::Succeeded { Some(0) } else { exit_code };
        let exit = Exit { code, at: now, error_line };
        let mut rank = None;
        if let Some(Entry { job, .. }) = self.edit(id).filter(|_| code.is_some()) {
            let processes = &mut job.members[member.index].processes;
            let is_named = |index| exit.is_success() || index == culprit.unwrap_or(0);
            for (_, process) in processes.iter_mut().enumerate().filter(|(at, _)| is_named(*at)) {
                process.exit = Some(exit.clone());
                rank = culprit.map(|_| process.plan.rank);
            }
        }
        match phase {
            ExternalPhase::Succeeded => Ending::success(now),
            ExternalPhase::Preempted => Ending::interruption(now, format!("{title} was preempted")),
            ExternalPhase::Cancelled => {
                Ending::cancellation(now, format!("{title} was cancelled from outside"))
            }
            ExternalPhase::Absent => {
                self.rule_out_retry(id);
                let remedy = format!("if it must run again, `schedhost resume {id}` does that");
                let engine = self.engine(id);
                let reason =
                    format!("outcome unknown: {engine} does not know it{detail}; {remedy}");
                Ending::failure(now, reason)
            }
            _ => {
                let how = match (rank, code, &exit.error_line) {
                    (Some(rank), ..) => format!(": rank {rank} {exit}"),
                    (None, Some(_), _) => format!(": it {exit}"),
                    (None, None, words) => words.iter().map(|words| format!(": {words}")).collect(),
                };
                Ending { exit_code, ..Ending::failure(now, format!("{title} failed{detail}{how}")) }
            }
        }
    }

    /// Puts the time since the engine started it on the job's chart.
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

    /// Most news is none, and then the job is not stored again.
    fn change_outside(&mut self, id: JobId, change: impl FnOnce(&mut ExternalJob)) {
        let Some(mut external) = self.external(id).cloned() else { return };
        change(&mut external);
        if self.external(id) != Some(&external)
            && let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut())
        {
            attempt.external = Some(Box::new(external));
        }
    }

    fn engine(&self, id: JobId) -> &str {
        let delegation = self.job(id).and_then(|job| job.spec.delegation.as_ref());
        delegation.map_or("", |delegation| &delegation.engine)
    }

    /// Such as `slurm job 42`.
    fn title(&self, id: JobId) -> String {
        self.external(id).map(|job| format!("{} {job}", self.engine(id))).unwrap_or_default()
    }
}

fn aside(detail: &str) -> String {
    if detail.is_empty() { String::new() } else { format!(" ({detail})") }
}
