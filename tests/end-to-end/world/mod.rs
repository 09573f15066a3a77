//! The test fixture. A [`World`] gives one test its own project, home and scratch folders, and
//! runs the binary in them.

mod running;

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub use running::{Outcome, Running, assert_contains};
use rustix::process::{Pid, Signal, kill_process};
use schedhost_test_support::{sshd::Sshd, suite, wait};
use serde_json::Value;
use tempfile::TempDir;

/// Every process that a world starts has this variable, so the world can find and kill them all.
const MARKER_VARIABLE: &str = "SCHEDHOST_TEST_WORLD";
/// These variables hold the tester's own settings. They are removed so that no test acts on them,
/// above all on the keys to a real cloud.
const REMOVED_VARIABLES: [&str; 15] = [
    "CLOUDSDK_ACTIVE_CONFIG_NAME",
    "CLOUDSDK_CONFIG",
    "CLOUDSDK_CORE_PROJECT",
    "CUDA_VISIBLE_DEVICES",
    "GCLOUD_PROJECT",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_CLOUD_PROJECT",
    "SCHEDHOST_GPU_CLAIMS_DIR",
    "SCHEDHOST_LOG",
    "SCHEDHOST_OWNER",
    "SCHEDHOST_STATE_DIR",
    "SSH_AUTH_SOCK",
    "VAST_API_KEY",
    "XDG_CONFIG_HOME",
    "XDG_STATE_HOME",
];
/// Shell text that waits for [`World::open_gate`].
pub const GATE: &str = "until [ -e @OUT@/gate ]; do sleep 0.05; done";

/// Skips the test if OpenSSH is not installed.
macro_rules! require_ssh {
    () => {
        schedhost_test_support::require!("jobs over SSH", "sshd", "ssh", "ssh-keygen")
    };
}

/// Returns the `bin` folder of an environment that `cargo xtask test` sets up, or skips the test
/// if that environment is missing.
macro_rules! require_env {
    ($suite:expr, $variable:literal, $what:literal) => {
        match std::env::var_os($variable) {
            Some(folder) => std::path::Path::new(&folder).join("bin"),
            None => return schedhost_test_support::suite::skip($suite, $what),
        }
    };
}

macro_rules! require_numpy {
    () => {
        crate::world::require_env!(
            "local SGD",
            "SCHEDHOST_TEST_PYTHON",
            "`cargo xtask test`, for NumPy"
        )
    };
}

macro_rules! require_torch {
    () => {
        crate::world::require_env!("jobs with PyTorch", "SCHEDHOST_TEST_TORCH", "PyTorch")
    };
}

pub(crate) use {require_env, require_numpy, require_ssh, require_torch};

/// Returns the root folder of this repository.
pub fn checkout() -> PathBuf {
    Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("../..").canonicalize().unwrap()
}

/// The folders and the environment of one test. In files and arguments, `@OUT@` stands for the
/// scratch folder. Dropping a world kills any of its processes that still run.
pub struct World {
    root: TempDir,
    path: String,
    variables: Vec<(&'static str, String)>,
}

impl World {
    pub fn new() -> Self {
        Self::within(TempDir::with_prefix("world-").unwrap())
    }

    /// Creates a world whose paths are the same on each run, replacing whatever is at that path.
    pub fn at(parent: &Path, name: &str) -> Self {
        fs::remove_dir_all(parent.join(name)).ok();
        Self::within(
            tempfile::Builder::new().prefix(name).rand_bytes(0).tempdir_in(parent).unwrap(),
        )
    }

    fn within(root: TempDir) -> Self {
        let world = Self { root, path: env::var("PATH").unwrap(), variables: Vec::new() };
        for folder in ["project", "home", "out"] {
            fs::create_dir(world.root.path().join(folder)).unwrap();
        }
        world
    }

    /// Puts a folder first on the PATH of this machine and of those added later.
    pub fn with_programs(mut self, folder: &Path) -> Self {
        self.path = format!("{}:{}", folder.display(), self.path);
        self
    }

