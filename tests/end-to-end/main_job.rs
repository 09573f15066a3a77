//! Tests the main use cases: running the examples, viewing the report, and choosing the policy.

use std::{fs, path::Path};

use schedhost_test_support::{require, suite};
use serde_json::Value;

use crate::world::{
    Running, World, assert_contains, checkout, each, output, require_numpy, require_ssh,
    require_torch,
};

const FASHION_MNIST: &str = "/usr/share/datasets/fashion-mnist";

#[track_caller]
fn assert_reads_digits(world: &World, python: &Path, job: &Value) {
    let rounds = job["rounds"].as_array().unwrap();
    assert_eq!(each(rounds, "workers"), Value::from(vec![4; 20]));
    let mut score = world.program(python.join("python"));
    score.args(["-c", include_str!("scripts/score_digits.py"), job["model"].as_str().unwrap()]);
    let accuracy: f64 = Running::start(&mut score).finish().exits(0).stdout.trim().parse().unwrap();
    assert!(accuracy >= 0.95, "{accuracy}");
    assert!((job["metrics"]["accuracy"].as_f64().unwrap() - accuracy).abs() < 1e-9);
    world.assert_nothing_left();
}

#[test]
fn the_readme_command_trains_digits_on_this_machine() {
    let python = require_numpy!();
    let world = World::new();
    let mut run = world.command(&["run", "examples/digits", "--plugin", "policies/fifo.wasm"]);
    run.args(["--report".as_ref(), world.out("report.html").as_os_str()]);
    run.current_dir(checkout()).env("SCHEDHOST_STATE_DIR", world.project().join(".schedhost"));
    let run = Running::start(&mut run).finish().exits(0).says(&[
        "round 20/20, loss ",
        "4 workers",
        "Report: ",
    ]);

    assert_contains(&run.stdout, &["accuracy 0.9", "model.safetensors"]);
    assert_contains(
        &world.read("report.html"),
        &["worker 3", "set-up", "send", "train", "receive", "wait"],
    );
    assert_reads_digits(&world, &python, &world.job("digits"));
}

#[test]
fn digits_from_init_trains_across_two_ssh_servers() {
    require_ssh!();
    let python = require_numpy!();
    let world = World::new();
    world.ok(&["init"]);
    world.run(&["init"]).exits(2).says(&["schedhost.toml exists"]);
    // Both machines use one workdir, as with a shared home folder, and must not interfere.
    let _servers = ["a", "b"].map(|name| world.add_machine(name, "workdir = '@OUT@/shared'"));

    let job = world.run(&["run", "--json"]).exits(0).job();
    assert_eq!(
        each(job["members"].as_array().unwrap(), "machine"),
        Value::from(["a", "b", "a", "b"])
    );
    assert_reads_digits(&world, &python, &job);
}

#[test]
fn the_sched_command_line_learns_fashion_mnist() {
    let world = World::new().with_programs(&require_torch!());
    if !Path::new(FASHION_MNIST).is_dir() {
        return suite::skip("the MNIST example", "dataset-fashion-mnist");
    }
    world.write(
        "jobs/mnist.py",
        &fs::read_to_string(checkout().join("examples/mnist/jobs/mnist.py")).unwrap(),
    );
    // Mock workers ignore the capacity of the configured machines.
    world.add_local("cpus = 0.1");

    let mut run = world.command(&[
        "run",
        "--script",
        "jobs/mnist.py",
        "--mock",
        "--trace",
        "--report",
        "r.html",
    ]);
    let run = Running::start(run.env("MNIST_DIR", FASHION_MNIST)).finish().exits(0);
    run.says(&["INFO train job=1 worker=1 round=10", "Timeline", "█", "Summary", "Report: r.html"]);

    let job = world.job("mnist");
    assert!(job["metrics"]["accuracy"].as_f64().unwrap() >= 0.8, "{job}");
    assert_eq!(each(job["rounds"].as_array().unwrap(), "samples").as_array().unwrap().len(), 10);
    assert_eq!(job["rounds"][0]["workers"], 2);
    assert_eq!(job["rounds"][0]["samples"], 2 * 100 * 64);
}

