//! A plugin that imports WASI finds nothing behind it.

use std::sync::LazyLock;

use schedhost_core::{Decision, Timestamp};
use schedhost_sandbox::{PlacementPlugin, Plugin};
use serde_json::json;

use crate::{fixture, table};

static SNOOP: LazyLock<Plugin> = LazyLock::new(|| fixture("snoop").unwrap());

/// What the plugin found, or how it ended.
fn send_on(errand: &str) -> String {
    let mut policy = PlacementPlugin::start(&SNOOP, &table(json!({ "errand": errand }))).unwrap();
    match policy.decide(Timestamp(0), &[]).as_deref() {
        Ok([Decision::Explain(_, findings)]) => findings.clone(),
        Ok(other) => panic!("{other:?}"),
        Err(error) => error.problem.to_string(),
    }
}

#[test]
fn there_are_no_variables_files_or_sockets() {
    assert_eq!(
        send_on("look"),
        "variables [], arguments [], folder None, files [], stdin Err(StreamError::Closed), \
         tcp Err(\"access-denied\"), udp Err(\"access-denied\")"
    );
}

#[test]
fn time_and_chance_are_the_same_for_every_instance() {
    let first = send_on("roll");
    assert!(first.contains("seconds: 0") && !first.contains("[0, 0"), "{first}");
    assert_eq!(send_on("roll"), first);
}

#[test]
fn a_sleep_moves_the_clock_and_takes_no_time() {
    assert_eq!(send_on("sleep"), "slept for 7 days");
    assert_eq!(send_on("sleep_for_ever"), "was stopped after 2s without an answer");
}

#[test]
fn the_hosts_own_memory_cannot_be_eaten() {
    assert_eq!(send_on("leak_handles"), "crashed: it holds over 1000 WASI handles");
    assert_eq!(
        send_on("drain_entropy"),
        "crashed: it asked for 1099511627776 random bytes at once"
    );
}

#[test]
fn exiting_ends_the_plugin_alone() {
    assert_eq!(send_on("exit"), "crashed: it exited");
}
