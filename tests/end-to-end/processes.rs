//! Tests which arguments, variables and signals reach a process, and that no descendant is left.

use std::process::Command;

use rustix::process::Signal;
use schedhost_test_support::{suite, wait};

use crate::world::{GATE, Running, World, is_alive, require_ssh};

#[test]
fn arguments_and_variables_arrive_byte_for_byte() {
    require_ssh!();
    const PIECES: [&str; 30] = [
        "", " ", "\n", "\t", "\r", "'", "\"", "\\", "$", "$HOME", "`id`", "$(id)", "=", "*", "?",
        "~", "#", "!", ";", "&", "|", "{a,b}", "%s", "-n", "\\n", "\x01", "\x7f", "é", "日本", "a",
    ];
    let world = World::new();
    let _server = world.add_machine("far", "");
    world.add_local("");
    world.write(
        "dump.sh",
        "#!/bin/sh\nprintf '%s\\0' \"$V0\" \"$V1\" \"$V2\" \"$SECRET\" \"$@\" >@OUT@/got",
    );
    let _serve = world.serve();

    let mut random = fastrand::Rng::with_seed(7);
    for case in 0..24 {
        let mut text = || {
            (0..random.usize(..8)).map(|_| PIECES[random.usize(..PIECES.len())]).collect::<String>()
        };
        let texts: Vec<_> = (0..12).map(|_| text()).collect();
        let mut run =
            world.command(&["run", "--on", ["far", "here"][case % 2], "--secret", "SECRET"]);
        // With `activate`, a process passes through bash as well.
        run.args(["--activate", "true"].iter().filter(|_| case % 4 < 2));
        run.args((0..3).map(|n| format!("--env=V{n}={}", texts[n]))).env("SECRET", &texts[3]);
        Running::start(run.args(["--", "./dump.sh"]).args(&texts[4..])).finish().exits(0);
        assert_eq!(world.read("got"), texts.join("\0") + "\0", "case {case}");
    }
}

/// A script that starts descendants which hide in each of the usual ways, and writes their pids.
const SPAWN_DESCENDANTS: &str = r#"#!/bin/sh
note='echo $$ >>@OUT@/pids; exec sleep 600'
sh -c "$note" &
setsid sh -c "$note" &
(env -i setsid sh -c "trap '' TERM; $note" </dev/null >/dev/null 2>&1 &)
echo $$ >>@OUT@/pids
until [ -e @OUT@/gate ]; do sleep 0.05; done
"#;

#[test]
fn however_a_job_ends_no_descendant_is_left_and_no_other_process_is_touched() {
    require_ssh!();
    for (ending, code) in [("kill", 1), ("time-out", 1), ("Ctrl-C", 130), ("its own exit", 0)] {
        let world = World::new();
        let _server = world.add_machine("lab", "cpus = 4");
        world.write("brood.sh", SPAWN_DESCENDANTS);
        let mut unrelated = Command::new("sleep").arg("600").spawn().unwrap();
        world.detach(&["--name", "neighbour"], "echo $$ >@OUT@/neighbour; exec sleep 600");
        world.await_file("neighbour");

        let limit = if ending == "time-out" { "3s" } else { "1h" };
        let run = world.start(&[
            "run",
            "--nodes",
            "2",
            "--grace",
            "200ms",
            "--max-run",
            limit,
            "--",
            "./brood.sh",
        ]);
        wait::until("both members have bred", || world.read("pids").lines().count() == 8);
        match ending {
            "kill" => {
                world.ok(&["kill", "brood"]);
            }
            "Ctrl-C" => run.signal(Signal::INT),
            "its own exit" => world.open_gate(),
            _ => {}
        }
        let run = run.finish().exits(code);
        assert_eq!(run.stderr.contains("timed out"), ending == "time-out");

        assert_eq!(world.read("pids").lines().find(|pid| is_alive(pid)), None, "after {ending}");
        assert!(is_alive(&world.read("neighbour")) && unrelated.try_wait().unwrap().is_none());
        assert_eq!(world.job("neighbour")["state"], "running");
        unrelated.kill().and_then(|()| unrelated.wait()).unwrap();
    }
}

