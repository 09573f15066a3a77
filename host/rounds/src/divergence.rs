//! Finds results whose change is too large to be the outcome of training.
//!
//! A change is measured as the largest difference of any one weight. Workers with different data
//! make very different changes, and one whose data is already fitted makes almost none. So a
//! result must be out of proportion both to the other results and to the weights themselves, and
//! the fewer workers made far smaller changes, the larger the required margin is.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Problem;

/// The margin that applies when most of the workers made far smaller changes.
const MAJORITY_MARGIN: Margin = Margin { times_others: 30.0, times_weights: 0.5 };
/// The margin that applies when half of the workers made far smaller changes, as with two workers.
const HALF_MARGIN: Margin = Margin { times_others: 100.0, times_weights: 10.0 };
/// The margin that applies when only some workers made far smaller changes, or no change at all.
const MINORITY_MARGIN: Margin = Margin { times_others: 100.0, times_weights: 1e3 };
/// The margin for buffers is wider, since a running variance grows with the square of the data's
/// scale.
const BUFFER_MARGIN: Margin = Margin { times_others: 3e4, times_weights: 3e4 };

/// A change of this many times the model's largest weight is divergence, even if all workers agree.
const CHANGE_LIMIT: f64 = 1e4;
/// The limit is higher in the first round, in which the weights find their scale.
const FIRST_ROUND_LIMIT: f64 = 1e9;
/// This limit applies to buffers, and to the first round of a model that starts near zero.
const LOOSE_LIMIT: f64 = 1e12;

/// Smaller weights are treated as having this size, since small weights do not show how far
/// training may move them.
const MIN_WEIGHT_SCALE: f64 = 1.0;
/// A model whose largest weight is below this has no scale yet.
const NEAR_ZERO: f64 = 0.1;

/// The factors by which an outlier's change exceeds both other workers' changes and the weights.
struct Margin {
    times_others: f64,
    times_weights: f64,
}

/// The information that is needed to tell whether a result has diverged.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DivergenceCheck {
    /// The number of training steps behind each result, or zero where they were not counted.
    pub steps: Vec<u64>,
    /// The tensors that are statistics rather than trained weights.
    pub buffers: BTreeSet<String>,
    pub is_first_round: bool,
    /// If the weights have been growing fast, this is the largest weight before the growth began.
    pub largest_before_growth: Option<f64>,
}

/// The largest magnitude among the trained weights that a round changed.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Growth {
    pub before: f64,
    pub after: f64,
}

impl Growth {
    fn max(self, other: Self) -> Self {
        Self { before: self.before.max(other.before), after: self.after.max(other.after) }
    }
}

/// The magnitudes and changes that a merge pass found in one float tensor.
#[derive(Debug, Clone, Default)]
pub(crate) struct Measurement {
    pub largest: Growth,
    /// The largest change of any element, for each result.
    pub changes: Vec<f64>,
}

impl Measurement {
    /// Includes the measurement of another part of the tensor.
    pub fn include(&mut self, part: &Self) {
        self.largest = self.largest.max(part.largest);
        self.changes.resize(part.changes.len(), 0.0);
        for (change, &other) in self.changes.iter_mut().zip(&part.changes) {
            *change = change.max(other);
        }
    }
}

pub(crate) type Measurements = BTreeMap<String, Measurement>;

/// How much training is behind a result.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub steps: u64,
    pub samples: f64,
}

impl Effort {
    /// Returns how many times larger this result's change is expected to be than that of `other`.
    /// The factor is at least one, since the first steps of a round often make most of its change.
    fn allowance_over(self, other: Self) -> f64 {
        let by_steps = match other.steps {
            0 => 1.0,
            steps => self.steps as f64 / steps as f64,
        };
        by_steps.max(self.samples / other.samples).max(1.0)
    }
}

