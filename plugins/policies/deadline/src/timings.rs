//! Measures how long one job takes to move, and how much work a revocation would undo.

use schedhost_sdk::{
    Timestamp,
    acquisition::{Job, MINUTE},
};

/// The time that a move is assumed to take, besides the upload, until one has been measured.
const DEFAULT_MOVE_TIME: u64 = 10 * MINUTE;
/// The time that is assumed between two checkpoints, until it has been measured.
const DEFAULT_CHECKPOINT_GAP: u64 = 10 * MINUTE;

#[derive(Debug, Default)]
pub struct Timings {
    /// When the move that is under way began.
    moving_since: Option<Timestamp>,
    slowest_move: Option<u64>,
    /// When the job's work was last known to be saved.
    last_saved_at: Option<Timestamp>,
    longest_gap: Option<u64>,
}

impl Timings {
    pub fn observe(&mut self, job: &Job) {
        let Some(since) = job.progress.running_since else {
            self.last_saved_at = None;
            return;
        };
        if let Some(began) = self.moving_since.filter(|&began| began <= since) {
            self.moving_since = None;
            self.slowest_move = self.slowest_move.max(Some(since - began));
        }
        let last_saved_at = job.progress.saved_at.unwrap_or(since);
        let previous = self.last_saved_at.replace(last_saved_at);
        if let Some(before) = previous.filter(|&before| before < last_saved_at) {
            self.longest_gap = self.longest_gap.max(Some(last_saved_at - before));
        }
    }

    pub fn begin_move(&mut self, now: Timestamp) {
        self.moving_since = Some(now);
    }

    /// Goes on timing a move that began with releasing machines.
    pub fn continue_move(&mut self, now: Timestamp) {
        self.moving_since.get_or_insert(now);
    }

    pub fn moving_since(&self) -> Option<Timestamp> {
        self.moving_since
    }

    /// Returns the time that a move takes: the longer of the stated and the measured time.
    pub fn changeover(&self, stated: Option<u64>, upload: u64) -> u64 {
        stated.max(self.slowest_move).unwrap_or(DEFAULT_MOVE_TIME.saturating_add(upload))
    }

    /// Returns the most work that one revocation is expected to undo.
    pub fn exposure(&self, job: &Job, stated: Option<u64>, left: u64) -> u64 {
        let gap = stated.or(self.longest_gap).unwrap_or(DEFAULT_CHECKPOINT_GAP);
        if job.saves_work() { gap.min(left) } else { left }
    }
}

/// Returns the work done since the last checkpoint.
pub fn unsaved(job: &Job, now: Timestamp) -> u64 {
    let since = job.progress.running_since;
    since.map_or(0, |since| now.saturating_sub(job.progress.saved_at.unwrap_or(0).max(since)))
}

/// Returns the work that is left if nothing is lost. This follows the estimate, or the job's own
/// progress reports once they show that it is slower.
pub fn work_left(job: &Job, now: Timestamp) -> Option<u64> {
    let running = job.progress.running_since.map_or(0, |since| now.saturating_sub(since));
    let done = (job.progress.kept + running) as f64;
    let fraction = job.progress.fraction.filter(|&fraction| fraction >= 0.1);
    let reported = fraction.map_or(0, |fraction| (done * (1.0 - fraction) / fraction) as u64);
    Some(job.work_left(now)?.max(reported))
}
