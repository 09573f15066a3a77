//! Formats numbers, and sanitizes untrusted text, for display.

use std::time::Duration;

use schedhost_core::{Job, State, format_duration, is_control};

use crate::History;

/// The placeholder for a figure that does not exist.
pub const NONE: &str = "–";

/// Returns `text` as one line of at most `limit` characters, without terminal control codes.
pub fn line(text: &str, limit: usize) -> String {
    let text = console::strip_ansi_codes(text);
    let mut chars =
        (text.chars()).map(|c| if c.is_whitespace() { ' ' } else { c }).filter(|&c| !is_control(c));
    let mut line: String = chars.by_ref().take(limit).collect();
    if chars.next().is_some() {
        line.pop();
        line.push('…');
    }
    line
}

/// Sanitizes and shortens the name of a job, machine or metric.
pub fn name(text: &str) -> String {
    line(text, 80)
}

/// Sanitizes and shortens a reason, a note or a line of a log.
pub fn sentence(text: &str) -> String {
    line(text, 2000)
}

/// Returns the matrix keys and values that a job of a sweep was made from.
pub fn matrix(job: &Job) -> impl Iterator<Item = (&str, String)> {
    job.spec.matrix.iter().map(|(key, value)| {
        (key.as_str(), value.as_str().map_or_else(|| name(&value.to_string()), name))
    })
}

/// Counts the jobs in each state, and omits the states that have none.
pub fn count_by_state(jobs: &[History]) -> impl Iterator<Item = (State, usize)> {
    [State::Succeeded, State::Failed, State::Cancelled, State::Running, State::Queued]
        .into_iter()
        .map(|state| (state, jobs.iter().filter(|history| history.job.state() == state).count()))
        .filter(|&(_, count)| count > 0)
}

/// Formats a share as a percentage, without ever rounding a partial share to 0% or 100%.
pub fn percent(share: Option<f64>) -> String {
    match share {
        None => NONE.into(),
        Some(share) if share > 0.0 && share < 0.01 => "<1%".into(),
        Some(share) if share > 0.99 && share < 1.0 => ">99%".into(),
        Some(share) => format!("{:.0}%", share * 100.0),
    }
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().si().to_string()
}

/// Formats a number with four significant digits, or with all of its integer digits if it has more.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size @ 1e-3..1e7 => {
            let decimals = if size.fract() == 0.0 { 0.0 } else { 3.0 - size.log10().floor() };
            format!("{value:.*}", decimals as usize)
        }
        _ => format!("{value:.3e}"),
    }
}

pub fn metric(job: &Job, name: &str, value: f64) -> String {
    job.spec.format_of(name).as_percentage(value).unwrap_or_else(|| number(value))
}

/// Formats a duration like [`format_duration`], but a duration of zero has no unit.
pub fn short_duration(span: Duration) -> String {
    if span.is_zero() { "0".into() } else { format_duration(span) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_four_digits_at_any_size() {
        let values = [0.97512, -12.3456, 3.0, 123456.7, 1.23456e-9, 4e300, -0.0, f64::NAN];
        let texts = ["0.9751", "-12.35", "3", "123457", "1.235e-9", "4.000e300", "0", "NaN"];
        assert_eq!(values.map(number), texts);
    }

    #[test]
    fn a_partial_share_is_never_rounded_to_0_or_100_percent() {
        let shares = [0.0, 0.001, 0.5, 0.999, 1.0].map(|share| percent(Some(share)));
        assert_eq!(shares, ["0%", "<1%", "50%", ">99%", "100%"]);
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!([line("äöüß", 4), line("äöüßé", 4)], ["äöüß", "äöü…"]);
    }
}
