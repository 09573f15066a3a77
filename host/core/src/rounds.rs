//! Round membership: who trains in which round, and when a round is complete.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;

use crate::{
    Action, Base, Frozen, Job, LocalSgd, Member, MemberId, Reason, Round, Stage, Timestamp, Work,
    WorkerCommand,
};

/// Frozen tensors up to this size are downloaded by default, so that the saved model is complete.
const SMALL_FROZEN_BYTES: u64 = 256 << 20;

const MIN_GRACE: Duration = Duration::from_secs(1);

/// Coordinates the rounds of one attempt. None of this state is stored, because the workers send it
/// again after a restart.
#[derive(Default)]
pub(crate) struct Coordinator {
    /// The members that the first round waits for.
    awaited: BTreeSet<MemberId>,
    /// The workers, in the order in which they became ready.
    workers: Vec<Worker>,
    phase: RoundPhase,
    /// When the wait for the attempt's first round began.
    wait_started: Option<Timestamp>,
    /// When the round goes on without the workers that the quorum still waits for.
    quorum_deadline: Option<Timestamp>,
}

struct Worker {
    id: MemberId,
    slot: u32,
    /// The hashes are cleared once the worker has delivered a result, which shows that it has the
    /// job's frozen tensors.
    frozen: Frozen,
    finished: bool,
    /// Whether the last round went on without this worker.
    is_behind: bool,
    /// The last round that the worker takes part in, if it has stopped training early.
    last_round: Option<u32>,
    /// Whether the worker stopped before it could report the samples of that round.
    lacks_samples: bool,
}

#[derive(Default)]
enum RoundPhase {
    #[default]
    Idle,
    Sharing(Base),
    Training(OpenRound),
    Averaging(OpenRound),
}

struct OpenRound {
    started: Timestamp,
    pending: BTreeSet<MemberId>,
    results: BTreeMap<MemberId, Work>,
    left_out: Vec<(MemberId, String)>,
    /// The workers that left the loop before they could report their samples.
    lacking_samples: BTreeSet<MemberId>,
}

impl OpenRound {
    /// Estimates the samples of the results that lack them. Such a result is weighted by its steps,
    /// which would count for next to nothing beside the samples of the others. So it is given as
    /// many samples for each step as the others had.
    fn estimate_samples(&mut self) {
        let mut samples: u128 = 0;
        let mut steps: u128 = 0;
        for (_, work) in self.results.iter().filter(|(id, _)| !self.lacking_samples.contains(id)) {
            samples += u128::from(work.samples);
            steps += u128::from(work.steps.max(1));
        }
        for (_, work) in self.results.iter_mut().filter(|(id, _)| self.lacking_samples.contains(id))
        {
            if let Some(estimate) =
                samples.saturating_mul(work.steps.max(1).into()).checked_div(steps)
            {
                work.samples = u64::try_from(estimate).unwrap_or(u64::MAX).max(1);
            }
        }
    }
}

/// How a round ended.
pub(crate) enum RoundOutcome {
    /// The round was averaged. The set has the indices of the members whose results it holds.
    Committed(Round, BTreeSet<usize>),
    NothingUsable,
}

impl Coordinator {
    /// Creates a coordinator that waits for the attempt's first members, and for those that took
    /// part before a restart. A replacement that is still starting is not waited for.
    pub fn new(job: &Job) -> Self {
        let is_fresh = job.open_attempt().is_some_and(|attempt| attempt.saved.is_none());
        let gang = if is_fresh { job.spec.slot_count() as usize } else { 0 };
        let awaited = job.latest_members().enumerate().filter(|(position, member)| {
            member.stage < Stage::Stopping && (member.joined || *position < gang)
        });
        Self { awaited: awaited.map(|(_, member)| member.id).collect(), ..Self::default() }
    }

    pub fn is_averaging(&self) -> bool {
        matches!(self.phase, RoundPhase::Averaging(_))
    }

