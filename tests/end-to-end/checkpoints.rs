//! Tests that checkpoints are downloaded as they change, and restored wherever the job resumes.

mod busy;
mod endings;
mod fallback;
mod links;
mod offline;
mod trainer;

use std::{fs, path::PathBuf, time::Instant};

use schedhost_test_support::{sshd::Sshd, wait};

use crate::{
    recovery::add_relayed,
    world::{World, assert_contains, files, is_alive, require_ssh},
};

/// Shell functions for a job's script. `pause NAME` creates the scratch file `at-NAME` and waits
/// for [`unpause`]. `save` writes two files in place, `publish` renames one into place, and `step`
/// writes a folder.
const FUNCTIONS: &str = r#"
    pause() { touch @OUT@/at-$1; until [ -e @OUT@/$1 ]; do sleep 0.05; done; }
    save() { mkdir -p ckpt; echo "$1" >ckpt/a; echo "$1" >ckpt/b; }
    publish() { mkdir -p ckpt; echo "$1" >ckpt/state.tmp; mv ckpt/state.tmp ckpt/state; }
    step() { d=ckpt/checkpoint-$1; mkdir -p $d; echo "$1" >$d/model; echo "$1" >$d/state; }"#;

/// Adds the job `a`. A shell wraps its script, as happens to any command that is a string.
fn add_job(world: &World, keys: &str, script: &str) {
    world.write("train.sh", &format!("{FUNCTIONS}\n{script}\n"));
    let every = if keys.contains("checkpoint_every") { "" } else { "checkpoint_every = '100ms'" };
    world.configure(&format!(
        "[jobs.a]\ncommand = 'true; sh train.sh'\ncheckpoint = 'ckpt/'\n{every}\n{keys}"
    ));
}

fn start_job(keys: &str, script: &str) -> (World, Sshd) {
    let world = World::new();
    let server = world.add_machine("lab", "");
    add_job(&world, keys, script);
    world.ok(&["run", "--detach"]);
    (world, server)
}

/// Lets the job's script continue past `pause NAME`, by creating the scratch file `name`.
fn unpause(world: &World, name: &str) {
    fs::write(world.out(name), "").unwrap();
}

/// Returns the path of the host's copy of the checkpoint of job 1's first member.
fn host_copy(world: &World) -> PathBuf {
    world.project().join(".schedhost/jobs/1/checkpoints/0/ckpt")
}

/// Returns the texts of the files in the host's copy, in the order of their names. If the copy is
/// replaced meanwhile, this reads it again, so that all of the texts come from one version.
fn saved_texts(world: &World) -> String {
    let Ok(version) = host_copy(world).canonicalize() else { return String::new() };
    let mut files = files(&version);
    files.sort();
    let texts: Result<String, _> = files.iter().map(fs::read_to_string).collect();
    match texts {
        Ok(texts) if host_copy(world).canonicalize().is_ok_and(|now| now == version) => {
            texts.split_whitespace().collect::<Vec<_>>().join(" ")
        }
        _ => saved_texts(world),
    }
}

#[track_caller]
fn await_saved(world: &World, texts: &str) {
    wait::until(&format!("the checkpoint at home is {texts:?}"), || saved_texts(world) == texts);
}

#[test]
fn a_retry_resumes_from_the_last_whole_checkpoint_and_not_from_a_killed_writers() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    world.write("ckpt/shipped", "0");
    let script = r#"[ $# = 0 ] || { echo "$2:" $(cat ckpt/*); exit; }
        rm ckpt/shipped; save 1; pause die
        exec 3>ckpt/a; echo half >&3; kill -9 $$"#;
    let keys = "retries = 1\nmatrix = { n = [7] }\nresume_args = ['--from', \"it's $n {n}\"]";
    add_job(&world, keys, script);
    let run = world.start(&["run", "--json"]);
    await_saved(&world, "1 1");
    unpause(&world, "die");

    let job = run.finish().exits(0).job();
    assert_eq!(world.ok(&["logs"]), "it's $n 7: 1 1\n");
    assert_eq!(
        fs::read_to_string(format!("{}/a", job["checkpoint"].as_str().unwrap())).unwrap(),
        "1\n"
    );
    assert_contains(&world.ok(&["show", "1"]), &["checkpoints/0/ckpt"]);
}

#[test]
fn what_is_saved_on_term_is_restored_on_another_machine() {
    require_ssh!();
    let world = World::new();
    let servers = ["one", "two"].map(|name| (name, world.add_machine(name, "lost_after = 1")));
    let script = r#"[ "$1" != --resume ] || { echo $SCHEDHOST_MACHINE $(cat ckpt/*); exit; }
        trap 'sleep 0.3; save 2; exit 0' TERM
        echo $SCHEDHOST_MACHINE >@OUT@/first; save 1; pause never"#;
    add_job(&world, "resume_args = '--resume'\ncheckpoint_every = '5s'", script);
    world.ok(&["run", "--detach"]);
    world.await_file("at-never");
    world.ok(&["kill", "a"]);
    world.await_shown("a", "cancelled");
    assert_eq!(saved_texts(&world), "2 2");

    let first = if world.read("first") == "one\n" { 0 } else { 1 };
    let second = 1 - first;
    world.ok(&["stop"]);
    servers[first].1.stop();
    world.ok(&["resume", "a"]);
    assert_eq!(world.ok(&["logs"]), format!("{} 2 2\n", servers[second].0));
    world.assert_nothing_left();
}

