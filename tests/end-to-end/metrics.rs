//! Tests the metrics that are read from a job's log.

use serde_json::json;

use crate::world::{GATE, World, assert_contains, each};

#[test]
fn metrics_show_while_the_job_runs_and_as_curves_even_if_the_host_was_away() {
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
    run.exits(0).says(&["no value for loss:", "that exact name"]);
}

#[test]
fn a_format_that_does_not_exist_is_refused() {
    World::new()
        .sh(&["--metric", "accuracy:PERCENT"], "true")
        .exits(2)
        .says(&["RAW or PERCENTAGE"]);
}

#[test]
fn a_value_is_right_or_absent_with_the_ambiguity_named() {
    let world = World::new();
    world.write(
        "log.txt",
        "accuracy: 9350 / 10000\ntokens=1.2M seen=1_200_000\nerror: 0,532\n\
         train loss 1.90, val loss 2.40\ntrain f1 0.9, val f1 0.8\n",
    );
    let metrics = ["accuracy:PERCENTAGE", "tokens", "seen", "error", "loss", "val f1"];
    let mut flags = metrics.map(|metric| ["--metric", metric]).concat();
    flags.push("--json");
    let run = world.sh(&flags, "cat log.txt").exits(0);
    let run = run.says(&["loss is ambiguous: the log has `train loss` and `val loss`"]);
    assert!(!run.stderr.contains("no value for"), "{}", run.stderr);
    let expected =
        json!({ "accuracy": 0.935, "tokens": 1.2e6, "seen": 1.2e6, "error": 0.532, "val f1": 0.8 });
    assert_eq!(run.job()["metrics"], expected);
}

#[test]
fn a_value_at_the_end_of_a_very_long_line_is_read() {
    let line = r#"echo f1=0.1; echo "{'labels': [$(seq -s ', ' 20000)], 'f1': 0.75}""#;
    let job = World::new().sh(&["--metric", "f1", "--json"], line).exits(0).job();
    assert_eq!(job["metrics"], json!({ "f1": 0.75 }));
}