    /// Sets a variable for the commands that are run on this machine.
    pub fn with_variable(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.to_owned()));
        self
    }

    pub fn project(&self) -> PathBuf {
        self.root.path().join("project")
    }

    pub fn home(&self) -> PathBuf {
        self.root.path().join("home")
    }

    /// Returns the path of `name` in the scratch folder.
    pub fn out(&self, name: &str) -> PathBuf {
        self.root.path().join("out").join(name)
    }

    /// Returns the text of a scratch file, or an empty string if the file cannot be read.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.out(name)).unwrap_or_default()
    }

    pub fn await_file(&self, name: &str) {
        wait::until(&format!("a job writes {name}"), || self.out(name).exists());
    }

    pub fn open_gate(&self) {
        fs::write(self.out("gate"), "").unwrap();
    }

    /// Writes a file of the project, or any file by its absolute path. A text that starts with
    /// `#!` is made executable.
    pub fn write(&self, name: impl AsRef<Path>, text: &str) {
        let path = self.project().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, self.expand(text)).unwrap();
        if text.starts_with("#!") {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        }
    }

    /// Appends `text` to schedhost.toml.
    pub fn configure(&self, text: &str) {
        let earlier = fs::read_to_string(self.project().join("schedhost.toml")).unwrap_or_default();
        self.write("schedhost.toml", &format!("{earlier}{text}\n"));
    }

    pub fn add_local(&self, keys: &str) {
        self.configure(&format!("[machines.here]\nlocal = true\n{keys}"));
    }

    pub fn add_machine(&self, name: &str, keys: &str) -> Sshd {
        let sshd = self.server(&[]);
        self.add_machine_at(name, &sshd, sshd.port(), keys);
        sshd
    }

    pub fn add_machine_at(&self, name: &str, sshd: &Sshd, port: u16, keys: &str) {
        let destination = sshd.destination_at(port);
        let key = sshd.key();
        let known_hosts = sshd.known_hosts();
        self.configure(&format!("[machines.{name}]\nssh = {destination:?}\nkey = {key:?}\nknown_hosts = {known_hosts:?}\n{keys}"));
    }

    /// Starts an SSH server, with `lines` added to its config. Its sessions find the same programs
    /// and package sources as this process does.
    pub fn server(&self, lines: &[&str]) -> Sshd {
        let is_for_packages = |name: &str| {
            ["PIP_", "SSL_", "PYENV_"].iter().any(|p| name.starts_with(p))
                || name.ends_with("_PROXY")
        };
        let variables = env::vars().filter(|(name, _)| is_for_packages(&name.to_uppercase()));
        let own = [
            ("PATH".into(), self.path.clone()),
            (MARKER_VARIABLE.into(), self.marker()),
            ("PIP_CACHE_DIR".into(), cache_folder()),
            ("UV_PYTHON_DOWNLOADS".into(), "never".into()),
        ];
        let exports: String = own
            .into_iter()
            .chain(variables)
            .chain(own_gpu_claims())
            .map(|(name, value)| format!("export {name}='{value}'\n"))
            .collect();
        let sshd = Sshd::with_config(lines);
        for profile in [".bashrc", ".zshenv"] {
            fs::write(sshd.home().join(profile), format!("cd\n{exports}")).unwrap();
        }
        sshd
    }

    /// Returns a command that runs any program in the project's folder and this world's
    /// environment.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.project()).stdin(Stdio::null()).process_group(0);
        command
            .env("HOME", self.home())
            .env("PATH", &self.path)
            .env(MARKER_VARIABLE, self.marker());
        command.env("XDG_CACHE_HOME", cache_folder()).env("PIP_CACHE_DIR", cache_folder());
        // uv would otherwise ask GitHub for a Python that this machine lacks.
        command.env("UV_PYTHON_DOWNLOADS", "never");
        for variable in REMOVED_VARIABLES {
            command.env_remove(variable);
        }
        command.envs(own_gpu_claims());
        command.envs(self.variables.clone());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_schedhost"));
        command.args(arguments.iter().map(|argument| self.expand(argument)));
        command
    }

    pub fn start(&self, arguments: &[&str]) -> Running {
        Running::start(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        self.start(arguments).finish()
    }

    /// Runs a command that must succeed, and returns its stdout.
    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        self.run(arguments).exits(0).stdout
    }

    /// Runs a shell command as a job with these flags.
    #[track_caller]
    pub fn sh(&self, flags: &[&str], line: &str) -> Outcome {
        self.run(&[&["run"], flags, &["--", "sh", "-c", line]].concat())
    }

    /// Queues a shell command and returns its job's id.
    #[track_caller]
    pub fn detach(&self, flags: &[&str], line: &str) -> String {
        self.sh(&[&["--detach"], flags].concat(), line).exits(0).stdout.trim().to_owned()
    }

    pub fn serve(&self) -> Running {
        let serve = self.start(&["serve"]);
        serve.await_stderr("Serving");
        serve
    }

    #[track_caller]
    pub fn job(&self, job: &str) -> Value {
        self.run(&["show", job, "--json"]).exits(0).job()
    }

    pub fn jobs(&self) -> Vec<Value> {
        self.run(&["ps", "--all", "--json"]).exits(0).jobs()
    }

    /// Waits until the output of `show` for the job contains `text`.
    #[track_caller]
    pub fn await_shown(&self, job: &str, text: &str) {
        wait::until(&format!("job {job} shows {text:?}"), || {
            self.run(&["show", job]).stdout.contains(text)
        });
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        wait::until("every process has gone", || self.processes().is_empty());
    }

    /// Returns the live processes that this world started, on any of its machines.
    pub fn processes(&self) -> Vec<Pid> {
        let marker = format!("{MARKER_VARIABLE}={}\0", self.marker());
        let is_ours = |pid: &i32| {
            String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/environ")).unwrap_or_default())
                .contains(&marker)
        };
        let pids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(is_ours).filter_map(Pid::from_raw).collect()
    }

    /// Kills every process that this world has started, on all of its machines.
    pub fn reboot(&self) {
        // A process may start another before it is killed, so this repeats until none is left.
        while signal_each(self.processes(), Signal::KILL) > 0 {}
    }

    fn marker(&self) -> String {
        self.root.path().display().to_string()
    }

    fn expand(&self, text: &str) -> String {
        text.replace("@OUT@", &self.root.path().join("out").to_string_lossy())
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.reboot();
    }
}

