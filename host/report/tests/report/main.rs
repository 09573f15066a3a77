//! Tests the HTML report, the Gantt chart and the summary on hand-built records.

mod arithmetic;
mod fixture;
mod limits;

use schedhost_core::Timestamp;
use schedhost_report::{History, gantt, html, summary};

const NOW: Timestamp = Timestamp(100_000);

/// Returns the HTML page, the Gantt chart and the summary.
fn outputs(jobs: &[History]) -> [String; 3] {
    [html(jobs, NOW), gantt(jobs, NOW, 80), summary(jobs, NOW)]
}

/// Asserts that `text` has this line, however its columns are spaced.
#[track_caller]
fn assert_line(text: &str, line: &str) {
    let matches = |own: &str| own.split_whitespace().eq(line.split_whitespace());
    assert!(text.lines().any(matches), "no line {line:?} in\n{text}");
}
