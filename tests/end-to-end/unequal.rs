//! Tests local SGD on machines of unequal speed, and the outer optimizer's step.

use std::fs;

use schedhost_test_support::wait;
use serde_json::json;

use crate::{
    averaging::{counter_world, workers},
    world::{GATE, Running, World, require_numpy, require_torch},
};

#[test]
fn with_a_round_time_each_worker_takes_the_steps_that_it_can() {
    // Each worker gets a fake clock, on which a step takes rank + 1 seconds.
    let steps = "clock = [time.monotonic()]; time.monotonic = lambda: clock[0]; \
                 steps = [clock.__setitem__(0, clock[0] + rnd.rank + 1) for _ in rnd.steps()]; \
                 (out / f'steps-{rnd.rank}').write_text(f'{len(steps)} {rnd.progress}')";
    let world = counter_world(&require_numpy!(), 2, 1, steps);
    world.run(&["run", "--round-time", "10m"]).exits(0);
    assert_eq!([world.read("steps-0"), world.read("steps-1")], ["600 1.0", "300 1.0"]);
    world.run(&["run", "--round-time", "10m", "--local-steps", "400"]).exits(0);
    assert_eq!([world.read("steps-0"), world.read("steps-1")], ["400 1.0", "300 1.0"]);
}

#[test]
fn a_straggler_is_left_out_cut_short_and_back_in_the_next_round() {
    // In round 2, worker 2's steps would take an hour. In round 3 the others wait for it.
    let hook = "rnd.number == 2 and rnd.rank == 2 and [time.sleep(0.1) for _ in rnd.steps()]; \
                  rnd.number == 3 and wait_for((out / 'waiting-2').exists)";
    let world = counter_world(&require_numpy!(), 3, 3, hook);
    let flags = ["--quorum", "2", "--round-grace", "8s", "--local-steps", "36000"];
    let run = world.run(&[&["run", "--json"], &flags[..]].concat()).exits(0);
    let job = run.says(&["round 2 left out worker 2", "too slow"]).job();
    assert_eq!(workers(&job), json!([3, 2, 3]));
    let expected = 14.0 / 6.0 + 5.0 / 3.0 + 14.0 / 6.0;
    assert!((job["metrics"]["w"].as_f64().unwrap() - expected).abs() < 1e-9, "{job:#}");
}

#[test]
fn a_job_starts_with_its_least_workers_and_grows_when_there_is_room() {
    let hook = "rnd.number == 2 and wait_for((out / 'joined').exists)";
    let world = counter_world(&require_numpy!(), 2, 3, hook);
    world.add_local("cpus = 0.2");
    world.detach(&["--cpus", "0.1"], GATE);
    let run = world.start(&["run", "--json", "--min-nodes", "1"]);
    world.await_file("waiting-0");
    world.open_gate();
    wait::until("the second has joined", || world.job("2")["members"][1]["joined"] == true);
    fs::write(world.out("joined"), "").unwrap();
    assert_eq!(workers(&run.finish().exits(0).job()), json!([1, 1, 2]));
}

#[test]
fn the_outer_step_is_pytorchs_nesterov_even_across_a_killed_host() {
    let python = require_torch!();
    let world = World::new().with_programs(&python);
    world.write("outer.py", include_str!("scripts/outer.py"));
    let flags = ["--nodes", "2", "--cpus", "0.1", "--rounds", "5", "--outer", "nesterov"];
    let run = world.start(&[&["run"], &flags[..], &["--", "python", "outer.py", "@OUT@"]].concat());
    world.await_file("waiting");
    run.kill();
    world.open_gate();
    let job = world.run(&["wait", "--json"]).exits(0).job();
    let mut check = world.program(python.join("python"));
    Running::start(check.args(["outer.py", "check", job["model"].as_str().unwrap()]))
        .finish()
        .exits(0);
}

#[test]
fn keys_that_contradict_each_other_are_refused() {
    let world = World::new();
    for (flags, message) in [
        (&["--round-time", "1s"][..], "without `rounds`"),
        (&["--rounds", "2", "--quorum", "2"], "at most `nodes`"),
        (&["--rounds", "2", "--outer-lr", "1"], "nesterov"),
        (&["--rounds", "2", "--outer", "nesterov", "--outer-momentum", "1"], "below 1"),
    ] {
        world.sh(flags, "true").exits(2).says(&[message]);
    }
}
