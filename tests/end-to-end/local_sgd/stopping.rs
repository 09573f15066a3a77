//! Tests that when training stops early, the steps already made count, and the final metrics are
//! those of the saved model.

use std::path::Path;

use serde_json::{Value, json};

use super::{assert_near, project, saved_value, train};
use crate::{
    averaging::workers,
    world::{Outcome, World, require_numpy, require_ssh},
};

/// A training script in which each step adds rank + 1, on ten samples. Its argument is the Python
/// condition on which the loop breaks.
const BREAKING: &str = "
model = {'w': np.zeros(1)}
for rnd in schedhost.rounds(model):
    step = None
    if eval(sys.argv[1]):
        break
    for step in rnd.steps():
        model['w'] += rank + 1
        if eval(sys.argv[1]):
            break
    else:
        rnd.report(samples=40)
        continue
    break
open(f'@OUT@/final-{rank}', 'w').write(str(model['w'][0]))
if rank == 0:
    schedhost.report(w=model['w'][0])
";

/// Runs [`BREAKING`] with two workers, for up to three rounds of four steps.
fn train_until_break(python: &Path, flags: &str, condition: &str) -> (World, Outcome) {
    let world = project(python, BREAKING);
    let run = train(&world, &format!("--nodes 2 --rounds 3 --local-steps 4 {flags}"), &[condition]);
    (world, run)
}

#[track_caller]
fn assert_all_end_on(world: &World, job: &Value, expected: f64) {
    let model = saved_value(job, "w");
    assert_near(model, expected);
    assert_eq!(job["metrics"]["w"], model);
    for rank in ["final-0", "final-1"] {
        assert_eq!(world.read(rank).parse(), Ok(model));
    }
}

#[test]
fn all_workers_may_break_anywhere() {
    let python = require_numpy!();
    for (condition, expected, rounds) in [
        ("(rnd.number, step) == (1, 3)", 6.0, 1),
        ("(rnd.number, step) == (2, 1)", 9.0, 2),
        ("(rnd.number, step) == (3, None)", 12.0, 2),
    ] {
        for flags in ["", "--compress bf16 --overlap"] {
            let (world, run) = train_until_break(&python, flags, condition);
            let run = run.exits(0);
            assert!(!run.stderr.contains("warning"), "{}", run.stderr);
            let job = run.says(&["stopped early"]).job();
            assert_all_end_on(&world, &job, expected);
            assert_eq!(workers(&job), json!(vec![2; rounds]));
        }
    }
}

#[test]
fn when_one_worker_breaks_its_steps_count_and_the_other_goes_on() {
    let python = require_numpy!();
    // Two steps weigh half as much as the other's four, though their samples went unreported.
    for (rank, expected) in [(0, 6.0 + 6.0 + 8.0), (1, 6.0 + 4.0 + 4.0)] {
        let condition = format!("(rank, rnd.number, step) == ({rank}, 2, 1)");
        let (world, run) = train_until_break(&python, "", &condition);
        let job = run.exits(0).job();
        assert_all_end_on(&world, &job, expected);
        assert_eq!(workers(&job), json!([2, 2, 1]));
    }
}

#[test]
fn a_break_before_any_step_says_why_there_is_no_model() {
    train_until_break(&require_numpy!(), "", "True").1.exits(1).says(&["before they had trained"]);
}

#[test]
fn a_worker_that_waits_for_the_final_model_outlives_the_host() {
    let script = "
import time
model = {'w': np.zeros(1)}
for rnd in schedhost.rounds(model):
    model['w'] += rank + 1
    if rank == 0:
        break
    while rnd.number == 2 and not os.path.exists('@OUT@/gate'):
        open('@OUT@/waiting', 'w')
        time.sleep(0.02)
open(f'@OUT@/final-{rank}', 'w').write(str(model['w'][0]))
schedhost.report(w=model['w'][0])
";
    let world = project(&require_numpy!(), script);
    let flags = ["run", "--nodes", "2", "--cpus", "0.1", "--rounds", "3"];
    let run = world.start(&[&flags[..], &["--", "python", "train.py"]].concat());
    world.await_file("waiting");
    run.kill();
    world.open_gate();
    assert_all_end_on(&world, &world.run(&["wait", "--json"]).exits(0).job(), 5.5);
}

#[test]
fn a_worker_that_breaks_because_it_is_being_killed_does_not_wait() {
    let script = "
import signal, time
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
model = {'w': np.zeros(1)}
for rnd in schedhost.rounds(model):
    model['w'] += 1
    open('@OUT@/waiting', 'w')
    while not signals:
        time.sleep(0.02)
    break
open('@OUT@/saved', 'w')
";
    let world = project(&require_numpy!(), script);
    world.ok(&["run", "--detach", "--rounds", "3", "--", "python", "train.py"]);
    world.await_file("waiting");
    world.ok(&["kill", "1"]);
    world.await_file("saved");
}

#[test]
fn the_steps_before_an_exit_count_only_if_it_is_a_success() {
    let script = "
model = {'w': np.zeros(1)}
for rnd in schedhost.rounds(model):
    model['w'] += 1
    if rnd.number == 2:
        exec(sys.argv[1])
";
    let world = project(&require_numpy!(), script);
    for (ending, code, expected) in
        [("raise SystemExit", 0, 2.0), ("sys.exit(3)", 3, 1.0), ("1 / 0", 1, 1.0)]
    {
        let job = train(&world, "--rounds 3", &[ending]).exits(code).job();
        assert_eq!(saved_value(&job, "w"), expected, "{ending}");
    }
}

