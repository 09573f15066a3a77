//! Tests the `docker` launcher with real containers.

use std::{fs, ops::Deref, os::unix::fs::MetadataExt, path::Path};

use schedhost_test_support::{docker::docker, wait};
use serde_json::json;

use crate::{
    averaging::{assert_model_is, workers},
    world::{GATE, Running, World, assert_contains, files, output, require_numpy, require_ssh},
};

/// Returns a [`DockerWorld`], or skips the test if Docker is unavailable.
macro_rules! require_docker {
    () => {
        match schedhost_test_support::docker::base_image("jobs in containers") {
            Some(image) => crate::containers::DockerWorld { world: World::new(), image },
            None => return,
        }
    };
}

pub(crate) use require_docker;

/// A world whose containers mount its scratch folder. That mount is how the world finds and
/// removes them.
pub struct DockerWorld {
    pub world: World,
    pub image: &'static str,
}

impl DockerWorld {
    /// Returns the launcher's TOML table. Each of the extra `settings` must start with a comma.
    pub fn launcher(&self, settings: &str) -> String {
        let image = self.image;
        format!(
            "{{ plugin = 'docker', settings = {{ image = '{image}', mounts = ['@OUT@']{settings} }} }}"
        )
    }

    pub fn containers(&self) -> Vec<String> {
        let filter = format!("--filter=volume={}", self.out("x").parent().unwrap().display());
        docker(&["ps", "--all", "--format={{.Names}}", &filter]).lines().map(String::from).collect()
    }

    #[track_caller]
    pub fn assert_empty(&self) {
        assert_eq!(self.containers(), [""; 0]);
        self.assert_nothing_left();
    }

    fn add_job(&self, name: &str, line: &str, keys: &str) {
        let launcher = self.launcher("");
        self.configure(&format!(
            "[jobs.{name}]\ncommand = {line:?}\nlauncher = {launcher}\ncpus = 0.1\n{keys}"
        ));
    }
}

