//! Tests a job's options: priorities, retries, limits, dependencies, sweeps, ports and secrets.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use schedhost_test_support::wait;
use serde_json::json;

use crate::world::{GATE, Running, World, assert_contains, each, files, output, require_ssh};

#[test]
fn a_higher_priority_starts_sooner() {
    let world = World::new();
    world.add_local("cpus = 1");
    world.detach(&[], &format!("touch @OUT@/begun; {GATE}"));
    world.await_file("begun");
    for (name, priority) in [("low", "-1"), ("usual", "0"), ("high", "5")] {
        world.detach(&["--priority", priority], &format!("echo {name} >>@OUT@/order"));
    }
    world.open_gate();
    world.ok(&["wait", "2", "3", "4"]);
    assert_eq!(world.read("order"), "high\nusual\nlow\n");
}

#[test]
fn a_retry_is_a_fresh_attempt_and_loses_nothing_of_the_last() {
    let world = World::new();
    let line = "echo $SCHEDHOST_ATTEMPT | tee -a note; [ $SCHEDHOST_ATTEMPT = 3 ] || exit 9";
    assert_eq!(world.sh(&["--retries", "1", "--json"], line).exits(9).job()["attempts"], 2);
    let job = world.sh(&["--retries", "5", "--output", "note", "--json"], line).exits(0).job();

    assert_eq!(job["attempts"], 3);
    assert_eq!(fs::read_to_string(output(&job, "note")).unwrap(), "3\n");
    assert_eq!(fs::read_to_string(output(&job, "../outputs/note")).unwrap(), "1\n");
    assert_eq!(
        (world.ok(&["logs", "2"]), world.ok(&["logs", "2", "--attempt", "1"])),
        ("3\n".into(), "1\n".into())
    );
}

#[test]
fn a_job_that_waits_past_its_limit_fails_and_says_why() {
    let world = World::new();
    world.add_local("cpus = 1");
    world.detach(&[], GATE);
    world
        .sh(&["--max-wait", "300ms"], "touch @OUT@/ran")
        .exits(1)
        .says(&["max_wait of 300ms", "make room"]);
    assert!(!world.out("ran").exists());
}

#[test]
fn dependents_wait_for_success_and_resume_reruns_only_what_did_not_succeed() {
    let world = World::new();
    world.configure(
        "[jobs.last]\ncommand = 'echo last >>@OUT@/ran'\nafter = 'sweep'\n\
         [jobs.sweep]\ncommand = 'echo {n} >>@OUT@/ran; [ {n} != 2 ] || [ -e @OUT@/gate ] || exit 5'\n\
         matrix = { n = [1, 2, 3] }\nmax_parallel = 1",
    );
    let jobs = world.run(&["run", "--json"]).exits(5).jobs();
    assert_eq!(each(&jobs, "name"), json!(["sweep[n=1]", "sweep[n=2]", "sweep[n=3]", "last"]));
    assert_eq!(each(&jobs, "state"), json!(["succeeded", "failed", "succeeded", "cancelled"]));
    assert_eq!(jobs[3]["reason"], "job 2, which it comes after, failed");

    world.open_gate();
    world.ok(&["resume"]);
    assert_eq!(world.read("ran"), "1\n2\n3\n2\nlast\n");
    world.sh(&["--after", "last"], "true").exits(0);
}

#[test]
fn a_sweep_keeps_to_its_cap_and_fills_in_its_values() {
    let world = World::new();
    world.add_local("cpus = 8");
    world.write("job.sh", &format!("#!/bin/sh\necho \"$1 $OPT\" >>@OUT@/begun; {GATE}"));
    world.configure(
        "[jobs.s]\ncommand = ['./job.sh', '--lr={lr}']\nenv = { OPT = '{opt}' }\nmax_parallel = 2\n\
         matrix = { lr = [0.1, 1e-5], opt = ['a b', '$x'] }",
    );
    world.ok(&["run", "--detach"]);
    wait::until("two have begun", || world.read("begun").lines().count() == 2);
    world.await_shown("3", "a sweep that runs 2 at a time");
    assert_eq!(each(&world.jobs(), "state"), json!(["running", "running", "queued", "queued"]));

    world.open_gate();
    world.ok(&["wait", "s"]);
    assert_contains(
        &world.read("begun"),
        &["--lr=0.1 a b\n", "--lr=0.1 $x\n", "--lr=1e-5 a b\n", "--lr=1e-5 $x\n"],
    );
}

