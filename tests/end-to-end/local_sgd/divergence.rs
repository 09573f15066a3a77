//! Tests that a result which has diverged is left out, and that the last good model survives.

use std::path::Path;

use serde_json::json;

use super::{assert_near, project, saved_value, train};
use crate::{
    averaging::{tensor, workers},
    world::require_numpy,
};

/// A training script whose weights start at one. Each round adds 0.1, and then runs the script's
/// argument as Python code.
const SCRIPT: &str = "
model = {'w': np.ones(3)}
for rnd in schedhost.rounds(model):
    model['w'] += 0.1
    exec(sys.argv[1])
";

#[test]
fn a_wild_worker_is_left_out_and_named() {
    let world = project(&require_numpy!(), SCRIPT);
    for (flags, wild, counted) in [
        ("--nodes 4", "1e5", [4, 3, 4]),
        ("--nodes 2", "1e30", [2, 1, 2]),
        ("--nodes 2 --compress bf16 --overlap", "-500", [2, 1, 2]),
    ] {
        let hook = format!("if (rank, rnd.number) == (1, 2): model['w'][0] = {wild}");
        let run = train(&world, &format!("{flags} --rounds 3"), &[&hook]).exits(0);
        let job = run.says(&["round 2 left out worker 1", r#"changed tensor "w" by"#]).job();
        assert_eq!(workers(&job), json!(counted));
        assert!((saved_value(&job, "w") - 1.3).abs() < 1e-3, "{flags}");
    }
}

#[test]
fn a_worker_that_made_far_more_steps_may_change_far_more() {
    let world = project(&require_numpy!(), SCRIPT);
    let steps = "for step in rnd.steps():\n if rank: break\n model['w'] += 0.1\n\
                 rnd.report(samples=1)";
    let job = train(&world, "--nodes 3 --rounds 1 --local-steps 600", &[steps]).exits(0).job();
    assert_near(saved_value(&job, "w"), 21.1);
}

#[test]
fn when_all_workers_diverge_the_job_fails_with_the_last_good_model() {
    let world = project(&require_numpy!(), SCRIPT);
    for hook in [
        "if rnd.number == 3: model['w'][:] = 1e30",
        "if rnd.number == 3: model['w'][:] = [1e5, np.nan][rank]",
        "if rnd.number >= 3: model['w'] *= 8",
    ] {
        let run = train(&world, "--nodes 2 --rounds 9", &[hook]).exits(1);
        assert_near(saved_value(&run.says(&["training has diverged"]).job(), "w"), 1.2);
    }
}

#[test]
fn a_job_that_ends_while_it_diverges_keeps_the_last_good_model_too() {
    let world = project(&require_numpy!(), SCRIPT);
    let run = train(&world, "--rounds 3", &["if rnd.number == 3: model['w'] *= 100"]).exits(0);
    let job = run.says(&["as when training diverges", "model-round-2.safetensors"]).job();
    let model = Path::new(job["model"].as_str().unwrap());
    assert_near(tensor(model.with_file_name("model-round-2.safetensors"), "w")[0], 1.2);
}

#[test]
fn workers_with_very_different_data_raise_no_alarm() {
    // Each worker sees the digits of its own classes only, and takes a different number of steps.
    let script = "
from sklearn.datasets import load_digits
images, labels = load_digits(return_X_y=True)
own = np.isin(labels, [[0], [1, 2], [3, 4, 5, 6, 7, 8, 9]][rank])
images, wanted = images[own] / [64, 16, 4][rank], np.eye(10)[labels[own]]
model = {'w': np.zeros((64, 10)), 'b': np.zeros(10)}
for rnd in schedhost.rounds(model):
    for _ in range([5, 20, 100][rank]):
        scores = images @ model['w'] + model['b']
        odds = np.exp(scores - scores.max(1, keepdims=True))
        error = (odds / odds.sum(1, keepdims=True) - wanted) / len(images)
        model['w'] -= 0.1 * images.T @ error
        model['b'] -= 0.1 * error.sum(0)
";
    let world = project(&require_numpy!(), script);
    let run = train(&world, "--nodes 3 --rounds 15", &[]).exits(0);
    assert!(!run.stderr.contains("diverge"), "{}", run.stderr);
    assert_eq!(workers(&run.job()), json!(vec![3; 15]));
}

#[test]
fn a_worker_whose_optimum_is_further_from_zero_is_not_left_out() {
    let script = "
model = {'w': np.zeros(1)}
for rnd in schedhost.rounds(model):
    for _ in rnd.steps():
        model['w'] += 0.5 * ([0.01, -0.02, 3.0][rank] - model['w'])
";
    let world = project(&require_numpy!(), script);
    let job = train(&world, "--nodes 3 --rounds 3", &[]).exits(0).job();
    assert_eq!(workers(&job), json!([3, 3, 3]));
    assert_near(saved_value(&job, "w"), 2.99 / 3.0);
}

#[test]
fn divergence_in_the_first_round_is_not_silent() {
    let world = project(&require_numpy!(), SCRIPT);
    for (size, code, words) in
        [("1e11", 1, "training has diverged"), ("1e6", 0, "in the first round, as when")]
    {
        let hook = format!("if rnd.number == 1: model['w'][:] = {size} * (1 + rank)");
        train(&world, "--nodes 2 --rounds 2", &[&hook]).exits(code).says(&[words]);
    }
}
