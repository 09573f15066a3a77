//! Tests that projects with separate schedulers are never given the same GPU.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown, symlink},
    process::Command,
};

use rustix::process::{Pid, Signal};
use schedhost_test_support::{require, suite, wait};

use crate::{
    gpus::with_gpus,
    world::{
        GATE, Running, World, assert_contains, files, has_root, output, own_gpu_claims,
        require_ssh, signal_each,
    },
};

const ONE_GPU: [&str; 2] = ["--gpus", "1"];
const PRINT_DEVICES: &str = "echo \"$CUDA_VISIBLE_DEVICES\"";
const HELD: &str = "GPU 0 of here is in use by job 1 of another project";

/// Returns another project of the same user, with the same programs.
fn beside(first: &World) -> World {
    World::new()
        .with_programs(&first.out("bin"))
        .with_variable("HOME", first.home().to_str().unwrap())
}

/// Returns two projects whose local machines have these keys, and different workdirs.
fn two_projects(first: World, keys: &str) -> (World, World) {
    let second = beside(&first);
    first.add_local(&format!("cpus = 8\n{keys}"));
    second.add_local(&format!("cpus = 8\nworkdir = '@OUT@/workdir'\n{keys}"));
    (first, second)
}

/// Starts a job that runs until the gate is opened, and never opens CUDA.
fn hold(world: &World, flags: &[&str]) -> String {
    let job = world.detach(flags, &format!("touch @OUT@/begun; {GATE}"));
    world.await_file("begun");
    job
}

/// Queues a job, and checks that it waits for GPU 0.
#[track_caller]
fn queue_behind(world: &World, flags: &[&str]) -> String {
    let job = world.detach(flags, PRINT_DEVICES);
    wait::until("the job waits or has run", || {
        world.ok(&["show", &job]).contains(HELD) || world.job(&job)["state"] == "succeeded"
    });
    assert_eq!(world.job(&job)["state"], "queued");
    job
}

fn agents(world: &World) -> Vec<Pid> {
    let is_agent = |pid: &Pid| {
        let arguments = fs::read(format!("/proc/{}/cmdline", pid.as_raw_nonzero()));
        arguments.is_ok_and(|arguments| arguments.ends_with(b"--agent\0serve\0"))
    };
    world.processes().into_iter().filter(is_agent).collect()
}

fn claim_count(world: &World) -> usize {
    files(&world.home().join(".schedhost/gpu-claims")).len()
}

#[test]
fn a_second_project_takes_a_free_gpu_or_waits_for_a_claimed_one() {
    let (first, second) = two_projects(with_gpus(), "devices = [0, 1]");
    hold(&first, &ONE_GPU);
    assert_eq!(second.sh(&ONE_GPU, PRINT_DEVICES).exits(0).stdout, "1\n");
    let both = queue_behind(&second, &["--gpus", "2"]);
    first.open_gate();
    second.ok(&["wait", &both]);
    assert_eq!(second.ok(&["logs", &both]), "0,1\n");
    assert_eq!(claim_count(&first), 0);
}

#[test]
fn a_declared_gpu_is_shared_within_a_project_and_busy_for_others() {
    let (first, second) = two_projects(World::new(), "gpus = 1");
    let half = ["--gpus", "0.5"];
    hold(&first, &half);
    let job = queue_behind(&second, &half);
    first.sh(&half, "true").exits(0);
    assert_eq!(second.job(&job)["state"], "queued");
    first.open_gate();
    second.ok(&["wait", &job]);
}

#[test]
fn a_copy_of_a_project_is_another_project() {
    let (first, second) = two_projects(World::new(), "gpus = 1");
    first.sh(&[], "true").exits(0);
    first.ok(&["stop"]);
    let mut copy = Command::new("cp");
    copy.arg("-a").arg(first.project().join(".schedhost")).arg(second.project());
    assert!(copy.status().unwrap().success());
    hold(&first, &ONE_GPU);
    let job = second.detach(&ONE_GPU, "true");
    assert_contains(&second.ok(&["show", &job]), &["job 2 of another project"]);
}

#[test]
fn a_claim_covers_the_set_up_and_is_taken_again_by_a_new_agent() {
    let (first, second) = two_projects(World::new(), "gpus = 1");
    first.configure(&format!(
        "[jobs.train]\ngpus = 1\ncommand = 'true'\nsetup = 'touch @OUT@/begun; {GATE}'"
    ));
    first.ok(&["run", "--detach"]);
    first.await_file("begun");
    let job = queue_behind(&second, &ONE_GPU);

    let claims = || files(&first.home().join(".schedhost/gpu-claims"));
    let before = claims();
    assert_eq!(signal_each(agents(&first), Signal::KILL), 1);
    wait::until("the next agent has the claim", || claims().iter().any(|it| !before.contains(it)));
    assert_eq!(second.job(&job)["state"], "queued");
    first.open_gate();
    first.ok(&["wait", "1"]);
    second.ok(&["wait", &job]);
}

