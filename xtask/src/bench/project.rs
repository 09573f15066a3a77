//! A temporary project and home folder for one benchmark.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Result, ensure};
use schedhost_test_support::{sshd::Sshd, wait};
use serde_json::Value;
use tempfile::TempDir;

use super::harness;
use crate::tools;

pub struct Project {
    binary: PathBuf,
    root: TempDir,
}

/// A command that runs beside the benchmark, and is killed when dropped.
pub struct Background(pub Child);

impl Background {
    pub fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

impl Project {
    /// Creates a project whose schedhost.toml contains `config`.
    pub fn new(binary: &Path, config: &str) -> Result<Self> {
        let project = Self { binary: binary.to_owned(), root: TempDir::with_prefix("bench-")? };
        fs::create_dir(project.folder())?;
        fs::write(project.folder().join("schedhost.toml"), config)?;
        Ok(project)
    }

    pub fn folder(&self) -> PathBuf {
        self.home().join("project")
    }

    pub fn home(&self) -> &Path {
        self.root.path()
    }

    /// Returns a `schedhost` command with these arguments. All projects share the compiled plugins.
    pub fn command(&self, arguments: &str) -> Result<Command> {
        let mut command = Command::new(&self.binary);
        command.args(arguments.split(' ')).current_dir(self.folder()).env("HOME", self.home());
        command.env("XDG_CACHE_HOME", tools::target_folder()?.join("tmp"));
        command.env_remove("SCHEDHOST_STATE_DIR");
        Ok(command)
    }

    /// Starts a scheduler, and waits until it serves.
    pub fn serve(&self) -> Result<Background> {
        let log = self.home().join("serve.log");
        let mut serve = self.command("serve")?;
        let scheduler = Background(serve.stdin(Stdio::null()).stderr(File::create(&log)?).spawn()?);
        let has_begun = || fs::read_to_string(&log).is_ok_and(|text| text.contains("Serving"));
        wait::until("the scheduler serves", has_begun);
        Ok(scheduler)
    }

    /// Times the whole of a `run`, and checks that it leaves `count` successes on record.
    pub fn run_all(&self, count: usize) -> Result<Duration> {
        let time = harness::time(&mut self.command("run")?)?;
        let listed: Value = harness::json(&mut self.command("ps --all --json")?)?;
        let jobs = listed["jobs"].as_array().into_iter().flatten();
        let succeeded = jobs.filter(|job| job["state"] == "succeeded").count();
        ensure!(succeeded == count, "{succeeded} jobs succeeded, and {count} should have");
        Ok(time)
    }
}

/// Returns the TOML table of a machine with `cpus` CPUs. The machine is reached through `server`,
/// or is the local machine if there is no server.
pub fn machine(name: &str, server: Option<&Sshd>, cpus: usize) -> String {
    let access = server.map_or("local = true".into(), |server| {
        let destination = server.destination();
        let key = server.key();
        let known = server.known_hosts();
        format!("ssh = {destination:?}\nkey = {key:?}\nknown_hosts = {known:?}")
    });
    format!("[machines.{name}]\n{access}\ncpus = {cpus}\n")
}

/// Returns the TOML table of `count` jobs that run `argv`, in which `{n}` is each job's number.
pub fn sweep(argv: &[&str], count: usize) -> String {
    format!("[jobs.sweep]\ncommand = {argv:?}\nmatrix = {{ n = {:?} }}\n", Vec::from_iter(0..count))
}
