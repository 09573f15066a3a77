//! Tests `simulate` on traces small enough to work out by hand.

use serde_json::json;

use crate::world::{Outcome, World, assert_contains, each, files};

const TRACE: &str = "job_id,submission_time,duration,num_gpu\nlong,0,100,2\nshort,10,10,1\n";

fn simulate(world: &World, trace: &str, flags: &str) -> Outcome {
    world.write("trace.csv", trace);
    world.run(&["simulate", "trace.csv"].into_iter().chain(flags.split(' ')).collect::<Vec<_>>())
}

#[test]
fn policies_are_compared_each_with_its_own_settings_and_nothing_is_kept() {
    let world = World::new();
    let flags = "--gpus 2 --plugin policies/fifo.wasm --plugin las --set thresholds=[40] \
                 --plugin las --plugin srtf --preemption-cost 4 --json";
    let results = &simulate(&world, TRACE, flags).exits(0).json()["results"];
    let field = |name| each(results.as_array().unwrap(), name);
    assert_eq!(field("plugin"), json!(["policies/fifo.wasm", "las", "las", "srtf"]));
    assert_eq!(field("avg_jct_s"), json!([100.0, 67.0, 100.0, 62.0]));
    assert_eq!(field("makespan_s"), json!([110.0, 114.0, 110.0, 114.0]));
    assert_eq!(files(&world.project()), [world.project().join("trace.csv")]);
    assert!(!world.project().join(".schedhost").exists());
}

#[test]
fn a_job_larger_than_the_cluster_is_reported_and_the_rest_are_run() {
    let world = World::new();
    let flags = "--gpus 1 --plugin fifo --report @OUT@/report.html";
    let run = simulate(&world, TRACE, flags).exits(0).says(&["line 2: job long needs 2 GPUs"]);
    assert_contains(&run.stdout, &["AVG JCT", "fifo", "10s", "100.0%"]);
    assert_contains(&world.read("report.html"), &["1 left out as too large", "<svg", "fifo"]);
}

#[test]
fn another_layout_needs_its_columns_named() {
    let world = World::new();
    let trace = "t;secs;cards\n0;1,5;1\n";
    simulate(&world, trace, "--machines 2x1 --plugin fifo").exits(2).says(&["line 1", "--column"]);
    let flags = "--machines 2x1 --plugin fifo --json --column submit=t,duration=secs,gpus=cards";
    assert_eq!(simulate(&world, trace, flags).exits(0).json()["results"][0]["avg_jct_s"], 1.5);
}
