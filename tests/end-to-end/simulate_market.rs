//! Tests `simulate --availability` on a market small enough to work out by hand.

use serde_json::json;

use crate::world::{Outcome, World, checkout, each};

const TRACE: &str = r#"{"metadata": {"gap_seconds": 3600}, "data": [9, 0, 1, 2, 2, 2, 2, 2, 2]}"#;
const JOB: &str = "--work 4h --deadline 8h --changeover 1800s --spot-price 1 --on-demand-price 3";

fn simulate(world: &World, trace: &str, flags: &str) -> Outcome {
    world.write("trace.json", trace);
    let command = ["simulate", "--availability", "trace.json"].into_iter();
    world.run(&command.chain(flags.split(' ')).collect::<Vec<_>>())
}

#[test]
fn a_copy_of_the_deadline_policy_is_compared_with_the_default_one() {
    let world = World::new();
    let policy = checkout().join("plugins/policies/deadline.wasm");
    std::fs::copy(policy, world.project().join("mine.wasm")).unwrap();
    let flags =
        "--start-tick 1 --instances 2 --plugin mine.wasm --set rule=greedy --plugin cheapest";
    let saved_by_notepad = format!("\u{feff}{TRACE}\r\n");
    let document =
        simulate(&world, &saved_by_notepad, &format!("{JOB} {flags} --json")).exits(0).json();
    let field = |name| each(document["results"].as_array().unwrap(), name);
    assert_eq!(field("plugin"), json!(["mine.wasm", "cheapest"]));
    assert_eq!(field("cost_usd"), json!([10.0, 30.0]));
    assert_eq!(field("finish_s"), json!([23400.0, 16200.0]));
    assert_eq!(field("met_deadline"), json!([true, true]));
}

#[test]
fn bad_traces_and_flags_are_named() {
    let world = World::new();
    let flags = format!("{JOB} --plugin deadline");
    for (trace, flags, message) in [
        ("1,0,1", flags.clone(), "trace.json is not a trace of availability"),
        (r#"{"data": [1]}"#, flags.clone(), "missing field `metadata`"),
        (&TRACE.replace("3600", "0"), flags.clone(), "gap_seconds is 0"),
        (&TRACE.replace("9,", "-1,"), flags.clone(), "data[0] is -1"),
        (TRACE, flags.replace("8h", "10h"), "10 ticks long, and the trace has only 9"),
        (TRACE, format!("{flags} --start-tick 2"), "start by tick 1"),
        (TRACE, format!("{flags} --instances 0"), "--instances"),
        (TRACE, format!("{flags} --gpus 8"), "cannot be used with"),
        (TRACE, format!("{flags} --set rule=lazy"), "`uniform-progress`"),
        (TRACE, flags.replace("price 1", "price NaN"), "dollars an hour"),
        (TRACE, flags.replace("--work 4h ", ""), "--work"),
        (TRACE, format!("{JOB} --plugin fifo"), "acquisition policy is needed"),
    ] {
        simulate(&world, trace, &flags).exits(2).says(&[message]);
    }
}
