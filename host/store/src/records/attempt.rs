//! The records of an attempt, and of how it ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schedhost_core::{self as domain, AttemptState, Claims, Outcome, Results, Retry};
use serde::{Deserialize, Serialize};

use super::{Record, Timestamp, reason::Reason};

/// The flags are those of format 1. The core has enums in their place.
#[derive(Serialize, Deserialize)]
pub(crate) struct Attempt {
    placed: Timestamp,
    launched: Option<Timestamp>,
    ending: Option<Ending>,
    closed: Option<Timestamp>,
    cancelled: Option<Signal>,
    left_results: bool,
    is_last: bool,
    preempted: bool,
    saved: Option<Timestamp>,
    #[serde(rename = "strikes")]
    consecutive_failures: BTreeMap<u32, u32>,
    dropped: BTreeSet<usize>,
    #[serde(rename = "doubts")]
    unconfirmed_exits: Vec<UnconfirmedExit>,
    #[serde(default)]
    saves_on_trial: BTreeMap<usize, String>,
    #[serde(default)]
    second_chances: BTreeSet<String>,
    #[serde(default)]
    rejected_saves: BTreeSet<String>,
    #[serde(rename = "outside")]
    external: Option<Box<ExternalJob>>,
}

impl Record<domain::Attempt> for Attempt {
    fn from_value(attempt: &domain::Attempt) -> Self {
        Self {
            placed: attempt.placed.0,
            launched: Record::from_value(&attempt.launched),
            ending: attempt.ending().map(Record::from_value),
            closed: Record::from_value(&attempt.closed()),
            cancelled: Record::from_value(&attempt.cancelled),
            left_results: attempt.has_left_results(),
            is_last: attempt.retry == Retry::RuledOut,
            preempted: attempt.is_preempted(),
            saved: Record::from_value(&attempt.saved),
            consecutive_failures: attempt.consecutive_failures.clone(),
            dropped: attempt.dropped.clone(),
            unconfirmed_exits: Record::from_value(&attempt.unconfirmed_exits),
            saves_on_trial: attempt.saves_on_trial.clone(),
            second_chances: attempt.second_chances.clone(),
            rejected_saves: attempt.rejected_saves.clone(),
            external: Record::from_value(&attempt.external),
        }
    }

    fn into_value(self) -> domain::Attempt {
        let state = match (self.ending.map(Record::into_value), self.closed) {
            (None, _) => AttemptState::InProgress,
            (Some(ending), None) => AttemptState::Stopping(ending),
            (Some(ending), Some(at)) => AttemptState::Closed { ending, at: at.into_value() },
        };
        domain::Attempt {
            placed: self.placed.into_value(),
            launched: self.launched.into_value(),
            state,
            cancelled: self.cancelled.into_value(),
            retry: if self.is_last { Retry::RuledOut } else { Retry::Allowed },
            claims: if self.preempted { Claims::Preempted } else { Claims::Held },
            results: if self.left_results { Results::LeftOnMachine } else { Results::NoneLeft },
            saved: self.saved.into_value(),
            consecutive_failures: self.consecutive_failures,
            dropped: self.dropped,
            unconfirmed_exits: self.unconfirmed_exits.into_value(),
            saves_on_trial: self.saves_on_trial,
            second_chances: self.second_chances,
            rejected_saves: self.rejected_saves,
            external: self.external.into_value(),
        }
    }
}

/// The state and the two flags together give the core's `Outcome`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Ending {
    state: State,
    bad_request: bool,
    interrupted: bool,
    exit_code: Option<i32>,
    reason: Option<Reason>,
    at: Timestamp,
}

impl Record<domain::Ending> for Ending {
    fn from_value(ending: &domain::Ending) -> Self {
        Self {
            state: Record::from_value(&ending.state()),
            bad_request: ending.outcome == Outcome::Rejected,
            interrupted: ending.outcome == Outcome::Interrupted,
            exit_code: ending.exit_code,
            reason: Record::from_value(&ending.reason),
            at: ending.at.0,
        }
    }

    fn into_value(self) -> domain::Ending {
        let outcome = match self.state {
            State::Succeeded => Outcome::Succeeded,
            State::Cancelled => Outcome::Cancelled,
            _ if self.bad_request => Outcome::Rejected,
            _ if self.interrupted => Outcome::Interrupted,
            _ => Outcome::Failed,
        };
        let reason = self.reason.into_value();
        domain::Ending { outcome, exit_code: self.exit_code, reason, at: self.at.into_value() }
    }
}

record! {
    struct UnconfirmedExit for domain::UnconfirmedExit {
        member: usize,
        ending: Ending,
        is_kill: bool,
        raised: Timestamp,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum State for domain::State {
        Queued,
        Running,
        Succeeded,
        Failed,
        Cancelled,
    }
}

record! {
    #[serde(rename_all = "UPPERCASE")]
    enum Signal for domain::Signal {
        Hup,
        Int,
        Quit,
        Kill,
        Usr1,
        Usr2,
        Term,
        Cont,
        Stop,
    }
}

record! {
    struct ExternalJob for domain::ExternalJob {
        name: String,
        commands: Commands,
        is_accepted: bool,
        id: Option<String>,
        phase: ExternalPhase,
        detail: String,
        silence as status_error: Option<String>,
    }
}

record! {
    #[derive(Default)]
    #[serde(default)]
    struct Commands for domain::Commands {
        files: BTreeMap<String, String>,
        submit: Vec<String>,
        status: Vec<String>,
        history: Option<Vec<String>>,
        logs: Option<Vec<String>>,
        cancel: Vec<String>,
        signal: Option<Vec<String>>,
        clean_up: Option<Vec<String>>,
        pause: Duration,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum ExternalPhase for domain::ExternalPhase {
        Waiting,
        Running,
        Succeeded,
        Failed,
        Cancelled,
        Preempted,
        Absent,
    }
}
