//! Runs the rounds of local-SGD jobs, and decides which worker failures such a job survives.

use itertools::Itertools;

use super::{JobEntry, Scheduler, Timer};
use crate::{
    Action, Attempt, Ending, Frozen, Job, JobId, Level, Member, MemberId, Stage, Work,
    rounds::RoundOutcome,
};

impl Scheduler {
    pub(super) fn worker_ready(&mut self, id: MemberId, frozen: Frozen) {
        let Some(member) = self.edit_member(id, Stage::Running) else { return };
        member.joined = true;
        let slot = member.slot();
        if let Some(entry) = self.jobs.get_mut(&id.job) {
            entry.coordinator.join(id, slot, frozen);
        }
        self.advance(id.job);
    }

    pub(super) fn shared(&mut self, id: MemberId, outcome: Result<(), String>) {
        let now = self.now;
        let Some(JobEntry { job, coordinator, .. }) = self.edit(id.job) else { return };
        let Some(base) = coordinator.finish_sharing(id) else { return };
        if let Err(why) = outcome {
            let reason =
                format!("the initial weights of {} are unusable: {why}", job.members[id.index]);
            return self.end_attempt(id.job, Ending::failure(now, reason));
        }
        let left_there = base.frozen.len() - base.held.len();
        job.training.base = Some(base);
        if left_there > 0 {
            let note = format!(
                "{left_there} frozen tensors stay on the workers, so the saved model will lack \
                 them; save_frozen = true downloads them"
            );
            self.note(id.job, Level::Info, note);
        }
        self.advance(id.job);
    }

    pub(super) fn trained(&mut self, id: MemberId, round: u32, result: Result<Work, String>) {
        if let Some(JobEntry { job, coordinator, .. }) = self.jobs.get_mut(&id.job)
            && round == job.training.committed + 1
        {
            coordinator.deliver(id, result);
            self.advance(id.job);
        }
    }

    pub(super) fn worker_left(&mut self, id: MemberId, last_round: u32, lacks_samples: bool) {
        if let Some(JobEntry { coordinator, .. }) = self.jobs.get_mut(&id.job) {
            coordinator.stop_training(id, last_round, lacks_samples);
            self.advance(id.job);
        }
    }

    pub(super) fn averaged(
        &mut self,
        id: JobId,
        number: u32,
        left_out: Result<Vec<(MemberId, String)>, String>,
    ) {
        let now = self.now;
        let Some(JobEntry { job, coordinator, .. }) = self.edit(id) else { return };
        if number != job.training.committed + 1 {
            return;
        }
        let averaged = coordinator.finish_averaging(job, now, left_out.clone().unwrap_or_default());
        let Some((outcome, excluded)) = averaged else { return };
        let excluded = excluded.iter().map(|(id, why)| format!("{}: {why}", job.members[id.index]));
        let excluded = excluded.collect_vec();
        let (round, counted) = match (left_out, outcome) {
            (Ok(_), RoundOutcome::Committed(round, counted)) => (round, counted),
            (Ok(_), RoundOutcome::NothingUsable) => {
                let reason =
                    format!("round {number} has no usable result: {}", excluded.join("; "));
                return self.end_attempt(id, Ending::failure(now, reason));
            }
            (Err(why), _) => {
                let reason = format!("round {number} could not be stored: {why}");
                return self.end_attempt(id, Ending::failure(now, reason));
            }
        };

        job.training.committed = number;
        job.training.counted = counted;
        job.metrics.extend(round.metrics());
        let contributors = job.active_members().map(Member::slot);
        let contributors = contributors.filter(|slot| round.work.contains_key(slot)).collect_vec();
        if let Some(attempt) = job.open_attempt_mut() {
            attempt.saved = Some(now);
            attempt.consecutive_failures.retain(|slot, _| !contributors.contains(slot));
        }
        self.stop_late_members(id);
        for result in excluded {
            self.note(id, Level::Warning, format!("round {number} left out {result}"));
        }
        self.effects.rounds.push((id, round));
        self.advance(id);
        // The old model is dropped after the new worker commands are sent, because those cancel a
        // straggler's round request, which still uses it.
        self.act(Action::DropModel { job: id, round: number - 1 });
    }

    /// Stops the members that are still starting once training is over, as they have no use.
    fn stop_late_members(&mut self, id: JobId) {
        let Some(job) = self.job(id).filter(|job| !job.wants_workers()) else { return };
        let late = job.active_members().filter(|member| !member.joined);
        for member in late.map(|member| member.id).collect_vec() {
            self.stop_member(member);
        }
    }

