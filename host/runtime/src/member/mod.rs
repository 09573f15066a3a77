//! The work done for one member: preparing it, running it and stopping it. Each is a task that
//! may be cancelled at any point, and repeated by a later host.

mod messages;
mod worker;

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::future::{join_all, try_join_all};
use itertools::Itertools;
use messages::Inbox;
use schedhost_core::{Exit, Input, Job, Level, Member, Phase, Signal, Span, Timestamp};
use schedhost_fleet::{
    Forward, Machine, Preparation, Process, Secrets, Status, Variables, Workspace,
};
use tokio::sync::{mpsc, watch};
pub(crate) use worker::Errand;

use crate::{JobFolder, engine::Services, now};

/// How long the logs of a stopped process may take to end. Only a pipe that was handed to some
/// other program stays open for longer.
const LOG_PATIENCE: Duration = Duration::from_secs(5);

/// A member, and its job's record at the time of the action.
pub(crate) struct Duty {
    pub services: Arc<Services>,
    pub machine: Arc<Machine>,
    pub job: Arc<Job>,
    pub member: Member,
    pub secrets: watch::Receiver<Secrets>,
    pub environment: Option<Arc<Variables>>,
}

impl Duty {
    pub async fn prepare(self) {
        let began = now();
        let prepare = async {
            let logs = self.create_log_folder()?;
            let preparation = Preparation {
                spec: &self.job.spec,
                vault: &self.services.vault,
                variables: self.variables(),
                secrets: &self.all_secrets().await,
                logs: &logs,
                doing: &|activity| {
                    self.note(Level::Info, format!("{}: {activity}", self.machine.name()))
                },
            };
            anyhow::Ok(self.workspace().await.prepare(&preparation).await?)
        };
        let outcome = prepare.await;
        self.span(Phase::Setup, None, began, now());
        match outcome {
            Ok(site) => self.services.input(Input::Prepared(self.member.id, site)),
            Err(error) => self.fault(&error),
        }
    }

    /// Starts its processes and attends to them until it is cancelled.
    pub async fn run(self, errands: mpsc::UnboundedReceiver<Errand>) {
        let workspace = self.workspace().await;
        let inboxes = self.member.processes.iter().map(|_| Inbox::default()).collect_vec();
        let processes = async {
            self.create_log_folder()?;
            for index in 0..inboxes.len() {
                self.start(&workspace, index).await?;
            }
            try_join_all(
                inboxes
                    .iter()
                    .enumerate()
                    .map(|(index, inbox)| self.attend(&workspace, index, inbox)),
            )
            .await?;
            // Its ports stay forwarded for as long as the rest of its gang runs.
            std::future::pending::<Result<()>>().await
        };
        let rounds = async {
            match inboxes.first() {
                Some(inbox) => self.run_errands(&workspace.process(0), inbox, errands).await,
                None => Ok(()),
            }
        };
        if let Err(error) = tokio::try_join!(processes, rounds, self.forward_ports()) {
            self.fault(&error);
        }
    }

    pub async fn notify(self, signal: Signal) {
        if let Err(error) = self.workspace().await.notify(signal).await {
            self.note(
                Level::Warning,
                format!("sending {signal} to {} failed: {error}", self.member),
            );
        }
    }

    pub async fn stop(self, signal: Signal) {
        let workspace = self.workspace().await;
        // Whatever a lost member does is refused, so it has nothing to save.
        let (signal, grace) = if self.member.lost {
            (Signal::Kill, Duration::ZERO)
        } else {
            (signal, self.job.spec.grace)
        };
        // Its devices must not be handed on while anything of it may run.
        while let Err(error) = workspace.stop(signal, grace).await {
            self.note(
                Level::Warning,
                format!("stopping {} failed, and will be tried again: {error}", self.member),
            );
            tokio::time::sleep(Duration::from_secs(30)).await;
        }
        if !self.member.placement.devices.is_empty() {
            self.machine.check_devices().await;
        }
        for index in 0..self.member.processes.len() {
            if let Err(error) = self.collect(&workspace, index).await {
                self.note(
                    Level::Warning,
                    format!("the log of {} is incomplete: {error:#}", self.member),
                );
            }
        }
        let outcome = self
            .fetch_outputs(&workspace)
            .await
            .map_err(|error| self.masked(&format!("{error:#}")));
        self.services.input(Input::Released(self.member.id, outcome));
    }

