//! Tests jobs with several roles, on this machine.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use schedhost_test_support::wait;
use serde_json::{Value, json};

use crate::world::{GATE, World, assert_contains, checkout, each, output};

/// The config of a job with four roles. In the test below, the chief saves 1 and then waits, and
/// its replacement saves 2.
const CLUSTER: &str = r#"
[jobs.train]
command = 'echo "$TF_CONFIG" > @OUT@/config-$SCHEDHOST_RANK; sh $SCHEDHOST_ROLE.sh'
launcher = 'tf-config'
cpus = 0
checkpoint = 'ckpt'
checkpoint_every = '200ms'
outputs = ['score']
roles.evaluator = { follows_checkpoint = true }
roles.ps = { command = 'echo serving; exec sleep 600' }
roles.chief = { leads = true, on_loss = 'replace', resume_args = ['--resume'] }
roles.worker = { nodes = { min = 1, max = 2 }, on_loss = 'continue' }
"#;

fn kill_member(world: &World, name: &str) {
    let pid = wait::for_value("the member runs", || world.read(name).trim().parse().ok());
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

#[test]
fn a_lost_chief_resumes_and_the_evaluator_scores_its_last_checkpoint() {
    let world = World::new();
    world.configure(CLUSTER);
    world.write(
        "chief.sh",
        &format!(
            "if [ \"$1\" = --resume ]; then echo $(($(cat ckpt/step) + 1)) > ckpt/step; exit; fi\n\
             mkdir ckpt; echo 1 > ckpt/step; echo $$ > @OUT@/chief; {GATE}"
        ),
    );
    world.write("worker.sh", "echo $$ > @OUT@/worker-$SCHEDHOST_ROLE_INDEX; exec sleep 600");
    world.write(
        "evaluator.sh",
        "sees() { until grep -qsx $1 ckpt/step; do sleep 0.05; done; }\n\
         sees 1; touch @OUT@/mirrored; sees 2; sleep 1; cp ckpt/step score",
    );
    let run = world.start(&["run", "--json"]);
    kill_member(&world, "worker-1");
    run.await_stderr("the job goes on without worker 1");
    world.await_file("mirrored");
    kill_member(&world, "chief");

    let job = run.finish().exits(0).says(&["chief 0 will be replaced"]).job();
    assert_eq!(fs::read_to_string(output(&job, "score")).unwrap(), "2\n");
    assert_eq!(job["attempts"], 1);
    let members = job["members"].as_array().unwrap();
    let mut roles: Vec<_> = members.iter().map(|member| member["role"].as_str().unwrap()).collect();
    roles.sort_unstable();
    assert_eq!(roles, ["chief", "chief", "evaluator", "ps", "worker", "worker"]);
    let config = |slot| serde_json::from_str::<Value>(&world.read(&format!("config-{slot}")));
    let chief = config(0).unwrap();
    let worker = config(2).unwrap();
    assert_eq!(chief["cluster"]["ps"], worker["cluster"]["ps"]);
    assert_eq!(chief["cluster"]["worker"][1], "worker-1.invalid:2222");
    assert_eq!(worker["task"], json!({ "type": "worker", "index": 0 }));
    assert_contains(&world.ok(&["logs", "1"]), &["[ps 0] serving"]);
    assert_contains(&world.ok(&["show", "1"]), &["worker: 1 to 2 x", "evaluator 0 on "]);
    world.assert_nothing_left();
}

#[test]
fn a_sweep_fills_node_counts() {
    let world = World::new();
    world.configure(
        "[jobs.a]\ncommand = 'true'\ncpus = 0\nmatrix = { size = [0, 2] }\n\
         roles.chief = { leads = true }\nroles.worker = { nodes = '{size}' }",
    );
    let jobs = world.run(&["run", "--json"]).exits(0).jobs();
    let sizes = |job: &Value| each(job["roles"].as_array().unwrap(), "max_nodes");
    assert_eq!(jobs.iter().map(sizes).collect::<Value>(), json!([[1], [1, 2]]));
}

#[test]
fn the_examples_sweep_is_planned_only_when_it_is_named() {
    let world = World::new();
    let example = checkout().join("examples/parameter-server");
    for name in ["schedhost.toml", "train.py"] {
        world.write(name, &fs::read_to_string(example.join(name)).unwrap());
    }
    let plan = |flags: &[&str]| {
        world.run(&[&["run", "--dry-run", "--json"], flags].concat()).exits(0).jobs()
    };
    assert_eq!(each(&plan(&[]), "name"), json!(["train"]));
    let sizes = plan(&["--job", "sweep"]);
    let sizes = sizes.iter().map(|job| job["processes"].as_array().unwrap().len());
    assert_eq!(sizes.collect::<Vec<_>>(), [3, 4, 6, 3, 4, 6]);
}

#[test]
fn a_mistake_in_a_role_is_named() {
    let mistakes = [
        ("roles.a = { on_loss = 'retry' }", "\"restart\", \"replace\" or \"continue\""),
        ("roles.a = { lead = true }", "did you mean `leads`?"),
        ("roles.a = { nodes = { min = 3, max = 2 } }", "roles.a.nodes: the minimum, 3"),
        ("roles.a = { nodes = { min = 3 } }", "{ min = 1, max = 4 }"),
        ("roles.a = { nodes = '{size}' }", "not a key of `matrix`"),
        ("roles.a = { nodes = 0 }", "at least one node"),
        ("roles.a = { nodes = 600 }\nroles.b = { nodes = 600 }", "at most 1024"),
        ("roles.a = { follows_checkpoint = true }", "without a checkpoint"),
        ("roles.'a b' = {}", "is not a valid role name"),
        ("rounds = 2\nroles.a = {}", "local-SGD"),
    ];
    for (keys, message) in mistakes {
        let world = World::new();
        world.configure(&format!("[jobs.x]\ncommand = ['python', 'x.py']\n{keys}"));
        world.run(&["run"]).exits(2).says(&["schedhost.toml:", message]);
    }
}
