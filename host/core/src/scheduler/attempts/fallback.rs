//! Falls back to an earlier checkpoint when an attempt fails on one that may be incomplete.
//!
//! The host keeps the copies, and the job's record names the saves to pass over. That record
//! changes in the same step that closes an attempt, so a crash cannot separate the two.

use std::time::Duration;

use crate::{Attempt, Exit, Job, Member, Outcome};

/// A program that fails this soon after its start may have failed to load its checkpoint.
const EARLY_FAILURE_WINDOW: Duration = Duration::from_secs(120);

/// What a job starts from after an attempt has failed on a save that was on trial.
pub(super) enum NextTry {
    SameSave,
    WithoutSave,
}

/// Decides, as the open attempt is closed, which saves the next attempt must skip. If a save may be
/// to blame, this returns what to try next, and that attempt uses up no retry.
pub(super) fn decide_rejected_saves(job: &mut Job) -> Option<NextTry> {
    let mut rejected = job.rejected_saves();
    let attempt = job.open_attempt()?;
    let mut next_try = None;
    let count_before = rejected.len();
    if has_crashed(attempt) {
        for (&index, save) in &attempt.saves_on_trial {
            let is_early = job.members.get(index).is_some_and(|it| ends_early(attempt, it));
            // A program with a large model may take longer to load its checkpoint, so a late
            // failure counts only if it happens twice.
            let is_decisive = is_early && !attempt.second_chances.contains(save);
            if is_decisive || has_crashed_on_before(job, save) {
                rejected.insert(save.clone());
            } else if is_early {
                next_try = Some(NextTry::SameSave);
            }
        }
    }
    if rejected.len() > count_before {
        next_try = Some(NextTry::WithoutSave);
    }
    // If the job fails just as fast without those saves, they were not the cause.
    let fails_anyway = has_crashed(attempt)
        && attempt.saved.is_none()
        && job.latest_members().all(|member| ends_early(attempt, member));
    if fails_anyway && next_try.is_none() {
        rejected.clear();
    }
    job.open_attempt_mut()?.rejected_saves = rejected;
    next_try
}

/// Returns whether the attempt ended with the program's own error, not a kill or a time limit.
fn has_crashed(attempt: &Attempt) -> bool {
    let Some(ending) = attempt.ending().filter(|_| attempt.launched.is_some()) else {
        return false;
    };
    let exit = Exit {
        code: ending.exit_code,
        at: ending.at,
        error_line: None,
        follows_memory_kill: false,
    };
    ending.outcome == Outcome::Failed && !exit.is_kill()
}

fn has_crashed_on_before(job: &Job, save: &str) -> bool {
    job.attempts.iter().rev().nth(1).is_some_and(|previous| {
        has_crashed(previous) && previous.saves_on_trial.values().any(|it| it == save)
    })
}

fn ends_early(attempt: &Attempt, member: &Member) -> bool {
    // A delegated member is launched when it is submitted, and its attempt when it really starts.
    let started = member.launched.and(member.launched.max(attempt.launched));
    started
        .zip(attempt.ending())
        .is_some_and(|(started, ending)| ending.at.since(started) < EARLY_FAILURE_WINDOW)
}
