//! Tests recovery from killed hosts, dropped connections, lost machines and dead workers.

use std::{collections::BTreeSet, fs};

use schedhost_test_support::{relay::Relay, sshd::Sshd, wait};
use serde_json::json;

use crate::{
    averaging::{assert_model_is, counter_world, workers},
    world::{GATE, World, each, is_alive, output, require_numpy, require_ssh, signal_each},
};

/// Adds a machine that the host reaches through a relay, with which a test can cut the connection.
pub fn add_relayed(world: &World, name: &str, keys: &str) -> (Sshd, Relay) {
    let server = world.server(&[]);
    let relay = Relay::to(server.port());
    world.add_machine_at(name, &server, relay.port(), keys);
    (server, relay)
}

#[test]
fn the_host_is_killed_at_every_stage_and_each_side_effect_happens_once() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    fs::write(world.project().join("big"), vec![7; 40 << 20]).unwrap();
    let pause = |stage: &str| {
        format!("echo {stage} >>@OUT@/log; until [ -e @OUT@/{stage} ]; do sleep 0.05; done")
    };
    world.configure(&format!(
        "[jobs.a]\ndata = {{ d = {{ fetch = '{}; touch d/x' }} }}\nsetup = '{}'\noutputs = 'big'\n\
         command = 'echo $$ >@OUT@/pid; echo before; {}; echo after; touch big; exit 3'",
        pause("fetch"),
        pause("setup"),
        pause("run"),
    ));
    let await_stage = |stage: &str| wait::until(stage, || world.read("log").contains(stage));
    let finish_stage = |stage: &str| fs::write(world.out(stage), "").unwrap();

    relay.stall();
    let host = world.start(&["run"]);
    world.await_shown("a", "queued");
    host.kill();
    relay.restore();

    let host = world.start(&["wait"]);
    wait::until("the project is on its way", || relay.bytes_up() > 1 << 20);
    host.kill();

    for stage in ["fetch", "setup", "run"] {
        let host = world.serve();
        await_stage(stage);
        host.kill();
        // The next host finds the stage still running, and the host after that finds it finished.
        let host = world.serve();
        world.ok(&["machines"]);
        host.kill();
        finish_stage(stage);
    }
    wait::until("the job ends unobserved", || !is_alive(&world.read("pid")));

    let before = relay.bytes_down();
    let host = world.start(&["resume"]);
    wait::until("the outputs are on their way", || relay.bytes_down() > before + (1 << 20));
    host.kill();

    let job = world.run(&["wait", "--json"]).exits(3).job();
    assert_eq!(world.read("log"), "fetch\nsetup\nrun\n");
    assert_eq!(world.ok(&["logs"]), "before\nafter\n");
    assert_eq!(
        (&job["attempts"], fs::metadata(output(&job, "big")).unwrap().len()),
        (&json!(1), 40 << 20)
    );
    world.assert_nothing_left();
}

#[test]
fn kills_at_random_moments_lose_no_job_and_repeat_none() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "cpus = 3");
    let matrix = Vec::from_iter(0..60);
    world.configure(&format!(
        "[jobs.a]\ncommand = 'echo {{n}} >>@OUT@/ran; echo {{n}} | tee out'\noutputs = 'out'\nmatrix = {{ n = {matrix:?} }}"
    ));
    relay.stall();
    let host = world.serve();
    world.ok(&["run", "--detach"]);
    host.kill();
    relay.restore();

    let mut random = fastrand::Rng::with_seed(3);
    let mut kills = 0;
    let done = || world.read("ran").lines().count() >= matrix.len();
    while !done() {
        // Each host is killed after it has sent a random number of bytes. The number is large
        // because opening the host's shells takes many of them.
        let byte_target = relay.bytes_up() + random.u64(60_000..130_000);
        let host = world.serve();
        wait::until("it has said that much", || relay.bytes_up() > byte_target || done());
        host.kill();
        kills += 1;
    }
    let jobs = world.run(&["wait", "--json"]).exits(0).jobs();

    assert!(kills >= 3, "{kills} kills show too little");
    let mut ran: Vec<usize> = world.read("ran").lines().map(|n| n.parse().unwrap()).collect();
    ran.sort_unstable();
    assert_eq!(ran, matrix);
    for (n, job) in jobs.iter().enumerate() {
        assert_eq!(fs::read_to_string(output(job, "out")).unwrap(), format!("{n}\n"));
    }
    let logs: String = matrix.iter().map(|n| format!("[job {}] {n}\n", n + 1)).collect();
    assert_eq!(world.ok(&["logs"]), logs);
}