#[test]
fn a_stop_keeps_the_save_from_before_the_signal_and_none_that_it_cut_short() {
    require_ssh!();
    for handler in ["kill -9 $$", "exit 1", "sleep 600", "(trap \"\" TERM; sleep 600) & exit 0"] {
        let script = format!("trap 'echo half >ckpt/a; {handler}' TERM; save 1; pause never");
        let (world, _server) = start_job("checkpoint_every = '5s'\ngrace = 1", &script);
        world.await_file("at-never");
        world.ok(&["kill", "a"]);
        world.await_shown("a", "cancelled");
        assert_eq!(saved_texts(&world), "1 1", "{handler}");
        world.assert_nothing_left();
    }
}

#[test]
fn a_program_with_no_shell_around_it_saves_on_term_too() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    let line = format!("{FUNCTIONS}; trap 'save 2; exit 75' TERM; pause never");
    world.detach(&["--checkpoint", "ckpt"], &line);
    world.await_file("at-never");
    world.ok(&["kill", "1"]);
    world.await_shown("1", "cancelled");
    assert_eq!(saved_texts(&world), "2 2");
}

#[test]
fn a_slow_writer_is_waited_for_and_named_once() {
    require_ssh!();
    let script = "save 1; pause write
        { echo 2; echo 2 >ckpt/a; pause finish; echo end; } >ckpt/b";
    let (world, _server) = start_job("", script);
    await_saved(&world, "1 1");
    unpause(&world, "write");
    world.await_shown("a", "b is held open for writing");
    assert_eq!(saved_texts(&world), "1 1");
    unpause(&world, "finish");
    world.ok(&["wait"]);
    assert_eq!(saved_texts(&world), "2 2 end");
    assert_eq!(world.ok(&["show", "a"]).matches("cannot be copied").count(), 1);
}

#[test]
fn many_files_with_pauses_arrive_together() {
    require_ssh!();
    let script = r#"mkdir ckpt
        for step in 1 2; do
            for n in $(seq 450); do echo $step >ckpt/$n; [ $((n % 30)) != 0 ] || sleep 0.15; done
            pause $step
        done"#;
    let (world, _server) = start_job("checkpoint_every = 1", script);
    let mut before = String::new();
    for step in ["1", "2"] {
        let whole = [step; 450].join(" ");
        wait::until("the next is home", || {
            let seen = saved_texts(&world);
            assert!(seen == before || seen == whole, "{seen}");
            seen == whole
        });
        unpause(&world, step);
        before = whole;
    }
    world.ok(&["wait"]);
}

#[test]
fn only_changes_are_downloaded_and_a_killed_host_keeps_the_old_copy() {
    require_ssh!();
    const SIZE: u64 = 20 << 20;
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    let script = format!(
        "save 1; pause grow; {{ head -c {SIZE} /dev/zero | tr '\\0' ' '; echo big; }} >ckpt/c
        pause shrink; rm ckpt/a; echo 2 >ckpt/b; pause empty; rm ckpt/*; touch ckpt/nothing"
    );
    add_job(&world, "", &script);
    let host = world.start(&["run"]);
    await_saved(&world, "1 1");
    unpause(&world, "grow");
    wait::until("the next is on its way", || relay.bytes_down() > 1 << 20);
    host.kill();
    assert!(["1 1", "1 1 big"].contains(&saved_texts(&world).as_str()));

    let host = world.serve();
    await_saved(&world, "1 1 big");
    world.ok(&["stop"]);
    drop(host);
    let before = relay.bytes_down();
    let host = world.start(&["wait"]);
    unpause(&world, "shrink");
    await_saved(&world, "2 big");
    unpause(&world, "empty");
    host.finish().exits(0);
    assert_eq!(saved_texts(&world), "2 big");
    assert!(relay.bytes_down() - before < SIZE);
    assert_eq!(fs::read_dir(host_copy(&world).join("../../../.versions")).unwrap().count(), 1);
}

#[test]
fn a_lost_members_successor_resumes_and_its_own_later_checkpoint_is_refused() {
    require_ssh!();
    let world = World::new();
    let machines =
        ["0", "1"].map(|name| add_relayed(&world, &format!("m{name}"), "lost_after = 1"));
    let script = r#"[ $# = 0 ] || { cat ckpt/a >@OUT@/resumed; pause end; exit; }
        echo ${SCHEDHOST_MACHINE#m} >@OUT@/first; echo $$ >@OUT@/pid
        save 1; pause cut; save 2; pause never"#;
    add_job(&world, "retries = 1\nresume_args = '--resume'", script);
    let run = world.start(&["run"]);
    await_saved(&world, "1 1");
    let (_, relay) = &machines[world.read("first").trim().parse::<usize>().unwrap()];
    relay.refuse();
    relay.cut();
    unpause(&world, "cut");
    world.await_file("at-never");
    world.await_file("at-end");

    relay.restore();
    wait::until("it is killed on contact", || !is_alive(&world.read("pid")));
    unpause(&world, "end");
    run.finish().exits(0);
    assert_eq!((world.read("resumed"), saved_texts(&world)), ("1\n".into(), "1 1".into()));
}

#[test]
fn keys_that_cannot_work_are_refused() {
    for (keys, reason) in [
        ("resume_args = ['--resume']", "has no effect without a checkpoint"),
        ("checkpoint = '.'", "a path of its own"),
        ("checkpoint = 'd/c'\ndata = { d = { on_machine = '/tmp' } }", "a path of its own"),
        ("checkpoint = '{n}'\nmatrix = { n = ['..'] }", "not a path below"),
        ("checkpoint = 'c'\ncheckpoint_every = 0", "the minimum is"),
    ] {
        let world = World::new();
        world.configure(&format!("[jobs.a]\ncommand = 'true'\n{keys}"));
        world.run(&["run"]).exits(2).says(&[reason]);
    }
}
