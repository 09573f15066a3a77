//! Tests what happens when the agent, a supervisor or the scheduler is killed.

use std::{fs, thread, time::Duration};

use itertools::Itertools;
use rustix::process::Signal;
use schedhost_test_support::wait;

use super::processes::{agents, supervisors};
use crate::{
    sync::noise,
    world::{GATE, World, is_alive, output, require_ssh, signal_each},
};

const JOBS: usize = 18;
const LINES: usize = 20_000;

/// Kills a world's agent at random moments.
struct Killer<'a> {
    world: &'a World,
    random: fastrand::Rng,
    kills: u64,
}

impl Killer<'_> {
    /// Kills this many agents. Each may live longer than the one before, so that the work also ends
    /// on a slow computer.
    fn kill(&mut self, count: usize) {
        for _ in 0..count {
            wait::until("an agent runs", || {
                let has_agent = !agents(self.world).is_empty();
                if !has_agent {
                    // If the machine counts as down, this makes the scheduler reconnect at once.
                    self.world.run(&["machines"]);
                }
                has_agent
            });
            thread::sleep(Duration::from_millis(self.random.u64(..20 + 5 * self.kills)));
            signal_each(agents(self.world), Signal::KILL);
            self.kills += 1;
        }
    }
}

fn assert_sweep_survives_kills(world: &World, seed: u64) {
    let bytes = noise(4 << 20);
    fs::write(world.out("corpus"), &bytes).unwrap();
    world.write(
        "sweep.sh",
        &format!(
            "echo $1 >>@OUT@/ran; seq {LINES}; seq {LINES} >&2; sleep 0.1; seq {LINES}\n\
             cmp code corpus && cat built code >result; exit $1"
        ),
    );
    world.write(
        "stopped.sh",
        &format!(
            "trap 'touch @OUT@/signalled; {GATE}; echo saved | tee result; exit' TERM\n\
             echo begun | tee -a @OUT@/begun; while :; do sleep 0.05; done 2>/dev/null"
        ),
    );
    world.configure(&format!(
        "[jobs.stopped]\ncommand = ['sh', 'stopped.sh']\noutputs = 'result'\ngrace = '1h'\n\
         [jobs.sweep]\ncommand = ['sh', 'sweep.sh', '{{n}}']\nmatrix.n = {:?}\noutputs = 'result'\n\
         setup = 'echo once >>@OUT@/setup; sleep 0.2; printf x >built'\n\
         data.corpus = {{ path = '@OUT@/corpus' }}",
        Vec::from_iter(0..JOBS)
    ));
    let serve = world.serve();
    world.ok(&["run", "--detach", "--job", "stopped"]);
    world.await_file("begun");
    fs::write(world.project().join("code"), &bytes).unwrap();
    world.ok(&["run", "--detach", "--job", "sweep"]);

    // The stop comes early, since a machine whose agents keep dying counts as down in the end.
    let mut killer = Killer { world, random: fastrand::Rng::with_seed(seed), kills: 0 };
    let kill = world.start(&["kill", "stopped"]);
    killer.kill(3);
    world.await_file("signalled");
    killer.kill(3);
    world.open_gate();
    killer.kill(3);
    kill.finish().exits(0);
    while world.jobs().iter().any(|job| job["ended"].is_null()) {
        killer.kill(2);
    }
    let jobs = world.jobs().into_iter().sorted_by_key(|job| job["id"].as_u64()).collect_vec();

    let ran = world.read("ran").lines().map(|n| n.parse::<usize>().unwrap()).sorted().collect_vec();
    assert_eq!(ran, Vec::from_iter(0..JOBS));
    assert_eq!([world.read("setup"), world.read("begun")], ["once\n", "begun\n"]);
    let (stopped, sweep): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| job["name"] == "stopped");
    assert_eq!(stopped[0]["state"], "cancelled");
    assert_eq!(fs::read_to_string(output(stopped[0], "result")).unwrap(), "saved\n");
    assert_eq!(world.ok(&["logs", "stopped"]), "begun\nsaved\n");
    assert_eq!(sweep.len(), JOBS);
    let lines: String = (1..=LINES).map(|n| format!("{n}\n")).collect();
    for (n, job) in sweep.into_iter().enumerate() {
        assert!(job["exit_code"] == n && job["attempts"] == 1, "{job:#}");
        assert!(fs::read(output(job, "result")).unwrap() == [b"x", &bytes[..]].concat(), "{n}");
        let logs = world.run(&["logs", &job["id"].to_string()]);
        assert!(logs.stdout == lines.repeat(2) && logs.stderr == lines, "the logs of {n} differ");
    }
    serve.kill();
    world.assert_nothing_left();
}

#[test]
fn killing_a_local_agent_loses_no_job_exit_code_or_log_byte() {
    let world = World::new();
    world.add_local("cpus = 4");
    assert_sweep_survives_kills(&world, 1);
}

#[test]
fn killing_an_agent_over_ssh_loses_no_job_exit_code_or_log_byte() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "cpus = 4");
    assert_sweep_survives_kills(&world, 2);
}

#[test]
fn agents_and_idle_supervisors_exit_with_the_scheduler_and_a_busy_one_with_its_job() {
    require_ssh!();
    let world = World::new();
    world.add_local("cpus = 2");
    let _server = world.add_machine("lab", "cpus = 2");
    let serve = world.serve();
    world.detach(&["--on", "lab"], &format!("touch @OUT@/begun; {GATE}; echo done"));
    world.await_file("begun");
    for machine in ["here", "lab"] {
        world.sh(&["--on", machine], "true").exits(0);
    }
    assert_eq!([agents(&world).len(), supervisors(&world).len()], [2, 3]);

    serve.kill();
    wait::until("only the busy supervisor is left", || {
        agents(&world).is_empty() && supervisors(&world).len() == 1
    });
    world.open_gate();
    world.assert_nothing_left();
    world.ok(&["wait", "1"]);
    assert_eq!(world.ok(&["logs", "1"]), "done\n");
}

#[test]
fn a_killed_supervisor_fails_its_job_and_leaves_nothing_running() {
    let world = World::new();
    let _serve = world.serve();
    let line = "env -i setsid sleep 600 & printf '%s\\n' $! $$ >@OUT@/pids; echo begun; sleep 600";
    let run = world.start(&["run", "--json", "--", line]);
    wait::until("the job has begun", || world.run(&["logs"]).stdout == "begun\n");
    assert_eq!(signal_each(supervisors(&world), Signal::KILL), 1);

    assert_eq!(run.finish().exits(1).job()["state"], "failed");
    assert_eq!(world.read("pids").lines().map(is_alive).collect_vec(), [false; 2]);
    assert_eq!(world.sh(&[], "echo next").exits(0).stdout, "next\n");
}