#[test]
fn remote_workers_may_exit_and_break_in_different_rounds() {
    require_ssh!();
    let script = "
model = {'w': np.zeros(1)}
for rnd in schedhost.rounds(model):
    model['w'] += rank + 1
    if rank == 0:
        schedhost.report(w=model['w'][0], early=1)
        sys.exit()
    if rnd.number == 3:
        break
schedhost.report(w=model['w'][0])
";
    let world = project(&require_numpy!(), script);
    let _server = world.add_machine("far", "");
    let command = "run --json --nodes 2 --cpus 0.1 --rounds 9 -- python train.py";
    let job = world.run(&Vec::from_iter(command.split(' '))).exits(0).job();
    assert_eq!(workers(&job), json!([2, 1, 1]));
    assert_eq!(saved_value(&job, "w"), 5.5);
    let metrics =
        json!({"w": 5.5, "w_unsaved_weights": 1.0, "early": 1.0, "early_unsaved_weights": 1.0});
    assert_eq!(job["metrics"], metrics);
}

#[test]
fn a_trainer_may_stop_by_itself() {
    let script = "
model = {'w': np.zeros(1)}
sync = schedhost.Stepper(model)
for _ in range(6):
    model['w'] += rank + 1
    sync.step(samples=10)
exec(sys.argv[1])
schedhost.report(w=model['w'][0])
";
    let world = project(&require_numpy!(), script);
    let run = |nodes, ending| {
        train(&world, &format!("--nodes {nodes} --rounds 3 --local-steps 4"), &[ending]).exits(0)
    };

    let job = run(2, "sync.finish()").job();
    assert_eq!((saved_value(&job, "w"), &job["metrics"]), (9.0, &json!({"w": 9.0})));
    assert_eq!(job["rounds"][1]["samples"], 40);

    let job = run(1, "").job();
    assert_eq!((saved_value(&job, "w"), &job["metrics"]), (6.0, &json!({"w": 6.0})));

    // The leader has measured its own weights, which are not the saved model.
    let job = run(2, "").says(&["call finish() on the Stepper"]).job();
    assert_eq!(saved_value(&job, "w"), 9.0);
    assert_eq!(job["metrics"], json!({"w": 8.0, "w_unsaved_weights": 8.0}));
}

/// A training script in which each round adds rank + 1 and reports. Its first argument decides in
/// round 2 whether to break, and its second runs after the loop.
const REPORTING: &str = "
model = {'w': np.zeros(1)}
def report():
    schedhost.report(w=model['w'][0])
for rnd in schedhost.rounds(model):
    model['w'] += rank + 1
    report()
    if rnd.number == 2 and eval(sys.argv[1]):
        break
exec(sys.argv[2])
";

#[test]
fn a_metric_of_weights_that_were_not_saved_keeps_its_name_and_is_marked() {
    let world = project(&require_numpy!(), REPORTING);
    for (stop, ending, words, reported) in [
        ("True", "pass", "before the final average", 2.5),
        ("sys.exit()", "pass", "not of the saved model", 2.5),
        ("True", "model['w'][:] = 1.5; report()", "changed after the loop", 1.5),
        ("False", "model['w'][:] = 1.5; report()", "changed after the loop", 1.5),
    ] {
        let run = train(&world, "--nodes 2 --rounds 2", &[stop, ending]).exits(0);
        let job = run.says(&[words]).job();
        assert_eq!(saved_value(&job, "w"), 3.0);
        assert_eq!(job["metrics"], json!({"w": reported, "w_unsaved_weights": reported}));
    }
}

#[test]
fn metrics_of_the_saved_model_and_of_a_full_run_are_not_marked() {
    let world = project(&require_numpy!(), REPORTING);
    for (nodes, stop, ending, reported) in [
        (2, "True", "if schedhost.is_leader(): report()", 3.0),
        (1, "True", "pass", 2.0),
        (2, "False", "pass", 2.5),
    ] {
        let run = train(&world, &format!("--nodes {nodes} --rounds 2"), &[stop, ending]).exits(0);
        assert!(!run.stderr.contains("warning"), "{}", run.stderr);
        assert_eq!(run.job()["metrics"], json!({"w": reported}));
    }
}

#[test]
fn a_break_on_weights_that_are_not_finite_keeps_the_last_model() {
    let script = "
model = {'w': np.array([0, -np.inf])}
for rnd in schedhost.rounds(model):
    model['w'][0] += rank + 1
    if rnd.number == 2:
        model['w'][0] += float(sys.argv[1])
        break
schedhost.report(w=model['w'][0])
";
    let world = project(&require_numpy!(), script);
    for (flags, added, expected) in
        [("", "nan", 1.5), ("--compress bf16", "inf", 1.5), ("", "0", 3.0)]
    {
        let run = train(&world, &format!("--nodes 2 --rounds 3 {flags}"), &[added]).exits(0);
        assert_eq!(run.stderr.contains("is no longer finite"), added != "0", "{}", run.stderr);
        let job = run.job();
        assert_eq!((saved_value(&job, "w"), &job["metrics"]), (expected, &json!({"w": expected})));
    }
}
