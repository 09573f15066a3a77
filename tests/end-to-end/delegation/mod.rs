//! Tests jobs that are handed to an external scheduler: a real Slurm, and a stand-in for Arena.

mod arena;
mod cluster;
mod slurm;

use crate::world::{World, assert_contains};

/// Text that a careless shell, YAML or Kubernetes would change.
const AWKWARD: [&str; 7] =
    ["two words", "", "it's \"so\"", "$HOME $$ $(NOTE)", "a: b #c", "back\\slash", "one\ntwo"];
/// A command that prints `$NOTE` and then its arguments, each in angle brackets.
const ECHO: [&str; 4] = ["sh", "-c", r#"printf '<%s>' "$NOTE" "$@""#, "sh"];

/// Returns what [`ECHO`] prints when its arguments are [`AWKWARD`].
fn echoed(note: &str) -> String {
    [note].iter().chain(&AWKWARD).map(|word| format!("<{word}>")).collect()
}

#[test]
fn a_dry_run_shows_every_command_and_runs_none() {
    let world = World::new();
    world.configure(
        "[machines.login]\nssh = 'nobody@127.0.0.1:1'\n\
         [jobs.train]\ncommand = ['python', 'train.py']\nnodes = 2\ngpus = 4\nmax_run = '90m'\n\
         launcher = ['torchrun', { plugin = 'slurm', settings = { partition = 'gpu' } }]",
    );
    let shown = world.ok(&["run", "--dry-run"]);
    assert_contains(&shown, &["through    login", "--nodes=2", "--gres=gpu:4", "--time=90"]);
    assert_contains(&shown, &["squeue", "scancel", "--node_rank=1 --master_addr=\"${1}\""]);
    let external_job = &world.run(&["run", "--dry-run", "--json"]).exits(0).job()["outside"];
    assert_eq!(external_job["commands"]["submit"][0], "sbatch");
    assert!(world.jobs().is_empty());
}

#[test]
fn what_an_external_scheduler_cannot_do_is_refused_before_it_is_queued() {
    let world = World::new().with_variable("TOKEN", "secret");
    for (flags, words) in [
        ("--launcher slurm --launcher torchrun", "must be the last launcher"),
        ("--launcher slurm --port 6006", "cannot have `ports`"),
        ("--launcher slurm --rounds 2", "cannot have `rounds`"),
        ("--launcher slurm --gpus 0.5", "whole GPUs"),
        ("--launcher slurm --set args=[\"--array=1-9\"]", "could not track the job"),
        ("--launcher mpi --launcher slurm --nodes 2", "tasks_per_node"),
        ("--launcher arena", "needs an image"),
        ("--launcher arena --image i --output out", "cannot have `outputs`"),
        ("--launcher arena --image i --secret TOKEN", "others could read TOKEN"),
        ("--launcher torchrun --launcher arena --image i --nodes 2", "run the same command"),
    ] {
        world.sh(&flags.split(' ').collect::<Vec<_>>(), "true").exits(2).says(&[words]);
    }
    world.configure("[machines.a]\nlocal = true\n[machines.b]\nssh = 'nobody@127.0.0.1:1'");
    world
        .sh(&["--launcher", "slurm"], "true")
        .exits(2)
        .says(&["which machine reaches slurm: a, b"]);
    assert!(world.jobs().is_empty());
}
