//! Tests how weights are transferred: whole, with `compress`, and with `overlap`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use safetensors::SafeTensors;
use schedhost_test_support::{relay::Relay, wait};
use serde_json::{Value, json};

use crate::{
    averaging::{tensor, workers},
    world::{World, files, require_numpy, require_ssh, require_torch},
};

/// Words from the warning that a worker's copy of the weights does not match the host's.
const CHECKSUM_MISMATCH: &str = "the full weights are sent";
const COMPRESS_AND_OVERLAP: &str = "compress = 'int8'\noverlap = true";

/// Creates a world with a job of two `drifter.py` workers, which run the Python code `hook` after
/// each step.
fn drifter_world(python: &Path, rounds: u32, keys: &str, hook: &str) -> World {
    let world = World::new().with_programs(python);
    world.write("drifter.py", include_str!("scripts/drifter.py"));
    world.configure(&format!(
        "[jobs.drift]\ncommand = ['python', 'drifter.py', '@OUT@', {hook:?}]\n\
         nodes = 2\ncpus = 0.1\nrounds = {rounds}\n{keys}"
    ));
    world
}

fn bytes_of(file: impl AsRef<Path>, name: &str) -> Vec<u8> {
    SafeTensors::deserialize(&fs::read(file).unwrap()).unwrap().tensor(name).unwrap().data().into()
}

#[track_caller]
fn assert_workers_hold_saved_model(world: &World, job: &Value) {
    let saved = job["model"].as_str().unwrap();
    for name in ["w", "half", "double", "mask", "count", "ids"] {
        for survivor in ["final-0", "final-1"] {
            assert!(bytes_of(world.out(survivor), name) == bytes_of(saved, name), "{name}");
        }
    }
}

/// Asserts that the saved model has every round's step exactly once, and that both workers ended
/// with the same bits as that model.
#[track_caller]
fn assert_final_model(world: &World, job: &Value, rounds: u32) {
    assert_workers_hold_saved_model(world, job);
    let saved = job["model"].as_str().unwrap();
    let w = bytes_of(saved, "w");
    let w =
        Vec::from_iter(w.as_chunks().0.iter().map(|&bytes| f64::from(f32::from_le_bytes(bytes))));
    // The host may hold back a rounding error of up to half an int8 level, and so may each worker,
    // including those that were replaced.
    let tolerance = job["members"].as_array().unwrap().len() as f64 * 0.0045;
    for values in [w, tensor(saved, "double")] {
        for (value, step) in values.into_iter().zip([1.0, 0.003, -0.5].into_iter().cycle()) {
            assert!((value - step * f64::from(rounds)).abs() < tolerance, "{value} by {step}");
        }
    }
    assert_eq!(bytes_of(saved, "count"), u64::from(rounds).to_le_bytes());
    assert_eq!(bytes_of(saved, "ids"), [0, 1, 2, 3]);
    assert_eq!(bytes_of(saved, "mask"), [f32::NEG_INFINITY, 0.0].map(f32::to_le_bytes).concat());
}

fn rounds_of(world: &World, rank: &str) -> String {
    world.read("rounds").lines().filter_map(|line| line.strip_prefix(rank)).collect()
}

#[test]
fn compression_moves_fewer_bytes_and_loses_not_even_the_smallest_steps() {
    require_ssh!();
    for (codec, min_ratio) in [("int8", 3.8), ("bf16", 1.9), ("int2", 15.0), ("sparse", 50.0)] {
        let keys = "env = { SIZE = '2000000' }";
        let hook = "wait_for('gate')";
        let world = drifter_world(&require_numpy!(), 5, keys, hook);
        let sshd = world.server(&[]);
        let relay = Relay::to(sshd.port());
        world.add_machine_at("far", &sshd, relay.port(), "");
        let run = world.start(&["run", "--json", "--compress", codec]);
        world.await_file("waiting-0");
        world.await_file("waiting-1");
        let before = [relay.bytes_up(), relay.bytes_down()];
        world.open_gate();

        let run = run.finish().exits(0);
        assert!(!run.stderr.contains(CHECKSUM_MISMATCH), "{}", run.stderr);
        match codec {
            // Five rounds are too few for these to send all that they hold back.
            "int2" | "sparse" => assert_workers_hold_saved_model(&world, &run.job()),
            _ => assert_final_model(&world, &run.job(), 5),
        }
        // The two workers share a machine, and so each update is sent once.
        let moved = [(relay.bytes_up(), 1.0), (relay.bytes_down(), 2.0)];
        for ((after, models), before) in moved.into_iter().zip(before) {
            let ratio = 5.0 * models * 8e6 / (after - before) as f64;
            assert!(ratio >= min_ratio, "{codec} moved only {ratio} times fewer bytes");
        }
    }
}

