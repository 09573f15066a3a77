//! Tests this build on what each release made or accepted, which is kept in `tests/released`.

mod freeze;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use itertools::Itertools;
use serde_json::Value;

use crate::world::{Running, World, assert_contains, checkout, output, require_numpy};

/// Commands whose JSON is kept with a release's state folder.
const QUERIES: [&str; 3] = ["ps --all", "rentals", "show finished"];

fn releases() -> Vec<PathBuf> {
    let entries = fs::read_dir(checkout().join("tests/released")).unwrap();
    let releases = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let releases = releases.collect_vec();
    assert!(!releases.is_empty());
    releases
}

/// Creates a release's world and returns it with a lock. Records hold absolute paths, so the world
/// is always at the same path, and the lock keeps it to one test at a time.
fn world_of(release: &Path) -> (World, File) {
    let name = format!("schedhost-{}", release.file_name().unwrap().display());
    let lock = File::open("/tmp").unwrap();
    lock.lock().unwrap();
    (World::at("/tmp".as_ref(), &name), lock)
}

fn query_json(world: &World, query: &str) -> Value {
    world.run(&query.split(' ').chain(["--json"]).collect_vec()).exits(0).json()
}

/// Asserts that `now` still has every value of `then`. It may have more, since later releases may
/// add fields.
#[track_caller]
fn assert_keeps(then: &Value, now: &Value, at: &str) {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => {
            for (key, then) in then {
                let now = now.get(key).unwrap_or_else(|| panic!("{at}.{key} is gone"));
                assert_keeps(then, now, &format!("{at}.{key}"));
            }
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            for (then, now) in then.iter().zip(now) {
                assert_keeps(then, now, at);
            }
        }
        _ => assert_eq!(then, now, "{at}"),
    }
}

/// Returns one line for each flag of `command` and of its subcommands, as `--help` lists them.
fn list_flags(world: &World, command: &[&str]) -> Vec<String> {
    let help = world.ok(&[command, &["--help"]].concat());
    let listed = help.split("\n\n").filter_map(|section| section.strip_prefix("Commands:\n"));
    let inner = listed.flat_map(str::lines).filter_map(|line| line.strip_prefix("  "));
    let inner = inner.filter_map(|line| line.split(' ').next());
    let inner = inner.filter(|name| !["", "help"].contains(name));
    let options =
        help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    let flags = options.flat_map(|line| {
        line.split([' ', ','])
            .filter(|word| !word.is_empty())
            .take_while(|word| word.starts_with('-'))
    });
    let name = [&["schedhost"], command].concat().join(" ");
    let own = flags.map(|flag| format!("{name} {}", flag.split('[').next().unwrap()));
    own.chain(inner.flat_map(|inner| list_flags(world, &[command, &[inner]].concat()))).collect()
}

#[test]
fn every_command_and_flag_is_still_there() {
    let now = list_flags(&World::new(), &[]);
    for release in releases() {
        let then = fs::read_to_string(release.join("flags.txt")).unwrap();
        let gone =
            then.lines().filter(|line| !now.iter().any(|current| current == line)).collect_vec();
        assert!(then.lines().count() > 200 && gone.is_empty(), "{gone:#?}");
    }
}

#[test]
fn other_tools_names_for_flags_still_work() {
    for (command, flag) in [("run", "--docker-image"), ("replay", "--log_path")] {
        assert!(World::new().ok(&[command, flag, "value", "--help"]).contains("Usage"));
    }
}

#[test]
fn configs_are_still_accepted() {
    for release in releases() {
        for project in fs::read_dir(release.join("projects")).unwrap() {
            let world = World::new();
            let project = project.unwrap().path();
            let world = world.with_variable("SCHEDHOST_STATE_DIR", "state");
            let plan = world.run(&["run", project.to_str().unwrap(), "--dry-run", "--json"]);
            assert!(!plan.exits(0).jobs().is_empty());
        }
    }
}

#[test]
fn compiled_plugins_still_keep_their_rules_and_run_a_job() {
    for release in releases() {
        let world = World::new();
        let plugin = |kind| format!("{}/{kind}.wasm", release.display());
        for kind in freeze::PLUGINS.map(|(kind, _)| kind) {
            world.ok(&["plugin", "test", &plugin(kind), "--cases", "2"]);
        }
        let chosen = ["placement", "acquisition", "launcher"].map(plugin);
        let flags = chosen.iter().flat_map(|file| ["--plugin", file]).collect_vec();
        assert_eq!(world.sh(&flags, "echo $WORLD_SIZE").exits(0).stdout, "1\n");
    }
}

#[test]
fn a_state_folder_opens_whole_and_its_interrupted_jobs_go_on() {
    let python = require_numpy!();
    for release in releases() {
        let (world, _lock) = world_of(&release);
        let world = world.with_programs(&python);
        let mut tar = world.program("tar");
        tar.args(["--no-same-owner", "-C", "..", "-xzf"]).arg(release.join("world.tar.gz"));
        Running::start(&mut tar).finish().exits(0);

        let then: Value =
            serde_json::from_slice(&fs::read(release.join("answers.json")).unwrap()).unwrap();
        for query in QUERIES {
            assert_keeps(&then[query], &query_json(&world, query), query);
        }
        assert_eq!(world.ok(&["logs", "finished"]), "loss=0.5\nloss=0.25\n");
        assert_eq!(fs::read_to_string(output(&world.job("finished"), "result")).unwrap(), "42\n");
        world.ok(&["report", "finished", "trained", "rented", "--output", "@OUT@/report.html"]);
        assert_contains(&world.read("report.html"), &["value 2: 0.2500", "Rounds", "RTX 4090"]);

        world.open_gate();
        world.ok(&["wait", "unattended", "rebooted", "queued", "training"]);
        world.ok(&["resume", "failed"]);
        let started = world.read("started");
        let once = ["failed", "failed", "queued", "rebooted", "rebooted from 7", "unattended"];
        assert_eq!(started.lines().sorted().collect_vec(), once);
        assert_eq!(world.ok(&["logs", "unattended"]), "ended with the host away\n");
        let resumed = world.job("training");
        let whole = world.job("trained");
        assert_eq!(resumed["rounds"].as_array().map(Vec::len), Some(4));
        let [resumed, whole] = [resumed, whole].map(|job| job["metrics"]["w"].as_f64().unwrap());
        assert!((resumed - whole).abs() < 1e-9, "the momentum was lost: {resumed}, not {whole}");
        world.assert_nothing_left();
    }
}
