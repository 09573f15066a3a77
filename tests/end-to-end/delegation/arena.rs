//! Tests the `arena` launcher and the `arena` command against the stand-in `scripts/arena.py`.

use std::fs;

use schedhost_test_support::{require, wait};
use serde_json::{Value, json};

use super::{AWKWARD, ECHO, echoed};
use crate::world::{GATE, World, assert_contains, files, require_ssh};

const ARENA: [&str; 6] = ["--launcher", "arena", "--image", "image:1", "--set", "poll=100ms"];

macro_rules! world_with_arena {
    () => {{
        require!("Arena", "python3");
        let world = World::new();
        world.write(world.out("arena/arena"), include_str!("../scripts/arena.py"));
        let programs = world.out("arena");
        world.with_programs(&programs)
    }};
}

fn arena_flags<'a>(flags: &[&'a str]) -> Vec<&'a str> {
    [&ARENA, flags].concat()
}

/// Makes the stand-in return these answers next. An answer that ends in `...` repeats forever.
fn queue_answers(world: &World, verb: &str, answers: &[&str]) {
    fs::write(world.out(&format!("arena/next-{verb}")), answers.join("\n")).unwrap();
}

/// Returns the arguments of each call of `arena VERB`.
fn calls(world: &World, verb: &str) -> Vec<Vec<String>> {
    let text = world.read("arena/calls");
    let all = text.lines().filter_map(|line| serde_json::from_str::<Vec<String>>(line).ok());
    all.filter(|call| call[0] == verb).map(|call| call[1..].to_vec()).collect()
}

/// Returns the arguments of the last submission, without the name and the command.
fn submitted_flags(world: &World) -> String {
    let mut words = calls(world, "submit").pop().unwrap();
    words.pop();
    // A job that sets `cpus` also gets a variable for each library's number of threads.
    words.retain(|word| !word.starts_with("--name=") && !word.contains("_THREADS="));
    words.join(" ")
}

fn jobs_in_cluster(world: &World) -> usize {
    fs::read_dir(world.out("arena/jobs")).map_or(0, Iterator::count)
}

#[test]
fn each_kind_takes_its_flags_and_the_command_arrives_intact() {
    let world = world_with_arena!();
    world.write("train.py", "");
    let rest = "--image=image:1 --sync-mode=git --sync-source=https://example.org/a.git \
                --tensorboard --tensorboard-image=board --logdir=/logs --rdma --data=claim:/data";
    for (kind, replicas) in [
        ("tfjob", "--worker-cpu=0.5 --worker-memory=2048Mi"),
        ("mpijob", "--cpu=0.5 --memory=2048Mi"),
        ("pytorchjob", "--cpu=0.5 --memory=2048Mi"),
    ] {
        let settings = format!(
            "kind={kind} namespace=team data=[\"claim:/data\"] sync_source=https://example.org/a.git \
             tensorboard=true tensorboard_image=board log_dir=/logs rdma=true"
        );
        let mut run =
            arena_flags(&["--name", "My_Long.Job-with_a_name_far_longer_than_Arena_would_take"]);
        run.extend(settings.split(' ').flat_map(|setting| ["--set", setting]));
        run.extend("--nodes 2 --gpus 8 --cpus 0.5 --memory 2GiB --env PLAIN=$5".split(' '));
        // Only a line with a newline in it has to be encoded.
        let count = if kind == "tfjob" { AWKWARD.len() } else { AWKWARD.len() - 1 };
        let note = format!("NOTE={}", AWKWARD[..count].concat());
        let printed =
            world
                .ok(&[&["run", "--env", &note], &run[..], &["--"], &ECHO, &AWKWARD[..count]]
                    .concat());
        let expected = echoed(&AWKWARD[..count].concat());
        assert_eq!(
            printed,
            if count < AWKWARD.len() { expected.replace("<one\ntwo>", "") } else { expected }
        );
        assert_eq!(
            submitted_flags(&world),
            format!(
                "{kind} --namespace=team {rest} --workers=2 --gpus=8 {replicas} --env=PLAIN=$5"
            )
        );
    }
    assert!(files(&world.home()).iter().all(|file| !file.ends_with("train.py")));
    world.assert_nothing_left();
}

