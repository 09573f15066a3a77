//! Metrics that are read from a job's log.

use serde_json::json;

use crate::world::{GATE, World, assert_contains, each};

#[test]
fn they_show_while_it_runs_and_as_curves_even_if_the_host_was_away() {
    let world = World::new();
    world.configure(&format!(
        r#"[jobs.train]
        metrics = ["accuracy:PERCENTAGE", "loss", "gap"]
        command = """echo 'loss=2.5 accuracy: 40% val_loss=7'; {GATE}
        echo 'loss=-1e-3 accuracy: 0.935 val_loss=8'; printf 'gap: 0' >&2; touch @OUT@/done""""#
    ));
    let run = world.start(&["run", "--quiet"]);
    world.await_shown("train", "accuracy 40.00%, loss 2.5000");
    run.kill();
    world.open_gate();
    world.await_file("done");

    let job = world.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(job["metrics"], json!({ "accuracy": 0.935, "gap": 0.0, "loss": -0.001 }));
    world.ok(&["report", "--output", "@OUT@/report.html"]);
    let curves = ["Metrics from the log", "value 1: 2.500", "value 2: -0.001000", "93.50%"];
    assert_contains(&world.read("report.html"), &curves);
}

#[test]
fn ps_ranks_a_sweep_and_puts_a_run_that_diverged_last() {
    let world = World::new();
    world.configure(
        r#"[jobs.sweep]
        command = "echo loss=0.001; echo loss={end}"
        matrix = { end = ["0.5", "nan", "-2", "1e-2"] }
        metrics = "loss""#,
    );
    world.ok(&["run"]);
    let order = |key| each(&world.run(&["ps", "sweep", "--sort", key, "--json"]).jobs(), "id");
    assert_eq!(order("loss"), json!([3, 4, 1, 2]));
    assert_eq!(order("-loss"), json!([1, 4, 3, 2]));
    assert_contains(world.ok(&["ps", "--sort", "loss"]).lines().nth(1).unwrap(), &["loss -2"]);
    world.run(&["ps", "--sort", "los"]).exits(2).says(&["did you mean `loss`?"]);
}

#[test]
fn a_metric_that_only_a_later_rank_prints_keeps_up() {
    let world = World::new();
    let line = format!(
        "echo loss=$SCHEDHOST_RANK; [ $SCHEDHOST_RANK = 0 ] || {{ echo f1=0.1; {GATE}; echo f1=0.9; }}"
    );
    let flags = ["--nodes", "2", "--cpus", "0", "--metric", "f1", "--metric", "loss"];
    let job = world.detach(&flags, &line);
    world.await_shown(&job, "f1 0.1000");
    world.open_gate();
    let job = world.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(job["metrics"], json!({ "f1": 0.9, "loss": 0.0 }));
}

#[test]
fn a_metric_that_the_log_never_gave_is_named() {
    let run = World::new().sh(&["--metric", "f1", "--metric", "loss"], "echo f1=0.5 Loss=1");
    run.exits(0).says(&["no value for loss:"]);
}

#[test]
fn a_format_that_does_not_exist_is_refused() {
    World::new()
        .sh(&["--metric", "accuracy:PERCENT"], "true")
        .exits(2)
        .says(&["RAW or PERCENTAGE"]);
}