    /// Returns when the coordinator must be advanced again, even if nothing happens.
    pub fn quorum_deadline(&self) -> Option<Timestamp> {
        self.quorum_deadline
    }

    /// Returns whether a worker took part in the last round.
    pub fn has_kept_up(&self, id: MemberId) -> bool {
        self.workers.iter().any(|worker| worker.id == id && !worker.is_behind)
    }

    /// Returns whether a worker has stopped training, and only waits for the final model.
    pub fn has_left(&self, id: MemberId) -> bool {
        self.workers.iter().any(|worker| worker.id == id && worker.last_round.is_some())
    }

    pub fn join(&mut self, id: MemberId, slot: u32, frozen: Frozen) {
        self.awaited.remove(&id);
        if self.workers.iter().all(|worker| worker.id != id) {
            self.workers.push(Worker {
                id,
                slot,
                frozen,
                finished: false,
                is_behind: false,
                last_round: None,
                lacks_samples: false,
            });
        }
    }

    /// Records that a worker trains no further than `last_round`. It stays for the final model.
    pub fn stop_training(&mut self, id: MemberId, last_round: u32, lacks_samples: bool) {
        for worker in self.workers.iter_mut().filter(|worker| worker.id == id) {
            worker.last_round = Some(last_round);
            worker.lacks_samples = lacks_samples;
            worker.is_behind = false;
        }
    }

    /// Removes a worker. A result that it has delivered already still counts.
    pub fn leave(&mut self, id: MemberId) {
        self.awaited.remove(&id);
        self.workers.retain(|worker| worker.id != id);
        match &mut self.phase {
            RoundPhase::Sharing(base) if base.supplier == id => self.phase = RoundPhase::Idle,
            RoundPhase::Training(round) => {
                round.pending.remove(&id);
            }
            _ => {}
        }
    }

    /// Ends the wait for the initial weights and returns the job's base, if `id` was asked for it.
    pub fn finish_sharing(&mut self, id: MemberId) -> Option<Base> {
        let RoundPhase::Sharing(base) = &self.phase else { return None };
        let base = (base.supplier == id).then(|| base.clone())?;
        self.phase = RoundPhase::Idle;
        Some(base)
    }

    pub fn deliver(&mut self, id: MemberId, result: Result<Work, String>) {
        let RoundPhase::Training(round) = &mut self.phase else { return };
        let was_pending = round.pending.remove(&id);
        if !was_pending {
            return;
        }
        for worker in self.workers.iter_mut().filter(|worker| worker.id == id) {
            worker.is_behind = false;
            worker.frozen.hashes.clear();
        }
        match result {
            Ok(work) => {
                round.results.insert(id, work);
            }
            Err(why) => round.left_out.push((id, why)),
        }
    }

    /// Ends the round that was being averaged. Returns its outcome and the results left out of it.
    pub fn finish_averaging(
        &mut self,
        job: &Job,
        now: Timestamp,
        left_out: Vec<(MemberId, String)>,
    ) -> Option<(RoundOutcome, Vec<(MemberId, String)>)> {
        let RoundPhase::Averaging(round) = &mut self.phase else { return None };
        let left_out = round.left_out.drain(..).chain(left_out).collect_vec();
        round.results.retain(|id, _| left_out.iter().all(|(out, _)| out != id));
        let counted = round.results.keys().map(|id| id.index).collect();
        let work: BTreeMap<_, _> = std::mem::take(&mut round.results)
            .into_iter()
            .map(|(id, work)| (job.members[id.index].slot(), work))
            .collect();
        let outcome = if work.is_empty() {
            RoundOutcome::NothingUsable
        } else {
            let number = job.training.committed + 1;
            RoundOutcome::Committed(
                Round { number, started: round.started, ended: now, work },
                counted,
            )
        };
        self.phase = RoundPhase::Idle;
        Some((outcome, left_out))
    }

