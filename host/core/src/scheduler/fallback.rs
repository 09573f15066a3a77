//! Going back to an earlier checkpoint when an attempt fails on one that is in doubt.
//!
//! The host keeps the copies, and the job's record names the saves to pass over. That record
//! changes in the same step that closes an attempt, so a crash cannot separate the two.

use std::time::Duration;

use super::Scheduler;
use crate::{Attempt, Exit, Job, Member, MemberId, Stage, State};

/// A program that fails this soon after its start may have failed to load its checkpoint.
const AT_ONCE: Duration = Duration::from_secs(120);

impl Scheduler {
    pub(super) fn restored_in_doubt(&mut self, id: MemberId, save: String) {
        if self.member(id).is_some_and(|member| member.stage == Stage::Preparing)
            && let Some(attempt) = self.edit(id.job).and_then(|entry| entry.job.open_attempt_mut())
        {
            attempt.saves_on_trial.insert(id.index, save);
        }
    }
}

impl Attempt {
    /// Ends the trial of the save that a member started from, for all who started from it.
    pub(super) fn accept_save_of(&mut self, member: MemberId) {
        if let Some(save) = self.saves_on_trial.remove(&member.index) {
            self.saves_on_trial.retain(|_, other| *other != save);
        }
    }

    /// Whether it ended with an error of the program's own, and not by a kill or a time limit.
    fn has_crashed(&self) -> bool {
        let Some(ending) = self.ending.as_ref().filter(|_| self.launched.is_some()) else {
            return false;
        };
        let exit = Exit { code: ending.exit_code, at: ending.at, last_words: None };
        ending.state == State::Failed && !ending.interrupted && !exit.is_kill()
    }
}

impl Job {
    /// Decides, as the open attempt is closed, which saves the next one must pass over. It says
    /// whether it has rejected a save, which earns the job an attempt that uses no retry.
    pub(super) fn settle_trials(&mut self) -> bool {
        let mut rejected = self.rejected_saves();
        let Some(attempt) = self.open_attempt() else { return false };
        let count_before = rejected.len();
        if attempt.has_crashed() {
            for (&index, save) in &attempt.saves_on_trial {
                let is_at_once =
                    self.members.get(index).is_some_and(|it| ends_at_once(attempt, it));
                // A large model may take longer to reach its checkpoint, but then fails again.
                if is_at_once || self.has_crashed_on_before(save) {
                    rejected.insert(save.clone());
                }
            }
        }
        let has_rejected = rejected.len() > count_before;
        // If the job fails just as fast without those saves, they were not the cause.
        let fails_anyway = attempt.has_crashed()
            && attempt.saved.is_none()
            && self.latest_members().all(|member| ends_at_once(attempt, member));
        if fails_anyway && !has_rejected {
            rejected.clear();
        }
        if let Some(attempt) = self.open_attempt_mut() {
            attempt.rejected_saves = rejected;
        }
        has_rejected
    }

    fn has_crashed_on_before(&self, save: &str) -> bool {
        self.attempts.iter().rev().nth(1).is_some_and(|previous| {
            previous.has_crashed() && previous.saves_on_trial.values().any(|it| it == save)
        })
    }
}

fn ends_at_once(attempt: &Attempt, member: &Member) -> bool {
    // A delegated member is launched when it is submitted, and its attempt when it really starts.
    let started = member.launched.and(member.launched.max(attempt.launched));
    started
        .zip(attempt.ending.as_ref())
        .is_some_and(|(started, ending)| ending.at.since(started) < AT_ONCE)
}
