//! An attempt's stored record. An attempt is one start of all of a job's members.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    Claims, Ending, ExternalJob, Reason, Retry, Signal, Timestamp,
    ending::{Conclusion, EndCause, conclude},
};

/// One start of the whole gang. Replacing a member starts no new attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub placed: Timestamp,
    /// When the attempt's first processes were started, after set-up.
    pub launched: Option<Timestamp>,
    pub state: AttemptState,
    /// The signal with which a user cancelled the attempt. A cancelled attempt is not retried.
    pub cancelled: Option<Signal>,
    pub retry: Retry,
    pub claims: Claims,
    pub results: Results,
    /// When the attempt's latest checkpoint or round was safely stored on the host.
    pub saved: Option<Timestamp>,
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
    pub external: Option<Box<ExternalJob>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttemptState {
    #[default]
    InProgress,
    /// The members are being stopped. A cause that is reported late may still change the ending.
    Stopping(Ending),
    /// The last member was gone, and the outputs had been downloaded, at the time `at`.
    Closed { ending: Ending, at: Timestamp },
}

/// Whether an attempt has left finished results behind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Results {
    #[default]
    NoneLeft,
    /// The results could not be downloaded. Such an attempt is not retried.
    LeftOnMachine,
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

impl Attempt {
    /// After this many consecutive failures a slot stays empty.
    pub(crate) const MAX_CONSECUTIVE_FAILURES: u32 = 3;

    /// Returns whether the attempt never ran, because what it was given turned out to be in use.
    pub(crate) fn was_turned_away(&self) -> bool {
        let reason = self.ending().and_then(|ending| ending.reason.as_ref());
        self.launched.is_none()
            && matches!(reason, Some(Reason::GpuTaken { .. } | Reason::NoRoom { .. }))
    }

    /// Returns how the attempt ends, as far as that is known.
    pub fn ending(&self) -> Option<&Ending> {
        match &self.state {
            AttemptState::InProgress => None,
            AttemptState::Stopping(ending) | AttemptState::Closed { ending, .. } => Some(ending),
        }
    }

    /// Returns when the attempt was closed, if it has been.
    pub fn closed(&self) -> Option<Timestamp> {
        match self.state {
            AttemptState::Closed { at, .. } => Some(at),
            AttemptState::InProgress | AttemptState::Stopping(_) => None,
        }
    }

    pub fn is_preempted(&self) -> bool {
        self.claims == Claims::Preempted
    }

    pub fn has_left_results(&self) -> bool {
        self.results == Results::LeftOnMachine
    }

    /// Returns whether a cancellation or a fatal failure has made this attempt the job's last.
    pub(crate) fn is_last(&self) -> bool {
        self.cancelled.is_some() || self.retry == Retry::RuledOut
    }

    /// Returns whether the slot may still be given a replacement member.
    pub(crate) fn may_refill(&self, slot: u32) -> bool {
        let failures = self.consecutive_failures.get(&slot);
        failures.is_none_or(|&count| count < Self::MAX_CONSECUTIVE_FAILURES)
    }

    /// Takes one more cause into account. The attempt must be open.
    pub(crate) fn add_cause(&mut self, cause: EndCause) {
        let before = Conclusion {
            ending: self.ending().cloned(),
            cancelled: self.cancelled,
            retry: self.retry,
            claims: self.claims,
        };
        let Conclusion { ending, cancelled, retry, claims } = conclude(before, cause);
        self.state = ending.map_or(AttemptState::InProgress, AttemptState::Stopping);
        self.cancelled = cancelled;
        self.retry = retry;
        self.claims = claims;
    }

    /// Discards the unconfirmed exit of the member with this index.
    pub(crate) fn discard_exit_of(&mut self, member: usize) {
        self.unconfirmed_exits.retain(|exit| exit.member != member);
    }

    /// Ends the trial of the save that a member started from, for all members that started from it.
    pub(crate) fn accept_save_of(&mut self, member: usize) {
        if let Some(save) = self.saves_on_trial.remove(&member) {
            self.saves_on_trial.retain(|_, other| *other != save);
        }
    }
}
