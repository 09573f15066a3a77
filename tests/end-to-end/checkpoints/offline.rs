//! Tests that a machine takes snapshots while the host is away, and that a job resumes from them.

use std::{os::unix::fs::MetadataExt, path::Path};

use super::*;

/// Shell text that prints the first line of each restored weights file, if there is a save. It also
/// defines `put STEP FILE...`, which overwrites files in place, and `tear`, which dies in a save.
const PRELUDE: &str = r#"
    [ $# = 0 ] || { echo resumed $(for f in ckpt/*.pt; do head -n 1 $f; done); exit; }
    put() { n=$1; shift; mkdir -p ckpt; for f; do yes $n | head -n 2000 >ckpt/$f.pt; done; }
    tear() { exec 3>ckpt/a.pt; echo half >&3; kill -9 $$; }
    echo $$ >@OUT@/pid; (cd ..; pwd) >@OUT@/member"#;
const KEYS: &str = "retries = 1\nresume_args = '--resume'";

/// Starts a job, and stops the scheduler once the script has reached `pause away`. If `saved` is
/// given, the host first gets the save of that step.
fn leave(keys: &str, saved: Option<&str>, script: &str) -> (World, Sshd) {
    let (world, server) = start_job(keys, &format!("{PRELUDE}\n{script}"));
    world.await_file("at-away");
    if let Some(step) = saved {
        wait::until("the host has the save", || first_lines(&host_copy(&world)) == step);
    }
    world.ok(&["stop"]);
    unpause(&world, "away");
    (world, server)
}

fn first_lines(checkpoint: &Path) -> String {
    let mut files = files(checkpoint);
    files.retain(|file| file.extension().is_some_and(|extension| extension == "pt"));
    files.sort();
    let texts = files.iter().map(|file| fs::read_to_string(file).unwrap_or_default());
    let lines = texts.map(|text| text.lines().next().unwrap_or_default().to_owned());
    lines.collect::<Vec<_>>().join(" ")
}

/// Returns the copies in the committed snapshots, oldest first.
fn snapshots(world: &World) -> Vec<PathBuf> {
    let store = Path::new(world.read("member").trim()).join("offline-snapshots");
    let folders = fs::read_dir(store).into_iter().flatten().flatten().map(|entry| entry.path());
    let committed = folders.filter(|folder| folder.extension().is_none());
    let mut copies: Vec<_> = committed.map(|folder| folder.join("files/ckpt")).collect();
    copies.sort();
    copies
}

#[track_caller]
fn await_snapshots(world: &World, expected: &[&str]) {
    wait::until(&format!("the snapshots are {expected:?}"), || {
        snapshots(world).iter().map(|copy| first_lines(copy)).collect::<Vec<_>>() == expected
    });
}

/// Lets the script go past `pause die`, and returns what the retry prints.
fn resume_after_death(world: &World) -> String {
    unpause(world, "die");
    wait::until("it has ended", || !is_alive(&world.read("pid")));
    world.ok(&["wait"]);
    world.ok(&["logs"])
}

#[test]
fn a_job_that_dies_in_a_save_resumes_from_the_save_before_it() {
    require_ssh!();
    let script = "put 1 a b; pause away
        exec 4>ckpt/train.log; (while [ ! -e @OUT@/die ]; do echo line >&4; sleep 0.02; done) &
        put 2 a b; pause next; put 3 a b; pause last; put 4 a b; pause die; tear";
    let (world, _server) = leave(KEYS, Some("1 1"), script);
    await_snapshots(&world, &["2 2"]);
    unpause(&world, "next");
    await_snapshots(&world, &["2 2", "3 3"]);
    unpause(&world, "last");
    await_snapshots(&world, &["3 3", "4 4"]);
    assert_eq!(resume_after_death(&world), "resumed 4 4\n");
    assert_contains(&world.ok(&["show", "a"]), &["a.pt is much shorter than it was"]);
    world.assert_nothing_left();
}

#[test]
fn pauses_between_the_files_of_a_save_do_not_mix_two_saves() {
    require_ssh!();
    let script =
        "pause away; put 1 a b c; pause a; put 2 a; pause b; put 2 b; pause die; kill -9 $$";
    let (world, _server) = leave(&format!("{KEYS}\ncheckpoint_every = 1"), None, script);
    await_snapshots(&world, &["1 1 1"]);
    unpause(&world, "a");
    await_snapshots(&world, &["1 1 1", "2 1 1"]);
    unpause(&world, "b");
    await_snapshots(&world, &["1 1 1", "2 2 1"]);
    let inode = |copy: &PathBuf| fs::metadata(copy.join("c.pt")).unwrap().ino();
    let inodes: Vec<_> = snapshots(&world).iter().map(inode).collect();
    assert_eq!(inodes[0], inodes[1], "an unchanged file is stored once");
    assert_eq!(resume_after_death(&world), "resumed 1 1 1\n");
}

#[test]
fn a_snapshot_of_a_pause_does_not_discredit_the_save_that_was_finished() {
    require_ssh!();
    // The files' times are set, so that the gaps between them do not depend on the computer's load.
    let script = "t=$(($(date +%s) + 600)); at() { touch -d @$t.$1 ckpt/$2.pt; }
        pause away; put 2 b; at 1 b; put 3 a; at 8 a; pause die; put 3 b; at 9 b; kill -9 $$";
    let (world, _server) = leave(KEYS, None, script);
    await_snapshots(&world, &["3 2"]);
    assert_eq!(resume_after_death(&world), "resumed 3 3\n");
}

#[test]
fn a_host_that_returns_during_a_save_gets_the_one_before_and_deletes_the_snapshots() {
    require_ssh!();
    let script = "pause away; put 1 a b; pause next; exec 3>ckpt/a.pt; pause die; tear";
    let (world, _server) = leave(KEYS, None, script);
    await_snapshots(&world, &["1 1"]);
    unpause(&world, "next");
    world.await_file("at-die");
    let _scheduler = world.serve();
    await_snapshots(&world, &[]);
    assert_eq!(first_lines(&host_copy(&world)), "1 1");
    assert_eq!(resume_after_death(&world), "resumed 1 1\n");
}

#[test]
fn a_time_limit_takes_a_snapshot_before_its_signal() {
    require_ssh!();
    // With this period, only the time limit can take a snapshot.
    let keys = "resume_args = '--resume'\ncheckpoint_every = '1h'\nmax_run = '8s'";
    let (world, _server) = leave(keys, None, "trap tear TERM; pause away; put 1 a b; pause never");
    wait::until("it has ended", || !is_alive(&world.read("pid")));
    world.run(&["wait"]);
    assert_contains(&world.ok(&["show", "a"]), &["timed out"]);
    assert_eq!(first_lines(&host_copy(&world)), "1 1");
    world.ok(&["resume", "a"]);
    assert_eq!(world.ok(&["logs"]), "resumed 1 1\n");
}
