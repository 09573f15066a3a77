//! How a job or an attempt ended, and the one function that derives that from its causes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Exit, Reason, Signal, Timestamp};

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

/// How and why a job or an attempt ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    /// Only a success may lack a reason.
    pub reason: Option<Reason>,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    Failed,
    /// The fault is in what was asked for, so trying again cannot help.
    Rejected,
    /// The job is not at fault, so it is queued again and uses up no retry.
    Interrupted,
    Cancelled,
}

impl Ending {
    pub fn success(at: Timestamp) -> Self {
        Self { outcome: Outcome::Succeeded, exit_code: Some(0), reason: None, at }
    }

    pub fn new(outcome: Outcome, at: Timestamp, reason: Reason) -> Self {
        Self { outcome, exit_code: None, reason: Some(reason), at }
    }

    pub(crate) fn failure(at: Timestamp, reason: Reason) -> Self {
        Self::new(Outcome::Failed, at, reason)
    }

    /// Returns the failure of a process, which `process` names for the user.
    pub(crate) fn of_failed_process(process: String, exit: Exit) -> Self {
        let exit_code = exit.code;
        Self { exit_code, ..Self::failure(exit.at, Reason::ProcessExited { process, exit }) }
    }

    /// Returns the state that users see, in which all kinds of failure are one.
    pub fn state(&self) -> State {
        match self.outcome {
            Outcome::Succeeded => State::Succeeded,
            Outcome::Failed | Outcome::Rejected | Outcome::Interrupted => State::Failed,
            Outcome::Cancelled => State::Cancelled,
        }
    }

    pub fn reason_text(&self) -> Option<String> {
        self.reason.as_ref().map(Reason::to_string)
    }

    pub(crate) fn is_success(&self) -> bool {
        self.outcome == Outcome::Succeeded
    }

    pub(crate) fn is_interruption(&self) -> bool {
        self.outcome == Outcome::Interrupted
    }

    /// Returns the reason for a failure, to quote in an event.
    pub(crate) fn into_reason(self) -> Reason {
        self.reason.unwrap_or(Reason::Text(String::new()))
    }
}

/// Whether another attempt may follow a failed one, if the job has retries left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retry {
    #[default]
    Allowed,
    /// Another attempt cannot help, for a reason such as an exhausted budget.
    RuledOut,
}

/// Whether an attempt's members count against their machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claims {
    #[default]
    Held,
    /// The placement policy took the claims back before the members were gone.
    Preempted,
}

/// Something that ends an attempt, or that changes how its end is judged.
#[derive(Clone, Debug)]
pub(crate) enum EndCause {
    /// The attempt's work succeeded or failed, or the attempt exceeded a limit.
    Observed(Ending),
    /// The job failed in a way that rules out a retry.
    Fatal(Ending),
    Cancelled {
        signal: Signal,
        at: Timestamp,
        reason: Reason,
    },
    Preempted {
        at: Timestamp,
    },
    /// Results that the job needs could not be downloaded.
    OutputsMissing(Reason),
    /// The loss of a rented machine may have caused the known ending.
    RentalLost(Reason),
    /// The end of a rented machine's lease may have caused the known ending.
    LeaseExpired(Reason),
    /// The restart of a rented machine caused the known ending.
    RentalRestarted(Reason),
}

impl EndCause {
    /// Returns the ending that this cause alone gives, as it does to a job that is queued.
    pub fn into_ending(self) -> Option<Ending> {
        conclude(Conclusion::default(), self).ending
    }
}

/// What the causes that an attempt has had so far add up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Conclusion {
    pub ending: Option<Ending>,
    pub cancelled: Option<Signal>,
    pub retry: Retry,
    pub claims: Claims,
}

/// Returns the conclusion after one more cause. No other code chooses between an attempt's endings.
pub(crate) fn conclude(before: Conclusion, cause: EndCause) -> Conclusion {
    let Conclusion { ending: known, mut cancelled, mut retry, mut claims } = before;
    let ending = match cause {
        EndCause::Observed(ending) => Some(earliest(known, ending, claims)),
        EndCause::Fatal(ending) => {
            retry = Retry::RuledOut;
            // An interruption would not have ended the job, so it gives way.
            let known = known.filter(|known| !known.is_interruption());
            Some(earliest(known, ending, claims))
        }
        EndCause::Cancelled { signal, at, reason } => {
            if cancelled != Some(Signal::Kill) {
                cancelled = Some(signal);
            }
            Some(match known {
                Some(known) if known.is_interruption() => {
                    Ending::new(Outcome::Cancelled, known.at, reason)
                }
                _ => earliest(known, Ending::new(Outcome::Cancelled, at, reason), claims),
            })
        }
        EndCause::Preempted { at } => {
            claims = Claims::Preempted;
            // An attempt that is ending anyway gives up its claims, and keeps its own ending.
            known.or(Some(Ending::new(Outcome::Interrupted, at, Reason::Preempted)))
        }
        EndCause::OutputsMissing(reason) => match known {
            Some(known) if known.is_success() => Some(Ending::failure(known.at, reason)),
            _ => known,
        },
        EndCause::RentalLost(reason) | EndCause::LeaseExpired(reason) if cancelled.is_some() => {
            let reason = Reason::CancelledAndLost { cause: Box::new(reason) };
            known.map(|known| Ending::new(Outcome::Cancelled, known.at, reason))
        }
        EndCause::RentalLost(reason) if retry == Retry::RuledOut => {
            known.map(|known| Ending::failure(known.at, reason))
        }
        EndCause::LeaseExpired(reason) => known.map(|known| Ending::failure(known.at, reason)),
        EndCause::RentalLost(reason) | EndCause::RentalRestarted(reason) => {
            known.map(|known| Ending::new(Outcome::Interrupted, known.at, reason))
        }
    };
    Conclusion { ending, cancelled, retry, claims }
}