#[test]
fn a_stop_signal_passes_the_wrapping_shell_and_leaves_time_to_save() {
    require_ssh!();
    for signal in ["TERM", "INT"] {
        let world = World::new();
        let _server = world.add_machine("lab", "");
        let save = format!("touch @OUT@/signalled; {GATE}; echo {signal} >saved; exit");
        world.write(
            "train.sh",
            &format!(
                "#!/bin/sh\ntrap '{save}' {signal}\ntouch @OUT@/begun\nwhile :; do sleep 0.05; done"
            ),
        );
        world.detach(
            &["--output", "saved", "--grace", "1h"],
            "./train.sh; echo the wrapper goes on",
        );
        world.await_file("begun");

        let kill = world.start(&["kill", "1", "--signal", signal, "--json"]);
        world.await_file("signalled");
        world.open_gate();
        let job = kill.finish().exits(0).job();
        assert_eq!(job["state"], "cancelled");
        assert_eq!(
            std::fs::read_to_string(crate::world::output(&job, "saved")).unwrap(),
            format!("{signal}\n")
        );
    }
}

#[test]
fn a_second_ctrl_c_cuts_the_grace_short() {
    let world = World::new();
    let line = "trap 'touch @OUT@/signalled' TERM; touch @OUT@/begun; while :; do sleep 0.05; done";
    let run = world.start(&["run", "--grace", "1h", "--", line]);
    world.await_file("begun");
    run.signal(Signal::INT);
    world.await_file("signalled");
    run.signal(Signal::INT);
    run.finish().exits(130);
    world.assert_nothing_left();
}

#[test]
fn a_signal_that_does_not_cancel_reaches_only_those_that_handle_it() {
    let world = World::new();
    world.write(
        "train.sh",
        &format!("#!/bin/sh\ntrap 'touch @OUT@/signalled' USR1\ntouch @OUT@/begun\n{GATE}"),
    );
    world.detach(&[], "./train.sh; echo the wrapper lives");
    world.await_file("begun");
    world.ok(&["kill", "1", "--signal", "usr1"]);
    world.await_file("signalled");
    world.open_gate();
    world.ok(&["wait"]);
    assert_eq!(world.ok(&["logs"]), "the wrapper lives\n");
}

#[test]
fn ctrl_c_during_setup_ends_the_setup() {
    let world = World::new();
    world
        .configure("[jobs.a]\nsetup = 'touch @OUT@/begun; sleep 600'\ncommand = 'touch @OUT@/ran'");
    let run = world.start(&["run"]);
    world.await_file("begun");
    run.signal(Signal::INT);
    run.finish().exits(130);
    world.assert_nothing_left();
    assert!(!world.out("ran").exists());
}

/// A member that ends this quickly gets a full search for descendants only if a process that
/// started in its lifetime looks suspicious.
#[test]
fn a_job_that_ends_at_once_leaves_no_descendant_with_either_of_its_marks() {
    let world = World::new();
    world.write(
        "leave.sh",
        "#!/bin/sh\n[ $1 != limit ] || ulimit -S -m unlimited\n[ $1 != variable ] || unset SCHEDHOST_MARK\n\
         setsid sleep 600 >/dev/null 2>&1 &\necho $! >>@OUT@/pids",
    );
    world.configure(
        "[jobs.a]\ncommand = ['./leave.sh', '{shed}']\nmax_parallel = 1\n\
         matrix = { n = [1, 2, 3], shed = ['nothing', 'limit', 'variable'] }",
    );
    world.ok(&["run"]);
    let alive = world.read("pids").lines().map(is_alive).collect::<Vec<_>>();
    assert_eq!(alive, [false; 9]);
}

#[test]
fn a_job_has_the_locale_of_its_submitter() {
    let world = World::new();
    let show = ["run", "--", "echo ${LC_ALL-unset}."];
    for (locale, shown) in [(None, "unset.\n"), (Some(""), ".\n"), (Some("C.UTF-8"), "C.UTF-8.\n")]
    {
        let mut run = world.command(&show);
        run.env_remove("LC_ALL").envs(locale.map(|locale| ("LC_ALL", locale)));
        assert_eq!(Running::start(&mut run).finish().exits(0).stdout, shown);
    }
}

/// The count matters because starting programs is most of what a short job costs.
#[test]
fn a_job_starts_no_program_but_its_own() {
    const JOBS: usize = 20;
    let world = World::new();
    let bin = world.out("bin");
    for name in ["cat", "cp", "grep", "head", "ls", "mkdir", "mv", "rm", "stat", "tail", "touch"] {
        let program = suite::program(name).unwrap();
        world.write(
            bin.join(name),
            &format!("#!/bin/sh\necho {name} >>@OUT@/ran\nexec {program:?} \"$@\""),
        );
    }
    let world = world.with_programs(&bin);
    world.configure(&format!(
        "[jobs.a]\ncommand = ['true']\nmatrix.n = {:?}",
        Vec::from_iter(0..JOBS)
    ));
    let _serve = world.serve();
    world.sh(&[], "true").exits(0);
    world.write(world.out("ran"), "");
    world.ok(&["run"]);

    assert_eq!(world.read("ran"), "");
}