    /// Moves the rounds on, and returns the next actions or the reason why the job cannot go on.
    pub fn advance(
        &mut self,
        job: &mut Job,
        sgd: LocalSgd,
        now: Timestamp,
    ) -> Result<Vec<Action>, Reason> {
        let round = job.training.committed + 1;
        self.account_for_stopped_workers(round);
        self.drop_stragglers(sgd, now);
        match std::mem::take(&mut self.phase) {
            RoundPhase::Training(mut open) if open.pending.is_empty() => {
                // If no worker answered, they are all gone, and the round is simply run again.
                if !open.results.is_empty() || !open.left_out.is_empty() {
                    open.estimate_samples();
                    let steps = open.results.iter().map(|(&id, work)| (id, work.steps)).collect();
                    let results = open.results.iter().map(|(&id, work)| (id, work.samples));
                    let results = results.sorted_by_key(|(id, _)| job.members[id.index].slot());
                    let action =
                        Action::Average { job: job.id, round, results: results.collect(), steps };
                    self.phase = RoundPhase::Averaging(open);
                    return Ok(vec![action]);
                }
            }
            RoundPhase::Idle => {}
            busy => {
                self.phase = busy;
                return Ok(Vec::new());
            }
        }
        if !self.awaited.is_empty() || self.workers.is_empty() {
            return Ok(Vec::new());
        }
        let Some(base) = &job.training.base else { return Ok(vec![self.ask_for_base(sgd)]) };

        if !job.has_all_rounds() && !self.workers.iter().any(|worker| worker.trains_in(round)) {
            if self.awaits_replacement(job) {
                return Ok(Vec::new());
            }
            if job.training.committed == 0 {
                return Err(Reason::LeftBeforeTraining);
            }
            job.training.stopped_early = true;
        }

        if job.has_all_rounds() {
            // The other workers have been told that they do not lead, so only a replacement in the
            // leader's slot can take over from the leader.
            let slot = job.training.leader.map(|leader| job.members[leader.index].slot());
            let leader_candidates =
                self.workers.iter().filter(|w| slot.is_none_or(|slot| slot == w.slot));
            // A worker that trained to the end has the newest values in its own variables too.
            let precedence =
                |w: &&Worker| (w.is_behind, !w.trains_in(job.training.committed), w.slot);
            if let Some(leader) = leader_candidates.min_by_key(precedence) {
                job.training.leader = Some(leader.id);
            }
            return (self.workers.iter_mut().filter(|worker| !worker.finished))
                .map(|worker| {
                    worker.finished = true;
                    let leader = job.training.leader == Some(worker.id);
                    Ok(Action::WorkerCommand(
                        worker.id,
                        WorkerCommand::Finish { leader, patch: worker.patch(base)? },
                    ))
                })
                .collect();
        }

        let training = self.workers.iter().filter(|worker| worker.trains_in(round));
        self.phase = RoundPhase::Training(OpenRound {
            started: now,
            pending: training.clone().map(|worker| worker.id).collect(),
            results: BTreeMap::new(),
            left_out: Vec::new(),
            lacking_samples: BTreeSet::new(),
        });
        let slots = job.spec.slot_count();
        let is_ahead = |w: &Worker| sgd.overlap && job.training.counted.contains(&w.id.index);
        // A worker that starts later than the rest would stay as late, and miss every quorum.
        let must_keep_up = sgd.quorum.is_some() && training.clone().any(is_ahead);
        training
            .map(|worker| {
                let seed = |round| seed(round, worker.slot, slots);
                let command = WorkerCommand::Train {
                    round,
                    seed: seed(round),
                    patch: worker.patch(base)?,
                    seed_ahead: (sgd.overlap && round < sgd.rounds).then(|| seed(round + 1)),
                    catches_up: must_keep_up && !is_ahead(worker),
                };
                Ok(Action::WorkerCommand(worker.id, command))
            })
            .collect()
    }