impl Deref for DockerWorld {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Drop for DockerWorld {
    fn drop(&mut self) {
        for container in self.containers() {
            self.program("docker").args(["rm", "--force", &container]).output().ok();
        }
    }
}

#[test]
fn a_container_has_the_jobs_files_variables_and_secrets_and_gives_its_logs_and_exit_code() {
    require_ssh!();
    let world = require_docker!();
    let _server = world.add_machine("lab", "");
    world.write("hello.txt", "code\n");
    world.write(world.home().join("set/a.txt"), "data\n");
    let line = "test -e /.dockerenv; cat hello.txt set/a.txt; echo \"$SCHEDHOST_JOB_NAME $ODD\"; \
        python3 -c 'import schedhost; schedhost.report(score=3)'; \
        printf %s \"$TOKEN\" >made; echo \"$TOKEN\" >&2; exit 42";
    let keys = "env = { ODD = 'a \"b\" $c' }\nsecrets = ['TOKEN']\noutputs = ['made']\n\
        data = { set = { path = '~/set' } }";
    world.add_job("boxed", &format!("set -e; {line}"), keys);

    let mut run = world.command(&["run", "--json"]);
    let job = Running::start(run.env("TOKEN", "hunter2hunter2")).finish().exits(42).job();
    let logs = world.run(&["logs"]).exits(0);
    assert_eq!(logs.stdout, "code\ndata\nboxed a \"b\" $c\n");
    assert_eq!(fs::read_to_string(output(&job, "made")).unwrap(), "hunter2hunter2");
    assert_eq!(job["metrics"], json!({ "score": 3.0 }));
    assert!(!format!("{job} {}", logs.stderr).contains("hunter2"));
    world.assert_empty();
}

#[test]
fn cancelling_stops_that_container_and_no_other_even_for_a_later_host() {
    let world = require_docker!();
    let stubborn = "trap '' TERM; touch @OUT@/stubborn; while :; do sleep 1; done";
    world.add_job("stubborn", stubborn, "grace = '500ms'");
    world.add_job("bystander", &format!("touch @OUT@/bystander; {GATE}"), "");
    let run = world.start(&["run"]);
    world.await_file("stubborn");
    world.await_file("bystander");
    run.kill();
    assert_eq!(world.containers().len(), 2);

    world.ok(&["kill", "stubborn"]);
    assert_eq!(world.run(&["wait", "stubborn", "--json"]).job()["state"], "cancelled");
    let [left] = world.containers().try_into().unwrap();
    assert!(left.starts_with("schedhost-2-"), "{left}");
    world.open_gate();
    world.ok(&["wait", "bystander"]);
    world.assert_empty();
}

#[test]
fn an_entry_point_that_ignores_the_command_is_no_success() {
    let world = require_docker!();
    let launcher = world.launcher(", args = ['--entrypoint=true']");
    world.configure(&format!("[jobs.a]\ncommand = 'true'\nlauncher = {launcher}"));
    world.run(&["run"]).exits(126).says(&["entry point did not run the job's command"]);
    world.assert_empty();
}

#[test]
fn a_container_that_outlives_its_client_is_gone_before_its_device_is_handed_on() {
    let world = require_docker!();
    world.add_local("gpus = 1");
    let launcher = world.launcher(", pass_gpus = false");
    let line = "exec flock @OUT@/device sh -c 'touch @OUT@/begun; sleep 600'";
    world.configure(&format!("[jobs.first]\ncommand = {line:?}\ngpus = 1\nlauncher = {launcher}"));
    world.ok(&["run", "--detach"]);
    world.await_file("begun");
    let next = world.detach(&["--gpus", "1"], "flock --nonblock @OUT@/device true");

    let is_client = |pid: &rustix::process::Pid| {
        fs::read_to_string(format!("/proc/{}/comm", pid.as_raw_nonzero()))
            .is_ok_and(|name| name == "docker\n")
    };
    let client = world.processes().into_iter().find(is_client).unwrap();
    rustix::process::kill_process(client, rustix::process::Signal::KILL).unwrap();
    world.ok(&["wait", &next]);
    assert_eq!(world.job("first")["exit_code"], 137);
    world.assert_empty();
}

#[test]
fn a_program_beneath_a_shell_gets_each_signal_once_and_resumes_from_what_it_saved() {
    let world = require_docker!();
    let script = "import os, signal, sys, time\n\
        if os.path.exists('ckpt/state'): sys.exit(print('resumed', open('ckpt/state').read()))\n\
        seen = []\n\
        def note(number, _): seen.append(signal.Signals(number).name); open(f'@OUT@/{seen[-1]}', 'w')\n\
        signal.signal(signal.SIGUSR1, note); signal.signal(signal.SIGTERM, note)\n\
        open('@OUT@/begun', 'w')\n\
        while 'SIGTERM' not in seen: time.sleep(0.05)\n\
        time.sleep(1); os.mkdir('ckpt'); open('ckpt/state', 'w').write(' '.join(seen))\n";
    world.write("train.py", script);
    world.add_job("train", "python3 train.py; exit", "checkpoint = 'ckpt'\ngrace = '100s'");
    world.ok(&["run", "--detach"]);
    world.await_file("begun");
    world.ok(&["kill", "train", "--signal", "USR1"]);
    world.await_file("SIGUSR1");
    world.ok(&["kill", "train"]);
    world.run(&["wait", "train"]);

    assert_contains(&world.ok(&["resume", "train"]), &["resumed SIGUSR1 SIGTERM\n"]);
    world.assert_empty();
}

#[test]
fn workers_in_containers_average_and_one_that_dies_is_replaced() {
    let python = require_numpy!();
    let world = require_docker!();
    let is_numpy = |file: &&std::path::PathBuf| file.ends_with("site-packages/numpy/__init__.py");
    let installed = files(&python.join("../lib"));
    let packages = installed.iter().find(is_numpy).unwrap().ancestors().nth(2).unwrap();
    let packages = packages.canonicalize().unwrap();
    let minor = docker(&[
        "run",
        "--rm",
        world.image,
        "python3",
        "-c",
        "import sys; print(sys.version_info[1])",
    ]);
    if !packages.ends_with(format!("python3.{minor}/site-packages")) {
        return schedhost_test_support::suite::skip(
            "local SGD in containers",
            "the image's Python",
        );
    }
    world.write("counter.py", include_str!("scripts/counter.py"));
    let hook = "if rnd.number == 3 and rnd.rank == 1 and first_time(): os._exit(1)";
    let launcher =
        world.launcher(&format!(", args = ['--volume', '{}:/packages:ro']", packages.display()));
    for (name, rounds, hook) in [("calm", 2, ""), ("rough", 4, hook)] {
        world.configure(&format!(
            "[jobs.{name}]\ncommand = ['python3', 'counter.py', '@OUT@', {hook:?}]\nnodes = 2\n\
             rounds = {rounds}\ncpus = 0.1\nenv = {{ PYTHONPATH = '/packages' }}\nlauncher = {launcher}"
        ));
    }
    let job = world.run(&["run", "--job", "calm", "--json"]).exits(0).job();
    assert_eq!(workers(&job), json!([2, 2]));
    assert_model_is(&job, 2.0 * 5.0 / 3.0);
    // Compression needs the machine's agent inside the container.
    let job = world.run(&["run", "--job", "rough", "--json", "--compress", "int8"]).exits(0).job();
    assert_eq!(workers(&job)[2], 1);
    world.assert_empty();
}

#[test]
fn docker_wraps_each_process_of_an_earlier_launcher() {
    let world = require_docker!();
    let line = "echo $RANK/$WORLD_SIZE";
    let docker = world.launcher(", cpuset = '0'");
    world.configure(&format!(
        "[jobs.ranks]\ncommand = '{line} $(grep Cpus_allowed_list /proc/self/status)'\n\
         launcher = [{{ plugin = 'torch-env', settings = {{ nproc_per_node = 2 }} }}, {docker}]"
    ));
    world.ok(&["run"]);
    assert_eq!(world.ok(&["logs", "--rank", "1"]), "1/2 Cpus_allowed_list: 0\n");
    world.assert_empty();
}

#[test]
fn files_of_another_user_are_returned_to_the_jobs_owner() {
    let world = require_docker!();
    let launcher = world.launcher(", user = 'root'");
    let line = "mkdir -m 700 private; echo x >private/file; chown -R 4321 private";
    world.configure(&format!("[jobs.rooted]\ncommand = {line:?}\nlauncher = {launcher}"));
    world.ok(&["run"]);
    let is_made = |file: &std::path::PathBuf| file.ends_with("private/file");
    let made =
        wait::for_value("the file is found", || files(&world.home()).into_iter().find(is_made));
    let owner = |path: &Path| path.metadata().unwrap().uid();
    assert_eq!(owner(&made), owner(&world.home()));
    world.assert_empty();
}

#[test]
fn a_container_that_cannot_start_fails_its_job_with_the_cause() {
    let world = require_docker!();
    let launcher = world.launcher(", args = ['--pull=never']");
    for (name, keys) in [
        ("imageless", "command = ['true']\nparams = { image = 'schedhost-test-absent' }"),
        ("programless", "command = ['absent']"),
        ("dockerless", "command = ['true']\nenv = { DOCKER_HOST = 'unix://@OUT@/absent.sock' }"),
    ] {
        world.configure(&format!("[jobs.{name}]\n{keys}\nlauncher = {launcher}"));
    }
    let reason = |name| world.run(&["run", "--job", name, "--json"]).job()["reason"].to_string();
    assert_contains(&reason("imageless"), &["code 125", "schedhost-test-absent"]);
    assert_contains(&reason("programless"), &["code 127", "absent: not found"]);
    assert_contains(&reason("dockerless"), &["absent.sock"]);
    world.assert_empty();
}