/// On a computer with real GPUs, returns the variable that keeps each test's GPU claims apart from
/// those of other tests and of real jobs.
pub fn own_gpu_claims() -> Option<(String, String)> {
    let has_driver =
        ["nvidiactl", "dxg", "kfd"].iter().any(|it| Path::new("/dev").join(it).exists());
    has_driver.then(|| ("SCHEDHOST_GPU_CLAIMS_DIR".into(), "~/.schedhost/gpu-claims".into()))
}

/// Returns the folder in which all tests share compiled plugins and downloaded packages.
fn cache_folder() -> String {
    env!("CARGO_TARGET_TMPDIR").to_owned()
}

/// Sends `signal` to each process, and returns how many of them received it.
pub fn signal_each(pids: impl IntoIterator<Item = Pid>, signal: Signal) -> usize {
    let mut signalled = 0;
    for pid in pids {
        if kill_process(pid, signal).is_ok() {
            signalled += 1;
        }
    }
    signalled
}

pub fn is_alive(pid: &str) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.trim()));
    status.is_ok_and(|status| !status.contains("State:\tZ"))
}

/// Returns whether the test runs as root. If it does not, this records `suite` as skipped.
pub fn has_root(suite: &str) -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        suite::skip(suite, "root");
    }
    is_root
}

/// Returns a JSON array with one field of each item, such as each job's state.
pub fn each<'a>(items: impl IntoIterator<Item = &'a Value>, field: &str) -> Value {
    items.into_iter().map(|item| item[field].clone()).collect()
}

/// Returns the path of a file among the job's downloaded outputs.
pub fn output(job: &Value, name: &str) -> PathBuf {
    Path::new(job["outputs"].as_str().unwrap()).join(name)
}

/// Returns every file beneath a folder, at any depth.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files_of = |entry: fs::DirEntry| {
        if entry.file_type().unwrap().is_dir() { files(&entry.path()) } else { vec![entry.path()] }
    };
    entries.flat_map(files_of).collect()
}
