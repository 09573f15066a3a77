//! Tests that no weights cross the link which a machine has already, and what is reported of that.

use std::{fs, path::Path};

use schedhost_test_support::{relay::Relay, sshd::Sshd, wait};
use serde_json::Value;

use super::project;
use crate::world::{World, assert_contains, each, require_numpy, require_ssh};

const MODEL_BYTES: u64 = 4_000_000;
/// The body of the model is 4 MB. The script's arguments seed it and the head, and give Python that
/// runs in each round.
const SCRIPT: &str = "
import pathlib, time
out = pathlib.Path(sys.argv[1])
def wait_for_gate():
    (out / 'waiting').touch()
    while not (out / 'gate').exists():
        time.sleep(0.02)
model = {
    'body': np.random.default_rng(eval(sys.argv[2])).random(1_000_000, 'f4'),
    'head': np.random.default_rng(eval(sys.argv[3])).random(10, 'f4'),
}
for rnd in schedhost.rounds(model):
    if rnd.number == 1:
        schedhost.report(**{f'start_{rank}': sum(it.sum() for it in model.values())})
    model['body'] += rank + 1
    exec(sys.argv[4])
";

struct Link {
    world: World,
    relay: Relay,
    _server: Sshd,
}

impl Link {
    /// Creates a project with one machine, which has already been sent schedhost's own files.
    fn new(python: &Path) -> Self {
        let world = project(python, SCRIPT);
        let server = world.server(&[]);
        let relay = Relay::to(server.port());
        world.add_machine_at("far", &server, relay.port(), "cpus = 4");
        world.sh(&[], "true").exits(0);
        Self { world, relay, _server: server }
    }

    /// Runs a job, and returns it with the number of models that were uploaded, rounded.
    fn run(&self, flags: &str, arguments: [&str; 3]) -> (Value, u64) {
        let before = self.relay.bytes_up();
        let job = self.world.run(&command(flags, arguments)).exits(0).job();
        (job, self.models_since(before))
    }

    fn models_since(&self, before: u64) -> u64 {
        (self.relay.bytes_up() - before + MODEL_BYTES / 2) / MODEL_BYTES
    }
}

fn command<'a>(flags: &'a str, arguments: [&'a str; 3]) -> Vec<&'a str> {
    let script = ["--", "python", "train.py", "@OUT@"];
    ["run", "--json"].into_iter().chain(flags.split(' ')).chain(script).chain(arguments).collect()
}

#[test]
fn a_machine_is_sent_each_model_once_and_only_the_first_weights_that_it_lacks() {
    require_ssh!();
    let link = Link::new(&require_numpy!());
    for (body_seed, head_seed, expected) in [("0", "0", 2), ("0", "rank", 2), ("rank", "rank", 3)] {
        let (job, models) = link.run("--nodes 3 --rounds 2", [body_seed, head_seed, ""]);
        assert_eq!(models, expected, "with the seeds {body_seed} and {head_seed}");
        let starts = ["start_0", "start_1", "start_2"].map(|name| &job["metrics"][name]);
        assert!(starts[0].is_number() && starts == [starts[0]; 3], "{starts:?}");

        let in_models = |field: &str| job["rounds"][1][field].as_u64().unwrap() / MODEL_BYTES;
        assert_eq!([in_models("sent_bytes"), in_models("received_bytes")], [1, 3]);
    }
}

#[test]
fn a_restarted_scheduler_does_not_send_the_open_rounds_model_again() {
    require_ssh!();
    let link = Link::new(&require_numpy!());
    let hook = "rnd.number == 2 and wait_for_gate()";
    let run = link.world.start(&command("--rounds 2", ["0", "0", hook]));
    link.world.await_file("waiting");
    run.kill();
    let before = link.relay.bytes_up();
    link.world.open_gate();
    link.world.run(&["wait"]).exits(0);
    assert_eq!(link.models_since(before), 1);
}

#[test]
fn a_worker_that_was_left_out_catches_up_by_an_update() {
    require_ssh!();
    let link = Link::new(&require_numpy!());
    let hook = "if (rank, rnd.number) == (1, 1): rnd.report(samples=0)";
    let (job, models) = link.run("--nodes 2 --rounds 2 --compress sparse", ["0", "0", hook]);
    assert_eq!(each(job["rounds"].as_array().unwrap(), "workers"), serde_json::json!([1, 2]));
    assert_eq!(models, 0);
}

#[test]
fn the_new_model_is_sent_while_the_results_arrive_and_the_run_says_what_would_help() {
    require_ssh!();
    let link = Link::new(&require_numpy!());
    let Link { world, relay, .. } = &link;
    relay.limit_rate(2_000_000);
    let hook = "rnd.number == 1 and wait_for_gate()";
    let run = world.start(&command("--rounds 2 --trace --report report.html", ["0", "0", hook]));
    world.await_file("waiting");
    let before = [relay.bytes_up(), relay.bytes_down()];
    world.open_gate();
    wait::until("a quarter of the model is sent", || {
        relay.bytes_up() - before[0] > MODEL_BYTES / 4
    });
    assert!(relay.bytes_down() - before[1] < MODEL_BYTES, "the result had arrived by then");

    let advice = ["the link takes most of the time", "--compress int8", "--overlap"];
    let job = run.finish().exits(0).says(&advice).says(&["sent and 4.0 MB received"]).job();
    assert!(job["rounds"][1]["link_seconds"].as_f64().unwrap() > 1.0);
    let report = fs::read_to_string(world.project().join("report.html")).unwrap();
    assert_contains(&report, &["time on the link", "4.0 MB"]);
}