#[test]
fn a_claim_lasts_as_long_as_its_job_without_a_scheduler_or_an_agent() {
    let (first, second) = two_projects(with_gpus(), "devices = [0]");
    let serve = first.serve();
    hold(&first, &ONE_GPU);
    let running_agents = agents(&first);
    serve.kill();
    signal_each(running_agents, Signal::KILL);
    wait::until("the agent has gone", || agents(&first).is_empty());
    let job = queue_behind(&second, &ONE_GPU);
    first.open_gate();
    second.ok(&["wait", &job]);

    // The first job has run, so it is not queued again although its GPU has a new owner.
    hold(&second, &ONE_GPU);
    first.ok(&["wait", "1"]);
}

#[test]
fn no_claim_survives_a_reboot() {
    let (first, second) = two_projects(World::new(), "gpus = 1");
    hold(&first, &ONE_GPU);
    let job = queue_behind(&second, &ONE_GPU);
    first.reboot();
    second.ok(&["wait", &job]);
    assert_eq!(claim_count(&first), 0);
}

#[test]
fn the_loser_of_a_race_is_queued_again_without_a_retry() {
    let (first, second) = two_projects(World::new(), "gpus = 1");
    let serve = second.serve();
    second.sh(&ONE_GPU, "true").exits(0);
    // While its agent is suspended, the second scheduler does not hear of the first one's claim.
    let suspended = agents(&second);
    signal_each(suspended.clone(), Signal::STOP);
    second.configure(
        "[jobs.train]\ngpus = 1\noutputs = ['result']\ncheckpoint = 'saves'\n\
         command = 'echo ran $SCHEDHOST_ATTEMPT >>@OUT@/runs; touch result'",
    );
    let job = second.ok(&["run", "--detach"]).trim().to_owned();
    second.await_shown(&job, "running");
    hold(&first, &ONE_GPU);
    signal_each(suspended, Signal::CONT);

    second.await_shown(&job, "queued again, since GPU 0 of here was taken by job 1");
    second.await_shown(&job, HELD);
    assert_eq!(second.read("runs"), "");
    first.open_gate();
    second.ok(&["wait", &job]);
    assert_eq!(second.read("runs"), "ran 1\n");
    let result = output(&second.job(&job), "result");
    assert!(result.exists() && result.ends_with("outputs/result"));
    serve.kill();
}

#[test]
fn gangs_that_race_for_two_machines_all_run_and_never_overlap() {
    require_ssh!();
    let worlds = [World::new(), World::new(), World::new()];
    let servers = [worlds[0].server(&[]), worlds[0].server(&[])];
    for (index, world) in worlds.iter().enumerate() {
        for (place, name) in ["a", "b"].into_iter().enumerate() {
            let server = &servers[(index + place) % 2];
            world.add_machine_at(name, server, server.port(), "gpus = 1\ncpus = 4");
        }
        // `mkdir` fails if another job is on the machine's only GPU.
        world.configure(
            "[jobs.train]\nnodes = 2\ngpus = 1\nmatrix = { n = [1, 2] }\n\
             command = 'mkdir ~/gpu && sleep 0.3 && rmdir ~/gpu'",
        );
    }
    for run in worlds.each_ref().map(|world| world.start(&["run"])) {
        run.finish().exits(0);
    }
}

#[test]
fn a_mock_job_claims_nothing_and_a_machine_may_ignore_claims() {
    let (first, second) = two_projects(with_gpus(), "devices = [0]");
    hold(&first, &["--gpus", "1", "--mock"]);
    assert_eq!(claim_count(&first), 0);
    hold(&second, &ONE_GPU);
    first.configure("ignore_gpu_processes = true");
    assert_eq!(first.sh(&ONE_GPU, PRINT_DEVICES).exits(0).stdout, "0\n");
}

#[test]
fn a_link_in_place_of_the_folder_is_not_followed_and_the_job_runs_with_a_warning() {
    let world = World::new();
    fs::create_dir(world.out("target")).unwrap();
    symlink(world.out("target"), world.out("claims")).unwrap();
    let link = world.out("claims");
    let world = world.with_variable("SCHEDHOST_GPU_CLAIMS_DIR", link.to_str().unwrap());
    world.add_local("gpus = 1");
    let run = world.sh(&ONE_GPU, "ls @OUT@/target").exits(0);
    assert_eq!(run.says(&["may be given the same GPUs", "SCHEDHOST_GPU_CLAIMS_DIR"]).stdout, "");
}

