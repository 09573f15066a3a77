//! Helpers for the text of a log, which the parsers of labels, numbers and tables share.

use regex::Regex;
use schedhost_core::one_line;

/// Returns whether a name is that of a position in the run, such as `epoch` or `global_step`.
pub(super) fn is_counter(name: &str) -> bool {
    const COUNTERS: [&str; 8] =
        ["epoch", "step", "iter", "iteration", "batch", "round", "update", "episode"];
    let last_word = name.rsplit([' ', '_', '/', '-']).next().unwrap_or(name);
    let singular = last_word.trim_end_matches('s');
    COUNTERS.iter().any(|counter| singular.eq_ignore_ascii_case(counter))
}

pub(super) fn excerpt(text: &str) -> String {
    one_line(text.trim(), 100)
}

pub(super) fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}
