//! Falls back to an earlier checkpoint when an attempt fails on one that may be incomplete.
//!
//! The host keeps the copies, and the job's record names the saves to pass over. That record
//! changes in the same step that closes an attempt, so a crash cannot separate the two.

use std::{fmt, time::Duration};

use super::Scheduler;
use crate::{Attempt, Exit, Job, Member, MemberId, Stage, State, Trial};

/// A program that fails this soon after its start may have failed to load its checkpoint.
const EARLY_FAILURE_WINDOW: Duration = Duration::from_secs(120);

/// What a job starts from after an attempt has failed on a save that was on trial.
pub(super) enum NextTry {
    SameSave,
    WithoutSave,
}

impl fmt::Display for NextTry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::SameSave => "to try the same checkpoint once more",
            Self::WithoutSave => "without the checkpoint that is in doubt",
        })
    }
}

impl Scheduler {
    pub(super) fn restored_on_trial(&mut self, id: MemberId, trial: Trial) {
        if self.member(id).is_some_and(|member| member.stage == Stage::Preparing)
            && let Some(attempt) = self.edit(id.job).and_then(|entry| entry.job.open_attempt_mut())
        {
            if trial.has_second_chance {
                attempt.second_chances.insert(trial.save.clone());
            }
            attempt.saves_on_trial.insert(id.index, trial.save);
        }
    }
}

impl Attempt {
    /// Ends the trial of the save that `member` started from, for all members that started from it.
    pub(super) fn accept_save_of(&mut self, member: MemberId) {
        if let Some(save) = self.saves_on_trial.remove(&member.index) {
            self.saves_on_trial.retain(|_, other| *other != save);
        }
    }

    /// Returns whether the attempt ended with the program's own error, not a kill or a time limit.
    fn has_crashed(&self) -> bool {
        let Some(ending) = self.ending.as_ref().filter(|_| self.launched.is_some()) else {
            return false;
        };
        let exit = Exit { code: ending.exit_code, at: ending.at, error_line: None };
        ending.state == State::Failed && !ending.interrupted && !exit.is_kill()
    }
}

impl Job {
    /// Decides, as the open attempt is closed, which saves the next attempt must skip. If a save
    /// may be to blame, this returns what to try next, and that attempt uses up no retry.
    pub(super) fn decide_rejected_saves(&mut self) -> Option<NextTry> {
        let mut rejected = self.rejected_saves();
        let attempt = self.open_attempt()?;
        let mut next_try = None;
        let count_before = rejected.len();
        if attempt.has_crashed() {
            for (&index, save) in &attempt.saves_on_trial {
                let is_early = self.members.get(index).is_some_and(|it| ends_early(attempt, it));
                // A program with a large model may take longer to load its checkpoint, so a late
                // failure counts only if it happens twice.
                let is_decisive = is_early && !attempt.second_chances.contains(save);
                if is_decisive || self.has_crashed_on_before(save) {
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
        let fails_anyway = attempt.has_crashed()
            && attempt.saved.is_none()
            && self.latest_members().all(|member| ends_early(attempt, member));
        if fails_anyway && next_try.is_none() {
            rejected.clear();
        }
        if let Some(attempt) = self.open_attempt_mut() {
            attempt.rejected_saves = rejected;
        }
        next_try
    }

    fn has_crashed_on_before(&self, save: &str) -> bool {
        self.attempts.iter().rev().nth(1).is_some_and(|previous| {
            previous.has_crashed() && previous.saves_on_trial.values().any(|it| it == save)
        })
    }
}

fn ends_early(attempt: &Attempt, member: &Member) -> bool {
    // A delegated member is launched when it is submitted, and its attempt when it really starts.
    let started = member.launched.and(member.launched.max(attempt.launched));
    started
        .zip(attempt.ending.as_ref())
        .is_some_and(|(started, ending)| ending.at.since(started) < EARLY_FAILURE_WINDOW)
}
