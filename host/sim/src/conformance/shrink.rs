//! Shrinks a case that breaks a rule to a small case that breaks the same rule.

use super::{Failure, report::Violation};

pub(super) trait Case: Clone + PartialEq {
    /// Returns cases that differ from this one in one respect, the largest simplification first.
    fn simpler(&self) -> Vec<Self>;

    /// Describes the case, with one fact per line.
    fn describe(&self) -> Vec<String>;
}

/// Simplifies the case step by step, for as long as `retry` finds the same rule broken.
pub(super) fn shrink<C: Case>(
    case: &C,
    mut violation: Violation,
    mut retry: impl FnMut(&C) -> Option<Violation>,
) -> Failure {
    let mut case = case.clone();
    while !violation.timed_out {
        let mut candidates = case.simpler().into_iter().filter(|candidate| *candidate != case);
        let still_broken = |candidate| {
            Some((retry(&candidate).filter(|it| it.rule == violation.rule)?, candidate))
        };
        let Some((smaller_violation, smaller_case)) = candidates.find_map(still_broken) else {
            break;
        };
        violation = smaller_violation;
        case = smaller_case;
    }
    Failure { what: violation.what, case: case.describe() }
}

/// Returns a copy of `case` with `change` applied.
pub(super) fn modified<C: Clone>(case: &C, change: impl FnOnce(&mut C)) -> C {
    let mut copy = case.clone();
    change(&mut copy);
    copy
}
