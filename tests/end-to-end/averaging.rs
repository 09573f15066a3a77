//! Tests averaging rounds through the binary, and `schedhost average`.

use std::{fs, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};

use crate::world::{Running, World, each, require_numpy, require_torch};

/// Creates a world with a job of `counter.py` workers, which run the Python code `hook` after
/// each step.
pub fn counter_world(python: &Path, nodes: u32, rounds: u32, hook: &str) -> World {
    let world = World::new().with_programs(python);
    world.write("counter.py", include_str!("scripts/counter.py"));
    world.configure(&format!(
        "[jobs.count]\ncommand = ['python', 'counter.py', '@OUT@', {hook:?}]\nnodes = {nodes}\nrounds = {rounds}\ncpus = 0.1"
    ));
    world
}

/// Returns how many workers contributed to each of the job's rounds.
pub fn workers(job: &Value) -> Value {
    each(job["rounds"].as_array().unwrap(), "workers")
}

pub fn tensor(file: impl AsRef<Path>, name: &str) -> Vec<f64> {
    let bytes = fs::read(file).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    tensor.data().as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes)).collect()
}

#[track_caller]
pub fn assert_model_is(job: &Value, expected: f64) {
    let saved = tensor(job["model"].as_str().unwrap(), "w")[0];
    assert!((saved - expected).abs() < 1e-12, "{saved} is not {expected}");
}

#[test]
fn rounds_are_weighted_by_samples_and_frozen_tensors_are_made_equal() {
    let world = counter_world(&require_numpy!(), 3, 2, "");
    let job = world.run(&["run", "--json"]).exits(0).job();

    assert_model_is(&job, 2.0 * (1.0 + 4.0 + 9.0) / 6.0);
    assert_eq!(workers(&job), json!([3, 3]));
    assert!((job["rounds"][1]["metrics"]["loss"].as_f64().unwrap() - 8.0 / 6.0).abs() < 1e-12);
    assert_eq!(job["metrics"]["reporter"], 0.0, "the leader's report counts");
    let frozen = tensor(job["model"].as_str().unwrap(), "frozen")[0];
    for rank in 0..3 {
        assert_eq!(world.read(&format!("frozen-{rank}")).parse(), Ok(frozen));
    }
}

#[test]
fn a_result_that_is_not_finite_is_left_out_and_named() {
    let world = counter_world(
        &require_numpy!(),
        2,
        2,
        "if (rnd.rank, rnd.number) == (1, 1): model['w'][2] = np.nan",
    );
    let job = world
        .run(&["run", "--json"])
        .exits(0)
        .says(&["round 1 left out worker 1 on local", r#"tensor "w""#])
        .job();
    assert_eq!(workers(&job), json!([1, 2]));
    assert_model_is(&job, 1.0 + 5.0 / 3.0);
}

#[test]
fn a_misshapen_or_incomplete_file_is_left_out_and_named() {
    // The file is corrupted just before the worker announces it, as might happen on a broken machine.
    let corrupt_upload = |edit: &str| {
        format!(
            "if rnd.rank == 1:\n exchange = schedhost._worker._state.session._exchange\n \
             real = exchange.send\n def send(kind, **fields):\n  \
             path = exchange.path('result.safetensors')\n  data = path.read_bytes()\n  \
             path.write_bytes({edit})\n  real(kind, **fields)\n exchange.send = send"
        )
    };
    let wrong_shape = "__import__('safetensors.numpy').numpy.save({'w': np.zeros(4)})";
    for (edit, words) in [(wrong_shape, "[4]"), ("data[:-1]", "worker 1")] {
        let world = counter_world(&require_numpy!(), 2, 1, &corrupt_upload(edit));
        let job = world.run(&["run", "--json"]).exits(0).says(&["left out worker 1", words]).job();
        assert_model_is(&job, 1.0);
    }
}

#[test]
fn a_round_with_no_usable_result_fails_the_job_and_keeps_the_last_model() {
    let world = counter_world(
        &require_numpy!(),
        1,
        3,
        "if rnd.number == 2 and first_time(): model['w'] *= np.inf",
    );
    let job = world.run(&["run", "--json"]).exits(1).says(&["round 2 has no usable result"]).job();
    assert_model_is(&job, 1.0);

    let job = world.run(&["resume", "--json"]).exits(0).job();
    assert_eq!(workers(&job), json!([1, 1, 1]));
    assert_model_is(&job, 3.0);
}

fn check_with_torch(torch: &Path, nodes: &str, rounds: &str, check: &str) {
    let world = World::new().with_programs(torch);
    world.write("worker.py", include_str!("scripts/torch_worker.py"));
    let flags =
        ["run", "--json", "--mock", "--nodes", nodes, "--rounds", rounds, "--local-steps", "5"];
    let job =
        world.run(&[&flags[..], &["--", "python", "worker.py", "@OUT@"]].concat()).exits(0).job();
    let mut python = world.program("python");
    python.arg("worker.py").arg(world.out("")).args([check, job["model"].as_str().unwrap()]);
    Running::start(&mut python).finish().exits(0);
}

#[test]
fn one_pytorch_worker_equals_ordinary_training() {
    check_with_torch(&require_torch!(), "1", "3", "ordinary");
}

#[test]
fn a_round_of_pytorch_workers_equals_the_mean_computed_in_python() {
    check_with_torch(&require_torch!(), "3", "1", "mean");
}

#[test]
fn average_weighs_checkpoint_files() {
    let world = World::new();
    for (file, name, value) in [("a", "w", 1.0), ("b", "_orig_mod.w", 5.0), ("nan", "w", f64::NAN)]
    {
        let bytes = f64::to_le_bytes(value);
        let tensors = [(name, TensorView::new(Dtype::F64, vec![1], &bytes).unwrap())];
        safetensors::serialize_to_file(tensors, None, &world.project().join(file)).unwrap();
    }
    world.ok(&["average", "a", "b", "--output", "mean", "--weights", "3,1"]);
    world
        .run(&["average", "a", "nan", "--output", "mean"])
        .exits(2)
        .says(&["nan", r#"tensor "w""#]);
    world
        .run(&["average", "a", "b", "--output", "mean", "--weights", "1"])
        .exits(2)
        .says(&["one for each"]);
    assert_eq!(tensor(world.project().join("mean"), "w"), [2.0]);
}
