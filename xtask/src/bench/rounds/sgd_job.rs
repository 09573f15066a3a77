//! A local-SGD job with a machine for each worker.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use schedhost_test_support::sshd::Sshd;
use serde_json::Value;

use crate::{
    bench::{harness, project::Project},
    tools,
};

/// The machine on which a worker runs.
#[derive(Clone, Copy)]
pub enum Location<'a> {
    Local,
    /// The worker runs behind an SSH server, which is reached through this port.
    Remote(&'a Sshd, u16),
}

impl<'a> Location<'a> {
    pub fn at(server: &'a Sshd) -> Self {
        Self::Remote(server, server.port())
    }
}

pub struct SgdJob {
    pub project: Project,
    workers: usize,
}

impl SgdJob {
    /// Creates a job whose workers run `tests/bench/idler.py`, where a step sleeps `step` seconds.
    pub fn with_idle_workers(
        binary: &Path,
        locations: &[Location],
        megabytes: u64,
        step: f64,
    ) -> Result<Self> {
        // The largest model is one tensor, so that even offsets within a tensor pass 4 GiB.
        let tensors = if megabytes > 4200 { 1 } else { 100 };
        let job = format!("command = 'exec python idler.py {megabytes} {tensors} {step}'");
        Self::new(
            binary,
            locations,
            &tools::venv("numpy", &["numpy"])?,
            &["tests/bench/idler.py"],
            &job,
        )
    }

    /// Creates a job from the TOML keys in `job`. `files` belong to the repository, and are
    /// copied into the project.
    pub fn new(
        binary: &Path,
        locations: &[Location],
        python: &Path,
        files: &[&str],
        job: &str,
    ) -> Result<Self> {
        let activate = format!("export PATH=\"{}/bin:$PATH\"", python.display());
        let workers = locations.len();
        let mut config =
            format!("[jobs.rounds]\nnodes = {workers}\nactivate = {activate:?}\n{job}\n");
        let mut local = 0;
        for (number, location) in locations.iter().enumerate() {
            match *location {
                Location::Local => local += 1,
                Location::Remote(server, port) => {
                    let ssh = server.destination_at(port);
                    let key = server.key();
                    let known = server.known_hosts();
                    config += &format!(
                        "[machines.far{number}]\nssh = {ssh:?}\nkey = {key:?}\n\
                         known_hosts = {known:?}\ncpus = 1\n"
                    );
                }
            }
        }
        if local > 0 {
            config += &format!("[machines.here]\nlocal = true\ncpus = {local}\n");
        }
        let project = Project::new(binary, &config)?;
        for file in files.iter().map(Path::new) {
            let copy = project.folder().join(file.file_name().context("a file has no name")?);
            fs::copy(tools::root().join(file), copy)?;
        }
        Ok(Self { project, workers })
    }

    /// Runs the job with these flags and returns its metrics. Fails if any round lacked a worker.
    pub fn run(&self, flags: &str) -> Result<Metrics> {
        let mut run: Command = self.project.command(format!("run --json {flags}").trim_end())?;
        let mut listed: Value = harness::json(&mut run)?;
        let job = listed["jobs"][0].take();
        let rounds = job["rounds"].as_array().context("the job had no rounds")?;
        ensure!(
            rounds.iter().all(|round| round["workers"] == self.workers),
            "a round lacked a worker"
        );
        Ok(Metrics(job["metrics"].clone()))
    }
}

pub struct Metrics(Value);

impl Metrics {
    pub fn get(&self, name: &str) -> Result<f64> {
        self.0[name].as_f64().with_context(|| format!("the job did not report {name}"))
    }
}

pub fn servers(count: usize) -> Vec<Sshd> {
    (0..count).map(|_| Sshd::start()).collect()
}
