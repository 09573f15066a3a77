//! Tests that local SGD produces the right model by default, however the script is written.

mod continuing;
mod divergence;
mod groups;
mod seeds;
mod stopping;
mod tensors;
mod transfers;

use std::path::Path;

use serde_json::Value;

use crate::world::{Outcome, World};

const IMPORTS: &str = "import os, random, sys\nimport numpy as np\nimport schedhost\n\
                       rank = int(os.environ['SCHEDHOST_RANK'])\n";

/// Creates a project whose `train.py` is `script`, after lines that import modules and set `rank`.
fn project(python: &Path, script: &str) -> World {
    let world = World::new().with_programs(python);
    world.write("train.py", &format!("{IMPORTS}{script}"));
    world
}

/// Runs `train.py` with these flags and arguments.
fn train(world: &World, flags: &str, arguments: &[&str]) -> Outcome {
    let mut command = vec!["run", "--json", "--mock"];
    command.extend(flags.split_whitespace());
    command.extend(["--", "python", "train.py"]);
    command.extend(arguments);
    world.run(&command)
}

/// Returns the first element of an f64 tensor of the saved model.
fn saved_value(job: &Value, name: &str) -> f64 {
    crate::averaging::tensor(job["model"].as_str().unwrap(), name)[0]
}

#[track_caller]
fn assert_near(value: f64, expected: f64) {
    assert!((value - expected).abs() < 1e-6, "{value} is not {expected}");
}

#[test]
fn a_report_keeps_its_numbers_and_warns_of_the_rest() {
    let script = "
model = {'w': np.zeros(1)}
for rnd in schedhost.rounds(model):
    rnd.report(loss=0.5, note='warming up')
schedhost.report(perplexity=20, **{f'class_{n}': n for n in range(150)})
schedhost.report(accuracy=0.9, best_epoch=None, confusion=np.eye(2), perplexity=float('nan'))
";
    let world = project(&crate::world::require_numpy!(), script);
    let warnings = ["'note' is left out", "'best_epoch'", "'confusion'", "'perplexity'"];
    let job = train(&world, "--rounds 1", &[]).exits(0).says(&warnings).job();
    let metrics = job["metrics"].as_object().unwrap();
    assert_eq!([&metrics["accuracy"], &metrics["loss"]], [0.9, 0.5]);
    assert_eq!(metrics.len(), 152, "{metrics:?}");
}