#[test]
fn a_dropped_connection_loses_and_repeats_no_log_byte() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    let line = "for n in 1 2 3 4; do seq 400000; until [ -e @OUT@/$n ]; do sleep 0.05; done; done";
    let run = world.start(&["run", "--", line]);
    let part: String = (1..=400_000).map(|n| format!("{n}\n")).collect();
    for n in 1..=4 {
        wait::until("a part is on its way", || {
            relay.bytes_down() as usize > part.len() * (n - 1) + part.len() / 3
        });
        relay.cut();
        fs::write(world.out(&n.to_string()), "").unwrap();
    }
    let run = run.finish().exits(0).says(&["lab is unreachable", "lab is reachable again"]);
    assert!(run.stdout == part.repeat(4));
    assert_eq!(world.job("1")["attempts"], 1);
}

#[test]
fn a_machine_lost_during_setup_is_no_failure_of_the_setup() {
    require_ssh!();
    let world = World::new();
    let server = world.add_machine("lab", "");
    world
        .configure(&format!("[jobs.a]\nsetup = 'echo $$ >>@OUT@/setup; {GATE}'\ncommand = 'true'"));
    let run = world.start(&["run"]);
    world.await_file("setup");

    // This simulates a reboot: the server and every process on the machine end, and the disk stays.
    server.stop();
    let is_on_machine = |pid: &_| {
        fs::read(format!("/proc/{pid}/environ"))
            .is_ok_and(|env| String::from_utf8_lossy(&env).contains("SSH_CONNECTION=127."))
    };
    let signal_all =
        |signal| signal_each(world.processes().into_iter().filter(is_on_machine), signal);
    signal_all(rustix::process::Signal::STOP);
    wait::until("the machine is off", || signal_all(rustix::process::Signal::KILL) == 0);
    world.open_gate();
    server.restart();

    run.finish().exits(0);
    assert_eq!(world.read("setup").lines().count(), 2);
}

#[test]
fn a_silent_member_is_replaced_only_after_lost_after_and_killed_on_contact() {
    require_ssh!();
    let world = World::new();
    let (_a, relay) = add_relayed(&world, "a", "lost_after = '1s'");
    let _b = world.add_machine("b", "");
    let _serve = world.serve();
    world.ok(&["machines"]);
    let line = "echo $$ >@OUT@/$SCHEDHOST_MACHINE; echo $SCHEDHOST_MACHINE >by; [ $SCHEDHOST_MACHINE = b ] || sleep 600";
    world.detach(&["--retries", "1", "--output", "by"], line);
    world.await_file("a");

    relay.refuse();
    relay.cut();
    let job = world.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(
        (&job["attempts"], fs::read_to_string(output(&job, "by")).unwrap().as_str()),
        (&json!(2), "b\n")
    );
    world.await_shown("1", "lost after being unreachable for 1s");
    assert!(is_alive(&world.read("a")));

    relay.restore();
    world.ok(&["machines"]);
    wait::until("the first attempt is killed", || !is_alive(&world.read("a")));
    assert!(!output(&job, "../outputs/by").exists(), "its results are refused");
}

#[test]
fn local_sgd_goes_on_with_the_same_workers_after_the_host_is_killed() {
    require_ssh!();
    let world =
        counter_world(&require_numpy!(), 2, 4, "if (rnd.number, rnd.rank) == (3, 1): gate()");
    let _server = world.add_machine("lab", "");
    let run = world.start(&["run"]);
    world.await_file("waiting-1");
    run.kill();
    assert_model_is(&world.job("count"), 2.0 * 5.0 / 3.0);

    world.open_gate();
    let job = world.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(workers(&job), json!([2, 2, 2, 2]));
    assert_model_is(&job, 4.0 * 5.0 / 3.0);
    let log = world.read("rounds");
    assert_eq!(log.lines().count(), 8, "no round was trained twice");
    assert_eq!(log.lines().map(|line| line.split(' ').nth(1)).collect::<BTreeSet<_>>().len(), 2);
}