    /// Handles a worker that has ended of its own accord. Such a worker is not replaced.
    pub(super) fn worker_done(&mut self, id: MemberId) {
        self.count_failures(id, Attempt::MAX_CONSECUTIVE_FAILURES);
        self.stop_member(id);
        self.advance(id.job);
    }

    /// Handles a failed worker. It is replaced, unless its error shows the program to be at fault.
    pub(super) fn worker_failed(&mut self, id: MemberId, ending: Ending, own_fault: bool) {
        let replaced = self.count_failures(id, 1);
        self.stop_member(id);
        let JobEntry { job, coordinator, .. } = &self.jobs[&id.job];
        let never_worked = !job.members[id.index].joined && job.training.committed == 0;
        let is_training = |member: &Member| member.joined && !coordinator.has_left(member.id);
        let was_last = !job.active_members().any(is_training);
        let is_fatal = own_fault && (never_worked || was_last || job.has_all_rounds());
        if is_fatal || (!has_or_expects_worker(job) && !has_finished_worker(job)) {
            return self.end_attempt(id.job, ending);
        }
        let next = if replaced && job.wants_workers() { "" } else { "not " };
        let note = format!("{}; it will {next}be replaced", ending.reason.unwrap_or_default());
        self.note(id.job, Level::Warning, note);
        self.advance(id.job);
    }

    /// Adds `count` consecutive failures to a member's slot, and returns whether the slot will
    /// still be refilled.
    fn count_failures(&mut self, id: MemberId, count: u32) -> bool {
        let Some(JobEntry { job, .. }) = self.edit(id.job) else { return false };
        let slot = job.members[id.index].slot();
        let Some(attempt) = job.open_attempt_mut() else { return false };
        *attempt.consecutive_failures.entry(slot).or_default() += count;
        attempt.may_refill(slot)
    }

    pub(super) fn advance_rounds(&mut self, id: JobId) {
        let now = self.now;
        let Some(JobEntry { job, coordinator, .. }) = self.jobs.get_mut(&id) else { return };
        let Some(sgd) = job.spec.local_sgd else { return };
        let leader = job.training.leader;
        let had_stopped = job.training.stopped_early;
        match coordinator.advance(job, sgd, now) {
            Ok(actions) => self.effects.actions.extend(actions),
            Err(reason) => return self.end_attempt(id, Ending::failure(now, reason)),
        }
        if leader.is_none()
            && job.training.leader.is_some_and(|id| job.members[id.index].slot() > 0)
        {
            // Rank 0 has led until now, and must still be able to correct what it has reported.
            for name in job.metrics.keys() {
                job.reporters.entry(name.clone()).or_insert(0);
            }
        }
        let has_just_stopped = job.training.stopped_early && !had_stopped;
        if job.training.leader != leader || has_just_stopped {
            self.unsaved.insert(id);
            self.dirty_jobs.insert(id);
        }
        self.timers.extend(coordinator.quorum_deadline().map(|due| (due, Timer::Quorum(id))));
        if has_just_stopped {
            self.stop_late_members(id);
            return self.advance_rounds(id);
        }
        // Workers that the last round left behind may never reach the end of their programs.
        let is_done = job.has_all_rounds()
            && job.training.leader.is_some_and(|id| job.members[id.index].exited_cleanly())
            && job.active_members().all(|member| !coordinator.has_kept_up(member.id));
        if (has_or_expects_worker(job) && !is_done) || coordinator.is_averaging() {
            return;
        }
        let ending = match job.training.committed {
            0 => {
                let reason = "its program ended without finishing a round; \
                              a job with `rounds` must loop over schedhost.rounds(model)";
                Ending::failure(now, reason.into())
            }
            done if !has_finished_worker(job) => {
                let reason = format!("no worker was left after round {done}; resume the job");
                Ending::failure(now, reason)
            }
            done if done < sgd.rounds => {
                let reason = format!(
                    "its workers stopped early, and the model is that of round {done} of {}",
                    sgd.rounds
                );
                Ending { reason: Some(reason), ..Ending::success(now) }
            }
            _ => Ending::success(now),
        };
        self.end_attempt(id, ending);
    }
}

/// Returns whether the job has a worker, or will be given one.
fn has_or_expects_worker(job: &Job) -> bool {
    let refills =
        |attempt: &Attempt| (0..job.spec.slot_count()).any(|slot| attempt.may_refill(slot));
    job.active_members().next().is_some()
        || (job.wants_workers() && job.open_attempt().is_some_and(refills))
}

/// Returns whether some worker ran its program to the end.
fn has_finished_worker(job: &Job) -> bool {
    job.latest_members().any(|member| member.joined && member.exited_cleanly())
}
