//! A state folder that is removed, moved, shared by projects, or cut off from power.

use std::{fs, path::Path};

use schedhost_test_support::{suite, wait};
use serde_json::json;

use crate::world::{
    GATE, Outcome, Running, World, assert_contains, each, files, has_root, output, require_ssh,
};

/// It writes to its log and its output until the gate opens.
const CHATTY: &str = "touch @OUT@/up; until [ -e @OUT@/gate ]; do echo old | tee result; sleep 0.05; \
                      done; echo done";

fn remove_state(world: &World) {
    let state = world.project().join(".schedhost");
    wait::until("the state folder is removed", || fs::remove_dir_all(&state).is_ok());
}

fn has_scheduler(world: &World) -> bool {
    let command_of = |pid: rustix::process::Pid| {
        fs::read_to_string(format!("/proc/{}/cmdline", pid.as_raw_nonzero())).unwrap_or_default()
    };
    world.processes().into_iter().any(|pid| command_of(pid).contains("serve\0--background"))
}

#[test]
fn a_scheduler_whose_folder_is_removed_exits_and_writes_nothing_more() {
    let world = World::new();
    let run = world.start(&["run", "--output", "result", "--", "sh", "-c", CHATTY]);
    world.await_file("up");
    remove_state(&world);
    run.finish().exits(1).says(&[".schedhost was removed", "`schedhost wait` reattaches"]);
    assert!(!world.project().join(".schedhost").exists());

    world.open_gate();
    let job = world
        .run(&["wait", "--json"])
        .exits(0)
        .says(&["warning: the records in", "restored"])
        .job();
    assert_eq!(fs::read_to_string(output(&job, "result")).unwrap(), "old\n");
    assert!(world.ok(&["logs", "1"]).ends_with("old\ndone\n"));
    world.assert_nothing_left();
    assert_eq!(files(&world.home().join(".local/state")), [] as [&Path; 0]);
}

#[test]
fn the_next_job_gets_nothing_of_the_one_whose_folder_was_removed() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "cpus = 2");
    world.detach(&["--name", "old", "--output", "result"], CHATTY);
    world.detach(&["--name", "queued", "--cpus", "2"], "true");
    world.await_file("up");
    remove_state(&world);

    let new = world.sh(&["--output", "result", "--json"], "echo new | tee result").exits(0).job();
    assert_eq!(each(&world.jobs(), "state"), json!(["running", "cancelled", "succeeded"]));
    assert_contains(&world.ok(&["show", "queued"]), &["its records were removed"]);
    world.ok(&["kill", "old"]);
    world.ok(&["stop"]);
    assert_eq!(world.ok(&["logs", &new["id"].to_string()]), "new\n");
    assert_eq!(fs::read_to_string(output(&new, "result")).unwrap(), "new\n");
    world.assert_nothing_left();
}

#[test]
fn jobs_are_found_when_the_whole_project_went_while_no_scheduler_ran() {
    let world = World::new();
    world.write("doomed/schedhost.toml", "");
    world.ok(&["-C", "doomed", "run", "--detach", "--", "sh", "-c", CHATTY]);
    world.await_file("up");
    world.ok(&["-C", "doomed", "stop"]);
    fs::remove_dir_all(world.project().join("doomed")).unwrap();

    let state = world.project().join("doomed/.schedhost");
    let advice = format!("SCHEDHOST_STATE_DIR={}", state.display());
    assert_contains(&world.ok(&["doctor"]), &["jobs: 1", &advice]);
    let mut kill = world.command(&["kill", "--all-projects", "--yes"]);
    Running::start(kill.env("SCHEDHOST_STATE_DIR", state)).finish().exits(0).says(&["cancelled"]);
    world.assert_nothing_left();
}

#[test]
fn a_renamed_project_keeps_its_jobs_and_a_new_one_in_its_place_gets_none() {
    let world = World::new();
    world.write("one/schedhost.toml", "");
    world.ok(&["-C", "one", "run", "--detach", "--name", "train", "--", "sh", "-c", CHATTY]);
    world.await_file("up");
    fs::rename(world.project().join("one"), world.project().join("two")).unwrap();
    wait::until("the scheduler has exited", || !has_scheduler(&world));
    assert!(!world.project().join("one").exists());

    assert_eq!(world.run(&["-C", "two", "ps", "--json"]).exits(0).job()["name"], "train");
    world.write("one/schedhost.toml", "");
    assert_eq!(world.run(&["-C", "one", "ps", "--all", "--json"]).exits(0).jobs().len(), 0);
    world.ok(&["-C", "two", "kill", "train"]);
    world.assert_nothing_left();
}

