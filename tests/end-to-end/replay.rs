//! Tests replaying TGS's traces in real containers, and the GPU arguments that Docker would get.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    containers::{DockerWorld, require_docker},
    world::{World, assert_contains, each},
};

const HEADER: &str = "submit_time,model_name,batch_size,iterations,gpu_requests,priority";

/// A stand-in for `nvidia-smi` that lists three GPUs, of which the last is split by MIG.
const NVIDIA_SMI: &str = "#!/bin/sh
case $1 in
--query-gpu=*) for n in 0 1 2; do echo \"$n, GPU-$n, 40960, NVIDIA A100-PCIE-40GB\"; done ;;
-L) for n in 0 1 2; do echo \"GPU $n: NVIDIA A100-PCIE-40GB (UUID: GPU-$n)\"; done
    echo '  MIG 4g.20gb     Device  0: (UUID: MIG-aaaa)'
    echo '  MIG 3g.20gb     Device  1: (UUID: MIG-bbbb)' ;;
esac
";

/// Lays the project out like TGS's repository, on a machine that is configured to have one GPU.
fn set_up_project(world: &DockerWorld, rows: &str) {
    world.write(
        "workloads/pytorch_imagenet_torchvision.py",
        include_str!("scripts/tgs_workload.py"),
    );
    world.write("trace.csv", &format!("{HEADER}\n{rows}"));
    world.add_local("gpus = 1");
    // The image has `python3` but no `python`.
    world.write(world.out("python"), "#!/bin/sh\nexec python3 \"$@\"");
    let docker = world.launcher(", pass_gpus = false");
    world.configure(&format!("[replay]\nlauncher = ['tgs', {docker}]\nenv = {{ OUT = '@OUT@' }}"));
}

const PYTHON: [&str; 2] = ["--mount", "@OUT@/python:/usr/local/bin/python:ro"];

