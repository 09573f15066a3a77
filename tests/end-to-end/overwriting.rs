//! Tests that, without `--force`, a command replaces only its own earlier output of the same kind.

use std::fs;

use safetensors::{Dtype, tensor::TensorView};

use crate::world::{World, assert_contains};

const MINE: &str = "the user's own work\n";
const TGS_TRACE: &str =
    "submit_time,model_name,batch_size,iterations,gpu_requests,priority\n0,gcn,4,9,0,Co-ex\n";

fn read(world: &World, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(world.project().join(name)).unwrap()).into()
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn write_model(world: &World, name: &str, value: f64) {
    let bytes = value.to_le_bytes();
    let tensors = [("w", TensorView::new(Dtype::F64, vec![1], &bytes).unwrap())];
    safetensors::serialize_to_file(tensors, None, &world.project().join(name)).unwrap();
}

#[test]
fn no_command_replaces_a_file_of_the_users() {
    let world = World::new();
    world.write("jobs.csv", "submit,duration,gpus\n0,1,1\n");
    world.write("tgs.csv", TGS_TRACE);
    world.write("Cargo.toml", "[package]\nname = 'mine'\n");
    write_model(&world, "a", 1.0);
    world.sh(&[], "true").exits(0);
    for (file, line) in [
        ("report.html", "report 1"),
        ("train.py", "run --report train.py -- true"),
        ("train.py", "resume 1 --report train.py"),
        ("train.py", "simulate jobs.csv --gpus 1 --plugin fifo --report train.py"),
        ("train.py", "replay tgs.csv --report train.py"),
        ("results/tgs_results.csv", "replay tgs.csv"),
        ("train.py", "average a --output train.py"),
        ("mine.wasm", "plugin build"),
        ("train.py", "plugin test vast --endpoint http://127.0.0.1:1 --record train.py"),
        ("name.txt", "arena --name a --image b --results-dir . job -- true"),
    ] {
        world.write(file, MINE);
        world.run(&words(line)).exits(2).says(&[file, "--force"]);
        assert_eq!(read(&world, file), MINE, "{line}");
        fs::remove_file(world.project().join(file)).unwrap();
    }
    assert_eq!(world.jobs().len(), 1, "each was refused before it ran anything");
}

#[test]
fn a_report_replaces_an_earlier_one_or_with_force_anything() {
    let world = World::new();
    world.write("page.html", MINE);
    std::os::unix::fs::symlink("page.html", world.project().join("report.html")).unwrap();
    world.ok(&words("run --name first --report report.html --force -- true"));
    assert_contains(&read(&world, "page.html"), &["first"]);
    world.ok(&words("run --name second --report report.html -- true"));
    assert_contains(&read(&world, "page.html"), &["second"]);
    assert!(world.project().join("report.html").is_symlink());
    assert_contains(&world.ok(&words("report first --output /dev/stdout")), &["<!DOCTYPE html>"]);
}

#[test]
fn an_average_replaces_an_earlier_one_but_no_input_or_other_model() {
    let world = World::new();
    for (name, value) in [("a", 1.0), ("b", 3.0), ("other", 7.0)] {
        write_model(&world, name, value);
    }
    let weight = |name: &str| {
        let bytes = fs::read(world.project().join(name)).unwrap();
        f64::from_le_bytes(*bytes.last_chunk().unwrap())
    };
    world.ok(&words("average a b --output mean"));
    world.ok(&words("average a b --weights 1,3 --output mean"));
    world.run(&words("average a b --output other")).exits(2).says(&["is not an average"]);
    world.run(&words("average a mean --output ./mean")).exits(2).says(&["one of the inputs"]);
    assert_eq!(["a", "other", "mean"].map(weight), [1.0, 7.0, 2.5]);
    world.ok(&words("average a b --output a --force"));
    assert_eq!(weight("a"), 2.0);
}

#[test]
fn only_a_replay_that_succeeds_replaces_earlier_results() {
    let world = World::new();
    world.write("tgs.csv", TGS_TRACE);
    world.configure(
        "[replay]\nlauncher = { plugin = 'tgs', settings.workloads.gcn.command = ['sh', 'job.sh'] }",
    );
    let earlier = "record_time,job_id,model_name,iterations,batch_size,priority,throughput\n\
                   1.5,1,earlier,9,4,low,2.5\n";
    world.write("out.csv", earlier);

    world.write("job.sh", "echo schedhost: throughput=7; exit 3");
    world.run(&words("replay tgs.csv -o out.csv")).exits(3).says(&["out.partial.csv"]);
    assert_eq!(read(&world, "out.csv"), earlier);
    assert_contains(&read(&world, "out.partial.csv"), &[",gcn,9,4,Co-ex,7.0"]);

    world.write("job.sh", "echo schedhost: throughput=8");
    world.ok(&words("replay tgs.csv -o out.csv"));
    assert_contains(&read(&world, "out.csv"), &[",gcn,9,4,Co-ex,8.0"]);
    assert!(!world.project().join("out.partial.csv").exists());
}
