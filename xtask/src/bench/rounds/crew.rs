//! A local-SGD job with a machine for each worker.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use schedhost_test_support::sshd::Sshd;
use serde_json::Value;

use crate::{
    bench::{harness, project::Project},
    tools,
};

/// Where a worker runs.
#[derive(Clone, Copy)]
pub enum Seat<'a> {
    Here,
    /// Behind a server, which is reached through this port.
    Far(&'a Sshd, u16),
}

impl<'a> Seat<'a> {
    pub fn at(server: &'a Sshd) -> Self {
        Self::Far(server, server.port())
    }
}

pub struct Crew {
    pub project: Project,
    workers: usize,
}

impl Crew {
    /// Workers of `tests/bench/idler.py`, whose steps sleep for `step` seconds.
    pub fn idlers(binary: &Path, seats: &[Seat], megabytes: u64, step: f64) -> Result<Self> {
        // The largest model is one tensor, so that even offsets within a tensor pass 4 GiB.
        let tensors = if megabytes > 4000 { 1 } else { 100 };
        let job = format!("command = 'exec python idler.py {megabytes} {tensors} {step}'");
        Self::new(binary, seats, &tools::venv("numpy", &["numpy"])?, "tests/bench/idler.py", &job)
    }

    /// `job` is the job's own keys, and `script` a file of the repository that it needs.
    pub fn new(
        binary: &Path,
        seats: &[Seat],
        python: &Path,
        script: &str,
        job: &str,
    ) -> Result<Self> {
        let activate = format!("export PATH=\"{}/bin:$PATH\"", python.display());
        let workers = seats.len();
        let mut config =
            format!("[jobs.rounds]\nnodes = {workers}\nactivate = {activate:?}\n{job}\n");
        let mut here = 0;
        for (number, seat) in seats.iter().enumerate() {
            match *seat {
                Seat::Here => here += 1,
                Seat::Far(server, port) => {
                    let (ssh, key, known) =
                        (server.destination_at(port), server.key(), server.known_hosts());
                    config += &format!(
                        "[machines.far{number}]\nssh = {ssh:?}\nkey = {key:?}\n\
                         known_hosts = {known:?}\ncpus = 1\n"
                    );
                }
            }
        }
        if here > 0 {
            config += &format!("[machines.here]\nlocal = true\ncpus = {here}\n");
        }
        let (project, script) = (Project::new(binary, &config)?, PathBuf::from(script));
        let copy = project.folder().join(script.file_name().context("the script has no name")?);
        fs::copy(tools::root().join(script), copy)?;
        Ok(Self { project, workers })
    }

    /// Runs the job with these flags and gives its metrics, if every round had every worker.
    pub fn run(&self, flags: &str) -> Result<Metrics> {
        let mut run: Command = self.project.command(format!("run --json {flags}").trim_end())?;
        let mut listed: Value = harness::json(&mut run)?;
        let job = listed["jobs"][0].take();
        let rounds = job["rounds"].as_array().context("the job had no rounds")?;
        ensure!(rounds.iter().all(|it| it["workers"] == self.workers), "a round lacked a worker");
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
