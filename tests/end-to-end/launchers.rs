//! Tests real distributed programs through the launcher plugins.

use std::fs;

use schedhost_test_support::require;
use serde_json::{Value, json};

use crate::world::{GATE, World, assert_contains, output, require_ssh, require_torch};

const AWKWARD: [&str; 3] = ["--n", "$local_rank $$ 'x'", ":"];

pub fn train_ddp(world: &World, flags: &[&str], machines: &[&str]) -> Vec<Value> {
    world.write("ddp.py", include_str!("scripts/ddp.py"));
    let run = ["run", "--json", "--nodes", "2", "--output", "rank-*.json"];
    let job =
        world.run(&[&run, flags, &["--", "python", "ddp.py"], &AWKWARD].concat()).exits(0).job();

    let result = |rank| {
        serde_json::from_slice(&fs::read(output(&job, &format!("rank-{rank}.json"))).unwrap())
            .unwrap()
    };
    let results: Vec<Value> = (0..machines.len()).map(result).collect();
    for (result, machine) in results.iter().zip(machines) {
        assert_eq!(
            (&result["machine"], &result["world_size"]),
            (&json!(machine), &json!(machines.len()))
        );
        assert_eq!(result["weight"], results[0]["weight"], "the ranks were kept in step");
        assert!((result["weight"].as_f64().unwrap() - 3.0).abs() < 0.01);
    }
    world.assert_nothing_left();
    results
}

#[test]
fn ddp_trains_across_two_hosts_through_torch_env() {
    require_ssh!();
    let world = World::new().with_programs(&require_torch!());
    let _servers = ["a", "b"].map(|name| world.add_machine(name, ""));
    let flags = [
        "--launcher",
        "torch-env",
        "--set",
        "nproc_per_node=2",
        "--set",
        "local_rank_arg=--local_rank",
    ];
    let results = train_ddp(&world, &flags, &["a", "a", "b", "b"]);
    assert_eq!(results[3]["argv"], json!([&AWKWARD[..], &["--local_rank=1"]].concat()));
}

#[test]
fn ddp_trains_across_two_hosts_through_torchrun() {
    require_ssh!();
    let world = World::new().with_programs(&require_torch!());
    let _servers = ["a", "b"].map(|name| world.add_machine(name, ""));
    let results = train_ddp(&world, &["--launcher", "torchrun"], &["a", "b"]);
    assert_eq!(results[1]["argv"], json!(AWKWARD));
}

/// Runs an MPI all-reduce with two ranks on each of the machines `a` and `b`, and checks the sums.
/// `options` are passed to mpirun.
pub fn reduce(world: &World, options: &[&str]) {
    world.write("allreduce.c", include_str!("scripts/allreduce.c"));
    world.configure(&format!(
        "[jobs.mpi]\nsetup = 'mpicc allreduce.c -o allreduce'\ncommand = ['./allreduce', ':', \"$x 'y'\"]\n\
         nodes = 2\nlauncher = {{ plugin = 'mpi', settings = {{ nproc_per_node = 2, args = {options:?} }} }}",
    ));
    let output = world.ok(&["run"]);
    for (rank, machine) in ["a", "a", "b", "b"].into_iter().enumerate() {
        assert_contains(&output, &[&format!("rank {rank} sum 10 on {machine} with 2 :|$x 'y'\n")]);
    }
    world.assert_nothing_left();
}

#[test]
fn open_mpi_reduces_across_the_members() {
    require_ssh!();
    require!("MPI", "mpicc", "mpirun");
    let world = World::new();
    let _servers = ["a", "b"].map(|name| world.add_machine(name, ""));
    reduce(&world, &["--mca", "btl", "self,vader"]);
}

#[test]
fn a_gang_starts_together() {
    require_ssh!();
    let world = World::new();
    let _servers = ["a", "b"].map(|name| world.add_machine(name, ""));
    world.configure(&format!(
        "[jobs.gang]\nnodes = 2\nsetup = '[ $SCHEDHOST_MACHINE = a ] || {GATE}'\ncommand = 'test -e @OUT@/gate'"
    ));
    let run = world.start(&["run"]);
    world.await_shown("gang", "worker 0 on a: ready to start");
    world.open_gate();
    run.finish().exits(0);
}

#[test]
fn a_gang_fails_together_and_names_the_first_rank_even_if_the_host_was_away() {
    require_ssh!();
    let world = World::new();
    let _servers = ["a", "b", "c"].map(|name| world.add_machine(name, ""));
    // Rank 0 fails in turn, as peers do, and only after the machine's clock has ticked.
    let line = format!(
        "echo $$ >@OUT@/$RANK; {GATE}; case $RANK in \
         2) echo 'RuntimeError: first' >&2; exit 7;; \
         0) while kill -0 $(cat @OUT@/2); do :; done 2>&-; sleep 1; exit 1;; \
         1) sleep 600;; esac"
    );
    let run = world.start(&["run", "--nodes", "3", "--launcher", "torch-env", "--", &line]);
    for rank in ["0", "1", "2"] {
        world.await_file(rank);
    }
    run.kill();
    world.open_gate();
    schedhost_test_support::wait::until("rank 0 has failed", || {
        !crate::world::is_alive(&world.read("0"))
    });

    world.run(&["wait"]).exits(7).says(&["rank 2 on c exited with code 7: RuntimeError: first"]);
    world.assert_nothing_left();
}

#[test]
fn peers_that_cannot_reach_each_other_are_named_before_anything_starts() {
    require_ssh!();
    let world = World::new();
    // This is loopback's broadcast address, to which nothing can connect.
    let _servers =
        [world.add_machine("a", "address = '127.255.255.255'"), world.add_machine("b", "")];
    let run = world.sh(&["--nodes", "2", "--launcher", "torch-env"], "touch @OUT@/ran");
    run.exits(1).says(&["b cannot reach a at 127.255.255.255", "`address`"]);
    assert!(!world.out("ran").exists());
    world.assert_nothing_left();
}
