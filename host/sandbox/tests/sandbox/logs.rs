//! Tests of how a plugin's output is logged and rate-limited.

use std::{fs, sync::Arc};

use schedhost_core::Timestamp;
use schedhost_sandbox::{PlacementPlugin, Plugin};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{fifo::Fleet, fixture, spec, table};

/// Calls a new instance once, and returns the lines that it logs at `info` and above.
fn capture_log(plugin: &Plugin, settings: Value) -> Vec<String> {
    let mut fleet = Fleet::default().with("lab", 1, &[]);
    fleet.submit([spec(1)]);
    let changes = fleet.scheduler.take_changes().unwrap();
    let file = NamedTempFile::new().unwrap();
    let format = tracing_subscriber::fmt().without_time().with_ansi(false).with_target(false);
    let subscriber = format.with_writer(Arc::new(file.reopen().unwrap())).finish();
    tracing::subscriber::with_default(subscriber, || {
        PlacementPlugin::start(plugin, &table(settings))
            .unwrap()
            .decide(Timestamp(0), &changes)
            .unwrap();
    });
    fs::read_to_string(file).unwrap().lines().map(|line| line.trim().to_owned()).collect()
}

#[test]
fn the_log_lines_of_a_call_are_limited_truncated_and_sanitized() {
    let lines = capture_log(&fixture("unruly").unwrap(), json!({ "vice": "chatter" }));
    let (notice, lines) = lines.split_last().unwrap();
    assert_eq!(notice, r#"WARN over 100 lines in a call; the rest are dropped plugin="unruly""#);
    assert_eq!(lines.len(), 100);
    assert!(lines[99].starts_with("WARN line 99  [2J!!!"), "{}", lines[99]);
    assert!(lines.iter().all(|line| line.len() < 2100));
}

#[test]
fn the_log_rate_limit_applies_across_calls_and_restarts() {
    let unruly = fixture("unruly").unwrap();
    let calls = (0..5).flat_map(|_| capture_log(&unruly, json!({ "vice": "chatter" })));
    let lines: Vec<_> = calls.collect();
    assert_eq!(lines.len(), 301);
    assert!(lines[300].contains("over 300 lines in a minute"), "{}", lines[300]);
}

#[test]
fn stdout_and_stderr_go_to_the_log_line_by_line() {
    let settings = json!({
        "errand": "print", "stdout": ["one ", "line\r\n\nno end"], "stderr": ["oh\n"], "times": 1,
    });
    assert_eq!(
        capture_log(&fixture("snoop").unwrap(), settings),
        [
            r#"INFO one line plugin="snoop""#,
            r#"WARN oh plugin="snoop""#,
            r#"INFO no end plugin="snoop""#
        ]
    );
}

#[test]
fn printing_has_the_same_limits() {
    let snoop = fixture("snoop").unwrap();
    let print = |text| json!({ "errand": "print", "stdout": [], "stderr": [text], "times": 500 });
    assert_eq!(capture_log(&snoop, print("again\n".to_owned())).len(), 101);
    let [line] = capture_log(&snoop, print("a".repeat(4000))).try_into().unwrap();
    assert!(line.len() < 2100);
}