#[test]
fn a_large_model_is_written_over_its_older_copies_and_leaves_none_behind() {
    require_ssh!();
    let world = drifter_world(&require_numpy!(), 4, "env = { SIZE = '2100000' }", "");
    let sshd = world.add_machine("far", "cpus = 0.1");
    world.add_local("cpus = 0.1");
    assert_final_model(&world, &world.run(&["run", "--json"]).exits(0).job(), 4);
    let is_weights =
        |file: &PathBuf| file.extension().is_some_and(|extension| extension == "safetensors");
    wait::until("the machine is tidy", || !files(&sshd.home()).iter().any(is_weights));
}

#[test]
fn a_worker_trains_on_while_a_round_is_open_but_not_after_the_last() {
    // Without overlap, neither round 1 nor round 2 could end.
    let hook = "rnd.rank == 1 and rnd.number < 3 and wait_for(f'began-0-{rnd.number + 1}')";
    let world = drifter_world(&require_numpy!(), 3, "", hook);
    let job = world.run(&["run", "--json", "--overlap"]).exits(0).job();
    assert_eq!(workers(&job), json!([2, 2, 2]));
    assert_eq!([rounds_of(&world, "0"), rounds_of(&world, "1")], [" 1 2 3"; 2]);
    assert_final_model(&world, &job, 3);
}

#[test]
fn a_host_that_is_killed_in_a_round_loses_no_step_and_repeats_none() {
    let hook = "(rnd.rank, rnd.number) == (1, 3) and wait_for('gate')";
    let world = drifter_world(&require_numpy!(), 5, COMPRESS_AND_OVERLAP, hook);
    let run = world.start(&["run"]);
    world.await_file("waiting-1");
    world.await_file("began-0-4");
    run.kill();
    world.open_gate();

    let job = world.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(workers(&job), json!([2, 2, 2, 2, 2]));
    assert_eq!([rounds_of(&world, "0"), rounds_of(&world, "1")], [" 1 2 3 4 5"; 2]);
    assert!(!world.ok(&["show", "1"]).contains(CHECKSUM_MISMATCH));
    assert_final_model(&world, &job, 5);
}

#[test]
fn a_replacement_is_sent_the_whole_model_and_goes_on_by_differences() {
    let hook = "if (rnd.rank, rnd.number) == (1, 2): wait_for('die'); os.kill(os.getpid(), 9)\n\
                  if (rnd.rank, rnd.number) == (0, 3): wait_for('gate')";
    let world = drifter_world(&require_numpy!(), 5, COMPRESS_AND_OVERLAP, hook);
    let run = world.start(&["run", "--json"]);
    // Once worker 0 has begun round 3, the host is known to have sent the command for round 2.
    world.await_file("began-0-3");
    fs::write(world.out("die"), "").unwrap();
    wait::until("the replacement has joined", || world.job("1")["members"][2]["joined"] == true);
    world.open_gate();

    let run = run.finish().exits(0);
    assert!(!run.stderr.contains(CHECKSUM_MISMATCH), "{}", run.stderr);
    assert!(rounds_of(&world, "1").ends_with(" 4 5"));
    assert_final_model(&world, &run.job(), 5);
}

#[test]
fn every_codec_survives_a_killed_host_and_a_replaced_worker() {
    require_ssh!();
    let hook = "if (rnd.rank, rnd.number) == (1, 3): wait_for('die'); os.kill(os.getpid(), 9)\n\
                if (rnd.rank, rnd.number) == (0, 4): wait_for('gate')";
    for (codec, overlap) in
        [("bf16", false), ("int8", false), ("int2", true), ("sparse", false), ("sparse", true)]
    {
        let keys = format!("compress = '{codec}'\noverlap = {overlap}\nenv = {{ SIZE = '70000' }}");
        let world = drifter_world(&require_numpy!(), 40, &keys, hook);
        let _servers = ["one", "two"].map(|name| world.add_machine(name, "cpus = 0.1"));
        let run = world.start(&["run"]);
        world.await_file("waiting-1");
        // With overlap, a worker may be a round ahead of the host.
        wait::until("two rounds are stored", || world.job("1")["rounds"][1].is_object());
        run.kill();
        let run = world.start(&["wait", "--json"]);
        fs::write(world.out("die"), "").unwrap();
        wait::until("the replacement has joined", || {
            world.job("1")["members"][2]["joined"] == true
        });
        world.open_gate();

        let job = run.finish().exits(0).job();
        assert!(!world.ok(&["show", "1"]).contains(CHECKSUM_MISMATCH), "{codec}");
        assert_workers_hold_saved_model(&world, &job);
        let saved = bytes_of(job["model"].as_str().unwrap(), "w");
        let large = saved.as_chunks().0.iter().step_by(3).map(|&bytes| f32::from_le_bytes(bytes));
        let mean = large.clone().sum::<f32>() / large.count() as f32;
        let tolerance = if codec == "sparse" { 12.0 } else { 0.1 };
        assert!((mean - 40.0).abs() < tolerance, "{codec} moved by {mean} in 40 rounds");
    }
}