/// Returns the earlier of two endings, in whatever order they were reported. That names the first
/// rank to fail, and keeps the success of a job that finished in time while the host was away.
fn earliest(known: Option<Ending>, new: Ending, claims: Claims) -> Ending {
    let Some(known) = known else { return new };
    // A lost machine explains its peers' crashes, whichever the host hears of first.
    let is_crash = new.exit_code.is_some_and(|code| code != 0);
    let is_explained = is_crash && known.is_interruption() && claims == Claims::Held;
    if new.at < known.at && !is_explained { new } else { known }
}

#[cfg(test)]
mod tests {
    use super::{Outcome::*, *};

    fn reason() -> Reason {
        Reason::Text("why".into())
    }

    fn success(at: u64) -> EndCause {
        EndCause::Observed(Ending::success(Timestamp(at)))
    }

    fn crash(at: u64) -> EndCause {
        let ending = Ending::failure(Timestamp(at), reason());
        EndCause::Observed(Ending { exit_code: Some(1), ..ending })
    }

    fn eviction(at: u64) -> EndCause {
        EndCause::Observed(Ending::new(Interrupted, Timestamp(at), reason()))
    }

    fn fatal(at: u64) -> EndCause {
        EndCause::Fatal(Ending::failure(Timestamp(at), reason()))
    }

    fn cancel(signal: Signal, at: u64) -> EndCause {
        EndCause::Cancelled { signal, at: Timestamp(at), reason: reason() }
    }

    fn conclusion(causes: &[EndCause]) -> Conclusion {
        causes.iter().cloned().fold(Conclusion::default(), conclude)
    }

    #[test]
    fn each_sequence_of_causes_has_its_outcome_and_time() {
        let term = |at| cancel(Signal::Term, at);
        let preemption = |at| EndCause::Preempted { at: Timestamp(at) };
        let lost = || EndCause::RentalLost(reason());
        let missing = || EndCause::OutputsMissing(reason());
        let table = [
            (vec![crash(5), success(3)], Some((Succeeded, 3))),
            (vec![crash(3), crash(5)], Some((Failed, 3))),
            (vec![eviction(5), crash(3)], Some((Interrupted, 5))),
            (vec![eviction(5), success(3)], Some((Succeeded, 3))),
            (vec![preemption(5), crash(3)], Some((Failed, 3))),
            (vec![crash(3), preemption(5)], Some((Failed, 3))),
            (vec![eviction(3), term(5)], Some((Cancelled, 3))),
            (vec![success(3), term(5)], Some((Succeeded, 3))),
            (vec![eviction(3), fatal(5)], Some((Failed, 5))),
            (vec![success(3), fatal(5)], Some((Succeeded, 3))),
            (vec![success(3), missing()], Some((Failed, 3))),
            (vec![eviction(3), missing()], Some((Interrupted, 3))),
            (vec![success(3), lost()], Some((Interrupted, 3))),
            (vec![success(3), term(5), lost()], Some((Cancelled, 3))),
            (vec![success(3), fatal(5), lost()], Some((Failed, 3))),
            (vec![success(3), EndCause::LeaseExpired(reason())], Some((Failed, 3))),
            (vec![crash(3), EndCause::RentalRestarted(reason())], Some((Interrupted, 3))),
            (vec![missing(), lost()], None),
        ];
        for (causes, expected) in table {
            let found = conclusion(&causes).ending.map(|ending| (ending.outcome, ending.at.0));
            assert_eq!(found, expected, "{causes:?}");
        }
    }

    #[test]
    fn a_kill_is_never_softened() {
        let causes = [cancel(Signal::Int, 1), cancel(Signal::Kill, 2), cancel(Signal::Term, 3)];
        assert_eq!(conclusion(&causes).cancelled, Some(Signal::Kill));
    }

    #[test]
    fn only_a_fatal_cause_rules_out_a_retry() {
        assert_eq!(conclusion(&[crash(1), eviction(2)]).retry, Retry::Allowed);
        assert_eq!(conclusion(&[crash(1), fatal(2)]).retry, Retry::RuledOut);
    }
}
