//! What one job has shown of itself: how long it takes to move, and how much a loss would undo.

use schedhost_sdk::{
    Timestamp,
    acquisition::{Job, MINUTE},
};

/// What a move is taken to cost, beside the upload, until one has been measured.
const FIRST_GUESS: u64 = 10 * MINUTE;
/// The same for the time between two checkpoints.
const FIRST_GAP: u64 = 10 * MINUTE;

#[derive(Debug, Default)]
pub struct Pace {
    /// When the move that is under way began.
    moving_since: Option<Timestamp>,
    slowest_move: Option<u64>,
    /// When its work was last known to be safe.
    safe_at: Option<Timestamp>,
    longest_gap: Option<u64>,
}

impl Pace {
    pub fn observe(&mut self, job: &Job) {
        let Some(since) = job.progress.running_since else { return self.safe_at = None };
        if let Some(began) = self.moving_since.take_if(|began| *began <= since) {
            self.slowest_move = self.slowest_move.max(Some(since - began));
        }
        let safe_at = job.progress.saved_at.unwrap_or(since);
        if let Some(before) = self.safe_at.replace(safe_at).filter(|&before| before < safe_at) {
            self.longest_gap = self.longest_gap.max(Some(safe_at - before));
        }
    }

    /// Times a move from now, unless this only carries on one that began by giving machines back.
    pub fn begin_move(&mut self, now: Timestamp, carries_on: bool) {
        self.moving_since = self.moving_since.filter(|_| carries_on).or(Some(now));
    }

    pub fn moving_since(&self) -> Option<Timestamp> {
        self.moving_since
    }

    /// The longer of what was stated and what has been measured.
    pub fn changeover(&self, stated: Option<u64>, upload: u64) -> u64 {
        stated.max(self.slowest_move).unwrap_or(FIRST_GUESS.saturating_add(upload))
    }

    /// The most work that one revocation is expected to undo.
    pub fn exposure(&self, job: &Job, stated: Option<u64>, left: u64) -> u64 {
        let gap = stated.or(self.longest_gap).unwrap_or(FIRST_GAP);
        if job.saves_work() { gap.min(left) } else { left }
    }
}

/// The work done since the last checkpoint.
pub fn unsaved(job: &Job, now: Timestamp) -> u64 {
    let since = job.progress.running_since;
    since.map_or(0, |since| now.saturating_sub(job.progress.saved_at.unwrap_or(0).max(since)))
}

/// The work that is left if nothing is lost: by the estimate, or by the job's own reports once
/// they show it to be slower.
pub fn work_left(job: &Job, now: Timestamp) -> Option<u64> {
    let running = job.progress.running_since.map_or(0, |since| now.saturating_sub(since));
    let done = (job.progress.kept + running) as f64;
    let fraction = job.progress.fraction.filter(|&fraction| fraction >= 0.1);
    let reported = fraction.map_or(0, |fraction| (done * (1.0 - fraction) / fraction) as u64);
    Some(job.work_left(now)?.max(reported))
}
