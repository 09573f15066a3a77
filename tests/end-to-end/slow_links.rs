//! How weights travel: whole, with `compress`, and with `overlap`.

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

const ASTRAY: &str = "is sent them whole";
const BOTH: &str = "compress = 'int8'\noverlap = true";

/// A job of two `drifter.py` workers, with `mishap` run after each of their steps.
fn drifting(python: &Path, rounds: u32, keys: &str, mishap: &str) -> World {
    let world = World::new().with_programs(python);
    world.write("drifter.py", include_str!("scripts/drifter.py"));
    world.configure(&format!(
        "[jobs.drift]\ncommand = ['python', 'drifter.py', '@OUT@', {mishap:?}]\n\
         nodes = 2\ncpus = 0.1\nrounds = {rounds}\n{keys}"
    ));
    world
}

fn bytes_of(file: impl AsRef<Path>, name: &str) -> Vec<u8> {
    SafeTensors::deserialize(&fs::read(file).unwrap()).unwrap().tensor(name).unwrap().data().into()
}

/// Every round's step is in the saved model once, and both workers ended on its very bits.
#[track_caller]
fn assert_arrived(world: &World, job: &Value, rounds: u32) {
    let saved = job["model"].as_str().unwrap();
    for name in ["w", "half", "double", "mask", "count", "ids"] {
        for survivor in ["final-0", "final-1"] {
            assert!(bytes_of(world.out(survivor), name) == bytes_of(saved, name), "{name}");
        }
    }
    let w = bytes_of(saved, "w");
    let w = Vec::from_iter(w.as_chunks().0.iter().map(|&it| f64::from(f32::from_le_bytes(it))));
    // The host owes up to half a level of int8, and so does each worker, past ones included.
    let owed = job["members"].as_array().unwrap().len() as f64 * 0.0045;
    for values in [w, tensor(saved, "double")] {
        for (value, step) in values.into_iter().zip([1.0, 0.003, -0.5].into_iter().cycle()) {
            assert!((value - step * f64::from(rounds)).abs() < owed, "{value} by {step}");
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
    for (codec, least) in [("int8", 3.8), ("bf16", 1.9)] {
        let (keys, mishap) = ("env = { SIZE = '500000' }", "wait_for('gate')");
        let world = drifting(&require_numpy!(), 5, keys, mishap);
        let sshd = world.server(&[]);
        let relay = Relay::to(sshd.port());
        world.add_machine_at("far", &sshd, relay.port(), "");
        let run = world.start(&["run", "--json", "--compress", codec]);
        ["waiting-0", "waiting-1"].into_iter().for_each(|file| world.await_file(file));
        let before = [relay.bytes_up(), relay.bytes_down()];
        world.open_gate();

        let run = run.finish().exits(0);
        assert!(!run.stderr.contains(ASTRAY), "{}", run.stderr);
        assert_arrived(&world, &run.job(), 5);
        for (after, before) in [relay.bytes_up(), relay.bytes_down()].into_iter().zip(before) {
            let ratio = 5.0 * 2.0 * 2e6 / (after - before) as f64;
            assert!(ratio >= least, "{codec} moved only {ratio} times fewer bytes");
        }
    }
}

#[test]
fn a_large_model_is_written_over_its_older_copies_and_leaves_none_behind() {
    require_ssh!();
    let world = drifting(&require_numpy!(), 4, "env = { SIZE = '2100000' }", "");
    let sshd = world.add_machine("far", "cpus = 0.1");
    world.add_local("cpus = 0.1");
    assert_arrived(&world, &world.run(&["run", "--json"]).exits(0).job(), 4);
    let is_weights = |file: &PathBuf| file.extension().is_some_and(|it| it == "safetensors");
    wait::until("the machine is tidy", || !files(&sshd.home()).iter().any(is_weights));
}

#[test]
fn a_worker_trains_on_while_a_round_is_open_but_not_after_the_last() {
    // Without overlap, neither round 1 nor round 2 could end.
    let mishap = "rnd.rank == 1 and rnd.number < 3 and wait_for(f'began-0-{rnd.number + 1}')";
    let world = drifting(&require_numpy!(), 3, "", mishap);
    let job = world.run(&["run", "--json", "--overlap"]).exits(0).job();
    assert_eq!(workers(&job), json!([2, 2, 2]));
    assert_eq!([rounds_of(&world, "0"), rounds_of(&world, "1")], [" 1 2 3"; 2]);
    assert_arrived(&world, &job, 3);
}

#[test]
fn a_host_that_is_killed_in_a_round_loses_no_step_and_repeats_none() {
    let mishap = "(rnd.rank, rnd.number) == (1, 3) and wait_for('gate')";
    let world = drifting(&require_numpy!(), 5, BOTH, mishap);
    let run = world.start(&["run"]);
    ["waiting-1", "began-0-4"].into_iter().for_each(|file| world.await_file(file));
    run.kill();
    world.open_gate();

    let job = world.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(workers(&job), json!([2, 2, 2, 2, 2]));
    assert_eq!([rounds_of(&world, "0"), rounds_of(&world, "1")], [" 1 2 3 4 5"; 2]);
    assert!(!world.ok(&["show", "1"]).contains(ASTRAY));
    assert_arrived(&world, &job, 5);
}

#[test]
fn a_replacement_is_sent_the_whole_model_and_goes_on_by_differences() {
    let mishap = "if (rnd.rank, rnd.number) == (1, 2): wait_for('die'); os.kill(os.getpid(), 9)\n\
                  if (rnd.rank, rnd.number) == (0, 3): wait_for('gate')";
    let world = drifting(&require_numpy!(), 5, BOTH, mishap);
    let run = world.start(&["run", "--json"]);
    // Round 2 has been ordered once worker 0 has answered it.
    world.await_file("began-0-3");
    fs::write(world.out("die"), "").unwrap();
    wait::until("the replacement has joined", || world.job("1")["members"][2]["joined"] == true);
    world.open_gate();

    let run = run.finish().exits(0);
    assert!(!run.stderr.contains(ASTRAY), "{}", run.stderr);
    assert!(rounds_of(&world, "1").ends_with(" 4 5"));
    assert_arrived(&world, &run.job(), 5);
}

#[test]
fn a_worker_that_diverged_drops_its_head_start_and_trains_from_the_average() {
    let mishap = "if (rnd.rank, rnd.number) == (1, 1): model['w'][7] = np.nan";
    let world = drifting(&require_numpy!(), 3, BOTH, mishap);
    let run = world.run(&["run", "--json"]).exits(0);
    let job = run.says(&["round 1 left out worker 1", r#"tensor "w" holds NaN"#]).job();
    assert_eq!(workers(&job), json!([1, 2, 2]));
    assert_eq!(rounds_of(&world, "1"), " 1 2 2 3");
    assert_arrived(&world, &job, 3);
}

#[test]
fn a_worker_whose_copy_is_not_the_hosts_is_sent_the_whole_model() {
    let world = drifting(&require_numpy!(), 2, BOTH, "rnd.rank == 1 and spoil_copy()");
    for flag in ["--overlap=false", "--overlap"] {
        let run = world.run(&["run", "--json", flag]).exits(0);
        assert_arrived(&world, &run.says(&["weights of round 1 by their update"]).job(), 2);
    }
}

#[test]
fn workers_that_leave_at_the_top_of_a_round_hold_the_saved_model() {
    let world = drifting(&require_numpy!(), 9, BOTH, "");
    let script = include_str!("scripts/drifter.py");
    let stopping = "rounds(model):\n    if rnd.number == 3:\n        break\n";
    world.write("drifter.py", &script.replace("rounds(model):\n", stopping));
    assert_arrived(&world, &world.run(&["run", "--json"]).exits(0).job(), 2);
}

#[test]
fn a_pytorch_model_with_every_kind_of_tensor_stays_in_step() {
    let world = World::new().with_programs(&require_torch!());
    world.write("worker.py", include_str!("scripts/torch_worker.py"));
    let flags = "run --json --mock --nodes 2 --rounds 3 --local-steps 5 --outer nesterov \
                 --compress int8 --overlap -- python worker.py @OUT@";
    let run = world.run(&Vec::from_iter(flags.split_whitespace())).exits(0);
    assert!(!run.stderr.contains(ASTRAY), "{}", run.stderr);
    let job = run.job();
    assert_eq!(workers(&job), json!([2, 2, 2]));
    let batches = bytes_of(job["model"].as_str().unwrap(), "norm.num_batches_tracked");
    assert_eq!(batches, 18_u64.to_le_bytes());
}

#[test]
fn both_need_rounds_and_a_wrong_type_is_told_the_right_ones() {
    let world = World::new();
    world.sh(&["--overlap"], "true").exits(2).says(&["without `rounds`"]);
    world.sh(&["--compress", "int8"], "true").exits(2).says(&["without `rounds`"]);
    world.configure("[jobs.a]\ncommand = 'true'\nrounds = 1\ncompress = 'fp4'");
    world.run(&["run"]).exits(2).says(&["compress", "bf16", "int8"]);
}
