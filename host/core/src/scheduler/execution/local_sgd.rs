//! Runs the rounds of a local-SGD job, and decides which worker failures the job survives.

use itertools::Itertools;

use crate::{
    Action, Attempt, Ending, EventKind, Exit, Frozen, Job, LocalSgd, Member, MemberId, Reason,
    Round, Stage, Timestamp, Work,
    link_advice::LinkWatcher,
    rounds::{Coordinator, RoundOutcome},
    scheduler::{
        job_handle::{JobHandle, Next},
        outbox::Timer,
    },
};

/// The state of one attempt of a local-SGD job.
pub(in crate::scheduler) struct LocalSgdRun {
    settings: LocalSgd,
    coordinator: Coordinator,
    link_watcher: LinkWatcher,
}

/// What caused a worker's failure.
#[derive(Clone, Copy, PartialEq)]
enum Blame {
    Program,
    /// The worker was killed, or its machine was lost.
    Environment,
}

impl LocalSgdRun {
    pub fn new(job: &Job, settings: LocalSgd) -> Self {
        Self { settings, coordinator: Coordinator::new(job), link_watcher: LinkWatcher::default() }
    }

    pub fn is_averaging(&self) -> bool {
        self.coordinator.is_averaging()
    }

    pub fn worker_ready(&mut self, job: &mut JobHandle, id: MemberId, frozen: Frozen) -> Next {
        let Some(member) = job.edit_member(id, Stage::Running) else { return Next::Wait };
        member.joined = true;
        self.coordinator.join(id, member.slot(), frozen);
        Next::Advance
    }

    /// Handles the download of the initial weights from a worker.
    pub fn shared(
        &mut self,
        job: &mut JobHandle,
        id: MemberId,
        result: Result<(), String>,
    ) -> Next {
        let record = job.edit();
        let Some(base) = self.coordinator.finish_sharing(id) else { return Next::Wait };
        if let Err(why) = result {
            let worker = record.members[id.index].to_string();
            return job.fail(Reason::UnusableInitialWeights { worker, why });
        }
        let count = base.frozen.len() - base.held.len();
        record.training.base = Some(base);
        if count > 0 {
            job.add_event(EventKind::FrozenTensorsNotSaved { count });
        }
        Next::Advance
    }

    pub fn trained(
        &mut self,
        job: &Job,
        id: MemberId,
        round: u32,
        result: Result<Work, String>,
    ) -> Next {
        if round != job.training.committed + 1 {
            return Next::Wait;
        }
        self.coordinator.deliver(id, result);
        Next::Advance
    }

    pub fn worker_left(&mut self, id: MemberId, last_round: u32, lacks_samples: bool) -> Next {
        self.coordinator.stop_training(id, last_round, lacks_samples);
        Next::Advance
    }

    /// Commits a round whose model is stored. `result` lists the workers that were left out.
    pub fn averaged(
        &mut self,
        job: &mut JobHandle,
        round: u32,
        result: Result<Vec<(MemberId, String)>, String>,
    ) -> Next {
        let now = job.now();
        let record = job.edit();
        if round != record.training.committed + 1 {
            return Next::Wait;
        }
        let left_out = result.clone().unwrap_or_default();
        let averaged = self.coordinator.finish_averaging(record, now, left_out);
        let Some((outcome, left_out)) = averaged else { return Next::Wait };
        if let Err(why) = result {
            return job.fail(Reason::RoundNotStored { round, why });
        }
        let name = |id: MemberId| record.members[id.index].to_string();
        let left_out = left_out.into_iter().map(|(id, why)| (name(id), why)).collect_vec();
        let RoundOutcome::Committed(mut committed, counted) = outcome else {
            return job.fail(Reason::NoUsableResult { round, left_out });
        };

        record.training.counted = counted;
        commit_round(record, &mut committed, now);
        self.stop_late_workers(job);
        for (worker, why) in left_out {
            job.add_event(EventKind::ResultLeftOut { round, worker, why });
        }
        if let Some(advice) = self.link_watcher.observe(&committed, self.settings) {
            job.add_event(EventKind::SlowLink(advice));
        }
        let id = job.id;
        job.outbox.add_round(id, committed);
        // The old model is dropped after the new worker commands are sent, because those cancel a
        // straggler's round request, which still uses it.
        Next::AdvanceAndThen(Box::new(Action::DropModel { job: id, round: round - 1 }))
    }

    pub fn stop_worker(&mut self, job: &mut JobHandle, id: MemberId) {
        self.coordinator.leave(id);
        job.stop_member(id);
    }

    /// Stops the workers that are still starting once training is over, as they have no use.
    fn stop_late_workers(&mut self, job: &mut JobHandle) {
        if job.wants_workers() {
            return;
        }
        let late = job.active_members().filter(|member| !member.joined);
        for id in late.map(|member| member.id).collect_vec() {
            self.stop_worker(job, id);
        }
    }

    pub fn process_exited(&mut self, job: &mut JobHandle, id: MemberId, exit: Exit) -> Next {
        let member = &job.members[id.index];
        if member.stage != Stage::Running {
            return Next::Wait;
        }
        if !exit.is_success() {
            let has_own_code = exit.code.is_some_and(|code| code <= 128);
            let blame = if has_own_code { Blame::Program } else { Blame::Environment };
            let ending = Ending::of_failed_process(job.describe(member), exit);
            return self.worker_failed(job, id, ending, blame);
        }
        if !member.exited_cleanly() {
            return Next::Wait;
        }
        // A worker that has ended of its own accord is not replaced.
        count_failures(job, id, Attempt::MAX_CONSECUTIVE_FAILURES);
        self.stop_worker(job, id);
        Next::Advance
    }