#[test]
fn a_dead_worker_leaves_the_round_to_the_others_and_is_replaced() {
    require_ssh!();
    // Round 3 lasts until the replacement has joined, so that it takes part in round 4.
    let hook = "if (rnd.number, rnd.rank) == (2, 1) and first_time(): os.kill(os.getpid(), signal.SIGKILL)\n\
                  if (rnd.number, rnd.rank) == (3, 0): gate()";
    let world = counter_world(&require_numpy!(), 2, 4, hook);
    let _server = world.add_machine("lab", "");
    let run = world.start(&["run", "--json"]);
    world.await_file("waiting-0");
    wait::until("the replacement has joined", || {
        world.job("count")["members"][2]["joined"] == true
    });
    world.open_gate();

    let job = run
        .finish()
        .exits(0)
        .says(&["worker 1 on lab was ended by signal 9", "it will be replaced"])
        .job();
    assert_eq!((&job["attempts"], workers(&job)), (&json!(1), json!([2, 1, 1, 2])));
    assert_eq!(each(job["members"].as_array().unwrap(), "slot"), json!([0, 1, 1]));
    assert_model_is(&job, 2.0 * 5.0 / 3.0 + 2.0);
    assert_eq!(world.read("frozen-1"), world.read("frozen-0"));
    world.assert_nothing_left();
}

#[test]
fn a_pending_kill_is_delivered_automatically_when_a_silent_machine_returns() {
    require_ssh!();
    let world = World::new();
    let server = world.add_machine("lab", "");
    world.detach(&[], "touch @OUT@/begun; exec sleep 600");
    world.await_file("begun");
    server.stop();
    wait::until("`ps` tells of it", || world.ok(&["ps"]).contains("lab, which is unreachable"));
    world.run(&["kill", "1"]).exits(0).says(&["killed when its machine is reachable"]);
    server.restart();
    world.assert_nothing_left();
}

#[test]
fn kills_and_cuts_at_random_moments_change_no_round() {
    require_ssh!();
    const ROUNDS: usize = 40;
    let world = counter_world(&require_numpy!(), 2, ROUNDS as u32, "");
    let (_server, relay) = add_relayed(&world, "lab", "");
    let mut host = world.start(&["run"]);
    world.await_file("rounds");

    let mut random = fastrand::Rng::with_seed(5);
    let mut fault_count = 0;
    let begun = || world.read("rounds").lines().count();
    while begun() < 2 * (ROUNDS - 4) {
        // The fault comes a random number of bytes after the start of the next round.
        let before = begun();
        wait::until("a round begins", || begun() > before);
        let byte_target = relay.bytes_up() + random.u64(..6000);
        wait::until("so much is said", || relay.bytes_up() >= byte_target || begun() == 2 * ROUNDS);
        if random.bool() {
            relay.cut();
        } else {
            host.kill();
            host = world.start(&["wait"]);
        }
        fault_count += 1;
    }
    host.finish().exits(0);

    let job = world.job("count");
    assert!(fault_count >= 3, "{fault_count} faults show too little");
    assert_eq!((workers(&job), begun()), (json!(vec![2; ROUNDS]), 2 * ROUNDS));
    assert_model_is(&job, ROUNDS as f64 * 5.0 / 3.0);
}

/// Such jobs are placed ahead of time, and the records of their ends wait for a later flush.
#[test]
fn very_short_jobs_run_once_and_one_at_a_time_though_the_host_is_killed() {
    const JOBS: usize = 150;
    let world = World::new();
    world.add_local("cpus = 1");
    world.configure(&format!(
        "[jobs.s]\ncommand = 'echo begin {{n}} >>@OUT@/log; echo end {{n}} >>@OUT@/log; : >result'\n\
         matrix = {{ n = {:?} }}",
        Vec::from_iter(0..JOBS)
    ));
    let mut host = world.start(&["run"]);
    for ended in [30, 60, 90] {
        wait::until("more jobs have ended", || world.read("log").lines().count() >= 2 * ended);
        host.kill();
        host = world.start(&["serve"]);
    }
    world.ok(&["wait", "s"]);
    host.kill();

    let log = world.read("log");
    let lines = Vec::from_iter(log.lines());
    let runs = BTreeSet::from_iter(lines.chunks(2).map(|run| run.join(" ")));
    assert_eq!(runs, (0..JOBS).map(|n| format!("begin {n} end {n}")).collect());
    assert_eq!(lines.len(), 2 * JOBS);
    assert!(world.jobs().iter().all(|job| output(job, "result").exists()));
}
