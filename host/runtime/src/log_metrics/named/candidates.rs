//! Tracks the series that a log prints under one metric's name, and chooses among them.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    label::{Label, Split},
    number::{Ambiguity, Number},
    reading::Reading,
};

/// The most series that are kept, which bounds the memory. More would be ambiguous anyway.
const MAX_SERIES: usize = 8;

/// Storage for the values of one series. Use `()` if only the latest value is needed.
pub(in crate::log_metrics) trait Series: Default {
    fn push(&mut self, value: f64);
}

impl Series for () {
    fn push(&mut self, _: f64) {}
}

#[derive(Clone, Default)]
pub(in crate::log_metrics) struct Candidates<S> {
    by_label: BTreeMap<Label, Candidate<S>>,
    /// Whether the name has stood alone, on a line that names no split.
    has_unlabelled: bool,
    /// A split other than training, if the name has stood alone on a line about that split.
    held_out_split: Option<Split>,
}

#[derive(Clone)]
struct Candidate<S> {
    latest: Result<f64, Ambiguity>,
    /// The first unit of time or size that a value had.
    unit: Option<String>,
    /// The first other unit, after which the values cannot be compared.
    second_unit: Option<String>,
    series: S,
}

impl<S: Series> Candidates<S> {
    pub fn record(&mut self, Reading { label, stands_alone, number, .. }: Reading) {
        match label.split.filter(|_| stands_alone) {
            // A line that names no split is usually about training too, so the two are one series.
            Some(Split::Train) => self.push(Label::default(), number.clone()),
            Some(split) => self.held_out_split = Some(split),
            None => self.has_unlabelled |= label == Label::default(),
        }
        self.push(label, number);
    }

    fn push(&mut self, label: Label, number: Result<Number, Ambiguity>) {
        if self.by_label.len() >= MAX_SERIES
            && label != Label::default()
            && !self.by_label.contains_key(&label)
        {
            return;
        }
        let candidate = self.by_label.entry(label).or_insert_with(|| Candidate {
            latest: Ok(f64::NAN),
            unit: None,
            second_unit: None,
            series: S::default(),
        });
        candidate.record(number);
    }

    /// Adds the series of another log, which takes precedence over this one.
    pub fn overlay(&mut self, other: Self) {
        self.has_unlabelled |= other.has_unlabelled;
        self.held_out_split = other.held_out_split.or(self.held_out_split);
        self.by_label.extend(other.by_label);
    }

    /// Returns the metric's value, or `None` if the log has not mentioned the metric.
    pub fn latest(&self, name: &str) -> Option<Result<f64, Ambiguity>> {
        let label = self.choose(name)?;
        Some(label.and_then(|label| self.by_label[&label].latest(name)))
    }

    pub fn into_series(mut self, name: &str) -> Option<S> {
        let label = self.choose(name)?.ok()?;
        let candidate = self.by_label.remove(&label)?;
        candidate.second_unit.is_none().then_some(candidate.series)
    }

    /// Chooses the series that is the metric. A name that stands alone is chosen, as `loss` is
    /// beside `val_loss`, unless it also stands alone on the lines of another split. Otherwise
    /// there must be only one series, or all of them must agree.
    fn choose(&self, name: &str) -> Option<Result<Label, Ambiguity>> {
        if self.has_unlabelled {
            let Some(split) = self.held_out_split else { return Some(Ok(Label::default())) };
            let split = split.word();
            return Some(Err(format!(
                "the log has it on lines about `{split}` and on others; list `{split} {name}` \
                 beside it in `metrics` or --metric"
            )));
        }
        let has_plainer = |label: &Label| {
            let plainer = Label { split: label.split, qualifier: None };
            label.split.is_some() && *label != plainer && self.by_label.contains_key(&plainer)
        };
        let is_contender = |label: &Label| *label != Label::default() && !has_plainer(label);
        let contenders =
            self.by_label.iter().filter(|(label, _)| is_contender(label)).collect_vec();
        let (first, _) = contenders.first()?;
        if contenders.iter().map(|(_, candidate)| &candidate.latest).all_equal() {
            return Some(Ok((*first).clone()));
        }
        let mut names = contenders.iter().map(|(label, _)| format!("`{}`", label.apply_to(name)));
        Some(Err(format!(
            "the log has {}; list the one that you mean in `metrics` or --metric",
            names.join(" and ")
        )))
    }
}

impl<S: Series> Candidate<S> {
    fn record(&mut self, number: Result<Number, Ambiguity>) {
        if let Ok(Number { value, unit }) = &number {
            if self.unit.is_none() {
                self.unit.clone_from(unit);
            } else if self.second_unit.is_none() && *unit != self.unit {
                self.second_unit.clone_from(unit);
            }
            self.series.push(*value);
        }
        self.latest = number.map(|number| number.value);
    }

    fn latest(&self, name: &str) -> Result<f64, Ambiguity> {
        match (&self.unit, &self.second_unit) {
            (Some(one), Some(other)) => {
                Err(format!("the log gives {name} in {one} and in {other}; print it in one unit"))
            }
            _ => self.latest.clone(),
        }
    }
}
