//! Tests watching and controlling jobs from other terminals.

use std::fs;

use rustix::process::Signal;
use schedhost_test_support::wait;
use serde_json::json;

use crate::world::{GATE, Running, World, assert_contains, each, require_ssh};

#[test]
fn a_command_keeps_its_streams_and_its_exit_code() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    let line = r"printf 'a\r\000\377'; echo one >&2; echo two >/dev/stderr; exit 42";
    let run = world.sh(&[], line).exits(42).says(&["one\ntwo\n"]);
    assert_eq!(run.bytes, b"a\r\0\xff");

    let logs = world.run(&["logs", "1"]).exits(0);
    assert_eq!((logs.bytes, logs.stderr.as_str()), (run.bytes, "one\ntwo\n"));
    let job = world.run(&["wait", "1", "--json"]).exits(42).job();
    assert_eq!(
        (&job["state"], &job["exit_code"], &job["attempts"]),
        (&json!("failed"), &json!(42), &json!(1))
    );
    assert_eq!(job["cost_usd"], 0.0);
    world.sh(&[], "kill -9 $$").exits(137).says(&["signal 9"]);
}

#[test]
fn other_terminals_see_and_join_a_run() {
    let world = World::new();
    world.add_local("cpus = 1");
    let run = world.start(&[
        "run",
        "--name",
        "first",
        "--tag",
        "x",
        "--",
        &format!("echo begun; {GATE}"),
    ]);
    wait::until("it runs", || run.stdout() == "begun\n");
    let follow = world.start(&["logs", "first", "-f"]);
    let second = world.detach(&["--name", "second", "--tag", "x", "--tag", "y"], "echo done");

    world.await_shown("second", "waits for running jobs to make room");
    assert_contains(&world.ok(&["ps"]), &["first", "running", "second", "queued"]);
    assert_eq!(
        each(&world.run(&["ps", "--tag", "x", "--tag", "y", "--json"]).jobs(), "name"),
        json!(["second"])
    );
    assert_eq!(world.run(&["machines", "--json"]).json()["machines"][0]["free_cpus"], 0.0);

    world.open_gate();
    run.finish().exits(0);
    assert_eq!(follow.finish().exits(0).stdout, "begun\n");
    // No command waits for the second job, so the scheduler that `run` left behind must finish it.
    world.assert_nothing_left();
    assert_eq!(world.job(&second)["state"], "succeeded");
    assert_eq!(world.run(&["ps", "--json"]).json(), json!({ "jobs": [] }));
    world.ok(&["report", "--tag", "x", "--output", "@OUT@/r.html"]);
    assert_contains(&world.read("r.html"), &["second"]);
}

#[test]
fn many_commands_at_once_share_one_store() {
    let world = World::new();
    let runs: Vec<_> = (0..8)
        .map(|n| world.start(&["run", "--", &format!("echo {n} >>@OUT@/ran; echo {n}")]))
        .collect();
    let lists: Vec<_> = (0..8).map(|_| world.start(&["ps", "--all"])).collect();
    for (n, run) in runs.into_iter().enumerate() {
        assert_eq!(run.finish().exits(0).stdout, format!("{n}\n"));
    }
    for list in lists {
        list.finish().exits(0);
    }
    assert_eq!(world.read("ran").lines().count(), 8);
    world.assert_nothing_left();
}

#[test]
fn a_closed_terminal_cancels_nothing() {
    let world = World::new();
    let run = world.start(&["run", "--", &format!("touch @OUT@/begun; {GATE}")]);
    world.await_file("begun");
    run.signal(Signal::HUP);
    world.open_gate();
    run.finish().exits(0);
}

#[test]
fn serve_takes_over_and_stop_leaves_jobs_running() {
    let world = World::new();
    let id = world.detach(&[], &format!("echo begun >>@OUT@/begun; {GATE}"));
    world.await_file("begun");
    let serve = world.serve();
    world.run(&["serve"]).exits(2).says(&["is serving already"]);

    world.ok(&["stop"]);
    serve.finish().exits(0);
    world.run(&["ps"]).exits(0).says(&["no scheduler is running"]);
    world.run(&["stop"]).exits(0).says(&["No scheduler"]);
    world.open_gate();
    world.ok(&["wait", &id]);
    assert_eq!(world.read("begun"), "begun\n");
    world.assert_nothing_left();
}

#[test]
fn kill_selects_by_tag_and_needs_confirmation_to_kill_everything() {
    let world = World::new();
    for tag in ["keep", "drop", "drop"] {
        world.detach(&["--tag", tag, "--cpus", "0.1"], GATE);
    }
    world.run(&["kill"]).exits(2).says(&["all 3 jobs", "--yes"]);
    world.run(&["kill", "nobody"]).exits(2).says(&["no job has the id or name"]);
    world.ok(&["kill", "--tag", "drop"]);
    assert_eq!(each(&world.jobs(), "state"), json!(["running", "cancelled", "cancelled"]));
    assert_eq!(world.run(&["kill", "--yes", "--json"]).exits(0).job()["state"], "cancelled");
    world.run(&["wait", "1"]).exits(1).says(&["killed with signal TERM"]);
    world.assert_nothing_left();
}

#[test]
fn projects_share_a_fleet_through_the_state_folder() {
    let world = World::new();
    let other = World::new();
    world.add_local("cpus = 1");
    world.ok(&["machines"]);
    let mut run = other.command(&["run", "--", "printenv", "SCHEDHOST_MACHINE"]);
    let run = Running::start(run.env("SCHEDHOST_STATE_DIR", world.project().join(".schedhost")));
    assert_eq!(run.finish().exits(0).stdout, "here\n");
}

