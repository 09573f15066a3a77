//! Tests that growing logs are pushed to the commands that follow them, whole and only once.

use std::fs;

use itertools::Itertools;
use schedhost_api::{Update, Updates, requests::Watch};
use schedhost_core::JobId;
use schedhost_test_support::wait;
use tokio::time::timeout;

use crate::{
    api::connect,
    world::{GATE, World},
};

/// Returns shell text that waits until a scratch file exists.
fn until_exists(name: &str) -> String {
    format!("until [ -e @OUT@/{name} ]; do sleep 0.05; done")
}

fn numbers(last: u32) -> String {
    (1..=last).join("\n") + "\n"
}

/// Returns the path and size of the stream's next log, or `None` if a job ends first.
async fn next_log(updates: &mut Updates) -> Option<(String, u64)> {
    loop {
        match timeout(wait::TIMEOUT, updates.next()).await.unwrap().unwrap() {
            Update::Log(log) => return Some((log.path, log.size)),
            Update::Job(job) if job.has_ended() => return None,
            _ => {}
        }
    }
}

#[tokio::test]
async fn the_stream_lists_the_logs_and_then_sends_only_those_that_grow() {
    let world = World::new();
    let _scheduler = world.serve();
    world.detach(&[], &format!("echo a; {}; echo bc >&2; {GATE}; echo d", until_exists("more")));
    wait::until("the first line is copied", || world.ok(&["logs", "1"]) == "a\n");

    let request = Watch { jobs: vec![JobId(1)], after: None, logs: true };
    let mut updates = connect(&world).await.watch(&request).await.unwrap();
    assert_eq!(next_log(&mut updates).await, Some(("logs/0/0.out".into(), 2)));
    fs::write(world.out("more"), "").unwrap();
    assert_eq!(next_log(&mut updates).await, Some(("logs/0/0.err".into(), 3)));
    world.open_gate();
    assert_eq!(next_log(&mut updates).await, Some(("logs/0/0.out".into(), 4)));
    assert_eq!(next_log(&mut updates).await, None);
}

#[test]
fn a_flood_is_followed_across_the_death_of_the_scheduler() {
    let world = World::new();
    let scheduler = world.serve();
    let flood = "seq 2 1000000";
    world.detach(
        &[],
        &format!("echo 1; {}; {flood}; {GATE}; seq 1000001 1100000", until_exists("flood")),
    );
    let follow = world.start(&["logs", "-f", "1"]);
    wait::until("it follows", || follow.stdout() == "1\n");
    fs::write(world.out("flood"), "").unwrap();
    wait::until("the flood arrives", || follow.stdout().len() > 2);
    scheduler.kill();

    wait::until("the rest of the flood arrives", || follow.stdout().ends_with("\n1000000\n"));
    world.open_gate();
    assert!(follow.finish().exits(0).stdout == numbers(1_100_000), "the output differs");
}

#[test]
fn following_begins_at_the_tail_and_prints_an_ended_job_once() {
    let world = World::new();
    let _scheduler = world.serve();
    world.sh(&[], "printf 'old\\nunfinished'").exits(0);
    world.detach(&[], &format!("seq 3; {GATE}; seq 4 5"));
    wait::until("the first lines are copied", || world.ok(&["logs", "2"]) == numbers(3));

    let follow = world.start(&["logs", "-f", "--tail", "1", "1", "2"]);
    wait::until("it follows", || follow.stdout().contains("[job 2] 3"));
    world.open_gate();
    let expected = "[job 1] unfinished\n[job 2] 3\n[job 2] 4\n[job 2] 5\n";
    assert_eq!(follow.finish().exits(0).stdout, expected);
}

#[test]
fn the_output_of_setup_is_followed_as_it_grows() {
    let world = World::new();
    let _scheduler = world.serve();
    let setup = format!("echo one; {}; echo two; {GATE}", until_exists("more"));
    world.configure(&format!("[jobs.main]\ncommand = \"true\"\nsetup = {setup:?}"));
    world.ok(&["run", "--detach"]);
    let follow = world.start(&["logs", "-f", "--setup", "1"]);
    wait::until("it follows", || follow.stdout().contains("one\n"));
    fs::write(world.out("more"), "").unwrap();
    wait::until("the next line arrives", || follow.stdout().contains("two\n"));
    world.open_gate();
    follow.finish().exits(0);
}

#[test]
fn run_prints_each_line_of_a_sweep_of_short_jobs_once() {
    let world = World::new();
    let values = Vec::from_iter(1..=40);
    let matrix = format!("matrix = {{ n = {values:?} }}");
    world.configure(&format!("[jobs.sweep]\ncommand = \"echo line {{n}}\"\n{matrix}"));
    let expected = values.iter().map(|n| format!("[job {n}] line {n}")).sorted().collect_vec();
    assert_eq!(world.ok(&["run"]).lines().sorted().collect_vec(), expected);
}