fn argv(process: &Value) -> String {
    let words = process["argv"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    words.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_trace_runs_in_containers_by_its_classes_and_its_throughputs_are_recorded() {
    let world = require_docker!();
    set_up_project(
        &world,
        "0,resnet50,4,40,1,low\n3000,alexnet,16,20,1,Ex\n0,mobilenet_v2,8,40,1,high",
    );
    let replay =
        world.start(&[&["replay", "trace.csv", "--speed", "1000", "--json"][..], &PYTHON].concat());
    world.await_shown("job_1", "progress 0.5000, throughput 4");
    world.await_shown("job_3", "progress 0.5000, throughput 8");
    world.await_shown("job_2", "a free `Ex` slot");
    assert_contains(&world.ok(&["ps"]), &["throughput 4", "throughput 8"]);
    assert_eq!(world.containers().len(), 2);
    world.open_gate();

    let outcome = replay.finish().exits(0).says(&["without TGS's CUDA library"]);
    let jobs = outcome.jobs();
    assert_eq!(each(&jobs, "name"), json!(["job_3", "job_1", "job_2"]));
    let time = |job: &Value| humantime::parse_rfc3339(job["submitted"].as_str().unwrap()).unwrap();
    assert_eq!(time(&jobs[0]), time(&jobs[1]));
    let seen = [1, 2, 3].map(|id| world.read(&format!("half-{id}")));
    assert_eq!([&seen[1][..8], &seen[2]], ["alexnet ", "mobilenet_v2 -20"]);

    let results = fs::read_to_string(world.project().join("results/trace_results.csv")).unwrap();
    let (header, rows) = results.split_once('\n').unwrap();
    assert_eq!(header, "record_time,job_id,model_name,iterations,batch_size,priority,throughput");
    let rows: std::collections::BTreeMap<_, f64> = rows
        .lines()
        .filter_map(|row| row.split_once(','))
        .map(|(at, rest)| (rest, at.parse().unwrap()))
        .collect();
    let expected =
        ["1,resnet50,40,4,low,4.0", "2,alexnet,20,16,Ex,16.0", "3,mobilenet_v2,40,8,high,8.0"];
    assert_eq!(rows.keys().copied().collect::<Vec<_>>(), expected);
    assert!(rows[expected[1]] > 3.0, "it was not submitted before its time");
    assert_eq!(outcome.json()["results"].as_array().unwrap().len(), results.lines().count() - 1);
    world.assert_empty();
}

#[test]
fn ctrl_c_cancels_a_replay_and_submits_no_more() {
    let world = require_docker!();
    set_up_project(&world, "0,resnet50,4,40,1,Co-ex\n86400,alexnet,16,20,1,Co-ex");
    let replay =
        world.start(&[&["replay", "trace.csv", "-o", "@OUT@/r.csv"][..], &PYTHON].concat());
    world.await_shown("job_1", "throughput 4");
    replay.signal(Signal::INT);
    replay.finish().exits(130);
    assert_eq!(each(&world.jobs(), "state"), json!(["cancelled"]));
    assert_contains(&world.read("r.csv"), &[",1,resnet50,40,4,Co-ex,4.0"]);
    world.assert_empty();
}

#[test]
fn gpus_mig_instances_and_mps_become_dockers_arguments() {
    let world = World::new();
    let bin = world.out("bin");
    world.write(bin.join("nvidia-smi"), NVIDIA_SMI);
    world.write(bin.join("docker"), "#!/bin/sh\n");
    let world = world.with_programs(&bin);
    let rows = "0,resnet50,4,9,2,Ex,\n0,gcn,4,9,1,mig-low,\n0,gcn,4,9,1,mig-high,\n\
        0,gcn,4,9,1,mps,30\n0,gcn,4,9,9,low,";
    world.write("trace.csv", &format!("{HEADER},thread_percentage\n{rows}"));

    let jobs = world.run(&["replay", "trace.csv", "--json"]).exits(2).jobs();
    let line = |job: usize| argv(&jobs[job]["members"][0]["processes"][0]);
    assert_contains(
        &line(0),
        &["--gpus \"device=0,1\"", "horovodrun -np 2 -H localhost:2", " tf_torch "],
    );
    assert_contains(&line(1), &["--gpus \"device=MIG-bbbb\""]);
    assert_contains(&line(2), &["--gpus \"device=MIG-aaaa\""]);
    assert_contains(
        &line(3),
        &[
            "--gpus \"device=0\"",
            "source=/tmp/nvidia-mps,",
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=30 ",
        ],
    );
    assert_eq!(jobs[4]["state"], "failed", "one that is too large is not waited for");
    assert_contains(&jobs[4]["reason"].to_string(), &["A100"]);
    let bare = world.sh(&["--gpu", "3g.20gb"], "echo $CUDA_VISIBLE_DEVICES");
    assert_eq!(bare.exits(0).stdout, "MIG-bbbb\n");
}

#[test]
fn a_dry_run_shows_times_and_commands_and_writes_no_results() {
    let world = World::new();
    let rows = "30,tf-gcn,4,9,1,low,mine,conf/a.json\n0,ResNet50,4,9,1,high,,";
    world.write("trace.csv", &format!("{HEADER},image_name,antman_config\n{rows}"));
    let flags = ["replay", "trace.csv", "--dry-run", "--tgs", "/opt/TGS", "--speed", "4"];
    let jobs = world.run(&[&flags[..], &["--json"]].concat()).exits(0).jobs();
    assert_eq!(
        (each(&jobs, "job_id"), each(&jobs, "submit_time")),
        (json!([2, 1]), json!([0.0, 7.5]))
    );
    assert_contains(
        &argv(&jobs[0]["processes"][0]),
        &[
            "/opt/TGS/hijack/high-priority-lib/libcuda.so,",
            "nice -n -20 python /cluster/",
            "--job_id 2",
        ],
    );
    assert_contains(
        &argv(&jobs[1]["processes"][0]),
        &["low-priority-lib", "source=/opt/TGS/conf/a.json,target=/gpu_config.json", " mine "],
    );
    assert_contains(&world.ok(&flags), &["job_1 at 7.5 s: tf-gcn, low", "docker run"]);
    assert!(world.jobs().is_empty() && !world.project().join("results").exists());
}

#[test]
fn mistakes_are_named_before_anything_runs() {
    let world = World::new();
    world.write("trace.csv", &format!("{HEADER}\n0,gcn,4,9,0,low\n9000,resnet51,4,9,1,low"));
    world.run(&["replay", "trace.csv"]).exits(2).says(&[
        "trace.csv, line 3",
        "resnet51",
        "resnet50",
    ]);
    world.write("trace.csv", &format!("{HEADER}\n0,gcn,4,9,1,low"));
    world.run(&["replay", "trace.csv", "-o", "./trace.csv"]).exits(2).says(&["replace the trace"]);
    world.run(&["replay", "trace.csv", "--mount", "data"]).exits(2).says(&["is not a valid mount"]);
    world.configure("[replay]\ngpus = 1");
    world.run(&["replay", "trace.csv"]).exits(2).says(&["schedhost.toml", "the trace says"]);
    assert!(world.jobs().is_empty());
}
