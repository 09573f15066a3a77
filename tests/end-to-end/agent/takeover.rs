//! Tests that the agent takes over the members that release 0.1.0 left on a machine.

use std::{
    fs,
    path::{Path, PathBuf},
};

use schedhost_test_support::wait;

use crate::world::{GATE, Running, World, assert_contains, is_alive, output};

/// A member that the scheduler has launched, with its folder as release 0.1.0 laid it out.
struct OldMember<'a> {
    world: &'a World,
    folder: PathBuf,
    mark: String,
}

impl<'a> OldMember<'a> {
    /// Leaves job 1 with a prepared folder and no process. Its command is the shell text `script`.
    fn prepare(world: &'a World, flags: &[&str], script: &str) -> Self {
        // The job first runs a stand-in, which suspends its supervisor so that no time limit passes.
        let stand_in = "kill -STOP $PPID; echo $SCHEDHOST_MARK $PWD >@OUT@/member; sleep 600";
        world.write(world.out("job.sh"), stand_in);
        let serve = world.serve();
        world.ok(&[&["run", "--detach"], flags, &["--", "sh", "@OUT@/job.sh"]].concat());
        wait::until("the stand-in runs", || world.read("member").ends_with('\n'));
        serve.kill();
        world.reboot();
        world.write(world.out("job.sh"), script);

        let member = world.read("member");
        let (mark, project) = member.trim().split_once(' ').unwrap();
        let folder = Path::new(project).parent().unwrap().to_owned();
        let member = Self { world, folder, mark: mark.to_owned() };
        member.rewrite_folder();
        member
    }

    fn rewrite_folder(&self) {
        let Self { world, folder, mark } = self;
        let path = folder.display();
        fs::remove_dir_all(folder.join("0")).unwrap();
        fs::create_dir_all(folder.join("0/exchange")).unwrap();
        // That release left these two files empty, and kept the environment as shell text.
        world.write(
            folder.with_file_name(format!(".{}", folder.file_name().unwrap().display())),
            "",
        );
        world.write(folder.join("ready"), "");
        let prelude = format!(
            "cd {path}/project || exit\nexport SCHEDHOST_JOB_NAME=old\n\
             extend_python_path() {{ export PYTHONPATH=/old/python; }}\n"
        );
        world.write(folder.join("prelude"), &prelude);
        let enter = format!(
            "ulimit -S -m {mark} 2>/dev/null; export SCHEDHOST_MARK={mark}\n\
             [ ! -e {path}/stopped ] || exit 143\n\
             . {path}/prelude; extend_python_path; exec \"$@\""
        );
        world.write(folder.join("enter"), &enter);
    }

    /// Starts the job under that release's supervisor, and waits until it writes `begun`.
    fn start(&self) {
        let Self { world, folder, mark } = self;
        let script = format!(". {}/prelude; exec sh @OUT@/job.sh", folder.display());
        world.write(folder.join("0/run.1"), &script);
        world.write(world.out("supervise.sh"), include_str!("../scripts/supervise-0.1.0.sh"));
        let bell = folder.join("../../belfry/bell");
        let mut command = world.program("setsid");
        command.args(["-f", "sh"]).arg(world.out("supervise.sh")).arg(folder.join("0"));
        command.arg(folder).arg(mark).arg(bell).arg(folder.join("0/run.1"));
        Running::start(&mut command).finish().exits(0);
        world.await_file("begun");
    }
}

#[test]
fn a_running_job_gives_its_logs_exit_code_and_outputs() {
    let world = World::new();
    let script = format!(
        "echo before | tee -a @OUT@/begun; {GATE}; echo after; echo warning >&2; echo 42 >result\n\
         exit 3"
    );
    OldMember::prepare(&world, &["--output", "result"], &script).start();
    let wait = world.start(&["wait", "--json"]);
    wait::until("the log is followed", || world.run(&["logs"]).stdout == "before\n");
    world.open_gate();

    let job = wait.finish().exits(3).job();
    let logs = world.run(&["logs"]);
    assert_eq!([logs.stdout, logs.stderr], ["before\nafter\n", "warning\n"]);
    assert_eq!(fs::read_to_string(output(&job, "result")).unwrap(), "42\n");
    assert_eq!(world.read("begun"), "before\n");
    world.assert_nothing_left();
}

/// A job that saves on TERM, and has a descendant with no environment in a session of its own.
const SAVING_JOB: &str = "trap 'sleep 0.2; echo saved | tee result; exit 0' TERM\n\
    (env -i setsid sleep 600 >/dev/null 2>&1 & echo $! >@OUT@/descendant)\n\
    touch @OUT@/begun; while :; do sleep 0.05; done";

#[track_caller]
fn assert_saved_and_gone(world: &World) {
    assert_eq!(world.ok(&["logs"]), "saved\n");
    assert!(output(&world.job("1"), "result").exists());
    assert!(!is_alive(&world.read("descendant")));
    world.assert_nothing_left();
}

#[test]
fn a_running_job_is_stopped_with_its_descendants() {
    let world = World::new();
    OldMember::prepare(&world, &["--output", "result", "--grace", "1h"], SAVING_JOB).start();
    assert_eq!(world.run(&["kill", "1", "--json"]).exits(0).job()["state"], "cancelled");
    assert_saved_and_gone(&world);
}

#[test]
fn a_running_job_is_stopped_at_its_max_run() {
    let world = World::new();
    let flags = ["--output", "result", "--grace", "1h", "--max-run", "2s"];
    OldMember::prepare(&world, &flags, SAVING_JOB).start();
    let job = world.run(&["wait", "--json"]).exits(1).job();
    assert_contains(&job["reason"].to_string(), &["timed out"]);
    assert_saved_and_gone(&world);
}

#[test]
fn a_prepared_member_starts_in_the_environment_that_was_stored_for_it() {
    let world = World::new();
    let script =
        "echo $SCHEDHOST_JOB_NAME $PYTHONPATH | tee result; test -d \"$SCHEDHOST_EXCHANGE\"";
    OldMember::prepare(&world, &["--output", "result"], script);
    let job = world.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(world.ok(&["logs"]), "old /old/python\n");
    assert!(output(&job, "result").exists());
    world.assert_nothing_left();
}
