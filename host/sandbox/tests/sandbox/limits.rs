//! Tests of the limits that stop a misbehaving plugin.

use std::sync::LazyLock;

use schedhost_core::{Decision, JobSpec, PlacementError, Timestamp};
use schedhost_sandbox::{Error, Limits, PlacementPlugin, Plugin, Problem, builtin};
use serde_json::{Map, json};

use crate::{LIMITS, fifo::Fleet, fixture, sandbox, spec, table};

static UNRULY: LazyLock<Plugin> = LazyLock::new(|| fixture("unruly").unwrap());

/// Runs the `unruly` plugin on a fleet with one job, and returns the fleet and the plugin's result.
fn run_unruly(misbehaviour: &str) -> (Fleet, Result<Vec<Decision>, Error>) {
    let mut fleet = Fleet::default().with("lab", 1, &[]);
    fleet.submit([spec(1)]);
    let mut policy =
        PlacementPlugin::start(&UNRULY, &table(json!({ "vice": misbehaviour }))).unwrap();
    let answer = policy.decide(Timestamp(0), &fleet.scheduler.take_changes().unwrap());
    (fleet, answer)
}

#[test]
fn a_plugin_that_spins_is_stopped() {
    let message = run_unruly("spin").1.unwrap_err().to_string();
    assert_eq!(message, "plugin unruly timed out after 2s without an answer");
}

#[test]
fn a_plugin_that_exceeds_its_memory_limit_is_stopped() {
    let message = run_unruly("hoard").1.unwrap_err().to_string();
    assert!(message.ends_with("more than 200 MiB of memory"), "{message}");
}

#[test]
fn a_panic_keeps_its_message() {
    let message = run_unruly("panic").1.unwrap_err().to_string();
    assert!(message.contains("crashed") && message.contains("what to do with job 1"), "{message}");
    assert!(!message.contains('\n'), "{message}");
}

#[test]
fn an_invented_machine_is_refused() {
    let (mut fleet, answer) = run_unruly("invent_machine");
    let refusal = fleet.scheduler.decide(answer.unwrap().remove(0)).unwrap_err();
    assert!(matches!(refusal, PlacementError::DoesNotFit { machine, .. } if machine == "atlantis"));
}

#[test]
fn endless_recursion_overflows_only_the_plugins_stack() {
    let message = run_unruly("recurse").1.unwrap_err().to_string();
    assert_eq!(message, "plugin unruly crashed: wasm trap: call stack exhausted");
}

#[test]
fn an_answer_that_is_too_large_is_rejected() {
    let message = run_unruly("ramble").1.map(drop).unwrap_err().to_string();
    assert_eq!(
        message,
        "plugin unruly was stopped when it passed the host more than 64 MiB at once"
    );
}

#[test]
fn a_builtin_has_the_same_limits() {
    let sandbox = sandbox(Limits { memory_bytes: 2 << 20, ..LIMITS });
    let fifo = sandbox.load("fifo", builtin("fifo").unwrap()).unwrap();
    let mut fleet = Fleet::default().with("lab", 1, &[]);
    fleet.submit([JobSpec { name: "a".repeat(2 << 20), ..spec(1) }]);
    let changes = fleet.scheduler.take_changes().unwrap();
    let answer = PlacementPlugin::start(&fifo, &Map::new()).unwrap().decide(Timestamp(0), &changes);
    assert!(matches!(answer.unwrap_err().problem, Problem::OutOfMemory(_)));
}