    pub async fn discard(self) {
        if let Err(error) = self.workspace().await.discard().await {
            tracing::warn!(machine = self.machine.name(), "cleaning up failed: {error}");
        }
    }

    async fn start(&self, workspace: &Workspace, index: usize) -> Result<()> {
        // One that runs already has its secrets, even if this host does not.
        if !self.missing_secrets().is_empty() {
            if workspace.process(index).watch().until(|_| true).await.was_started() {
                return Ok(());
            }
            self.note(
                Level::Warning,
                format!("waits for the secret {}", self.missing_secrets().join(", ")),
            );
        }
        let secrets = self.all_secrets().await;
        Ok(workspace.start(index, &self.member.processes[index].plan, &secrets).await?)
    }

    /// Follows one process to its end.
    async fn attend(&self, workspace: &Workspace, index: usize, inbox: &Inbox) -> Result<()> {
        let (process, logs) = (workspace.process(index), self.folder().logs(self.member.id, index));
        let follow = async {
            // A full disk on the host is no reason to kill the job; its log is fetched again later.
            match process.follow(&logs).await {
                Ok(status) => Ok(status),
                Err(error) => {
                    self.note(
                        Level::Warning,
                        format!("copying the log of {} failed: {error}", self.member),
                    );
                    Ok(process.watch().until(Status::has_ended).await)
                }
            }
        };
        let (status, ()) = tokio::try_join!(follow, self.read_messages(&process, index, inbox))?;
        if status.code != Some(0) {
            process.settle(&logs, Process::LAST_WORDS).await.ok();
        }
        self.exited(index, &status);
        Ok(())
    }

    /// Brings home what is left of a stopped process.
    async fn collect(&self, workspace: &Workspace, index: usize) -> Result<()> {
        self.create_log_folder()?;
        let (process, logs) = (workspace.process(index), self.folder().logs(self.member.id, index));
        let status = process.settle(&logs, LOG_PATIENCE).await?;
        if status.has_gap {
            let (member, workdir) = (&self.member, self.machine.spec().workdir);
            self.note(
                Level::Warning,
                format!("the log of {member} has a gap, as the disk of {workdir} was full"),
            );
        }
        if status.was_started() && self.member.processes[index].exit.is_none() {
            self.read_messages(&process, index, &Inbox::default()).await.ok();
            self.exited(index, &status);
        }
        Ok(())
    }

    fn exited(&self, index: usize, status: &Status) {
        let at = now().before(status.ended.map(|ended| ended.elapsed()).unwrap_or_default());
        if self.job.spec.local_sgd.is_none() && self.member.processes[index].exit.is_none() {
            self.span(Phase::Train, None, self.launched(), at);
        }
        let logs = self.folder().logs(self.member.id, index);
        let last_words =
            (status.code != Some(0)).then(|| logs.last_words(&self.secrets.borrow())).flatten();
        let exit = Exit { code: status.code, at, last_words };
        self.services.input(Input::Exited { member: self.member.id, process: index, exit });
    }

    async fn fetch_outputs(&self, workspace: &Workspace) -> Result<()> {
        if self.job.spec.outputs.is_empty() || self.member.lost || self.member.site.is_none() {
            return Ok(());
        }
        let began = now();
        self.create_log_folder()?;
        let warnings = workspace
            .fetch_outputs(&self.job.spec.outputs, &self.folder().incoming(self.member.id))
            .await?;
        for warning in warnings.into_iter().take(20) {
            self.note(Level::Warning, warning);
        }
        self.span(Phase::Receive, None, began, now());
        Ok(())
    }

