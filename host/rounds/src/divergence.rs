//! Finds results whose change is too large to be the outcome of training.
//!
//! A change is measured as the largest difference of any one weight. Workers with different data
//! make very different changes, and one whose data is already fitted makes almost none. So a
//! result must be out of proportion both to the other results and to the weights themselves, and
//! the fewer workers speak against it, the further out it must be.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Problem;
use crate::tensor::Wide;

/// How far out a change must be when most of the workers made far smaller ones.
const AGAINST_MOST: Margin = Margin { times_others: 30.0, times_weights: 0.5 };
/// The same when half of them did, as with two workers.
const AGAINST_HALF: Margin = Margin { times_others: 100.0, times_weights: 10.0 };
/// The same when only some did, or when the others made no change at all.
const AGAINST_ANY: Margin = Margin { times_others: 100.0, times_weights: 1e3 };
/// The same for buffers, since a running variance goes with the square of the data's scale.
const FOR_BUFFERS: Margin = Margin { times_others: 3e4, times_weights: 3e4 };

/// A change of so many times the model's largest weight is divergence, even if all workers agree.
const LIMIT: f64 = 1e4;
/// The same for the first round, in which the weights find their scale.
const FIRST_LIMIT: f64 = 1e9;
/// The same for buffers, and for the first round of a model that starts near zero.
const LOOSE_LIMIT: f64 = 1e12;

/// Smaller weights count as this, since small weights do not show how far training may move them.
const LEAST_WEIGHT: f64 = 1.0;
/// A model whose largest weight is below this has no scale yet.
const NEAR_ZERO: f64 = 0.1;

struct Margin {
    times_others: f64,
    times_weights: f64,
}

/// What is needed to tell a result that has diverged from one that has not.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DivergenceCheck {
    /// The steps behind each result, or zero where they were not counted.
    pub steps: Vec<u64>,
    /// The tensors that are statistics rather than trained weights.
    pub buffers: BTreeSet<String>,
    pub is_first_round: bool,
    /// If the weights have been growing fast, the largest one before that began.
    pub largest_before_growth: Option<f64>,
}

/// The largest magnitude among the trained weights that a round changed.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Growth {
    pub before: f64,
    pub after: f64,
}

/// What one pass over the results found in one float tensor.
#[derive(Debug, Clone, Default)]
pub(crate) struct Measurement {
    pub largest: Growth,
    /// The largest change of any element, for each result.
    pub changes: Vec<f64>,
}

pub(crate) type Measurements = BTreeMap<String, Measurement>;

/// How much training is behind a result.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub steps: u64,
    pub samples: f64,
}

impl Effort {
    /// How many times larger a change is to be expected than from `other`. It is at least one,
    /// since the first steps of a round often make most of its change.
    fn allowance_over(self, other: Self) -> f64 {
        let by_steps = match other.steps {
            0 => 1.0,
            steps => self.steps as f64 / steps as f64,
        };
        by_steps.max(self.samples / other.samples).max(1.0)
    }
}

impl DivergenceCheck {
    /// The results that have diverged, by their index in `efforts`.
    pub(crate) fn judge(
        &self,
        measurements: &Measurements,
        efforts: &[Effort],
    ) -> Vec<(usize, Problem)> {
        let weights = self.changed(measurements, false);
        let buffers = self.changed(measurements, true);
        let limit = match self.is_first_round {
            true if weights.are_near_zero() => LOOSE_LIMIT,
            true => FIRST_LIMIT,
            false => LIMIT,
        };
        let largest_weight = self.largest_before_growth.unwrap_or(weights.growth().before);

        let problem_of = |index| {
            (weights.outlier(index, efforts))
                .or_else(|| buffers.stands_out(index, efforts, &FOR_BUFFERS, |smaller| smaller.any))
                .or_else(|| weights.over_limit(index, limit, largest_weight))
                .or_else(|| buffers.over_limit(index, LOOSE_LIMIT, buffers.growth().before))
        };
        (0..efforts.len()).filter_map(|index| Some((index, problem_of(index)?))).collect()
    }

    pub(crate) fn growth(&self, measurements: &Measurements) -> Growth {
        self.changed(measurements, false).growth()
    }

