//! A job's stored record, which holds all that is needed to continue the job after a restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    Attempt, Ending, ExternalJob, JobId, JobSpec, Member, Metrics, Needs, OnLoss, Outcome, Reason,
    RentalId, Retry, Stage, State, Timestamp, Training,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    /// The first job of the batch in which this one was submitted.
    pub batch: JobId,
    pub after: Vec<JobId>,
    pub sweep: Option<Sweep>,
    pub submitted: Timestamp,
    /// When the job's current wait in the queue began.
    pub queued: Timestamp,
    /// Whether the fleet has been found able to hold the job. From then on the job waits for an
    /// unreachable machine instead of failing.
    pub is_admitted: bool,
    pub retries_used: u32,
    pub attempts: Vec<Attempt>,
    /// The members of all attempts, in the order in which they were placed.
    pub members: Vec<Member>,
    /// Every machine that has been rented for the job, or that the job took over.
    pub rentals: Vec<RentalId>,
    pub training: Training,
    pub metrics: Metrics,
    /// For each metric that the leader has not reported, the rank whose values are used instead.
    pub reporters: BTreeMap<String, u32>,
    pub ending: Option<Ending>,
}

impl Job {
    pub fn state(&self) -> State {
        match (&self.ending, self.open_attempt()) {
            (Some(ending), _) => ending.state(),
            (None, Some(_)) => State::Running,
            (None, None) => State::Queued,
        }
    }

    /// Returns the number by which the job's program and its output folder know an attempt. An
    /// attempt that was turned away before it ran does not count.
    pub fn run_number(&self, attempt: usize) -> usize {
        let earlier = self.attempts.iter().take(attempt.saturating_sub(1));
        attempt - earlier.filter(|it| it.was_turned_away()).count()
    }

    pub fn external_job(&self, member: &Member) -> Option<&ExternalJob> {
        self.attempts[member.attempt - 1].external.as_deref()
    }

    /// Returns the state to show to users. A job that waits in an external queue shows as queued.
    pub fn shown_state(&self) -> State {
        let is_unstarted = |attempt| self.start_of(attempt).is_none();
        if self.open_attempt().is_some_and(is_unstarted) { State::Queued } else { self.state() }
    }

    /// Returns when an attempt was given its machines, if it has been.
    pub fn start_of(&self, attempt: &Attempt) -> Option<Timestamp> {
        if self.spec.delegation.is_some() { attempt.launched } else { Some(attempt.placed) }
    }

    /// Returns whether the job has ended and holds nothing on any machine.
    pub fn is_finalized(&self) -> bool {
        self.ending.is_some() && self.members.iter().all(|member| member.stage == Stage::Released)
    }

    /// Keeps a job from starting again after its snapshot and checkpoints were removed with the
    /// state folder. It could not start properly, and must not rent a machine to find that out.
    pub fn prevent_new_attempts(&mut self, now: Timestamp) {
        if let Some(attempt) = self.open_attempt_mut() {
            attempt.retry = Retry::RuledOut;
        } else if self.ending.is_none() {
            let reason = "it was queued when its records were removed; submit it again";
            let reason = Reason::Text(reason.into());
            self.ending = Some(Ending::new(Outcome::Cancelled, now, reason));
        }
    }