    async fn forward_ports(&self) -> Result<()> {
        let forward = async |port| {
            let forward = match Forward::bind(&self.machine, port).await {
                Ok(forward) => forward,
                Err(error) => {
                    return self.note(Level::Warning, format!("cannot forward a port: {error}"));
                }
            };
            let (remote, local, machine) =
                (forward.port.remote, forward.port.local, self.machine.name());
            self.note(
                Level::Info,
                format!("port {remote} of {machine} is at http://localhost:{local}"),
            );
            forward
                .serve(&self.machine, |why| {
                    tracing::warn!(machine, "forwarding port {remote}: {why}")
                })
                .await;
        };
        if self.member.slot() == 0 {
            let mut forwards = Vec::new();
            for &port in &self.job.spec.ports {
                forwards.push(forward(port));
            }
            join_all(forwards).await;
        }
        Ok(())
    }

    fn variables(&self) -> BTreeMap<String, String> {
        let (spec, placement) = (&self.job.spec, &self.member.placement);
        let mut variables = vec![
            ("SCHEDHOST_JOB_ID", self.job.id.to_string()),
            ("SCHEDHOST_JOB_NAME", spec.name.clone()),
            ("SCHEDHOST_ATTEMPT", self.member.attempt.to_string()),
            ("SCHEDHOST_MACHINE", placement.machine.clone()),
            ("SCHEDHOST_RANK", placement.slot.to_string()),
            ("SCHEDHOST_WORLD_SIZE", spec.slot_count().to_string()),
        ];
        variables.extend(spec.local_sgd.map(|sgd| ("SCHEDHOST_ROUNDS", sgd.rounds.to_string())));
        if !spec.sees_all_gpus {
            // CUDA numbers devices as nvidia-smi does only in this order.
            variables.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
            variables.push(("CUDA_VISIBLE_DEVICES", placement.devices.iter().join(",")));
        }
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn missing_secrets(&self) -> Vec<String> {
        let known = self.secrets.borrow();
        self.job.spec.secrets.iter().filter(|name| !known.contains_key(*name)).cloned().collect()
    }

    async fn all_secrets(&self) -> Secrets {
        let mut secrets = self.secrets.clone();
        while !self.missing_secrets().is_empty() {
            if secrets.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
        secrets.borrow().clone()
    }

    /// Text from the machine that is about to be stored, without the job's secrets.
    fn masked(&self, text: &str) -> String {
        schedhost_fleet::mask(text, &self.secrets.borrow())
    }

    async fn workspace(&self) -> Workspace {
        Workspace::open(self.machine.clone(), self.member.id, self.job.submitted)
            .await
            .inheriting(self.environment.clone())
    }

    fn folder(&self) -> JobFolder {
        self.services.state.job(self.job.id)
    }

    fn create_log_folder(&self) -> Result<std::path::PathBuf> {
        let folder = self.folder().member_logs(self.member.id);
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(folder)
    }

    fn launched(&self) -> Timestamp {
        self.member.launched.unwrap_or_else(now)
    }

    fn fault(&self, error: &anyhow::Error) {
        let exit_code =
            error.downcast_ref::<schedhost_fleet::Error>().and_then(|error| error.exit_code);
        let reason = self.masked(&format!("{error:#}"));
        self.services.input(Input::Faulted { member: self.member.id, reason, exit_code });
    }

    fn note(&self, level: Level, text: String) {
        self.services.note(self.job.id, level, self.masked(&text));
    }

    fn span(&self, phase: Phase, round: Option<u32>, start: Timestamp, end: Timestamp) {
        self.services.span(Span {
            member: self.member.id,
            phase,
            round,
            start,
            end: end.max(start),
        });
    }
}