    /// A constant, such as a mask of -1e9, says nothing about the scale of what is trained.
    fn changed<'a>(&self, measurements: &'a Measurements, are_buffers: bool) -> Tensors<'a> {
        let tensors = measurements.iter().filter(|(name, measurement)| {
            self.buffers.contains(*name) == are_buffers
                && measurement.changes.iter().any(|&change| change > 0.0)
        });
        Tensors(tensors.collect())
    }
}

/// Tensors that are judged together.
struct Tensors<'a>(Vec<(&'a String, &'a Measurement)>);

/// Which share of the workers made a far smaller change than some result's.
struct Smaller {
    most: bool,
    half: bool,
    any: bool,
}

impl Tensors<'_> {
    fn outlier(&self, index: usize, efforts: &[Effort]) -> Option<Problem> {
        // Near zero, workers whose optimum is near zero too hardly move, and so they are no
        // evidence against one that has further to go.
        let against_most = if self.are_near_zero() { &AGAINST_HALF } else { &AGAINST_MOST };
        self.stands_out(index, efforts, against_most, |smaller| smaller.most)
            .or_else(|| self.stands_out(index, efforts, &AGAINST_HALF, |smaller| smaller.half))
            .or_else(|| self.stands_out(index, efforts, &AGAINST_ANY, |smaller| smaller.any))
    }

    fn stands_out(
        &self,
        index: usize,
        efforts: &[Effort],
        margin: &Margin,
        is_enough: fn(Smaller) -> bool,
    ) -> Option<Problem> {
        // A bias that starts from zero is judged by the scale of the other tensors.
        let least_weight = self.median_weight().max(LEAST_WEIGHT);
        let (name, change) = self.largest_change(index, |tensor| {
            margin.times_weights * tensor.largest.before.max(least_weight)
        })?;

        let far_smaller = Vec::from_iter((0..efforts.len()).filter_map(|other| {
            let theirs = self.largest_change(other, |_| 0.0).map_or(0.0, |(_, change)| change);
            let allowance = efforts[index].allowance_over(efforts[other]);
            (change > theirs * allowance * margin.times_others).then_some(theirs)
        }));
        // A worker that changed nothing does not show how large a proper change is.
        let moved = far_smaller.iter().filter(|&&change| change > 0.0).count();
        let peers = efforts.len() - far_smaller.len();
        let smaller =
            Smaller { most: moved > peers, half: moved >= peers, any: !far_smaller.is_empty() };
        let others = far_smaller.into_iter().fold(0.0, f64::max);
        is_enough(smaller).then(|| Problem::Outlier { name: name.clone(), change, others })
    }

    fn over_limit(&self, index: usize, limit: f64, largest: f64) -> Option<Problem> {
        let (name, change) = self.largest_change(index, |_| limit * largest.max(LEAST_WEIGHT))?;
        Some(Problem::Diverged { name: name.clone(), change, largest })
    }

    /// A result's largest change, among those that are above their tensor's `floor`.
    fn largest_change(
        &self,
        index: usize,
        floor: impl Fn(&Measurement) -> f64,
    ) -> Option<(&String, f64)> {
        let above = self.0.iter().filter(|(_, tensor)| tensor.changes[index] > floor(tensor));
        above
            .map(|(name, tensor)| (*name, tensor.changes[index]))
            .max_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn are_near_zero(&self) -> bool {
        self.growth().before < NEAR_ZERO
    }

    fn median_weight(&self) -> f64 {
        let mut largest = Vec::from_iter(self.0.iter().map(|(_, tensor)| tensor.largest.before));
        largest.sort_by(f64::total_cmp);
        largest.get(largest.len() / 2).copied().unwrap_or(0.0)
    }

    fn growth(&self) -> Growth {
        self.0.iter().fold(Growth::default(), |all, (_, tensor)| Growth {
            before: all.before.max(tensor.largest.before),
            after: all.after.max(tensor.largest.after),
        })
    }
}

/// The largest finite magnitude.
pub(crate) fn largest<W: Wide>(values: &[W]) -> f64 {
    W::largest_difference(values, &vec![W::zero(); values.len()])
}
