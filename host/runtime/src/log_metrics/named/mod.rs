//! Reads the metrics that a job names from the lines that training scripts print.
//!
//! The reader never guesses. A log that could mean two things yields an [`Ambiguity`] and no value.

mod candidates;
mod label;
mod number;
mod reading;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::{borrow::Cow, sync::LazyLock};

pub(super) use candidates::{Candidates, Series};
use label::{Label, Split};
pub(super) use number::Ambiguity;
use reading::Reading;
use regex::Regex;
use schedhost_core::LogMetric;
use table::Header;
use text::{excerpt, pattern};

/// Reads one log. It remembers a table's header and a wrapped line from one line to the next.
pub(super) struct Reader<'a> {
    metrics: &'a [LogMetric],
    header: Option<Header>,
    /// The name that ended the last line, whose value may be on this one.
    wrapped_name: Option<String>,
}

impl<'a> Reader<'a> {
    pub fn new(metrics: &'a [LogMetric]) -> Self {
        Self { metrics, header: None, wrapped_name: None }
    }

    pub fn read(&mut self, line: &str) -> Vec<Reading> {
        if self.metrics.is_empty() {
            return Vec::new();
        }
        let line = if line.contains('\x1b') {
            console::strip_ansi_codes(line)
        } else {
            Cow::Borrowed(line)
        };
        let line = match self.wrapped_name.take() {
            Some(name) if line.starts_with(' ') => format!("{name} {}", line.trim_start()).into(),
            _ => line,
        };
        if let Some(row) =
            self.header.as_ref().and_then(|header| header.read_row(&line, self.metrics))
        {
            return row;
        }

        let mut readings = self.shortened_names(&line);
        if !self.metrics.iter().any(|metric| line.contains(without_split(metric).1)) {
            return readings;
        }
        if let Some(header) = Header::parse(&line, self.metrics) {
            self.header = Some(header);
            return readings;
        }
        self.wrapped_name = self.name_at_end(&line);
        for part in split_after_progress_bars(&line) {
            for metric in 0..self.metrics.len() {
                readings.extend(self.read_metric(part, metric));
            }
        }
        readings
    }

    /// Returns a metric's name that ends the line. Rich wraps the metrics of Lightning's progress
    /// bar, even between a name and its value.
    fn name_at_end(&self, line: &str) -> Option<String> {
        let line = line.trim_end();
        let before_colon = line.strip_suffix(':')?;
        let word = line.rsplit(' ').next()?;
        let is_metric = self.metrics.iter().any(|metric| before_colon.ends_with(&metric.name));
        is_metric.then(|| word.to_owned())
    }

    /// Returns an ambiguous reading for each metric whose name Rich may have truncated, because a
    /// truncated name could belong to several metrics.
    fn shortened_names(&self, line: &str) -> Vec<Reading> {
        let mut readings = Vec::new();
        if !line.contains('…') {
            return readings;
        }
        let beginnings = line.split_whitespace().filter_map(|word| word.strip_suffix('…'));
        for beginning in beginnings.filter(|beginning| beginning.len() > 3) {
            for (metric, LogMetric { name, .. }) in self.metrics.iter().enumerate() {
                if name.starts_with(beginning) {
                    let ambiguity = format!(
                        "the log cuts its name to `{beginning}…`; set COLUMNS=200 in the job's `env`"
                    );
                    let label = Label::of_row("…");
                    readings.push(Reading {
                        metric,
                        label,
                        stands_alone: false,
                        number: Err(ambiguity),
                    });
                }
            }
        }
        readings
    }

    /// Returns the line's readings of one metric, with one reading for each label.
    fn read_metric(&self, line: &str, index: usize) -> Vec<Reading> {
        let metric = &self.metrics[index];
        let (wanted_split, name) = without_split(metric);
        let mut readings: Vec<Reading> = Vec::new();
        let mut last_end = 0;
        for (start, _) in line.match_indices(name) {
            let end = start + name.len();
            let is_end_of_word =
                line[..start].ends_with(|c: char| c.is_alphanumeric() || "_-/.".contains(c));
            if is_end_of_word {
                continue;
            }
            let Some(number) = number::after_name(&line[end..], line, metric) else { continue };
            let mut label = Label::around(&line[..start], name, &line[end..]);
            if self.belongs_to_another(metric, &line[..end], &label) {
                continue;
            }
            if wanted_split.is_some() {
                let split = label.split.take();
                if split != wanted_split {
                    continue;
                }
            }
            let stands_alone = label.qualifier.is_none() && !label::ends_with_split(&line[..start]);
            // Values that follow each other with no words between them are steps of one series.
            let is_next_step = !line[last_end..start].contains(char::is_alphabetic);
            last_end = end;
            match readings.iter_mut().find(|earlier| earlier.label == label) {
                None => readings.push(Reading { metric: index, label, stands_alone, number }),
                Some(earlier) if is_next_step || earlier.number == number => {
                    earlier.number = number
                }
                Some(earlier) => {
                    earlier.number = Err(format!(
                        "`{}` gives it more than one value; print each under its own name",
                        excerpt(line)
                    ));
                }
            }
        }
        readings
    }

    /// Returns whether a value belongs to another metric with a longer name. For example, if
    /// `val loss` is one of the job's metrics, its values are not those of `loss`.
    fn belongs_to_another(&self, metric: &LogMetric, through_name: &str, label: &Label) -> bool {
        self.metrics.iter().filter(|other| other.name.len() > metric.name.len()).any(|other| {
            let (split, name) = without_split(other);
            through_name.ends_with(&other.name)
                || (name == metric.name && split.is_some() && split == label.split)
        })
    }
}

/// Separates a name such as `val loss` into its split and the rest, so that it also matches
/// `[val] epoch 3: loss=0.5`.
fn without_split(metric: &LogMetric) -> (Option<Split>, &str) {
    let parts = metric.name.split_once(' ');
    match parts.and_then(|(word, rest)| Some((Split::parse(word)?, rest))) {
        Some((split, rest)) => (Some(split), rest.trim_start()),
        None => (None, &metric.name),
    }
}

/// Splits a line after each progress bar. tqdm ends its bar with no line break, so whatever is
/// printed next shares the bar's line.
fn split_after_progress_bars(line: &str) -> Vec<&str> {
    static BAR_END: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"\[[0-9:]+(?:<[0-9:?]+)?, [^\]]*\]"));
    let mut parts = Vec::new();
    let mut start = 0;
    for bar in BAR_END.find_iter(line) {
        parts.push(&line[start..bar.end()]);
        start = bar.end();
    }
    parts.push(&line[start..]);
    parts
}
