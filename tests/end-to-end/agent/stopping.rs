//! Tests that a stopped trainer can save, and that a time limit needs no scheduler.

use std::fs;

use schedhost_test_support::wait;

use crate::{
    containers::require_docker,
    world::{GATE, World, assert_contains, is_alive, output, require_torch},
};

#[test]
fn a_trainer_with_loader_workers_saves_directly_under_a_shell_and_under_torchrun() {
    let world = World::new().with_programs(&require_torch!());
    world.add_local("cpus = 3");
    world.write("train.py", include_str!("../scripts/loader_trainer.py"));
    world.configure(
        "[jobs.direct]\ncommand = ['python', 'train.py', '@OUT@', 'direct']\ngrace = '1h'\n\
         [jobs.piped]\ngrace = '1h'\n\
         command = ['sh', '-c', 'python train.py @OUT@ piped | tee log; echo next']\n\
         [jobs.launched]\ncommand = ['python', 'train.py', '@OUT@', 'launched']\ngrace = '1h'\n\
         launcher = 'torchrun'",
    );
    let names = ["direct", "piped", "launched"];
    world.ok(&["run", "--detach"]);
    names.iter().for_each(|name| world.await_file(name));
    world.ok(&["kill", "piped", "--signal", "STOP"]);
    world.ok(&[&["kill"], &names[..]].concat());

    for name in names {
        let logs = world.run(&["logs", name]);
        assert_eq!(logs.stdout, "saved after 1 signal\n", "{name} said:\n{}", logs.stderr);
        assert!(output(&world.job(name), "saved.pt").exists(), "{name}");
    }
    let log = fs::read_to_string(output(&world.job("piped"), "log")).unwrap();
    assert_eq!(log, "saved after 1 signal\n");
    assert_eq!(Vec::from_iter(world.read("workers").lines().map(is_alive)), [false; 6]);
    world.assert_nothing_left();
}

#[test]
fn a_second_stop_signal_spares_the_children_too() {
    let world = World::new();
    let child = "trap 'echo the child was signalled; exit' TERM; touch @OUT@/begun; \
        while :; do sleep 0.05; done";
    let script = format!(
        "import signal, subprocess, time\n\
         seen = []\n\
         signal.signal(signal.SIGTERM, lambda *_: seen.append(open('@OUT@/signalled', 'w')))\n\
         child = subprocess.Popen(['sh', '-c', {child:?}])\n\
         while len(seen) < 2: time.sleep(0.05)\n\
         time.sleep(0.5); print('the child has the code', child.poll()); child.kill()\n"
    );
    world.write("train.py", &script);
    world.detach(&["--grace", "1h"], "exec python3 train.py");
    world.await_file("begun");
    let first = world.start(&["kill", "1"]);
    world.await_file("signalled");
    world.ok(&["kill", "1"]);
    first.finish().exits(0);
    assert_eq!(world.ok(&["logs"]), "the child has the code None\n");
}

#[test]
fn max_run_ends_what_a_finished_job_left_running_while_no_scheduler_runs() {
    let world = World::new();
    let line = format!("sleep 600 & touch @OUT@/begun; {GATE}");
    let run = world.start(&["run", "--max-run", "5s", "--", "sh", "-c", &line]);
    world.await_file("begun");
    run.kill();
    world.open_gate();
    world.assert_nothing_left();
    world.ok(&["wait", "1"]);
}

#[test]
fn in_a_container_a_program_that_handles_the_stop_signal_keeps_its_children_and_its_pipe() {
    let world = require_docker!();
    let script = "import signal, subprocess, time\n\
        seen = []\n\
        signal.signal(signal.SIGTERM, lambda *_: seen.append(1))\n\
        child = subprocess.Popen(['sleep', '600'])\n\
        open('@OUT@/begun', 'w')\n\
        while not seen: time.sleep(0.05)\n\
        time.sleep(0.5); print('the child has the code', child.poll()); child.kill()\n";
    world.write("train.py", script);
    let launcher = world.launcher("");
    world.configure(&format!(
        "[jobs.a]\ncommand = 'python3 train.py | tee log'\ngrace = '1h'\nlauncher = {launcher}"
    ));
    world.ok(&["run", "--detach"]);
    world.await_file("begun");
    world.ok(&["kill", "a"]);
    assert_eq!(world.ok(&["logs"]), "the child has the code None\n");
    world.assert_empty();
}

#[test]
fn max_run_stops_jobs_with_their_grace_while_no_scheduler_runs() {
    let world = World::new();
    world.add_local("cpus = 2");
    world.write(
        "job.sh",
        "trap \"$2\" TERM; echo $$ >@OUT@/$1; while :; do sleep 0.05; done 2>/dev/null",
    );
    world.configure(
        "[jobs.saving]\nmax_run = '2s'\ngrace = '1h'\n\
         command = ['sh', 'job.sh', 'saving', 'sleep 0.5; echo saved | tee result; exit 0']\n\
         [jobs.stubborn]\nmax_run = '2s'\ngrace = '500ms'\n\
         command = ['sh', 'job.sh', 'stubborn', 'echo ignored']",
    );
    let run = world.start(&["run"]);
    wait::until("both jobs run", || world.out("saving").exists() && world.out("stubborn").exists());
    run.kill();
    world.assert_nothing_left();

    for (name, log) in [("saving", "saved\n"), ("stubborn", "ignored\n")] {
        let job = world.run(&["wait", name, "--json"]).job();
        assert_eq!(job["state"], "failed", "{job:#}");
        assert_contains(&job["reason"].to_string(), &["timed out"]);
        assert_eq!(world.ok(&["logs", name]), log);
    }
    assert!(output(&world.job("saving"), "result").exists());
}
