//! Drives an attempt, whose members are prepared, launched together, and stopped together.

use std::time::Duration;

use itertools::Itertools;

use super::{JobEntry, Scheduler, Timer, roles::Loss};
use crate::{
    Action, Ending, Exit, Job, JobId, Level, Member, MemberId, Metrics, Signal, Stage, State,
    Timestamp, WorkspaceInfo, format_duration,
};

impl Scheduler {
    /// Cancels a job, or only forwards the signal to its members if that is not one that cancels.
    pub fn signal(&mut self, id: JobId, signal: Signal, reason: &str) {
        let ending = Ending::cancellation(self.now, reason.to_owned());
        let Some(job) = self.job(id) else { return };
        // Stopping members get the signal too, so that KILL cuts their grace period short.
        let direct = job.latest_members().filter(|member| match member.stage {
            Stage::Running => !signal.cancels(),
            stage => stage == Stage::Stopping,
        });
        let actions = direct.map(|member| Action::Signal(member.id, signal)).collect_vec();
        self.effects.actions.extend(actions);
        if !signal.cancels() {
            return;
        }
        let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut()) else {
            return self.end_job(id, ending);
        };
        if attempt.cancelled != Some(Signal::Kill) {
            attempt.cancelled = Some(signal);
        }
        // An interruption would not have ended the job, so the cancellation replaces it.
        let interruption = attempt.ending.take_if(|known| known.interrupted);
        let ending = Ending { at: interruption.map_or(ending.at, |known| known.at), ..ending };
        self.end_attempt(id, ending);
    }

    /// Repeats the actions that a restored job had under way.
    pub(super) fn reissue_actions(&mut self, id: JobId) {
        let Some(JobEntry { job, .. }) = self.jobs.get_mut(&id) else { return };
        let signal = stop_signal(job);
        for member in &mut job.members {
            let actions = &mut self.effects.actions;
            match member.stage {
                Stage::Preparing => actions.push(Action::Prepare(member.id)),
                Stage::Prepared | Stage::Planning => member.stage = Stage::Prepared,
                Stage::Running => actions.push(Action::Start(member.id)),
                Stage::Stopping => actions.push(Action::Stop(member.id, signal)),
                Stage::Released => {}
            }
        }
        self.set_run_limit(id);
        self.advance(id);
    }

    pub(super) fn prepared(&mut self, id: MemberId, workspace_info: WorkspaceInfo) {
        if let Some(member) = self.edit_member(id, Stage::Preparing) {
            member.workspace_info = Some(workspace_info);
            member.stage = Stage::Prepared;
            self.advance(id.job);
        }
    }

    pub(super) fn faulted(&mut self, id: MemberId, reason: String, exit_code: Option<i32>) {
        if let Some(member) = self.member(id).filter(|member| member.stage < Stage::Stopping) {
            let reason = format!("on {}, {reason}", member.placement.machine);
            self.member_failed(id, Ending { exit_code, ..Ending::failure(self.now, reason) }, true);
        }
    }

    pub(super) fn exited(&mut self, id: MemberId, index: usize, exit: Exit) {
        let is_new = |member: &Member| {
            member.is_present() && member.processes.get(index).is_some_and(|p| p.exit.is_none())
        };
        if !self.member(id).is_some_and(is_new) {
            return;
        }
        let Some(JobEntry { job, .. }) = self.edit(id.job) else { return };
        job.members[id.index].processes[index].exit = Some(exit.clone());
        let member = &job.members[id.index];
        let is_sgd = job.spec.local_sgd.is_some();
        if (is_sgd && member.stage != Stage::Running) || job.has_dropped(member) {
            return;
        }
        let failure = (!exit.is_success()).then(|| {
            let rank = member.processes[index].plan.rank;
            let machine = &member.placement.machine;
            let reason = if is_sgd || job.spec.roles.len() > 1 {
                format!("{} {exit}", job.describe(member))
            } else {
                format!("rank {rank} on {machine} {exit}")
            };
            Ending { exit_code: exit.code, ..Ending::failure(exit.at, reason) }
        });
        if !is_sgd {
            self.process_ended(id, &exit, failure);
        } else if let Some(ending) = failure {
            self.worker_failed(id, ending, exit.code.is_some_and(|code| code <= 128));
        } else if member.exited_cleanly() {
            self.worker_done(id);
        }
    }

    /// Records a member's metrics. The leader's values count, as do those of a role that scores the
    /// checkpoints. A metric that neither has reported is taken from the lowest other rank. A
    /// metric whose value is no longer finite is removed.
    pub(super) fn reported(&mut self, id: MemberId, rank: u32, metrics: Metrics) {
        if self.member(id).is_some_and(Member::is_present)
            && let Some(JobEntry { job, .. }) = self.edit(id.job)
        {
            let role = job.spec.role_and_index_of(job.members[id.index].slot());
            let scores = role.is_some_and(|(role, index)| role.follows_checkpoint && index == 0);
            let leads = scores || job.training.leader.map_or(rank == 0, |leader| leader == id);
            for (name, value) in metrics {
                let is_gap = !job.metrics.contains_key(&name);
                if leads {
                    job.reporters.remove(&name);
                } else if job.reporters.get(&name).map_or(is_gap, |&lowest| rank <= lowest) {
                    job.reporters.insert(name.clone(), rank);
                } else {
                    continue;
                }
                if value.is_finite() {
                    job.metrics.insert(name, value);
                } else {
                    job.metrics.remove(&name);
                }
            }
        }
    }

    pub(super) fn released(&mut self, id: MemberId, outcome: Result<(), String>) {
        let had_claim = !self.preempted_members.contains(&id);
        let Some(member) = self.edit_member(id, Stage::Stopping) else { return };
        member.stage = Stage::Released;
        let placement = member.placement.clone();
        let lost = member.lost;
        let spec = self.jobs[&id.job].job.spec.clone();
        if let Some(role) = spec.role_of(placement.slot).filter(|_| had_claim) {
            self.ledger.release(&role.needs, &placement);
        }
        if let Some(members) = self.members_by_machine.get_mut(&placement.machine) {
            members.remove(&id);
        }
        self.preempted_member_released(id);
        self.devices_in_use(&placement.machine, None);
        match outcome {
            Ok(()) => self.act(Action::Discard(id)),
            Err(problem) if lost => self.note(id.job, Level::Warning, problem),
            Err(problem) => {
                if let Some(JobEntry { job, .. }) = self.edit(id.job)
                    && holds_results(job, &job.members[id.index])
                    && let Some(attempt) = job.open_attempt_mut()
                {
                    attempt.left_results = true;
                }
                self.handle_missing_outputs(id, problem);
            }
        }
        self.advance(id.job);
    }

    pub(super) fn checkpointed(&mut self, id: MemberId, at: Timestamp) {
        if self.member(id).is_some_and(Member::is_present)
            && let Some(attempt) = self.edit(id.job).and_then(|entry| entry.job.open_attempt_mut())
        {
            attempt.saved = attempt.saved.max(Some(at));
            attempt.accept_save_of(id);
        }
    }

    pub(super) fn gathered(&mut self, id: JobId, outcome: Result<(), String>) {
        let Some(entry) = self.jobs.get_mut(&id).filter(|entry| entry.gathering) else { return };
        entry.gathering = false;
        if let Err(problem) = outcome {
            self.fail_for_missing_outputs(id, problem);
        }
        self.close_attempt(id);
    }

    /// Handles a member whose outputs could not be downloaded. A job with a leader can do without
    /// the other workers' outputs, but not without the leader's.
    pub(super) fn handle_missing_outputs(&mut self, id: MemberId, problem: String) {
        let Some(job) = self.job(id.job) else { return };
        match job.training.leader {
            _ if !job.needs_outputs_of(&job.members[id.index]) => {
                self.note(id.job, Level::Warning, problem);
            }
            Some(leader) if leader != id => self.note(id.job, Level::Warning, problem),
            Some(_) if job.is_in_progress() && job.members[id.index].exited_cleanly() => {
                self.end_attempt(id.job, Ending::failure(self.now, problem));
            }
            _ => self.fail_for_missing_outputs(id.job, problem),
        }
    }

    /// Handles a member's failure. `own_fault` is true for an error of the program, and false for a
    /// kill or a lost machine.
    pub(super) fn member_failed(&mut self, id: MemberId, ending: Ending, own_fault: bool) {
        let Some(job) = self.job(id.job) else { return };
        if job.spec.local_sgd.is_some() {
            self.worker_failed(id, ending, own_fault);
        } else if !own_fault {
            self.member_lost(id, ending, Loss::Machine);
        } else if job.can_survive_loss_of(&job.members[id.index]) {
            self.hold_unconfirmed_exit(id, ending, false);
        } else {
            self.end_attempt(id.job, ending);
        }
    }

    /// Turns a success into a failure, because its results were not downloaded. If the attempt has
    /// not succeeded, the problem is only a warning.
    fn fail_for_missing_outputs(&mut self, id: JobId, problem: String) {
        let attempt = self.edit(id).and_then(|entry| entry.job.open_attempt_mut());
        match attempt.and_then(|attempt| attempt.ending.as_mut()) {
            Some(ending) if ending.state == State::Succeeded => {
                *ending = Ending::failure(ending.at, problem);
            }
            _ => self.note(id, Level::Warning, problem),
        }
    }

    pub(super) fn set_run_limit(&mut self, id: JobId) {
        if let Some(deadline) = self.job(id).and_then(run_deadline) {
            self.timers.insert((deadline, Timer::RunLimit(id)));
        }
    }

    pub(super) fn enforce_run_limit(&mut self, id: JobId) {
        if let Some(job) = self.job(id)
            && let Some(deadline) = run_deadline(job).filter(|deadline| *deadline <= self.now)
        {
            let reason = timed_out(job.spec.max_run.unwrap_or_default());
            self.end_attempt(id, Ending::failure(deadline, reason));
        }
    }

    /// Ends the open attempt. Of several causes the earliest is kept, in whatever order they are
    /// reported. That names the first rank to fail, and keeps the success of a job that finished in
    /// time while the host was away.
    pub(super) fn end_attempt(&mut self, id: JobId, ending: Ending) {
        if let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut()) {
            // A lost machine explains its peers' crashes, whichever the host hears of first.
            let is_crash = ending.exit_code.is_some_and(|code| code != 0);
            let explains = |known: &Ending| is_crash && known.interrupted && !attempt.preempted;
            if attempt.ending.as_ref().is_none_or(|known| ending.at < known.at && !explains(known))
            {
                attempt.ending = Some(ending);
            }
            self.advance(id);
        }
    }

    pub(super) fn rule_out_retry(&mut self, id: JobId) {
        if let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut()) {
            attempt.is_last = true;
        }
    }

    pub(super) fn stop_member(&mut self, id: MemberId) {
        let Some(JobEntry { job, coordinator, .. }) = self.edit(id.job) else { return };
        let signal = stop_signal(job);
        coordinator.leave(id);
        let member = &mut job.members[id.index];
        if member.stage < Stage::Stopping {
            member.stage = Stage::Stopping;
            self.act(Action::Stop(id, signal));
        }
    }

    /// Takes every step that the job's open attempt is ready for.
    pub(super) fn advance(&mut self, id: JobId) {
        match self.job(id) {
            Some(job) if job.is_in_progress() => {
                self.launch_prepared(id);
                self.advance_roles(id);
                self.advance_rounds(id);
            }
            Some(job) if job.state() == State::Running => self.wind_down(id),
            _ => {}
        }
    }

    fn wind_down(&mut self, id: JobId) {
        let attempt = self.job(id).and_then(Job::open_attempt);
        if attempt.is_some_and(|attempt| !attempt.unconfirmed_exits.is_empty()) {
            self.confirm_exits(id);
            return self.advance(id);
        }
        for member in self.jobs[&id].job.active_members().map(|member| member.id).collect_vec() {
            self.stop_member(member);
        }
        self.give_up_unreachable(id);

        let is_busy = |JobEntry { job, coordinator, gathering, .. }: &JobEntry| {
            *gathering || coordinator.is_averaging() || job.latest_members().any(Member::is_present)
        };
        if self.jobs.get(&id).is_none_or(is_busy) {
            return;
        }
        let must_wait = self.run_revocation_check(id);
        if must_wait {
            return;
        }
        let Some(JobEntry { job, gathering, .. }) = self.jobs.get_mut(&id) else { return };
        if !job.spec.has_outputs() && job.training.committed == 0 {
            self.close_attempt(id);
        } else {
            *gathering = true;
            self.act(Action::Gather(id));
        }
    }

    fn close_attempt(&mut self, id: JobId) {
        let now = self.now;
        let Some(JobEntry { job, .. }) = self.edit(id) else { return };
        let next_try = job.decide_rejected_saves();
        let Some(attempt) = job.open_attempt_mut() else { return };
        let Some(ending) = attempt.ending.clone() else { return };
        attempt.closed = Some(now);
        attempt.left_results &= !ending.interrupted;
        let is_last = attempt.is_last || attempt.cancelled.is_some() || attempt.left_results;
        let may_retry = ending.state == State::Failed && !is_last;
        // Nothing has run, so losing a machine during set-up uses up no retry.
        let is_free = ending.interrupted
            || next_try.is_some()
            || (attempt.launched.is_none() && job.latest_members().any(|member| member.lost));
        if !may_retry || (!is_free && job.retries_used >= job.spec.retries) {
            if ending.state == State::Succeeded {
                self.warn_of_missing_metrics(id);
            }
            return self.end_job(id, Ending { at: now, ..ending });
        }
        job.retries_used += u32::from(!is_free);
        job.queued = now;
        let what = if let Some(next_try) = next_try {
            format!("queued again {next_try}, with no retry used")
        } else if is_free {
            "queued again".to_owned()
        } else {
            format!("retry {} of {}", job.retries_used, job.spec.retries)
        };
        let note = format!("{what}, since {}", ending.reason.unwrap_or_default());
        self.note(id, Level::Warning, note);
        self.begin_wait(id);
    }

    fn warn_of_missing_metrics(&mut self, id: JobId) {
        let Some(job) = self.job(id) else { return };
        let names = job.spec.log_metrics.iter().map(|metric| &metric.name);
        let missing = names.filter(|name| !job.metrics.contains_key(*name)).join(", ");
        if !missing.is_empty() {
            let why =
                "it has diverged, is ambiguous, or is spelled otherwise, perhaps in another case";
            self.note(id, Level::Warning, format!("the log gave no value for {missing}: {why}"));
        }
    }
}

/// Returns whether what a member wrote is worth more than running the job again. A clean exit is
/// not enough, because a process that is told to stop may exit cleanly with its work unfinished.
fn holds_results(job: &Job, member: &Member) -> bool {
    let attempt = job.open_attempt();
    let is_final = match attempt.and_then(|attempt| attempt.ending.as_ref()) {
        Some(ending) if ending.state == State::Failed => {
            job.retries_used >= job.spec.retries || attempt.is_some_and(|attempt| attempt.is_last)
        }
        Some(_) => true,
        None => job.training.leader.is_some(),
    };
    is_final
        && member.exited_cleanly()
        && job.needs_outputs_of(member)
        && job.training.leader.is_none_or(|leader| leader == member.id)
}

fn stop_signal(job: &Job) -> Signal {
    job.open_attempt().and_then(|attempt| attempt.cancelled).unwrap_or(Signal::Term)
}

pub(super) fn timed_out(max_run: Duration) -> String {
    format!("timed out: it ran for its max_run of {}", format_duration(max_run))
}

fn run_deadline(job: &Job) -> Option<Timestamp> {
    let limit = job.spec.max_run.filter(|_| job.spec.delegation.is_none())?;
    Some(job.open_attempt()?.launched? + limit)
}
