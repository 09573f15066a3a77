//! Tests workers that consist of several processes.

use std::path::Path;

use serde_json::{Value, json};

use crate::{
    averaging::workers,
    world::{Running, World, require_torch},
};

const LAUNCHER: &str = "launcher = { plugin = 'torchrun', settings = { nproc_per_node = 2 } }";

/// Runs two workers of two processes each, and checks that they all end with the saved model. If
/// the rounds are `exact`, it also checks each round's average.
fn train(python: &Path, keys: &str, command: &[&str], is_exact: bool) -> Value {
    let world = World::new().with_programs(python);
    world.write("worker.py", include_str!("../scripts/group_worker.py"));
    world.write("check.py", include_str!("../scripts/check_groups.py"));
    world.configure(&format!(
        "[jobs.train]\ncommand = {command:?}\nnodes = 2\ncpus = 0.1\nrounds = 3\n{keys}"
    ));
    let job = world.run(&["run", "--json"]).exits(0).job();
    let mut check = world.program(python.join("python"));
    check.arg("check.py").arg(world.out("")).arg(job["model"].as_str().unwrap());
    Running::start(check.args(is_exact.then_some("exact"))).finish().exits(0);
    assert_eq!(job["members"].as_array().unwrap().len(), 2, "a worker was replaced");
    job
}

#[test]
fn processes_that_the_script_does_not_join_are_averaged_too() {
    let command = "python -m torch.distributed.run --nproc_per_node 2 worker.py @OUT@ none";
    let command = Vec::from_iter(command.split(' '));
    let job = train(&require_torch!(), "local_steps = 4", &command, true);
    assert_eq!(workers(&job), json!([2, 2, 2]));
    assert_eq!(job["rounds"][0]["samples"], 10);
    assert!((job["rounds"][0]["metrics"]["process"].as_f64().unwrap() - 2.0).abs() < 1e-9);
    assert_eq!(job["metrics"]["local_rank"], 0.0);
}

#[test]
fn the_processes_of_a_ddp_worker_take_the_same_steps_in_a_timed_round() {
    let keys = format!("round_time = '300ms'\n{LAUNCHER}");
    train(&require_torch!(), &keys, &["python", "worker.py", "@OUT@", "ddp"], true);
}

#[test]
fn the_shards_of_an_fsdp_worker_are_averaged_and_can_stop_early() {
    let keys = format!("local_steps = 4\n{LAUNCHER}");
    let command = ["python", "worker.py", "@OUT@", "fsdp", "has_stopped = rnd.number == 2"];
    assert_eq!(workers(&train(&require_torch!(), &keys, &command, true)), json!([2, 2]));
}

#[test]
fn a_break_in_one_process_stops_its_whole_worker() {
    let keys = format!("local_steps = 4\n{LAUNCHER}");
    let hook = "has_stopped = rnd.number == 2 and name in ('0-0', '1-1')";
    let command = ["python", "worker.py", "@OUT@", "ddp", hook];
    assert_eq!(workers(&train(&require_torch!(), &keys, &command, true)), json!([2, 2]));
}

#[test]
fn a_process_that_exits_with_an_error_does_not_leave_the_others_waiting() {
    // DDP's other process then waits for this one, while without DDP it goes on to the round's end.
    for style in ["ddp", "none"] {
        let hook = "schedhost._group._EXIT_WAIT_SECONDS = 2; name == '0-1' and sys.exit(7)";
        let world = World::new().with_programs(&require_torch!());
        world.write("worker.py", include_str!("../scripts/group_worker.py"));
        let command = ["python", "worker.py", "@OUT@", style, hook];
        world.configure(&format!("[jobs.train]\ncommand = {command:?}\nrounds = 3\n{LAUNCHER}"));
        assert_eq!(workers(&world.run(&["run", "--json"]).exits(1).job()), json!([]));
    }
}

#[test]
fn an_fsdp_worker_compresses_and_overlaps() {
    let keys = format!("local_steps = 30\ncompress = 'sparse'\noverlap = true\n{LAUNCHER}");
    train(&require_torch!(), &keys, &["python", "worker.py", "@OUT@", "fsdp"], false);
}
