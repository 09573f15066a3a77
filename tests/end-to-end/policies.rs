//! Tests policies that misbehave under a running scheduler, and swapping them out.

use std::fs;

use schedhost_test_support::wait;

use crate::world::{GATE, Running, World, checkout};

/// Starts a scheduler and a job that runs until the gate opens. The string is the job's id.
fn busy_world() -> (World, Running, String) {
    let world = World::new();
    world.add_local("cpus = 4");
    for name in ["unruly.wasm", "future.wasm"] {
        let file = checkout().join("plugins/fixtures").join(name);
        fs::copy(file, world.project().join(name)).unwrap();
    }
    let scheduler = world.serve();
    let id = world.detach(&[], &format!("echo started >>@OUT@/starts; {GATE}"));
    world.await_file("starts");
    (world, scheduler, id)
}

fn swap_in(world: &World, vice: &str) {
    world.ok(&["plugin", "swap", "unruly.wasm", "--set", &format!("vice={vice}")]);
}

fn assert_undisturbed(world: &World, id: &str) {
    world.open_gate();
    assert_eq!(world.run(&["wait", id, "--json"]).exits(0).job()["attempts"], 1);
    assert_eq!(world.read("starts"), "started\n");
}

#[test]
fn a_policy_that_misbehaves_is_named_restarted_and_swapped_out_while_a_job_runs() {
    let (world, scheduler, running) = busy_world();
    for (vice, fault) in [
        ("spin", "unruly.wasm timed out after 5s without an answer"),
        ("panic", "unruly.wasm crashed: panicked at"),
        ("hoard", "unruly.wasm was stopped when it asked for more than 512 MiB"),
        ("ramble", "unruly.wasm was stopped when it passed the host more than 64 MiB"),
        ("invent_machine", "unruly.wasm was overruled"),
    ] {
        swap_in(&world, vice);
        let queued = world.detach(&[], "true");
        world.await_shown(&queued, fault);
        wait::until("it has been tried again", || scheduler.stderr().matches(fault).count() > 1);
        assert_eq!(world.job(&running)["state"], "running");

        let swap = world.run(&["plugin", "swap", "fifo"]).exits(0);
        swap.says(&["placement policy is now fifo, in place of unruly.wasm"]);
        world.ok(&["wait", &queued]);
    }
    assert_undisturbed(&world, &running);
}

#[test]
fn restarts_come_ever_more_slowly() {
    let (world, scheduler, _) = busy_world();
    swap_in(&world, "panic");
    world.detach(&[], "true");
    for pause in ["1s", "2s", "4s"] {
        scheduler.await_stderr(&format!("it is restarted in {pause}"));
    }
}

#[test]
fn commands_and_jobs_go_on_in_the_midst_of_a_call_that_loops() {
    let (world, scheduler, running) = busy_world();
    swap_in(&world, "spin");
    let queued = world.detach(&[], "true");
    // If the engine were blocked on the call, no command could be answered before the call failed.
    wait::until("a submission is answered within one call", || {
        let faults = || scheduler.stderr().matches("without an answer").count();
        let before = faults();
        let calls = scheduler.stderr().matches("spinning").count();
        calls > before && !world.jobs().is_empty() && faults() == before
    });
    assert_undisturbed(&world, &running);
    world.ok(&["kill", &queued]);
    assert_eq!(world.job(&queued)["state"], "cancelled");
}

#[test]
fn a_swap_that_cannot_work_leaves_the_policy_in_place() {
    let (world, _scheduler, running) = busy_world();
    world.write("notes.wasm", "not a plugin");
    let refusals: [(&[_], _); 5] = [
        (&["notes.wasm"], "not WebAssembly"),
        (&["future.wasm"], "0.2.0"),
        (&["unruly.wasm", "--set", "vice=sloth"], "sloth"),
        (&["torchrun"], "only a policy"),
        (&["fifi"], "fifo"),
    ];
    for (arguments, why) in refusals {
        world.run(&[&["plugin", "swap"], arguments].concat()).exits(2).says(&[why]);
    }
    world.sh(&[], "true").exits(0);

    let swap = world.run(&["plugin", "swap", "cheapest", "--set", "idle=5m"]).exits(0);
    swap.says(&["acquisition policy is now cheapest"]);
    world.run(&["plugin", "swap", "priority"]).exits(0).says(&["in place of policies/fifo.wasm"]);
    assert_undisturbed(&world, &running);
}

#[test]
fn a_swap_with_no_scheduler_says_so_and_makes_no_state() {
    let world = World::new();
    world.run(&["plugin", "swap", "fifo"]).exits(2).says(&["no scheduler is running"]);
    assert!(fs::read_dir(world.project()).unwrap().next().is_none());
}