#[test]
fn no_status_or_error_is_mistaken_for_an_exit_and_the_log_arrives_once() {
    require_ssh!();
    let world = world_with_arena!();
    let _login = world.add_machine("login", "");
    let host = world.serve();
    queue_answers(&world, "get", &["ABSENT", "QUEUING", "ERROR", "PENDING ImagePullBackOff..."]);
    queue_answers(&world, "logs", &["ERROR"]);
    let line = format!("echo one; echo one; {GATE}; echo loss=0; printf end");
    let job = world.detach(&arena_flags(&["--metric", "loss"]), &line);
    world.await_shown(&job, "waits in arena's queue (ImagePullBackOff)");
    assert_eq!(world.job(&job)["state"], "queued");

    queue_answers(
        &world,
        "get",
        &["RUNNING", "SCALING", "UNKNOWN", "ABSENT", "ABSENT", "ERROR..."],
    );
    world.await_shown(&job, "waits for a status from arena");
    queue_answers(&world, "get", &[]);
    wait::until("its log has begun", || world.ok(&["logs", &job]) == "one\none\n");
    host.kill();
    world.open_gate();
    assert_eq!(
        world.run(&["wait", &job, "--json"]).exits(0).job()["metrics"],
        json!({ "loss": 0.0 })
    );
    assert_eq!(world.ok(&["logs", &job]), "one\none\nloss=0\nend");
    assert_eq!((calls(&world, "submit").len(), calls(&world, "delete").len()), (1, 0));
}

#[test]
fn a_failed_submission_is_not_assumed_to_have_had_no_effect() {
    let world = world_with_arena!();
    queue_answers(&world, "submit", &["FAIL-AFTER", "FAIL-BEFORE"]);
    assert_eq!(
        world.sh(&arena_flags(&["--set", "keep=false"]), "echo ran").exits(0).stdout,
        "ran\n"
    );
    let lost = world.sh(&arena_flags(&["--retries", "2"]), "true").exits(1);
    lost.says(&["outcome unknown", "i/o timeout"]);
    let refused = world.sh(&arena_flags(&["--set", "args=[\"--cpu=1\"]"]), "true").exits(1);
    refused.says(&["arena did not accept the job", "unknown flag: --cpu"]);
    assert_eq!((calls(&world, "submit").len(), jobs_in_cluster(&world)), (3, 0));

    fs::remove_file(world.out("arena/arena")).unwrap();
    let bare = ["--activate", "PATH=/usr/bin:/bin"];
    world.sh(&arena_flags(&bare), "true").exits(1).says(&["not found; install it on"]);
}

#[test]
fn a_cancellation_is_tried_until_it_works_or_its_user_gives_up() {
    let world = world_with_arena!();
    let start = || {
        let job = world.detach(&ARENA, "echo last words; exec sleep 600");
        wait::until("its log has begun", || !world.ok(&["logs", &job]).is_empty());
        job
    };
    let job = start();
    queue_answers(&world, "delete", &["ERROR", "ERROR"]);
    world.ok(&["kill", &job]);
    assert_eq!((jobs_in_cluster(&world), world.ok(&["logs", &job]).as_str()), (0, "last words\n"));

    let job = start();
    queue_answers(&world, "delete", &["ERROR..."]);
    let kill = world.start(&["kill", &job]);
    world.await_shown(&job, "it is tried again");
    world.ok(&["kill", &job, "--signal", "KILL"]);
    kill.finish().exits(0);
    assert_contains(&world.ok(&["show", &job]), &["cancelled", "cancel it by hand"]);
}

#[test]
fn a_job_whose_folder_has_gone_is_neither_submitted_again_nor_left_running() {
    let world = world_with_arena!();
    let host = world.serve();
    let job = world.detach(&arena_flags(&["--retries", "1"]), "echo up; exec sleep 600");
    wait::until("its log has begun", || !world.ok(&["logs", &job]).is_empty());
    host.kill();
    fs::remove_dir_all(world.home().join(".schedhost/work")).unwrap();
    let asked = calls(&world, "get").len();
    let _host = world.serve();
    wait::until("it is followed again", || calls(&world, "get").len() > asked + 1);
    world.ok(&["kill", &job]);
    assert_eq!((calls(&world, "submit").len(), jobs_in_cluster(&world)), (1, 0));
}

#[test]
fn torchrun_learns_its_rank_and_its_master_in_a_pytorchjob() {
    let world = world_with_arena!();
    world.write(world.out("arena/torchrun"), "#!/bin/sh\necho \"$*\" >@OUT@/rank-$RANK");
    let flags = arena_flags(&["--set", "kind=pytorchjob", "--nodes", "2", "--", "train.py"]);
    world.ok(&[&["run", "--launcher", "torchrun"], &flags[..]].concat());
    for rank in 0..2 {
        let expected = format!("--node_rank={rank} --master_addr=127.0.0.1 ");
        assert_contains(&world.read(&format!("rank-{rank}")), &["--nnodes=2", &expected]);
    }
}

