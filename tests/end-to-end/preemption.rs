//! Tests the preemption of real processes.

use serde_json::json;

use crate::world::{GATE, World, assert_contains};

/// Starts job 1, which runs `script` on the only CPU, and waits until it has created `begun`.
fn start_low_priority_job(keys: &str, script: &str) -> World {
    let world = World::new();
    world.add_local("cpus = 1");
    world.write("train.sh", script);
    world.configure(&format!(
        "[placement]\nplugin = 'priority'\n[jobs.low]\ncommand = ['sh', 'train.sh']\n{keys}"
    ));
    world.ok(&["run", "--detach"]);
    world.await_file("begun");
    world
}

#[test]
fn a_preempted_job_saves_in_its_grace_uses_no_retry_and_resumes_from_its_checkpoint() {
    let script = format!(
        r#"if [ "$1" = --resume ]; then echo "resumed at $(cat ckpt/step)" >>@OUT@/order; exit; fi
        save() {{
            touch @OUT@/signalled; {GATE}
            mkdir -p ckpt; echo 42 >ckpt/step; echo saved >>@OUT@/order; exit 0
        }}
        trap save TERM; touch @OUT@/begun
        while :; do sleep 0.05; done"#
    );
    let world = start_low_priority_job(
        "checkpoint = 'ckpt/'\nresume_args = ['--resume']\ngrace = '5m'",
        &script,
    );
    let urgent = world.detach(&["--priority", "1"], "echo urgent >>@OUT@/order");
    world.await_file("signalled");
    world.await_shown(&urgent, "placed on");
    world.open_gate();

    let low = world.run(&["wait", "low", "--json"]).exits(0).job();
    assert_eq!((&low["state"], &low["attempts"]), (&json!("succeeded"), &json!(2)));
    assert_eq!(world.read("order"), "saved\nurgent\nresumed at 42\n");
    assert_contains(&world.ok(&["show", "low"]), &["queued again, since it was preempted"]);
    world.assert_nothing_left();
}

#[test]
fn a_job_that_ignores_the_signal_is_killed_after_its_grace_and_starts_afresh() {
    let script = "[ ! -e @OUT@/begun ] || exit 0
        trap '' TERM; touch @OUT@/begun; while :; do sleep 0.05; done";
    let world = start_low_priority_job("grace = '200ms'", script);
    world.sh(&["--priority", "1"], "true").exits(0);
    assert_eq!(world.run(&["wait", "low", "--json"]).exits(0).job()["attempts"], 2);
    world.assert_nothing_left();
}

#[test]
fn estimates_reach_the_policy() {
    let world = World::new();
    world.add_local("cpus = 1");
    world.configure(&format!(
        "[placement]\nplugin = 'srtf'\n[jobs.long]\nestimate = '2h'\n\
         command = 'touch @OUT@/begun; {GATE}'"
    ));
    world.ok(&["run", "--detach"]);
    world.await_file("begun");
    let longer = world.detach(&["--estimate", "3h"], "true");
    world.await_shown(&longer, "waits behind jobs that have less time left");
    world.sh(&["--estimate", "1m"], "touch @OUT@/gate").exits(0);
    assert_eq!(world.run(&["wait", "long", "--json"]).exits(0).job()["attempts"], 2);
    world.assert_nothing_left();
}
