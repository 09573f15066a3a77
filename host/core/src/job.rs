//! A job's record: all that is needed to pick it up after a restart.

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
    /// The first of the jobs that were submitted together with it.
    pub batch: JobId,
    pub after: Vec<JobId>,
    pub sweep: Option<Sweep>,
    pub submitted: Timestamp,
    /// When its present wait began.
    pub queued: Timestamp,
    /// Whether the fleet has been seen to be able to hold it. From then on it waits for a machine
    /// that is away, instead of failing.
    pub is_admitted: bool,
    pub retries_used: u32,
    pub attempts: Vec<Attempt>,
    /// Of all attempts, in the order in which they were placed.
    pub members: Vec<Member>,
    /// Every machine that has been rented for it, or that it took over.
    pub rentals: Vec<RentalId>,
    pub training: Training,
    pub metrics: Metrics,
    /// For each metric that its leader has not given, the rank whose values stand in.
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

    /// Whether it has ended and holds nothing on any machine.
    pub fn is_finalized(&self) -> bool {
        self.ending.is_some() && self.members.iter().all(|member| member.stage == Stage::Released)
    }

    pub fn open_attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.closed.is_none())
    }

    pub(crate) fn open_attempt_mut(&mut self) -> Option<&mut Attempt> {
        self.attempts.last_mut().filter(|attempt| attempt.closed.is_none())
    }

    /// Whether an attempt is under way that nothing has ended yet.
    pub fn is_in_progress(&self) -> bool {
        self.open_attempt().is_some_and(|attempt| attempt.ending.is_none())
    }

    /// The members of the latest attempt, past ones included.
    pub fn latest_members(&self) -> impl Iterator<Item = &Member> {
        let earlier = self.members.partition_point(|member| member.attempt < self.attempts.len());
        self.members[earlier..].iter()
    }

    /// The members that have not been told to stop.
    pub fn active_members(&self) -> impl Iterator<Item = &Member> {
        self.latest_members().filter(|member| member.stage < Stage::Stopping)
    }

    /// A job gives its own account through the metrics `progress` and `throughput`.
    pub fn progress(&self) -> Progress {
        let (mut ran, mut kept) = (Duration::ZERO, Duration::ZERO);
        for attempt in &self.attempts {
            if let (Some(launched), Some(ending)) = (attempt.launched, &attempt.ending) {
                ran += ending.at.since(launched);
                kept += attempt.saved.unwrap_or(launched).min(ending.at).since(launched);
            }
        }
        let going = self.open_attempt().filter(|attempt| attempt.ending.is_none());
        let committed = f64::from(self.training.committed);
        let by_rounds = self.spec.local_sgd.map(|sgd| committed / f64::from(sgd.rounds));
        Progress {
            estimate: self.spec.estimate,
            deadline: self.spec.deadline.map(|span| self.submitted + span),
            ran,
            kept,
            running_since: going.and_then(|attempt| attempt.launched),
            saved_at: going.and_then(|attempt| attempt.saved),
            fraction: by_rounds.or(self.metrics.get("progress").map(|part| part.clamp(0.0, 1.0))),
            throughput: self.metrics.get("throughput").copied(),
        }
    }

    /// The saves that attempts have failed on, and that no member is to start from now.
    pub fn rejected_saves(&self) -> BTreeSet<String> {
        let last_closed = self.attempts.iter().rfind(|attempt| attempt.closed.is_some());
        last_closed.map(|attempt| attempt.rejected_saves.clone()).unwrap_or_default()
    }

    /// Such as `ps 0 on lab1`.
    pub fn describe(&self, member: &Member) -> String {
        format!("{} on {}", self.spec.slot_name(member.slot()), member.placement.machine)
    }

    /// Whether a member's needs count against its machine.
    pub fn has_claim(&self, member: &Member) -> bool {
        member.stage != Stage::Released && !self.attempts[member.attempt - 1].preempted
    }

    /// Whether no more rounds are to come.
    pub fn has_all_rounds(&self) -> bool {
        self.training.stopped_early
            || self.spec.local_sgd.is_some_and(|sgd| self.training.committed >= sgd.rounds)
    }

    /// Whether a new worker would be of use: for a round, or to end the program as its leader.
    pub(crate) fn wants_workers(&self) -> bool {
        let can_lead = |m: &Member| m.joined && (m.stage < Stage::Stopping || m.exited_cleanly());
        let mut heirs =
            self.latest_members().filter(|m| self.training.leader.is_none_or(|id| id == m.id));
        !self.has_all_rounds() || !heirs.any(can_lead)
    }

    /// The slots that want a member now.
    pub(crate) fn vacant_slots(&self) -> Vec<u32> {
        let all = 0..self.spec.slot_count();
        match self.open_attempt() {
            None if self.ending.is_none() => all.collect(),
            Some(attempt) if attempt.ending.is_none() && self.wants_workers() => {
                let keeps_slot = |m: &&Member| m.is_present() || !self.leaves_vacancy(m);
                let taken: BTreeSet<_> =
                    self.latest_members().filter(keeps_slot).map(Member::slot).collect();
                all.filter(|slot| attempt.replaces(*slot) && !taken.contains(slot)).collect()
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
    /// When its first processes were started, after set-up.
    pub launched: Option<Timestamp>,
    /// The earliest cause known so far. Members are being stopped from the moment it is set.
    pub ending: Option<Ending>,
    /// The signal that a user cancelled it with, which rules out a retry.
    pub cancelled: Option<Signal>,
    /// Whether finished work could not be fetched and is still on its machine, which does too.
    pub left_results: bool,
    /// Whether anything else does, such as a budget that has run out.
    pub is_last: bool,
    /// Whether the placement policy took its claims back before its members were gone.
    pub preempted: bool,
    /// When its latest checkpoint or round was safely home.
    pub saved: Option<Timestamp>,
    /// When the last member was gone and the outputs were home.
    pub closed: Option<Timestamp>,
    /// For each slot, how many members in a row died early, or without adding to a round.
    pub consecutive_failures: BTreeMap<u32, u32>,
    /// The members, by index, that it went on without. How they end counts for nothing.
    pub dropped: BTreeSet<usize>,
    pub unconfirmed_exits: Vec<UnconfirmedExit>,
    /// For each member, by index, that started from a checkpoint in doubt, the name of that save.
    /// An entry goes when a newer save shows that the program could load it.
    pub saves_on_trial: BTreeMap<usize, String>,
    /// The saves on trial that are rejected only when two attempts in a row have failed on them.
    pub second_chances: BTreeSet<String>,
    /// The saves that the next attempt must not start from. It is set when the attempt is closed.
    pub rejected_saves: BTreeSet<String>,
    /// For a delegated job, whose `launched` is when the engine started it.
    pub external: Option<Box<crate::ExternalJob>>,
}

/// A member's end, which may yet prove to be the loss of its machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnconfirmedExit {
    /// Its index.
    pub member: usize,
    pub ending: Ending,
    /// Whether it was ended from outside, and is lost in any case.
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
    /// After this many strikes a slot stays empty.
    pub(crate) const MAX_CONSECUTIVE_FAILURES: u32 = 3;

    pub(crate) fn replaces(&self, slot: u32) -> bool {
        self.consecutive_failures.get(&slot).is_none_or(|&consecutive_failures| {
            consecutive_failures < Self::MAX_CONSECUTIVE_FAILURES
        })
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

/// How far local SGD has come. It outlives attempts.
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
