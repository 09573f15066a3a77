//! A job's stored record, which holds all that is needed to continue the job after a restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{Base, JobId, JobSpec, Member, MemberId, Metrics, RentalId, Signal, Stage, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl State {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        })
    }
}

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
            (Some(ending), _) => ending.state,
            (None, Some(_)) => State::Running,
            (None, None) => State::Queued,
        }
    }

    /// Returns whether the job has ended and holds nothing on any machine.
    pub fn is_finalized(&self) -> bool {
        self.ending.is_some() && self.members.iter().all(|member| member.stage == Stage::Released)
    }

    pub fn open_attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.closed.is_none())
    }

    pub(crate) fn open_attempt_mut(&mut self) -> Option<&mut Attempt> {
        self.attempts.last_mut().filter(|attempt| attempt.closed.is_none())
    }

    /// Returns whether the job has an open attempt that has not begun to end.
    pub fn is_in_progress(&self) -> bool {
        self.open_attempt().is_some_and(|attempt| attempt.ending.is_none())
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
            if let (Some(launched), Some(ending)) = (attempt.launched, &attempt.ending) {
                ran += ending.at.since(launched);
                kept += attempt.saved.unwrap_or(launched).min(ending.at).since(launched);
            }
        }
        let in_progress = self.open_attempt().filter(|attempt| attempt.ending.is_none());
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
        let last_closed = self.attempts.iter().rfind(|attempt| attempt.closed.is_some());
        last_closed.map(|attempt| attempt.rejected_saves.clone()).unwrap_or_default()
    }

    /// Names a member and its machine, such as `ps 0 on lab1`.
    pub fn describe(&self, member: &Member) -> String {
        format!("{} on {}", self.spec.slot_name(member.slot()), member.placement.machine)
    }

    /// Returns whether a member's needs count against its machine.
    pub fn has_claim(&self, member: &Member) -> bool {
        member.stage != Stage::Released && !self.attempts[member.attempt - 1].preempted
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
            Some(attempt) if attempt.ending.is_none() && self.wants_workers() => {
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

/// One start of the whole gang. Replacing a member starts no new attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub placed: Timestamp,
    /// When the attempt's first processes were started, after set-up.
    pub launched: Option<Timestamp>,
    /// The earliest known cause of the attempt's end. Members are stopped as soon as it is set.
    pub ending: Option<Ending>,
    /// The signal with which a user cancelled the attempt. A cancelled attempt is not retried.
    pub cancelled: Option<Signal>,
    /// Whether finished results could not be downloaded and are still on their machine. Such an
    /// attempt is not retried.
    pub left_results: bool,
    /// Whether the attempt must not be retried for another reason, such as an exhausted budget.
    pub is_last: bool,
    /// Whether the placement policy took the attempt's claims back before its members were gone.
    pub preempted: bool,
    /// When the attempt's latest checkpoint or round was safely stored on the host.
    pub saved: Option<Timestamp>,
    /// When the last member was gone and the outputs had been downloaded.
    pub closed: Option<Timestamp>,
    /// For each slot, how many members in a row died early, or without adding to a round.
    pub consecutive_failures: BTreeMap<u32, u32>,
    /// The indices of the members that the attempt went on without. Their exits are ignored.
    pub dropped: BTreeSet<usize>,
    pub unconfirmed_exits: Vec<UnconfirmedExit>,
    /// For each member, by index, that started from a possibly incomplete checkpoint, the name of
    /// that save. An entry is removed when a newer save shows that the program could load it.
    pub saves_on_trial: BTreeMap<usize, String>,
    /// The saves on trial that are rejected only when two attempts in a row have failed on them.
    pub second_chances: BTreeSet<String>,
    /// The saves that the next attempt must not start from. It is set when the attempt is closed.
    pub rejected_saves: BTreeSet<String>,
    /// The external job, if the job is delegated. `launched` is then the time at which the external
    /// scheduler started it.
    pub external: Option<Box<crate::ExternalJob>>,
}

/// A member's exit that may yet prove to have been caused by the loss of its machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnconfirmedExit {
    /// The member's index.
    pub member: usize,
    pub ending: Ending,
    /// Whether the member was killed from outside, and so counts as lost in any case.
    pub is_kill: bool,
    pub raised: Timestamp,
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

impl Attempt {
    /// After this many consecutive failures a slot stays empty.
    pub(crate) const MAX_CONSECUTIVE_FAILURES: u32 = 3;

    /// Returns whether the slot may still be given a replacement member.
    pub(crate) fn may_refill(&self, slot: u32) -> bool {
        let failures = self.consecutive_failures.get(&slot);
        failures.is_none_or(|&count| count < Self::MAX_CONSECUTIVE_FAILURES)
    }
}

/// How and why a job or an attempt ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub state: State,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub at: Timestamp,
    /// Whether the fault is in what was asked for, so that trying again cannot help.
    pub bad_request: bool,
    /// Whether the job is not at fault, so that it is queued again and uses up no retry.
    pub interrupted: bool,
}

impl Ending {
    pub(crate) fn success(at: Timestamp) -> Self {
        Self {
            state: State::Succeeded,
            exit_code: Some(0),
            reason: None,
            at,
            bad_request: false,
            interrupted: false,
        }
    }

    pub(crate) fn failure(at: Timestamp, reason: String) -> Self {
        Self { state: State::Failed, exit_code: None, reason: Some(reason), ..Self::success(at) }
    }

    pub(crate) fn interruption(at: Timestamp, reason: String) -> Self {
        Self { interrupted: true, ..Self::failure(at, reason) }
    }

    pub(crate) fn refusal(at: Timestamp, reason: String) -> Self {
        Self { bad_request: true, ..Self::failure(at, reason) }
    }

    pub(crate) fn cancellation(at: Timestamp, reason: String) -> Self {
        Self { state: State::Cancelled, ..Self::failure(at, reason) }
    }
}

/// How far local SGD has come. This state is kept from one attempt to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub base: Option<Base>,
    /// The last round whose model is safely stored.
    pub committed: u32,
    /// The members, by index, whose results are in that model.
    pub counted: BTreeSet<usize>,
    /// The worker whose final report counts.
    pub leader: Option<MemberId>,
    /// Whether all the workers have left the loop before its last round.
    pub stopped_early: bool,
}