#[test]
fn the_lora_example_fine_tunes_through_hugging_faces_trainer() {
    let world = World::new().with_programs(&require_torch!());
    for name in ["train.py", "schedhost.toml"] {
        world
            .write(name, &fs::read_to_string(checkout().join("examples/lora").join(name)).unwrap());
    }
    let short = ["--rounds", "2", "--local-steps", "4"];
    let run = world.run(&[&["run", "--json", "--mock"], &short[..]].concat()).exits(0);
    assert!(!run.stderr.contains("same weights"), "{}", run.stderr);

    let job = run.job();
    assert_eq!(each(job["rounds"].as_array().unwrap(), "samples"), Value::from([32, 32]));
    let metric = |name: &str| job["metrics"][name].as_f64().unwrap();
    assert!(metric("perplexity") < metric("base_perplexity") && metric("loss") > 0.0, "{job}");
    assert!(output(&job, "adapter/adapter_model.safetensors").is_file());
    // The saved model leaves out the 330 MB of frozen weights.
    assert!(fs::metadata(job["model"].as_str().unwrap()).unwrap().len() < 1 << 20);
}

#[test]
fn the_gpt_example_learns_with_sparse_rounds() {
    let world = World::new().with_programs(&require_torch!());
    world.write("train.py", &fs::read_to_string(checkout().join("examples/gpt/train.py")).unwrap());
    let flags = "run --json --mock --nodes 2 --rounds 12 --local-steps 10 --compress sparse \
                 -- python train.py --target 3.5";
    let job = world.run(&Vec::from_iter(flags.split_whitespace())).exits(0).job();
    let metric = |name: &str| job["metrics"][name].as_f64().unwrap();
    assert!(metric("held_out_loss") < 3.3 && metric("steps_to_target") > 0.0, "{job}");
}

#[test]
fn a_plugin_file_changes_the_order_in_which_jobs_start() {
    let order = |flags: &[&str]| {
        let world = World::new();
        world.add_local("cpus = 1");
        world.configure(
            "[jobs.j]\ncommand = 'printf {n} >>@OUT@/order'\nmatrix = { n = [1, 2, 3] }",
        );
        fs::copy(checkout().join("plugins/fixtures/lifo.wasm"), world.project().join("mine.wasm"))
            .unwrap();
        world.ok(&[&["run"], flags].concat());
        world.read("order")
    };
    assert_eq!(order(&[]), "123");
    assert_eq!(order(&["--plugin", "mine.wasm"]), "321");
}

#[test]
fn a_policy_that_crashes_is_named_and_can_be_replaced() {
    let world = World::new();
    let unruly = checkout().join("plugins/fixtures/unruly.wasm");
    let id = world.detach(&["--plugin", unruly.to_str().unwrap(), "--set", "vice=panic"], "true");
    world.await_shown(&id, "unruly.wasm crashed");
    world.await_shown(&id, "no idea what to do with job 1");

    world.sh(&["--plugin", "fifo"], "true").exits(0);
    world.ok(&["wait", &id]);
}

#[test]
fn a_failed_run_gets_a_report_that_a_browser_shows_as_text() {
    require!("the report in a browser", "chromium");
    let world = World::new();
    let markup = "<script>document.title='pwned'</script>";
    world
        .sh(&["--report", "@OUT@/report.html"], &format!("echo \"Error: {markup}\" >&2; exit 7"))
        .exits(7);

    let mut chromium = world.program("chromium");
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]);
    // Without these flags, Chromium would use the network to look for updates and the like.
    chromium.args([
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]);
    let page = Running::start(chromium.arg(world.out("report.html"))).finish().exits(0).stdout;
    assert_contains(&page, &["failed", "exited with code 7", "&lt;script&gt;", "<svg"]);
    assert!(!page.contains("<title>pwned"));
}