impl DivergenceCheck {
    /// Returns the results that have diverged, by their index in `efforts`.
    pub(crate) fn find_diverged(
        &self,
        measurements: &Measurements,
        efforts: &[Effort],
    ) -> Vec<(usize, Problem)> {
        let weights = self.changed_tensors(measurements, false);
        let buffers = self.changed_tensors(measurements, true);
        let limit = if !self.is_first_round {
            CHANGE_LIMIT
        } else if weights.are_near_zero() {
            LOOSE_LIMIT
        } else {
            FIRST_ROUND_LIMIT
        };
        let largest_weight = self.largest_before_growth.unwrap_or(weights.growth().before);

        let problem_of = |index| {
            (weights.outlier(index, efforts))
                .or_else(|| {
                    buffers.outlier_by_margin(index, efforts, &BUFFER_MARGIN, |smaller| smaller.any)
                })
                .or_else(|| weights.over_limit(index, limit, largest_weight))
                .or_else(|| buffers.over_limit(index, LOOSE_LIMIT, buffers.growth().before))
        };
        (0..efforts.len()).filter_map(|index| Some((index, problem_of(index)?))).collect()
    }

    pub(crate) fn growth(&self, measurements: &Measurements) -> Growth {
        self.changed_tensors(measurements, false).growth()
    }

    /// Returns the buffers, or else the trained weights, that some result changed. A constant, such
    /// as a mask of -1e9, is left out because it says nothing about the scale of what is trained.
    fn changed_tensors<'a>(
        &self,
        measurements: &'a Measurements,
        are_buffers: bool,
    ) -> TensorGroup<'a> {
        let tensors = measurements.iter().filter(|(name, measurement)| {
            self.buffers.contains(*name) == are_buffers
                && measurement.changes.iter().any(|&change| change > 0.0)
        });
        TensorGroup(tensors.collect())
    }
}

/// Tensors that are judged together.
struct TensorGroup<'a>(Vec<(&'a String, &'a Measurement)>);

/// The share of the workers whose change was far smaller than that of the result being checked.
struct FarSmallerShare {
    most: bool,
    half: bool,
    any: bool,
}

impl TensorGroup<'_> {
    fn outlier(&self, index: usize, efforts: &[Effort]) -> Option<Problem> {
        // Near zero, workers whose optimum is near zero too hardly move, and so they are no
        // evidence against one that has further to go.
        let majority_margin = if self.are_near_zero() { &HALF_MARGIN } else { &MAJORITY_MARGIN };
        self.outlier_by_margin(index, efforts, majority_margin, |smaller| smaller.most)
            .or_else(|| {
                self.outlier_by_margin(index, efforts, &HALF_MARGIN, |smaller| smaller.half)
            })
            .or_else(|| {
                self.outlier_by_margin(index, efforts, &MINORITY_MARGIN, |smaller| smaller.any)
            })
    }

    /// Reports a result whose change exceeds `margin`, if `is_enough` accepts the share of workers
    /// that made far smaller changes.
    fn outlier_by_margin(
        &self,
        index: usize,
        efforts: &[Effort],
        margin: &Margin,
        is_enough: fn(FarSmallerShare) -> bool,
    ) -> Option<Problem> {
        // A bias that starts from zero is judged by the scale of the other tensors.
        let min_scale = self.median_weight().max(MIN_WEIGHT_SCALE);
        let (name, change) = self.largest_change(index, |tensor| {
            margin.times_weights * tensor.largest.before.max(min_scale)
        })?;

        let far_smaller = Vec::from_iter((0..efforts.len()).filter_map(|other| {
            let theirs = self.largest_change(other, |_| 0.0).map_or(0.0, |(_, change)| change);
            let allowance = efforts[index].allowance_over(efforts[other]);
            (change > theirs * allowance * margin.times_others).then_some(theirs)
        }));
        // A worker that changed nothing does not show how large a proper change is.
        let moved = far_smaller.iter().filter(|&&change| change > 0.0).count();
        let peers = efforts.len() - far_smaller.len();
        let smaller = FarSmallerShare {
            most: moved > peers,
            half: moved >= peers,
            any: !far_smaller.is_empty(),
        };
        let others = far_smaller.into_iter().fold(0.0, f64::max);
        is_enough(smaller).then(|| Problem::Outlier { name: name.clone(), change, others })
    }

    fn over_limit(&self, index: usize, limit: f64, largest: f64) -> Option<Problem> {
        let (name, change) =
            self.largest_change(index, |_| limit * largest.max(MIN_WEIGHT_SCALE))?;
        Some(Problem::Diverged { name: name.clone(), change, largest })
    }

    /// Returns a result's largest change, among those that are above their tensor's `floor`.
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
        self.0.iter().fold(Growth::default(), |all, (_, tensor)| all.max(tensor.largest))
    }
}