#[test]
fn a_worker_that_compresses_as_another_release_does_is_replaced() {
    let world = drifter_world(&require_numpy!(), 3, "compress = 'int8'", "");
    let pretend = "import schedhost\n\
                   if not (Path(sys.argv[1]) / 'old').exists():\n    \
                   (Path(sys.argv[1]) / 'old').touch()\n    \
                   schedhost._session._DIFFERENCES_VERSION = 1\n";
    let script = include_str!("scripts/drifter.py").replace("import schedhost\n", pretend);
    world.write("drifter.py", &script);
    let run = world.run(&["run", "--json", "--nodes", "1"]).exits(0);
    assert_eq!(workers(&run.says(&["module of another release"]).job()), json!([1, 1, 1]));
}

#[test]
fn a_worker_that_diverged_drops_its_head_start_and_trains_from_the_average() {
    let hook = "if (rnd.rank, rnd.number) == (1, 1): model['w'][7] = np.nan";
    let world = drifter_world(&require_numpy!(), 3, COMPRESS_AND_OVERLAP, hook);
    let run = world.run(&["run", "--json"]).exits(0);
    let job = run.says(&["round 1 left out worker 1", r#"tensor "w" holds NaN"#]).job();
    assert_eq!(workers(&job), json!([1, 2, 2]));
    assert_eq!(rounds_of(&world, "1"), " 1 2 2 3");
    assert_final_model(&world, &job, 3);
}

#[test]
fn a_worker_whose_copy_is_not_the_hosts_is_sent_the_whole_model() {
    let world =
        drifter_world(&require_numpy!(), 2, COMPRESS_AND_OVERLAP, "rnd.rank == 1 and spoil_copy()");
    for flag in ["--overlap=false", "--overlap"] {
        let run = world.run(&["run", "--json", flag]).exits(0);
        assert_final_model(&world, &run.says(&["weights of round 1 from their update"]).job(), 2);
    }
}

#[test]
fn workers_that_leave_at_the_top_of_a_round_hold_the_saved_model() {
    let world = drifter_world(&require_numpy!(), 9, COMPRESS_AND_OVERLAP, "");
    let script = include_str!("scripts/drifter.py");
    let stopping = "rounds(model):\n    if rnd.number == 3:\n        break\n";
    world.write("drifter.py", &script.replace("rounds(model):\n", stopping));
    assert_final_model(&world, &world.run(&["run", "--json"]).exits(0).job(), 2);
}

#[test]
fn a_pytorch_model_with_every_kind_of_tensor_stays_in_step() {
    let world = World::new().with_programs(&require_torch!());
    world.write("worker.py", include_str!("scripts/torch_worker.py"));
    let flags = "run --json --mock --nodes 2 --rounds 3 --local-steps 5 --outer nesterov \
                 --compress int8 --overlap -- python worker.py @OUT@";
    let run = world.run(&Vec::from_iter(flags.split_whitespace())).exits(0);
    assert!(!run.stderr.contains(CHECKSUM_MISMATCH), "{}", run.stderr);
    let job = run.job();
    assert_eq!(workers(&job), json!([2, 2, 2]));
    let batches = bytes_of(job["model"].as_str().unwrap(), "norm.num_batches_tracked");
    assert_eq!(batches, 18_u64.to_le_bytes());
}

#[test]
fn compress_and_overlap_need_rounds_and_an_unknown_codec_lists_the_known_ones() {
    let world = World::new();
    world.sh(&["--overlap"], "true").exits(2).says(&["without `rounds`"]);
    world.sh(&["--compress", "int8"], "true").exits(2).says(&["without `rounds`"]);
    world.configure("[jobs.a]\ncommand = 'true'\nrounds = 1\ncompress = 'fp4'");
    world.run(&["run"]).exits(2).says(&["compress", "bf16", "int8", "int2", "sparse"]);
}
