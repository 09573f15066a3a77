//! Keeps the last good model while the weights grow in a way that may be divergence.
//!
//! When all workers diverge together and gradually, no single round is plainly bad. So while the
//! weights grow fast, each round has a record of when that began, and a link to the model
//! from before it. Both are written before the round is committed, and removed with its model.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use schedhost_rounds::Growth;
use serde::{Deserialize, Serialize};

/// Weights that grow by more than this factor in one round are growing fast.
const FAST_GROWTH_FACTOR: f64 = 1.5;
/// Fast growth by this factor in total is treated as divergence.
const DIVERGENCE_FACTOR: f64 = 10.0;
/// Divergence may pause, so it counts as over only after more than this many calm rounds.
const MAX_CALM_ROUNDS: u32 = 3;
/// Growth by this factor deserves a warning even in the first round.
const LEAP_FACTOR: f64 = 1e4;

pub(super) fn is_leap(growth: Growth) -> bool {
    growth.after > LEAP_FACTOR * growth.before.max(1.0)
}

/// A run of rounds in which the weights grew fast.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Streak {
    /// The last round before the streak.
    pub good_round: u32,
    /// The largest weight after that round.
    pub largest_before: f64,
    pub largest_now: f64,
    last_fast_round: u32,
}

impl Streak {
    pub fn is_diverging(self) -> bool {
        self.largest_now > DIVERGENCE_FACTOR * self.largest_before.max(1.0)
    }
}

/// The files of one round's streak.
pub(super) struct StreakFiles {
    record: PathBuf,
    pub good_weights: PathBuf,
}

impl StreakFiles {
    pub fn new(folder: &Path, round: u32) -> Self {
        Self {
            record: folder.join(format!("growth-{round}.json")),
            good_weights: folder.join(format!("good-{round}.safetensors")),
        }
    }

    /// Returns the streak that the round is part of, if any.
    pub fn read(&self) -> Option<Streak> {
        serde_json::from_slice(&fs::read(&self.record).ok()?).ok()
    }

    /// Records whether `round` begins or continues a streak. `last` and `last_weights` are those
    /// of the round before.
    pub fn write(
        &self,
        round: u32,
        growth: Growth,
        last: &Self,
        last_weights: &Path,
    ) -> Result<Option<Streak>> {
        // A round that is averaged again after a crash may have left its files.
        self.remove();
        // The first round does not count, because the weights are still finding their scale.
        let is_fast = round > 1 && growth.after > FAST_GROWTH_FACTOR * growth.before.max(1.0);
        let largest_now = growth.after;
        let (streak, good_weights) = match last.read() {
            Some(streak) if is_fast => {
                (Streak { largest_now, last_fast_round: round, ..streak }, &*last.good_weights)
            }
            Some(streak)
                if streak.is_diverging() && round <= streak.last_fast_round + MAX_CALM_ROUNDS =>
            {
                (Streak { largest_now, ..streak }, &*last.good_weights)
            }
            None if is_fast => {
                let streak = Streak {
                    good_round: round - 1,
                    largest_before: growth.before,
                    largest_now,
                    last_fast_round: round,
                };
                (streak, last_weights)
            }
            _ => return Ok(None),
        };
        self.store(streak, good_weights).context("keeping the last good model failed")?;
        Ok(Some(streak))
    }

    pub fn remove(&self) {
        fs::remove_file(&self.record).ok();
        fs::remove_file(&self.good_weights).ok();
    }

    fn store(&self, streak: Streak, good_weights: &Path) -> Result<()> {
        if fs::hard_link(good_weights, &self.good_weights).is_err() {
            fs::copy(good_weights, &self.good_weights)?;
            fs::File::open(&self.good_weights)?.sync_all()?;
        }
        let mut record = fs::File::create(&self.record)?;
        record.write_all(&serde_json::to_vec(&streak)?)?;
        record.sync_all()?;
        if let Some(folder) = self.record.parent() {
            fs::File::open(folder)?.sync_all()?;
        }
        Ok(())
    }
}
