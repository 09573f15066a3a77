//! Tests that WASI gives a plugin no access to the host.

use std::sync::LazyLock;

use schedhost_core::{Decision, Timestamp};
use schedhost_sandbox::{PlacementPlugin, Plugin};
use serde_json::json;

use crate::{fixture, table};

static SNOOP: LazyLock<Plugin> = LazyLock::new(|| fixture("snoop").unwrap());

/// Has the `snoop` plugin perform `task`, and returns its findings or the error that ended it.
fn run_snoop(task: &str) -> String {
    let mut policy = PlacementPlugin::start(&SNOOP, &table(json!({ "errand": task }))).unwrap();
    match policy.decide(Timestamp(0), &[]).as_deref() {
        Ok([Decision::Explain(_, findings)]) => findings.clone(),
        Ok(other) => panic!("{other:?}"),
        Err(error) => error.problem.to_string(),
    }
}

#[test]
fn there_are_no_variables_files_or_sockets() {
    assert_eq!(
        run_snoop("look"),
        "variables [], arguments [], folder None, files [], stdin Err(StreamError::Closed), \
         tcp Err(\"access-denied\"), udp Err(\"access-denied\")"
    );
}

#[test]
fn clocks_and_random_numbers_are_the_same_for_every_instance() {
    let first = run_snoop("roll");
    assert!(first.contains("seconds: 0") && !first.contains("[0, 0"), "{first}");
    assert_eq!(run_snoop("roll"), first);
}

#[test]
fn a_sleep_moves_the_clock_and_takes_no_time() {
    assert_eq!(run_snoop("sleep"), "slept for 7 days");
    assert_eq!(run_snoop("sleep_for_ever"), "timed out after 2s without an answer");
}

#[test]
fn a_plugin_cannot_exhaust_the_hosts_memory() {
    assert_eq!(run_snoop("leak_handles"), "crashed: it holds over 1000 WASI handles");
    assert_eq!(
        run_snoop("drain_entropy"),
        "crashed: it asked for 1099511627776 random bytes at once"
    );
}

#[test]
fn exiting_ends_only_the_plugin() {
    assert_eq!(run_snoop("exit"), "crashed: it exited");
}