    /// Updates the open round for the workers that have stopped training.
    fn account_for_stopped_workers(&mut self, round: u32) {
        let RoundPhase::Training(open) = &mut self.phase else { return };
        for worker in &self.workers {
            if !worker.trains_in(round) {
                open.pending.remove(&worker.id);
            } else if worker.lacks_samples {
                open.lacking_samples.insert(worker.id);
            }
        }
    }

    /// Returns whether a worker has died while it was still training, and will be replaced.
    fn awaits_replacement(&self, job: &Job) -> bool {
        let Some(attempt) = job.open_attempt() else { return false };
        let slots = job.latest_members().filter(|member| member.joined).map(Member::slot);
        slots
            .filter(|&slot| attempt.may_refill(slot))
            .any(|slot| self.workers.iter().all(|worker| worker.slot != slot))
    }

    /// Stops waiting for the slow workers, once a quorum has waited for its grace period.
    fn drop_stragglers(&mut self, sgd: LocalSgd, now: Timestamp) {
        let (since, present, missing) = match &mut self.phase {
            RoundPhase::Training(open) => (open.started, open.results.len(), &mut open.pending),
            _ => (*self.wait_started.get_or_insert(now), self.workers.len(), &mut self.awaited),
        };
        if missing.is_empty() || sgd.quorum.is_none_or(|quorum| present < quorum as usize) {
            self.quorum_deadline = None;
            return;
        }
        let grace = sgd.round_grace.unwrap_or((now.since(since) / 4).max(MIN_GRACE));
        let deadline = *self.quorum_deadline.get_or_insert(now + grace);
        if deadline > now {
            return;
        }
        self.quorum_deadline = None;
        let late = std::mem::take(missing);
        for worker in self.workers.iter_mut().filter(|worker| late.contains(&worker.id)) {
            worker.is_behind = true;
        }
        if let RoundPhase::Training(open) = &mut self.phase {
            open.left_out.extend(late.into_iter().map(|id| (id, "it was too slow".into())));
        }
    }

    fn ask_for_base(&mut self, sgd: LocalSgd) -> Action {
        let supplier = &self.workers[0];
        let all = sgd.save_frozen.unwrap_or(supplier.frozen.bytes <= SMALL_FROZEN_BYTES);
        let frozen = supplier.frozen.hashes.clone();
        let held = (frozen.iter())
            .filter(|(name, hash)| all || self.workers.iter().any(|w| w.differs(name, hash)))
            .map(|(name, _)| name.clone())
            .collect_vec();
        let action =
            Action::WorkerCommand(supplier.id, WorkerCommand::Share { frozen: held.clone() });
        let buffers = supplier.frozen.buffers.clone();
        let frozen_bytes = supplier.frozen.bytes;
        self.phase = RoundPhase::Sharing(Base {
            supplier: supplier.id,
            frozen,
            frozen_bytes,
            held,
            buffers,
        });
        action
    }
}

impl Worker {
    fn trains_in(&self, round: u32) -> bool {
        self.last_round.is_none_or(|last| round <= last)
    }

    fn differs(&self, name: &str, hash: &str) -> bool {
        self.frozen.hashes.get(name).is_some_and(|own| own != hash)
    }

    /// Returns the names of the frozen tensors that the worker must still be sent.
    fn patch(&self, base: &Base) -> Result<Vec<String>, Reason> {
        let differing = base.frozen.iter().filter(|(name, hash)| self.differs(name, hash));
        let names = differing.map(|(name, _)| name.clone()).collect_vec();
        if let Some(name) = names.iter().find(|name| !base.held.contains(name)) {
            return Err(Reason::FrozenTensorDiffers { tensor: name.clone(), slot: self.slot });
        }
        Ok(names)
    }
}

/// Returns a seed below 2^31 that is distinct for each round and slot. Seeds are far apart, so that
/// a script which adds a step number to its seed does not replay another worker's stream.
fn seed(round: u32, slot: u32, slots: u32) -> u32 {
    const ODD: u32 = 0x9E37_79B1;
    round.wrapping_mul(slots).wrapping_add(slot).wrapping_mul(ODD) & (u32::MAX >> 1)
}