fn run_pipeline_step(world: &World, flags: &str, command: &[&str]) -> crate::world::Outcome {
    let ours =
        ["arena", "--results-dir", "@OUT@/results", "--set", "poll=100ms", "--name", "mnist"];
    let flags: Vec<_> = flags.split(' ').collect();
    world.run(&[&ours[..], &["--image", "image:1"], &flags, &["--"], command].concat())
}

#[test]
fn a_pipeline_step_leaves_the_launchers_files() {
    let world = world_with_arena!();
    let flags = "--tensorboard False --rdma True --cpu 500m --memory 0 --data None --env A=b=c \
                 --tensorboard-image tensorflow/tensorflow:1.12.0 --workflow-name flow --step-name pod-1 \
                 --output-dir /x --output-data None --metric Train-accuracy:PERCENTAGE --metric val_loss \
                 mpijob --gpus 1 --metric loss --metric absent --log-dir /logs";
    let line = r#"echo "Train-accuracy=0.93 loss: 0 val_loss=-1e-3 $STEP_NAME""#;
    run_pipeline_step(&world, flags, &[line])
        .exits(0)
        .says(&["\"None\" has no `:`", "no value for absent"]);
    assert_eq!(
        submitted_flags(&world),
        "mpijob --image=image:1 --logdir=/logs --rdma --workers=2 --gpus=1 --cpu=500m --env=A=b=c \
         --env=STEP_NAME=pod-1 --env=WORKFLOW_NAME=flow"
    );
    let read = |name| fs::read_to_string(world.out("results").join(name)).unwrap();
    let names = ["output.txt", "workflow-name.txt", "step-name.txt", "name.txt"];
    assert_eq!(names.map(read), ["", "flow", "pod-1", "mnist"]);
    assert_eq!(
        serde_json::from_str::<Value>(&read("mlpipeline-metrics.json")).unwrap(),
        json!({ "metrics": [
            { "name": "train-accuracy", "numberValue": 0.93, "format": "PERCENTAGE" },
            { "name": "val-loss", "numberValue": -0.001, "format": "RAW" },
            { "name": "loss", "numberValue": 0.0, "format": "RAW" },
        ] })
    );

    fs::remove_dir_all(world.out("results")).unwrap();
    let flags = "--cpu 2 --rdma true --tensorboard yes --env NOTE=n job";
    assert_eq!(
        run_pipeline_step(&world, flags, &[&ECHO[..], &AWKWARD].concat()).exits(0).stdout,
        echoed("n")
    );
    assert_eq!(
        submitted_flags(&world),
        "tfjob --image=image:1 --tensorboard --workers=1 --chief-cpu=2 --worker-cpu=2 --env=NOTE=n"
    );
    assert_eq!(files(&world.out("results")).len(), 4);
}

#[test]
fn a_pipeline_step_that_fails_or_times_out_leaves_no_files_and_no_job_running() {
    let world = world_with_arena!();
    run_pipeline_step(&world, "job", &["echo out of memory; exit 3"])
        .exits(255)
        .says(&["failed: out of memory"]);
    run_pipeline_step(&world, "--timeout-hours 0.0002 job", &["sleep 600"])
        .exits(1)
        .says(&["timed out"]);
    queue_answers(&world, "get", &["QUEUING..."]);
    let waiting = run_pipeline_step(&world, "--pending-timeout-minutes 0.05 job", &["sleep 600"]);
    waiting.exits(1).says(&["max_wait of 3s"]);
    assert_eq!((jobs_in_cluster(&world), files(&world.out("results")).len()), (1, 0));
    world.assert_nothing_left();

    for (flags, words) in [
        ("--metric loss:BIG job", "RAW or PERCENTAGE"),
        ("--metric a_b --metric A-B job", "both be published as a-b"),
        ("--sync-source https://example.org/a job", ".git"),
        ("--timeout-hours 0 job", "above 0"),
        ("--results-dir /dev/null/x job", "--results-dir"),
    ] {
        run_pipeline_step(&world, flags, &["true"]).exits(2).says(&[words]);
    }
    world.run(&["arena", "--name", "a", "--image", "b", "job"]).exits(2).says(&["COMMAND"]);
}