#[test]
fn a_deep_project_folder_still_gets_its_socket() {
    let world = World::new();
    let folder = world.project().join("a long name with spaces and 'quotes' ".repeat(5));
    fs::create_dir(&folder).unwrap();
    assert_eq!(world.ok(&["-C", folder.to_str().unwrap(), "run", "--", "echo", "hi"]), "hi\n");
}

#[test]
fn thirty_two_jobs_run_at_once_on_a_default_sshd_while_their_logs_are_followed() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "cpus = 32");
    let line = "echo begun {n}; until [ -e @OUT@/gate ]; do sleep 0.5; done; echo ended {n}";
    world.configure(&format!(
        "[jobs.many]\ncommand = '{line}'\nmatrix = {{ n = {:?} }}",
        Vec::from_iter(1..=32)
    ));
    world.ok(&["run", "--detach"]);

    let follows: Vec<_> =
        (1..=32).map(|id| world.start(&["logs", "-f", &id.to_string()])).collect();
    wait::until("all have begun", || {
        follows.iter().all(|follow| follow.stdout().contains("begun"))
    });
    assert!(world.jobs().iter().all(|job| job["state"] == "running"));
    world.open_gate();
    for (follow, n) in follows.into_iter().zip(1..) {
        assert_eq!(follow.finish().exits(0).stdout, format!("begun {n}\nended {n}\n"));
    }
    world.assert_nothing_left();
}

#[test]
fn a_flood_of_progress_lines_arrives_whole_and_its_tail_can_be_shown() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    world
        .sh(
            &["--quiet", "--nodes", "2", "--cpus", "0.1"],
            r"seq 1500000 | tr '\n' '\r'; printf '\nend\n'",
        )
        .exits(0);

    let expected: String = (1..=1_500_000).map(|n| format!("{n}\r")).collect();
    assert!(world.ok(&["logs", "--rank", "1"]) == expected + "\nend\n");
    assert_eq!(world.ok(&["logs", "--rank", "1", "--tail", "2"]), "1500000\r\nend\n");
    assert_eq!(world.ok(&["logs"]), "[0] 1500000\n[0] end\n[1] 1500000\n[1] end\n");
}

#[test]
fn a_suspended_run_holds_up_no_other_terminal() {
    let world = World::new();
    let run = world.start(&["run", "--", &format!("touch @OUT@/begun; {GATE}")]);
    world.await_file("begun");
    run.signal(Signal::TSTP);
    wait::until("it is suspended", || run.is_suspended());
    world.open_gate();
    world.ok(&["wait"]);
    run.signal(Signal::CONT);
    run.finish().exits(0);
    world.assert_nothing_left();
}

#[test]
fn a_closed_pipe_ends_the_command_and_not_the_job() {
    let world = World::new();
    let line = format!(
        "{:?} run -- 'while :; do echo y; sleep 0.05; done' | head -n 1",
        env!("CARGO_BIN_EXE_schedhost")
    );
    Running::start(world.program("sh").args(["-c", &line]))
        .finish()
        .exits(0)
        .says(&["The jobs go on"]);
    fs::create_dir(world.project().join("sub")).unwrap();
    let from_below =
        Running::start(world.command(&["ps", "--json"]).current_dir(world.project().join("sub")));
    assert_eq!(from_below.finish().job()["state"], "running");
}

#[test]
fn a_resumed_job_is_traced_as_a_new_one_is() {
    let world = World::new();
    world.sh(&[], "exit 3").exits(3);
    world.run(&["resume", "--trace"]).exits(3).says(&["placed on local", "Timeline"]);
    assert_eq!(world.job("1")["notes"][0]["level"], "info");
}

#[test]
fn set_up_and_params_can_be_given_as_flags() {
    let world = World::new();
    assert_eq!(world.sh(&["--setup", "echo made >file"], "cat file").exits(0).stdout, "made\n");
    let flags = ["--dry-run", "--launcher", "docker", "--param", "image=mine:1"];
    assert_contains(&world.sh(&flags, "true").exits(0).stdout, &["mine:1"]);
}

#[test]
fn init_writes_to_the_project_that_is_named() {
    let world = World::new();
    world.ok(&["-C", "@OUT@/new", "init"]);
    assert!(world.out("new/schedhost.toml").exists());
}

#[test]
fn the_image_of_a_job_that_rents_nothing_is_that_of_its_containers() {
    let flags = ["--dry-run", "--launcher", "docker", "--image", "mine:1"];
    let preview = World::new().sh(&flags, "true").exits(0);
    assert_contains(&preview.stdout, &["mine:1"]);
    assert!(!preview.stderr.contains("not used"), "{}", preview.stderr);
}

#[test]
fn an_interrupted_kill_or_log_follow_does_not_exit_with_success() {
    let world = World::new();
    let _scheduler = world.serve();
    let line = "trap 'touch @OUT@/told' TERM; echo begun; while :; do sleep 0.05; done";
    let id = world.detach(&["--grace", "1h"], line);
    let follow = world.start(&["logs", "-f", &id]);
    wait::until("it follows", || follow.stdout().contains("begun"));
    let kill = world.start(&["kill", &id]);
    world.await_file("told");
    for command in [follow, kill] {
        command.signal(Signal::INT);
        command.finish().exits(130);
    }
}