/// Returns whether this process may create these namespaces, and otherwise records a skip.
fn can_unshare(flag: &str, suite: &str) -> bool {
    let is_allowed = Command::new("unshare").args([flag, "true"]).status().unwrap().success();
    if !is_allowed {
        suite::skip(suite, "the right to create namespaces");
    }
    is_allowed
}

#[test]
fn machines_that_share_a_home_folder_do_not_share_claims() {
    const SUITE: &str = "GPU claims of two host names";
    require!(SUITE, "unshare", "hostname");
    if own_gpu_claims().is_some() || !has_root(SUITE) || !can_unshare("-u", SUITE) {
        return;
    }
    let (first, second) = two_projects(World::new(), "gpus = 1");
    hold(&first, &ONE_GPU);
    let script = r#"hostname elsewhere && exec "$0" run --gpus 1 --max-wait 5s -- true"#;
    let mut run = second.program("unshare");
    run.args(["-u", "sh", "-c", script, env!("CARGO_BIN_EXE_schedhost")]);
    Running::start(&mut run).finish().exits(0);
}

#[test]
fn users_of_a_machine_with_a_gpu_driver_see_each_others_claims() {
    const SUITE: &str = "GPU claims of two users";
    require!(SUITE, "unshare", "setpriv");
    if !has_root(SUITE) || !can_unshare("-m", SUITE) {
        return;
    }
    let world = World::new();
    let root = world.project().parent().unwrap().to_owned();
    let set_mode = |path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    set_mode(root.clone(), 0o755);
    fs::copy(env!("CARGO_BIN_EXE_schedhost"), world.out("schedhost")).unwrap();
    world.write(world.out("dev/nvidiactl"), "");
    fs::create_dir_all(world.out(&format!("root{}", root.display()))).unwrap();
    fs::create_dir_all(world.out("root/tmp")).unwrap();
    set_mode(world.out("root/tmp"), 0o1777);
    world.add_local("gpus = 1");
    // In its own mount namespace, each command sees the driver's node and the world's own /tmp.
    let script = r#"set -e; root=$1; uid=$2; shift 2
        touch "$root/out/dev/null" "$root/out/dev/urandom"
        mount --bind /dev/null "$root/out/dev/null"
        mount --bind /dev/urandom "$root/out/dev/urandom"
        mount -n --rbind "$root/out/dev" /dev
        mount -n --bind "$root" "$root/out/root$root"
        mount -n --rbind "$root/out/root/tmp" /tmp
        cd "$root/project"; umask 077
        exec setpriv --reuid "$uid" --regid "$uid" --clear-groups "$root/out/schedhost" "$@""#;
    let run_as = |uid: u32, arguments: &[&str]| {
        let home = world.out(&format!("home-{uid}"));
        fs::create_dir_all(&home).unwrap();
        chown(&home, Some(uid), Some(uid)).unwrap();
        let mut command = world.program("unshare");
        command.args(["-m", "sh", "-c", script, "sh"]).arg(&root).arg(uid.to_string());
        command.args(arguments).env("HOME", &home).env("SCHEDHOST_STATE_DIR", home.join("state"));
        command.env("USER", format!("user{uid}")).env("PATH", "/usr/bin:/bin");
        command.env_remove("XDG_CACHE_HOME").env_remove("SCHEDHOST_GPU_CLAIMS_DIR");
        Running::start(&mut command).finish().exits(0).stdout
    };
    let gate = GATE.replace("@OUT@/", world.out("").to_str().unwrap());
    let line = format!("touch ~/begun; {gate}");
    run_as(4321, &["run", "--detach", "--gpus", "1", "--", "sh", "-c", &line]);
    world.await_file("home-4321/begun");
    run_as(4322, &["run", "--detach", "--gpus", "1", "--", "true"]);
    let shown = wait::for_value("the job waits or has run", || {
        let shown = run_as(4322, &["show", "1"]);
        (shown.contains(HELD) || shown.contains("succeeded")).then_some(shown)
    });
    assert_contains(&shown, &[HELD, "(user user4321)"]);
    world.open_gate();
    run_as(4322, &["wait", "1"]);
    assert!(!run_as(4322, &["show", "1"]).contains("may be given the same GPUs"));
}