#[test]
fn names_tags_and_all_jobs_mean_those_of_this_project() {
    let world = World::new();
    let state = world.out("state");
    let world = world.with_variable("SCHEDHOST_STATE_DIR", state.to_str().unwrap());
    for project in ["a", "b"] {
        let job = format!("command = 'echo {project}; {GATE}'\ntags = ['big']\ncpus = 0.1");
        world.write(format!("{project}/schedhost.toml"), &format!("[jobs.train]\n{job}"));
        world.ok(&["-C", project, "run", "--detach"]);
    }
    world.ok(&["-C", "b", "run", "--detach", "--name", "theirs", "--cpus", "0.1", "--", "true"]);
    let in_a = |line: &str| -> Outcome {
        world.run(&["-C", "a"].into_iter().chain(line.split(' ')).collect::<Vec<_>>())
    };
    let ids = |line: &str| each(&in_a(&format!("{line} --json")).exits(0).jobs(), "id");

    for line in ["ps --all", "ps train", "ps --tag big", "show", "show train"] {
        assert_eq!(ids(line), json!([1]), "{line}");
    }
    assert_eq!(ids("ps --all --all-projects"), json!([1, 2, 3]));
    assert_eq!(ids("show 2"), json!([2]));
    wait::until("the job has logged", || in_a("logs").stdout == "a\n");
    for line in ["kill theirs", "resume theirs", "wait theirs", "run --after theirs -- true"] {
        in_a(line).exits(2).says(&["in this project", "job 3 of the project", "/b"]);
    }
    assert_eq!(ids("kill train"), json!([1]));
    for line in ["kill --tag big", "kill --yes"] {
        in_a(line).exits(0).says(&["nothing to kill"]);
    }
    in_a("run --after train -- true").exits(1).says(&["job 1"]);
    assert_eq!(world.job("2")["state"], "running");
    world.open_gate();
    world.ok(&["-C", "b", "wait", "train"]);
    world.assert_nothing_left();
}

/// The image of a mounted file system lacks whatever is only in the kernel's cache, so a copy of it
/// is the disk as a power cut would leave it.
const POWER_CUT: &str = r#"set -e
cd @OUT@
truncate -s 128M disk.img
mkfs.ext4 -q disk.img
mkdir before after
mount -o loop,commit=600 disk.img before
cd -
export SCHEDHOST_STATE_DIR=@OUT@/before/state
"$0" run --detach >/dev/null
cp @OUT@/disk.img @OUT@/cut.img
"$0" stop
mount -o loop @OUT@/cut.img @OUT@/after
SCHEDHOST_STATE_DIR=@OUT@/after/state "$0" ps --json
"#;

#[test]
fn acknowledged_jobs_survive_a_power_cut() {
    let world = World::new();
    if !has_root("a power cut") {
        return;
    }
    let can_mount = "unshare -m true && losetup --find && command -v mkfs.ext4";
    if !world.program("sh").args(["-c", can_mount]).output().unwrap().status.success() {
        return suite::skip("a power cut", "loop devices, and the right to mount");
    }
    // Records this large go to sled's blob files as well as to its log.
    let padding = "x".repeat(200_000);
    world.configure(&format!(
        "[machines.away]\nssh = 'nobody@127.0.0.1:1'\n\
         [jobs.train]\ncommand = 'true'\nmax_wait = '1h'\nenv = {{ PADDING = '{padding}' }}\n\
         matrix = {{ seed = [1, 2, 3] }}"
    ));
    world.write(world.out("cut.sh"), POWER_CUT);
    let script = fs::read_to_string(world.out("cut.sh")).unwrap();
    let mut cut = world.program("unshare");
    cut.args(["-m", "sh", "-c", &script, env!("CARGO_BIN_EXE_schedhost")]);
    let stdout = Running::start(&mut cut).finish().exits(0).stdout;
    let listing: serde_json::Value =
        serde_json::from_str(&stdout[stdout.find('{').unwrap()..]).unwrap();
    assert_eq!(each(listing["jobs"].as_array().unwrap(), "id"), json!([1, 2, 3]));
}

#[test]
fn archived_jobs_are_shown_resumed_and_depended_on_like_recent_ones() {
    let world = World::new();
    world.add_local("cpus = 2");
    let seeds = Vec::from_iter(1..=500);
    world.configure(&format!(
        "[jobs.old]\ncommand = ['sh', '-c', 'echo loss=0.5; test -e @OUT@/fixed']\n\
         tags = ['early']\nmetrics = ['loss']\n\
         [jobs.filler]\ncommand = ['true', '{{seed}}']\ncpus = 100\nmatrix = {{ seed = {seeds:?} }}\n\
         [jobs.next]\ncommand = 'true'\nafter = ['old']"
    ));
    world.run(&["run", "--job", "old"]).exits(1);
    let before = world.job("old");
    // No machine can hold these, so they end at once.
    world.run(&["run", "--job", "filler"]).says(&["the machines cannot provide"]);
    assert!(world.project().join(".schedhost/db.archive/0").exists());

    assert_eq!(world.job("old"), before);
    assert_eq!(world.ok(&["logs", "--tag", "early"]), "loss=0.5\n");
    assert_eq!(world.jobs().len(), 501);
    world.write(world.out("fixed"), "");
    world.ok(&["resume", "old"]);
    world.ok(&["run", "--job", "next"]);
    assert_eq!(world.job("old")["state"], "succeeded");
    assert_eq!(world.jobs().len(), 502);

    // A new database numbers its jobs after the archived ones, even if it first resumes one of those.
    fs::remove_dir_all(world.project().join(".schedhost/db")).unwrap();
    let archived = world.jobs().len();
    world.run(&["resume", "2"]).says(&["the machines cannot provide"]);
    assert_eq!(world.sh(&[], "echo new").exits(0).stdout, "new\n");
    assert_eq!(world.jobs().len(), archived + 1);
}
