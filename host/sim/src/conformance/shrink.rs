//! From a case that breaks a rule to a small one that does.

use super::{Failure, report::Breach};

pub(super) trait Case: Clone + PartialEq {
    /// Cases that differ from it in one respect, the boldest cut first.
    fn simpler(&self) -> Vec<Self>;

    /// A fact a line.
    fn describe(&self) -> Vec<String>;
}

/// Takes each cut after which `retry` still finds the same rule broken, until there is none.
pub(super) fn shrink<C: Case>(
    case: &C,
    mut breach: Breach,
    mut retry: impl FnMut(&C) -> Option<Breach>,
) -> Failure {
    let mut case = case.clone();
    while !breach.is_slow {
        let mut cuts = case.simpler().into_iter().filter(|cut| *cut != case);
        let still_broken = |cut| Some((retry(&cut).filter(|it| it.rule == breach.rule)?, cut));
        let Some(smaller) = cuts.find_map(still_broken) else { break };
        (breach, case) = smaller;
    }
    Failure { what: breach.what, case: case.describe() }
}

/// A copy with one change.
pub(super) fn with<C: Clone>(case: &C, change: impl FnOnce(&mut C)) -> C {
    let mut copy = case.clone();
    change(&mut copy);
    copy
}