    pub fn worker_crashed(&mut self, job: &mut JobHandle, id: MemberId, ending: Ending) -> Next {
        self.worker_failed(job, id, ending, Blame::Program)
    }

    pub fn worker_lost(&mut self, job: &mut JobHandle, id: MemberId, ending: Ending) -> Next {
        self.worker_failed(job, id, ending, Blame::Environment)
    }

    pub fn worker_evicted(&mut self, job: &mut JobHandle, id: MemberId) -> Next {
        self.stop_worker(job, id);
        let index = job.members[id.index].slot();
        job.add_event(EventKind::WorkerEvicted { index });
        Next::Wait
    }

    /// Handles a failed worker. It is replaced, unless its error shows the program to be at fault.
    fn worker_failed(
        &mut self,
        job: &mut JobHandle,
        id: MemberId,
        ending: Ending,
        blame: Blame,
    ) -> Next {
        count_failures(job, id, 1);
        self.stop_worker(job, id);
        let member = &job.members[id.index];
        let never_worked = !member.joined && job.training.committed == 0;
        let is_training = |other: &Member| other.joined && !self.coordinator.has_left(other.id);
        let was_last = !job.active_members().any(is_training);
        let is_fatal =
            blame == Blame::Program && (never_worked || was_last || job.has_all_rounds());
        if is_fatal || (!has_or_expects_worker(job) && !has_finished_worker(job)) {
            return job.end(ending);
        }
        let may_refill = job.open_attempt().is_some_and(|it| it.may_refill(member.slot()));
        let is_replaced = may_refill && job.wants_workers();
        job.add_event(EventKind::WorkerFailed { reason: ending.into_reason(), is_replaced });
        Next::Advance
    }

    /// Moves the rounds on, and ends the attempt once no worker has anything left to do.
    pub fn advance(&mut self, job: &mut JobHandle) -> Next {
        let now = job.now();
        let former_leader = job.training.leader;
        let had_stopped = job.training.stopped_early;
        let actions = match self.coordinator.advance(job.edit_without_saving(), self.settings, now)
        {
            Ok(actions) => actions,
            Err(reason) => return job.fail(reason),
        };
        for action in actions {
            job.outbox.act(action);
        }
        let has_just_stopped = job.training.stopped_early && !had_stopped;
        if job.training.leader != former_leader || has_just_stopped {
            // The coordinator has changed the record, so the record must be stored after all.
            let record = job.edit();
            if former_leader.is_none() {
                keep_metrics_with_rank_zero(record);
            }
        }
        if let Some(due) = self.coordinator.quorum_deadline() {
            let timer = Timer::Quorum(job.id);
            job.outbox.set_timer(due, timer);
        }
        if has_just_stopped {
            self.stop_late_workers(job);
            return self.advance(job);
        }
        match self.ending(job, now) {
            Some(ending) => job.end(ending),
            None => Next::Wait,
        }
    }

    /// Returns the attempt's ending, if its work is over.
    fn ending(&self, job: &Job, now: Timestamp) -> Option<Ending> {
        // Workers that the last round left behind may never reach the end of their programs.
        let is_done = job.has_all_rounds()
            && job.training.leader.is_some_and(|id| job.members[id.index].exited_cleanly())
            && job.active_members().all(|member| !self.coordinator.has_kept_up(member.id));
        if (has_or_expects_worker(job) && !is_done) || self.is_averaging() {
            return None;
        }
        let rounds = self.settings.rounds;
        Some(match job.training.committed {
            0 => Ending::failure(now, Reason::NoRoundFinished),
            round if !has_finished_worker(job) => {
                Ending::failure(now, Reason::NoWorkerLeft { round })
            }
            round if round < rounds => Ending {
                reason: Some(Reason::StoppedEarly { round, rounds }),
                ..Ending::success(now)
            },
            _ => Ending::success(now),
        })
    }
}

fn commit_round(job: &mut Job, round: &mut Round, now: Timestamp) {
    job.training.committed = round.number;
    let work = round.work.values_mut().map(|work| (work.steps, work.schedule.take()));
    if let Some((steps, schedule)) = work.max_by_key(|&(steps, _)| steps) {
        // A worker's machine may claim any number.
        let limit = job.spec.local_sgd.and_then(|sgd| sgd.local_steps).unwrap_or(u32::MAX.into());
        job.training.steps = job.training.steps.saturating_add(steps.min(limit));
        job.training.schedule = schedule;
    }
    job.metrics.extend(round.metrics());
    let slots = job.active_members().map(Member::slot);
    let contributors = slots.filter(|slot| round.work.contains_key(slot)).collect_vec();
    if let Some(attempt) = job.open_attempt_mut() {
        attempt.saved = Some(now);
        attempt.consecutive_failures.retain(|slot, _| !contributors.contains(slot));
    }
}

/// Lets rank 0 go on correcting what it has reported, if another worker has become the leader.
fn keep_metrics_with_rank_zero(job: &mut Job) {
    if job.training.leader.is_some_and(|id| job.members[id.index].slot() > 0) {
        for name in job.metrics.keys() {
            job.reporters.entry(name.clone()).or_insert(0);
        }
    }
}

/// Adds `count` consecutive failures to a member's slot.
fn count_failures(job: &mut JobHandle, id: MemberId, count: u32) {
    let slot = job.members[id.index].slot();
    if let Some(attempt) = job.edit_attempt() {
        *attempt.consecutive_failures.entry(slot).or_default() += count;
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
