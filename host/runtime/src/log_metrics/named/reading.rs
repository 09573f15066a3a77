//! One occurrence of a metric in a log.

use super::{
    label::Label,
    number::{Ambiguity, Number},
};

pub(in crate::log_metrics) struct Reading {
    /// The metric's index among the job's metrics.
    pub metric: usize,
    pub(super) label: Label,
    /// Whether no part of the label is right before the name, as in `[val] epoch 3: loss=0.5`.
    pub(super) stands_alone: bool,
    pub(super) number: Result<Number, Ambiguity>,
}
