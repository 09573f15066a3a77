//! Tests that a worker which is replaced or resumed goes on where the run is.

use std::{collections::BTreeSet, fs, path::Path};

use itertools::Itertools;
use serde_json::Value;

use super::{assert_near, project, saved_value, train};
use crate::world::{GATE, World, require_numpy, require_torch};

const RESTART_WARNING: &str = "starts again from the beginning";

fn trainer_world(python: &Path) -> World {
    let world = World::new().with_programs(python).with_variable("HF_HUB_OFFLINE", "1");
    world.write("train.py", include_str!("../scripts/continuing_trainer.py"));
    world
}

/// Returns the lines of a process's log, in which a step that was repeated in the same way appears
/// once.
fn steps(world: &World, process: &str) -> Vec<String> {
    world.read(&format!("log-{process}")).lines().unique().map(String::from).collect()
}

#[track_caller]
fn assert_holds_saved_model(world: &World, job: &Value, process: &str) {
    let saved = fs::read(job["model"].as_str().unwrap()).unwrap();
    let own = fs::read(world.out(&format!("final-{process}"))).unwrap();
    assert_eq!(own.last_chunk::<8>(), saved.last_chunk::<8>(), "process {process}");
}

/// Checks that a worker which is killed logs the same steps, rates and samples as one that is not,
/// and that the other worker draws other samples.
fn assert_continues(framework: &str, python: &Path) {
    let flags = "--rounds 5 --local-steps 4";
    let whole = trainer_world(python);
    let job = train(&whole, &format!("{flags} --nodes 2"), &["@OUT@", framework]).exits(0).job();
    assert_eq!(steps(&whole, "0").len(), 20);
    assert_ne!(steps(&whole, "0"), steps(&whole, "1"));
    let rates = BTreeSet::from_iter(
        steps(&whole, "0").iter().map(|line| line.split(' ').nth(1).unwrap().to_owned()),
    );
    assert!(rates.len() > 3, "{rates:?}");
    assert_holds_saved_model(&whole, &job, "1");

    for fatal_step in ["9", "end"] {
        let killed = trainer_world(python);
        let run = train(&killed, flags, &["@OUT@", framework, fatal_step]).exits(0);
        assert!(!run.stderr.contains(RESTART_WARNING), "{}", run.stderr);
        assert_eq!(run.job()["members"].as_array().unwrap().len(), 2);
        assert_eq!(steps(&killed, "0"), steps(&whole, "0"));
        assert_holds_saved_model(&killed, &run.job(), "0");
    }
}

#[test]
fn a_plain_loop_continues_its_schedule_and_its_data() {
    assert_continues("plain", &require_torch!());
}

#[test]
fn hugging_faces_trainer_continues_its_schedule_and_its_data() {
    assert_continues("huggingface", &require_torch!());
}

#[test]
fn lightning_continues_its_schedule_and_its_data() {
    assert_continues("lightning", &require_torch!());
}

#[test]
fn both_trainers_split_a_workers_data_among_its_processes() {
    let python = require_torch!();
    for framework in ["huggingface", "lightning"] {
        let world = trainer_world(&python);
        world.configure(&format!(
            "[jobs.train]\ncommand = ['python', 'train.py', '@OUT@', '{framework}']\n\
             rounds = 2\nlocal_steps = 1\nenv = {{ DEVICES = '2' }}\n\
             launcher = {{ plugin = 'torchrun', settings = {{ nproc_per_node = 2 }} }}"
        ));
        let job = world.run(&["run", "--json"]).exits(0).job();
        let mut samples = BTreeSet::new();
        for process in ["00", "01"] {
            assert_holds_saved_model(&world, &job, process);
            for line in steps(&world, process) {
                samples.extend(
                    serde_json::from_str::<Vec<u32>>(&line[line.find('[').unwrap()..]).unwrap(),
                );
            }
        }
        assert_eq!(samples.len(), 16, "{framework} repeated a sample");
        assert_eq!(job["rounds"][0]["samples"], 8, "{framework}");
    }
}

#[test]
fn a_finished_run_is_extended_as_if_it_had_never_stopped() {
    let script = "
model = {'w': np.zeros(1), 'base': np.ones(1), 'teacher': np.zeros(1)}
for rnd in schedhost.rounds(model, frozen=['base', 'teacher']):
    for _ in rnd.steps():
        model['w'] += 0.01 * rnd.step
    model['teacher'] += 1
schedhost.report(step=rnd.step, total=schedhost.total_steps())
";
    let world = project(&require_numpy!(), script);
    let flags = "--nodes 2 --local-steps 3 --outer nesterov --rounds";
    train(&world, &format!("{flags} 2"), &[]).exits(0);
    world.run(&["resume", "1", "--rounds", "2"]).exits(2).says(&["has completed 2 already"]);
    let run = world.run(&["resume", "1", "--rounds", "5", "--json"]).exits(0);
    let extended = run.says(&["round 5/5", "starts in round 3, at step 6", RESTART_WARNING]).job();
    assert_eq!(extended["rounds"].as_array().unwrap().len(), 5);
    assert_eq!([&extended["metrics"]["step"], &extended["metrics"]["total"]], [15.0, 15.0]);

    let straight = train(&world, &format!("{flags} 5"), &[]).exits(0).job();
    for name in ["w", "base", "teacher"] {
        assert_near(saved_value(&extended, name), saved_value(&straight, name));
    }

    fs::remove_file(straight["model"].as_str().unwrap()).unwrap();
    world.run(&["resume", "2", "--rounds", "6"]).exits(2).says(&["its model is gone"]);
    world.sh(&[], "true").exits(0);
    world.run(&["resume", "3", "--rounds", "6"]).exits(2).says(&["not a local-SGD job"]);
}

#[test]
fn a_run_is_not_extended_while_a_later_job_needs_its_results() {
    let script = "
model = {'w': np.zeros(1)}
for rnd in schedhost.rounds(model):
    model['w'] += 1
";
    let world = project(&require_numpy!(), script);
    train(&world, "--rounds 2", &[]).exits(0);
    let later = world.detach(&["--after", "1"], GATE);
    world.run(&["resume", "1", "--rounds", "3"]).exits(2).says(&["job 2 still needs its results"]);

    world.open_gate();
    world.ok(&["wait", &later]);
    let extended = world.run(&["resume", "1", "--rounds", "3", "--json"]).exits(0).job();
    assert_near(saved_value(&extended, "w"), 3.0);
}