#[test]
fn a_forwarded_port_reaches_the_job() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    assert_forwards(&world);
}

pub fn assert_forwards(world: &World) {
    // The test stands in for the job's server, on the machine's loopback.
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let run = world.start(&[
        "run",
        "--port",
        &service.local_addr().unwrap().port().to_string(),
        "--",
        GATE,
    ]);

    run.await_stderr("http://localhost:");
    let port: u16 = run
        .stderr()
        .split("http://localhost:")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert_ne!(port, service.local_addr().unwrap().port(), "that one is taken here");
    let mut browser = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let mut page = String::new();
    service.accept().unwrap().0.write_all(b"scalars").unwrap();
    browser.read_to_string(&mut page).unwrap();
    assert_eq!(page, "scalars");

    world.open_gate();
    run.finish().exits(0);
}

#[test]
fn a_secret_reaches_the_job_and_no_file_or_process_list() {
    require_ssh!();
    let world = World::new();
    let secret = format!("s3cret '$x\" {}", fastrand::u64(..));
    let server = world.add_machine("lab", "");
    world.configure(&format!(
        "[jobs.a]\nsecrets = 'TOKEN'\nsetup = 'printenv TOKEN >@OUT@/in-setup'\n\
         command = 'printenv TOKEN >@OUT@/in-job; {GATE}; exit 3'"
    ));
    let run =
        Running::start(world.command(&["run", "--report", "report.html"]).env("TOKEN", &secret));
    wait::until("the job has it", || world.read("in-job") == format!("{secret}\n"));
    assert_eq!(world.read("in-setup"), format!("{secret}\n"));
    let command_lines =
        world.processes().into_iter().map(|pid| format!("/proc/{pid}/cmdline").into());
    let tail = secret.rsplit(' ').next().unwrap();
    let leaks = |path: &std::path::PathBuf| {
        String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(tail)
    };
    assert_eq!(command_lines.into_iter().find(leaks), None);

    world.open_gate();
    run.finish().exits(3);
    let stored = [world.project(), world.home(), server.home()]
        .into_iter()
        .flat_map(|folder| files(&folder));
    assert_eq!(stored.filter(|path| path.is_file()).find(leaks), None);
}

#[test]
fn a_secret_that_a_job_prints_stays_out_of_its_log_record_and_report() {
    let world = World::new();
    let mut run = world.command(&[
        "run",
        "--secret",
        "TOKEN",
        "--report",
        "@OUT@/r.html",
        "--",
        "echo bad $TOKEN; exit 1",
    ]);
    Running::start(run.env("TOKEN", "hunter2")).finish().exits(1);
    assert_eq!(world.job("1")["reason"], "rank 0 on local exited with code 1: bad *******");
    assert_eq!(world.ok(&["logs"]), "bad *******\n");
    world.ok(&["report", "--output", "@OUT@/later.html"]);
    assert!(!(world.read("r.html") + &world.read("later.html")).contains("hunter2"));
}

#[test]
fn after_a_restart_without_its_secret_a_job_waits_and_names_it() {
    let world = World::new();
    let serve = world.serve();
    world.detach(&["--name", "first"], GATE);
    let mut submit = world.command(&[
        "run",
        "-d",
        "--secret",
        "TOKEN",
        "--after",
        "first",
        "--",
        "test $TOKEN = two",
    ]);
    Running::start(submit.env("TOKEN", "one")).finish().exits(0);
    serve.kill();

    let _serve = world.serve();
    world.open_gate();
    world.await_shown("2", "waits for the secret TOKEN");
    let resume = Running::start(world.command(&["resume", "2"]).env("TOKEN", "two"));
    resume.finish().exits(0);
}
