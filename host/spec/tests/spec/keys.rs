//! Tests what is generated from the definitions of the keys.

use clap::Parser;
use itertools::Itertools;
use schedhost_spec::config::{GeneralFlags, Job, RentalFlags};
use serde_json::json;

const EVERY_KEY: &str = r#"
command = ["python", "train.py", 3]
script = "job.py"
nodes = { min = 1, max = "{size}" }
on_loss = "continue"
gpus = 0.333
gpu = "RTX 4090"
vram = 24
cpus = 1.5
memory = "1.5 TB"
on = "lab"
launcher = ["torchrun", { plugin = "docker", settings = { user = "root" } }]
params = { class = ["{size}"] }
env = { A = 1, B = 1e-7 }
secrets = "TOKEN"
tags = ["a", "b"]
priority = -1
retries = 2
max_wait = "45d 1ns"
max_run = "400d"
estimate = 0.0000015
deadline = "1h 30m"
grace = 0
after = "first"
manual = true
matrix = { size = [2, 3], lr = [1.0, "a b", true] }
max_parallel = 2
data = { a = { path = "~/a" }, b = { fetch = "true" }, c = { on_machine = "/c" } }
outputs = []
max_log = "1 MiB"
max_download = 0
checkpoint = "./saved"
checkpoint_every = "100ms"
resume_args = "--resume"
metrics = ["val:loss:RAW", "accuracy:percentage"]
ports = [6006, "0:80"]
activate = "true"
environment = "none"
setup = "make all"
setup_inputs = "."
rounds = 3
local_steps = 5
round_time = 10
min_nodes = 1
quorum = 1
round_grace = 1
outer = "nesterov"
outer_lr = 0.7
outer_momentum = 0.9
compress = "bf16"
overlap = false
lr = 1e-9
batch_size = 8
save_frozen = false
cloud = "vast"
spot = false
max_price = "$2.50"
disk = 40
image = "base"
cuda = 12.4
model_size = "250 MB"
[roles.worker]
gpus = "auto"
leads = true
[roles.evaluator]
gpus = 0
nodes = 0
cloud = []
follows_checkpoint = true
linger = "1m"
"#;

fn through_json(job: &Job) -> Job {
    serde_json::from_str(&serde_json::to_string(job).unwrap()).unwrap()
}

#[test]
fn every_key_survives_json() {
    let job: Job = toml::from_str(EVERY_KEY).unwrap();
    let written = serde_json::to_value(&job).unwrap();
    let schema = schemars::schema_for!(Job).to_value();
    for key in schema["properties"].as_object().unwrap().keys() {
        assert!(written.get(key).is_some(), "add `{key}` to EVERY_KEY");
    }
    let copy = through_json(&job);
    assert_eq!(copy, job);
    assert_eq!(copy.matrix.keys().collect_vec(), ["size", "lr"]);
    assert_eq!(copy.roles.keys().collect_vec(), ["worker", "evaluator"]);
}

#[test]
fn json_has_the_spellings_of_the_config_file() {
    let keys = json!({ "command": "true", "nodes": 2, "gpus": 0.5, "max_run": "12h" });
    let job: Job = serde_json::from_value(keys.clone()).unwrap();
    assert_eq!(serde_json::to_value(&job).unwrap(), keys);
    assert!(serde_json::from_value::<Job>(json!({ "gpuz": 1 })).is_err());
}

#[test]
fn values_that_only_one_of_toml_and_json_has_survive() {
    let keys = json!({ "launcher": { "plugin": "arena", "settings": { "cpu": null } } });
    let job: Job = serde_json::from_value(keys).unwrap();
    assert_eq!(through_json(&job), job);
    let job: Job = toml::from_str("matrix = { clip = [inf, 2020-01-02] }").unwrap();
    let written = serde_json::to_value(through_json(&job)).unwrap();
    assert_eq!(written["matrix"]["clip"], json!(["inf", "2020-01-02"]));
}

#[test]
fn flags_override_the_job_and_a_role_overrides_both() {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        general: GeneralFlags,
        #[command(flatten)]
        rental: RentalFlags,
    }
    let job = |text: &str| toml::from_str::<Job>(text).unwrap();
    let mut merged = job("cpus = 1\nretries = 1\ntags = 'a'\non = 'x'\nactivate = 'true'");
    let line = "run --cpus 2 --tag b --on y --environment none --spot";
    let flags = Flags::parse_from(line.split(' '));
    merged.apply_general_flags(&flags.general);
    merged.apply_rental_flags(&flags.rental);
    let rest = "retries = 1\ntags = ['a', 'b']\non = 'y'\nenvironment = 'none'\nspot = true";
    assert_eq!(merged, job(&format!("cpus = 2\n{rest}")));
    let role = toml::from_str("cpus = 3").unwrap();
    assert_eq!(merged.with_role(&role), job(&format!("cpus = 3\n{rest}")));
}