    pub fn open_attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.closed().is_none())
    }

    pub(crate) fn open_attempt_mut(&mut self) -> Option<&mut Attempt> {
        self.attempts.last_mut().filter(|attempt| attempt.closed().is_none())
    }

    /// Returns whether the job has an open attempt that has not begun to end.
    pub fn is_in_progress(&self) -> bool {
        self.open_attempt().is_some_and(|attempt| attempt.ending().is_none())
    }

    /// Returns whether the open attempt's first processes have been started.
    pub(crate) fn has_launched(&self) -> bool {
        self.open_attempt().is_some_and(|attempt| attempt.launched.is_some())
    }

    pub(crate) fn has_unconfirmed_exits(&self) -> bool {
        self.open_attempt().is_some_and(|attempt| !attempt.unconfirmed_exits.is_empty())
    }

    pub(crate) fn has_retries_left(&self) -> bool {
        self.retries_used < self.spec.retries
    }

    pub(crate) fn is_about_to_succeed(&self) -> bool {
        self.open_attempt().and_then(Attempt::ending).is_some_and(Ending::is_success)
    }

    /// Returns the open attempt's ending, unless the job ends without success whatever caused it.
    pub(crate) fn disputable_ending(&self) -> Option<&Ending> {
        let attempt = self.open_attempt()?;
        attempt.ending().filter(|ending| ending.is_success() || !attempt.is_last())
    }

    /// Returns the members of the latest attempt, including those that have stopped.
    pub fn latest_members(&self) -> impl Iterator<Item = &Member> {
        let earlier = self.members.partition_point(|member| member.attempt < self.attempts.len());
        self.members[earlier..].iter()
    }

    /// Returns the members that have not been told to stop.
    pub fn active_members(&self) -> impl Iterator<Item = &Member> {
        self.latest_members().filter(|member| member.stage < Stage::Stopping)
    }

    /// Returns how far the job has come. A job can report that itself, through the metrics
    /// `progress` and `throughput`.
    pub fn progress(&self) -> Progress {
        let mut ran = Duration::ZERO;
        let mut kept = Duration::ZERO;
        for attempt in &self.attempts {
            if let (Some(launched), Some(ending)) = (attempt.launched, attempt.ending()) {
                ran += ending.at.since(launched);
                kept += attempt.saved.unwrap_or(launched).min(ending.at).since(launched);
            }
        }
        let in_progress = self.open_attempt().filter(|attempt| attempt.ending().is_none());
        let committed = f64::from(self.training.committed);
        let by_rounds = self.spec.local_sgd.map(|sgd| committed / f64::from(sgd.rounds));
        Progress {
            estimate: self.spec.estimate,
            deadline: self.spec.deadline.map(|span| self.submitted + span),
            ran,
            kept,
            running_since: in_progress.and_then(|attempt| attempt.launched),
            saved_at: in_progress.and_then(|attempt| attempt.saved),
            fraction: by_rounds.or(self.metrics.get("progress").map(|part| part.clamp(0.0, 1.0))),
            throughput: self.metrics.get("throughput").copied(),
        }
    }

    /// Returns the saves that attempts have failed on, and that no member may start from now.
    pub fn rejected_saves(&self) -> BTreeSet<String> {
        let last_closed = self.attempts.iter().rfind(|attempt| attempt.closed().is_some());
        last_closed.map(|attempt| attempt.rejected_saves.clone()).unwrap_or_default()
    }

    /// Names a member and its machine, such as `ps 0 on lab1`.
    pub fn describe(&self, member: &Member) -> String {
        format!("{} on {}", self.spec.slot_name(member.slot()), member.placement.machine)
    }

    /// Returns whether a member's needs count against its machine.
    pub fn has_claim(&self, member: &Member) -> bool {
        member.stage != Stage::Released && !self.attempts[member.attempt - 1].is_preempted()
    }

    pub(crate) fn needs_of(&self, member: &Member) -> Option<&Needs> {
        self.spec.role_of(member.slot()).map(|role| &role.needs)
    }

    /// Returns whether the member's attempt went on without it.
    pub(crate) fn has_dropped(&self, member: &Member) -> bool {
        self.attempts[member.attempt - 1].dropped.contains(&member.id.index)
    }

    /// Returns whether this member's slot needs another member once this one is gone.
    pub(crate) fn leaves_vacancy(&self, member: &Member) -> bool {
        let is_replaced =
            member.launched.is_none() || self.spec.on_loss(member.slot()) == OnLoss::Replace;
        self.spec.local_sgd.is_some() || (self.has_dropped(member) && is_replaced)
    }

    /// Returns whether the job cannot succeed without what this member wrote.
    pub(crate) fn needs_outputs_of(&self, member: &Member) -> bool {
        self.spec.waits_for_slot(member.slot()) && !self.has_dropped(member)
    }

    /// Is like [`needs_outputs_of`](Self::needs_outputs_of), but once local SGD has chosen a leader
    /// only that worker counts.
    pub(crate) fn has_results_on(&self, member: &Member) -> bool {
        self.needs_outputs_of(member)
            && self.training.leader.is_none_or(|leader| leader == member.id)
    }

    /// Raises the number of rounds of a local-SGD job that has ended, so that it can train further.
    pub(crate) fn extend_rounds(&mut self, rounds: u32) {
        if let Some(sgd) = &mut Arc::make_mut(&mut self.spec).local_sgd {
            sgd.rounds = rounds;
        }
        self.training.stopped_early = false;
        self.training.leader = None;
        // The metrics describe the earlier model, and the next leader may be another worker.
        self.metrics.clear();
        self.reporters.clear();
    }

    /// Returns whether training is over, so that no more rounds will run.
    pub fn has_all_rounds(&self) -> bool {
        self.training.stopped_early
            || self.spec.local_sgd.is_some_and(|sgd| self.training.committed >= sgd.rounds)
    }

    /// Returns whether a new worker would be useful, either to train in a round or to finish the
    /// program as the leader.
    pub(crate) fn wants_workers(&self) -> bool {
        let can_lead = |m: &Member| m.joined && (m.stage < Stage::Stopping || m.exited_cleanly());
        let mut leader_candidates =
            self.latest_members().filter(|m| self.training.leader.is_none_or(|id| id == m.id));
        !self.has_all_rounds() || !leader_candidates.any(can_lead)
    }

    /// Returns the slots that need a member now.
    pub(crate) fn vacant_slots(&self) -> Vec<u32> {
        let all = 0..self.spec.slot_count();
        match self.open_attempt() {
            None if self.ending.is_none() => all.collect(),
            Some(attempt) if attempt.ending().is_none() && self.wants_workers() => {
                let keeps_slot = |m: &&Member| m.is_present() || !self.leaves_vacancy(m);
                let taken: BTreeSet<_> =
                    self.latest_members().filter(keeps_slot).map(Member::slot).collect();
                all.filter(|slot| attempt.may_refill(*slot) && !taken.contains(slot)).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// The jobs made from one `matrix`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    pub first: JobId,
    pub max_parallel: Option<u32>,
}

/// How far a job has come. `wit/plugin.wit` explains each field.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub estimate: Option<Duration>,
    pub deadline: Option<Timestamp>,
    pub ran: Duration,
    pub kept: Duration,
    pub running_since: Option<Timestamp>,
    pub saved_at: Option<Timestamp>,
    pub fraction: Option<f64>,
    pub throughput: Option<f64>,
}
