//! Creates this version's folder in `tests/released`. This is done once for each release.

use std::{fs, path::Path};

use schedhost_test_support::wait;
use serde_json::Value;

use super::{QUERIES, list_flags, query_json, world_of};
use crate::{
    renting::{Provider, Rig, TOTAL},
    world::{GATE, Running, checkout, require_numpy},
};

/// Each kind of plugin, with the built-in plugin that represents it.
pub const PLUGINS: [(&str, &str); 5] = [
    ("placement", "policies/backfill"),
    ("acquisition", "policies/cheapest"),
    ("launcher", "launchers/torch-env"),
    ("delegator", "launchers/slurm"),
    ("cloud", "clouds/vast"),
];

/// The config of the frozen project. All workers take the same step, so that the model does not
/// depend on which of them resumes first.
const JOBS: &str = r#"
[machines.here]
local = true
cpus = 8

[jobs.finished]
command = "echo loss=0.5; echo loss=0.25; echo 42 >result"
outputs = "result"
metrics = "loss"
tags = "baseline"
[jobs.failed]
command = "echo failed >>@OUT@/started; test -e @OUT@/gate || exit 3"
[jobs.trained]
command = ["python", "counter.py", "@OUT@", "model['w'] -= rnd.rank"]
nodes = 2
rounds = 4
outer = "nesterov"

[jobs.unattended]
command = "echo unattended >>@OUT@/started; until [ -e @OUT@/away ]; do sleep 0.05; done; echo ended with the host away"
[jobs.rebooted]
command = "echo rebooted $(cat saved 2>/dev/null) | sed 's/ / from /' >>@OUT@/started; echo 7 >saved; @GATE@"
checkpoint = "saved"
checkpoint_every = "100ms"
retries = 1
[jobs.queued]
command = "echo queued >>@OUT@/started"
after = "rebooted"
[jobs.training]
command = ["python", "counter.py", "@OUT@", "model['w'] -= rnd.rank; rnd.number < 3 or gate()"]
nodes = 2
rounds = 4
outer = "nesterov"
retries = 1
"#;

#[test]
#[ignore = "writes a release's fixtures"]
fn freeze() {
    let python = require_numpy!();
    let release = checkout().join("tests/released").join(env!("CARGO_PKG_VERSION"));
    assert!(!release.join("world.tar.gz").exists(), "a release's fixtures are never made again");
    fs::create_dir_all(&release).unwrap();
    let built = checkout().join("plugins");
    for (kind, name) in PLUGINS {
        fs::copy(built.join(format!("{name}.wasm")), release.join(format!("{kind}.wasm"))).unwrap();
    }
    fs::copy(built.join("clouds/vast.recording.json"), release.join("cloud.recording.json"))
        .unwrap();

    let (world, _lock) = world_of(&release);
    fs::write(release.join("flags.txt"), list_flags(&world, &[]).join("\n") + "\n").unwrap();
    let rig = Rig::within(world.with_programs(&python), Provider::Vast).unwrap();
    rig.add_cloud("", Some(TOTAL));
    rig.sh(&["--name", "rented", "--cloud", "sky", "--gpus", "1"], "true").exits(0);
    rig.write("schedhost.toml", &JOBS.replace("@GATE@", GATE));
    rig.write("counter.py", include_str!("../scripts/counter.py"));
    rig.run(&["run", "--job=finished", "--job=failed", "--job=trained"]).exits(3);

    let run = ["run", "--job=unattended", "--job=rebooted", "--job=queued", "--job=training"];
    let run = rig.start(&run);
    rig.await_shown("training", "round 2 of 4");
    rig.await_shown("rebooted", "checkpoint ");
    rig.await_file("waiting-0");
    rig.await_file("waiting-1");
    run.kill();
    rig.write(rig.out("away"), "");
    let folder = rig.job("unattended")["members"][0]["folder"].as_str().unwrap().to_owned();
    let folder = Path::new(&folder).parent().unwrap();
    let works_there =
        |pid| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(folder));
    wait::until("the job has ended", || !rig.processes().into_iter().any(works_there));
    rig.reboot();

    let answers = Value::from_iter(QUERIES.map(|query| (query, query_json(&rig, query))));
    fs::write(release.join("answers.json"), format!("{answers:#}\n")).unwrap();
    let mut tar = rig.program("tar");
    tar.args(["--exclude=id_ed25519*", "--exclude=__pycache__", "-C", "..", "-czf"]);
    tar.arg(release.join("world.tar.gz")).args(["project", "home", "out"]);
    Running::start(&mut tar).finish().exits(0);
}
