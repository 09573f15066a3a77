//! Tests that the user's input is read as it was meant, or refused with the cause.

use std::fs;

use serde_json::json;

use crate::world::{World, assert_contains, require_torch};

#[test]
fn a_sweep_leaves_a_dollar_and_braces_to_the_program() {
    let world = World::new();
    world.configure(
        r#"[jobs.argv]
        command = ["sh", "-c", 'echo "$0 $INIT"', "runs/${fold}/{fold}"]
        env = { INIT = "${fold}-{fold}" }
        matrix = { fold = [3] }

        [jobs.shell]
        command = "echo 'init=runs/${fold}/best.pt' {fold}"
        matrix = { fold = [3] }"#,
    );
    assert_contains(&world.ok(&["run", "--job", "argv"]), &["runs/${fold}/3 ${fold}-3\n"]);
    assert_contains(&world.ok(&["run", "--job", "shell"]), &["init=runs/${fold}/best.pt 3\n"]);
}

#[test]
fn a_name_that_is_nearly_a_key_of_the_matrix_is_reported() {
    let world = World::new();
    world.configure(
        r#"[jobs.sweep]
        command = ["echo", "{batch_size}", "{batch-size}", "{lr}", "{lr:.3f}", "{other}", "${seed}"]
        outputs = ["out/{LR}"]
        matrix = { batch_size = [8], lr = [0.1], seed = [1] }"#,
    );
    let run = world.run(&["run", "--dry-run"]).exits(0).says(&[
        "{batch-size} is not a key of `matrix`, so it stays as it is; did you mean {batch_size}?",
        "{lr:.3f} is not a key",
        "{LR} is not a key",
        "${seed} is left for the shell",
    ]);
    assert!(!run.stderr.contains("{other} is"), "{}", run.stderr);
}

#[test]
fn a_traces_dates_are_never_taken_for_seconds() {
    let world = World::new();
    let simulate = |rows: &str, flags: &[&str]| {
        world.write("trace.csv", &format!("submit_time,duration,gpus\n{rows}"));
        let command = ["simulate", "trace.csv", "--gpus", "1", "--plugin", "fifo", "--json"];
        world.run(&[&command, flags].concat())
    };
    let makespan =
        |rows, flags| simulate(rows, flags).exits(0).json()["results"][0]["makespan_s"].clone();

    let zones = "2017-10-09 08:00:00+08:00,1,1\n9 Oct 2017 01:00 UTC,\"3,600.5\",1";
    assert_eq!(makespan(zones, &[]), json!(7200.5));
    let serials = "43017.25,10,1\n43017.5,10,1";
    simulate(serials, &[]).exits(2).says(&["line 2", "`43017.25`", "--submit-unit"]);
    assert_eq!(makespan(serials, &["--submit-unit", "days"]), json!(21610.0));
    assert_eq!(makespan(serials, &["--submit-unit", "seconds"]), json!(20.0));
}

/// Returns a small component whose one function sets many variables after many blocks. The compiler
/// keeps an entry for each pair of a variable and a block, which comes to gigabytes.
fn greedy_plugin() -> Vec<u8> {
    fn leb128(value: usize) -> Vec<u8> {
        match value {
            ..128 => vec![value as u8],
            _ => [vec![value as u8 | 128], leb128(value >> 7)].concat(),
        }
    }
    let sized = |bytes: &[u8]| [&leb128(bytes.len()), bytes].concat();
    let section = |id: u8, bytes: &[u8]| [vec![id], sized(bytes)].concat();

    let variables = 10_000;
    let mut body = [vec![1], leb128(variables), vec![0x7f]].concat();
    body.extend([0x02, 0x40, 0x0b].repeat(50_000));
    for variable in 0..variables {
        body.extend([0x41, 0, 0x21]);
        body.extend(leb128(variable));
    }
    body.push(0x0b);
    let module = [
        b"\0asm\x01\0\0\0".to_vec(),
        section(1, &[1, 0x60, 0, 0]),
        section(3, &[1, 0]),
        section(10, &[vec![1], sized(&body)].concat()),
    ];
    [b"\0asm\x0d\0\x01\0".to_vec(), section(1, &module.concat())].concat()
}

#[test]
fn a_plugin_that_takes_too_much_memory_to_compile_is_refused() {
    let world = World::new();
    fs::write(world.project().join("greedy.wasm"), greedy_plugin()).unwrap();
    world
        .run(&["plugin", "inspect", "greedy.wasm"])
        .exits(2)
        .says(&["greedy.wasm needs more than 516 MiB of memory to compile"]);
    world.assert_nothing_left();
}

#[test]
fn under_torchrun_the_reason_is_the_workers_own_exception() {
    let world = World::new().with_programs(&require_torch!());
    // The other worker fails too, since its peer has gone.
    world.write(
        "train.py",
        "import torch, torch.distributed as dist\n\
         dist.init_process_group('gloo')\n\
         class BadBatch(Exception): pass\n\
         if dist.get_rank() == 1: raise BadBatch('3 columns, and the model takes 4')\n\
         dist.all_reduce(torch.zeros(1))\n",
    );
    let launcher = ["--launcher", "torchrun", "--set", "nproc_per_node=2"];
    let run =
        world.run(&[&["run", "--json"], &launcher[..], &["--", "python", "train.py"]].concat());
    let job = run.exits(1).job();
    let reason = job["reason"].as_str().unwrap();
    assert!(reason.ends_with(": BadBatch: 3 columns, and the model takes 4"), "{reason}");
}
