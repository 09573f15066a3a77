//! The work done for one member: preparing it, running it and stopping it. Each of these is a task
//! that may be cancelled at any point, and repeated by a later daemon.
//!
//! This file only assembles the parts that do the work, and chooses the member's kind of execution.

mod checkpoint;
mod execution;
mod external;
mod files;
mod free_space;
mod gang;
mod gpu_claim;
mod inputs;
mod local_sgd;
mod messages;
mod metrics_collector;
mod metrics_download;
mod ports;
mod prepare;
mod processes;
mod record;
mod reporter;
mod secrets;
mod stop;
mod usage;

use std::sync::Arc;

use checkpoint::Checkpoints;
use execution::Execution;
use external::{ExternalCommands, ExternalMember, Launcher, SharedStatusQueries};
use files::{HostFiles, Workspaces};
use free_space::FreeSpace;
use gang::GangMember;
use inputs::InputFinder;
use local_sgd::LocalSgdMember;
pub(crate) use local_sgd::RoundRequest;
use ports::PortForwarder;
use prepare::Preparer;
use processes::Processes;
pub(crate) use record::MemberRecord;
use reporter::Reporter;
use schedhost_core::Signal;
use schedhost_fleet::{Machine, Variables, Workspace};
use schedhost_snapshot::BlobStore;
use schedhost_store::Store;
pub(crate) use secrets::JobSecrets;
use stop::{OutputCollector, Stopper};
use tokio::sync::mpsc;

use crate::{
    LogGrowth, Plugins, StateFolder,
    reports::ReportSender,
    tasks::{Panic, TaskGroup},
};

/// Makes [`MemberRunner`]s, and holds what they all share.
pub(crate) struct RunnerFactory {
    state: StateFolder,
    blob_store: BlobStore,
    plugins: Plugins,
    input_finder: InputFinder,
    status_queries: Arc<SharedStatusQueries>,
    reports: ReportSender,
    log_growth: LogGrowth,
}

impl RunnerFactory {
    pub fn new(
        state: StateFolder,
        store: Store,
        blob_store: BlobStore,
        plugins: Plugins,
        tasks: TaskGroup,
        reports: ReportSender,
        log_growth: LogGrowth,
    ) -> Self {
        let input_finder = InputFinder::new(store, state.clone(), tasks, reports.clone());
        Self {
            state,
            blob_store,
            plugins,
            input_finder,
            status_queries: Arc::default(),
            reports,
            log_growth,
        }
    }

    pub fn runner(
        &self,
        record: MemberRecord,
        machine: Arc<Machine>,
        secrets: JobSecrets,
        environment: Option<Arc<Variables>>,
    ) -> MemberRunner {
        MemberRunner {
            reporter: Reporter::new(record.id(), secrets.clone(), self.reports.clone()),
            files: HostFiles::new(self.state.clone(), record.id(), self.log_growth.clone()),
            workspaces: Workspaces { record: record.clone(), machine, environment },
            blob_store: self.blob_store.clone(),
            plugins: self.plugins.clone(),
            input_finder: self.input_finder.clone(),
            status_queries: self.status_queries.clone(),
            record,
            secrets,
        }
    }
}

/// Carries out one action for a member, using the job's record from the time of that action.
pub(crate) struct MemberRunner {
    record: MemberRecord,
    workspaces: Workspaces,
    files: HostFiles,
    secrets: JobSecrets,
    reporter: Reporter,
    blob_store: BlobStore,
    plugins: Plugins,
    input_finder: InputFinder,
    status_queries: Arc<SharedStatusQueries>,
}

impl MemberRunner {
    pub async fn prepare(self) {
        let checkpoints = |workspace: &Workspace| self.checkpoints(workspace);
        let preparer = Preparer {
            record: &self.record,
            workspaces: &self.workspaces,
            files: &self.files,
            secrets: &self.secrets,
            blob_store: &self.blob_store,
            input_finder: &self.input_finder,
            reporter: &self.reporter,
        };
        preparer.prepare(checkpoints).await;
    }

    /// Starts the member's processes, and monitors them until this task is cancelled.
    pub async fn run(
        self,
        round_requests: mpsc::UnboundedReceiver<RoundRequest>,
        external_commands: ExternalCommands,
    ) {
        let workspace = self.workspaces.open().await;
        let execution = self.execution(&workspace);
        let outcome = tokio::select! {
            outcome = execution.run(round_requests, external_commands) => outcome,
            never = usage::keep_sampling(&self.record, &workspace, &self.reporter) => never,
        };
        if let Err(error) = outcome {
            self.reporter.fault(&error);
        }
    }

    pub async fn signal(self, signal: Signal) {
        let workspace = self.workspaces.open().await;
        self.execution(&workspace).signal(signal).await;
    }

    pub async fn stop(self, signal: Signal, external_commands: ExternalCommands) {
        let workspace = self.workspaces.open().await;
        self.execution(&workspace).stop(&self.stopper(&workspace), signal, external_commands).await;
        let outcome = self.output_collector(&workspace).collect().await;
        self.workspaces.machine.count_traffic().await;
        self.reporter.released(outcome);
    }

    pub async fn discard(self) {
        if let Err(error) = self.workspaces.open().await.discard().await {
            tracing::warn!(machine = self.record.machine_name(), "cleaning up failed: {error}");
        }
    }

    /// Returns the handler for a panic in [`prepare`](Self::prepare) or [`run`](Self::run).
    pub fn fault_on_panic(&self) -> impl FnOnce(Panic) + use<> {
        let reporter = self.reporter.clone();
        move |panic| reporter.fault(&panic.into())
    }

    /// Returns the handler for a panic in [`stop`](Self::stop). The member is released as one whose
    /// results were not downloaded, so its folder stays on its machine.
    pub fn release_on_panic(&self) -> impl FnOnce(Panic) + use<> {
        let reporter = self.reporter.clone();
        let context = format!("stopping {} failed, so it may still run", self.record);
        move |panic| reporter.released(Err(anyhow::Error::from(panic).context(context)))
    }

    /// Returns the handler for a panic in work that the core does not wait for.
    pub fn warn_on_panic(&self) -> impl FnOnce(Panic) + use<> {
        let reporter = self.reporter.clone();
        move |panic| reporter.warn(panic.to_string())
    }

    /// Chooses the member's kind of execution. A delegated job that has no plan yet has nothing
    /// outside to cancel, so its member is stopped like that of a gang.
    fn execution(&self, workspace: &Workspace) -> Execution {
        let record = self.record.clone();
        let processes = self.processes(workspace);
        let checkpoints = self.checkpoints(workspace);
        let files = self.files.clone();
        let reporter = self.reporter.clone();
        if let Some(job) = self.record.job().external_job(self.record.member()) {
            Execution::External(Box::new(ExternalMember {
                job: job.clone(),
                machine: self.workspaces.machine.clone(),
                workspace: workspace.clone(),
                launcher: Launcher::new(self.plugins.clone(), &record, self.secrets.clone()),
                status_query: self.status_queries.join(&self.workspaces, job),
                secrets: self.secrets.clone(),
                free_space: self.free_space(),
                record,
                processes,
                checkpoints,
                files,
                reporter,
            }))
        } else if self.record.spec().local_sgd.is_some() {
            Execution::LocalSgd(Box::new(LocalSgdMember {
                workspace: workspace.clone(),
                ports: self.ports(),
                free_space: self.free_space(),
                record,
                processes,
                checkpoints,
                files,
                reporter,
            }))
        } else {
            let ports = self.ports();
            let member = GangMember { record, processes, checkpoints, ports, files, reporter };
            Execution::Gang(Box::new(member))
        }
    }

    fn processes(&self, workspace: &Workspace) -> Processes {
        Processes {
            record: self.record.clone(),
            workspace: workspace.clone(),
            files: self.files.clone(),
            secrets: self.secrets.clone(),
            free_space: self.free_space(),
            reporter: self.reporter.clone(),
        }
    }

    fn checkpoints(&self, workspace: &Workspace) -> Checkpoints {
        Checkpoints {
            record: self.record.clone(),
            workspace: workspace.clone(),
            files: self.files.clone(),
            free_space: self.free_space(),
            reporter: self.reporter.clone(),
        }
    }

    fn stopper(&self, workspace: &Workspace) -> Stopper {
        Stopper {
            record: self.record.clone(),
            machine: self.workspaces.machine.clone(),
            workspace: workspace.clone(),
            processes: self.processes(workspace),
            checkpoints: self.checkpoints(workspace),
            secrets: self.secrets.clone(),
            reporter: self.reporter.clone(),
        }
    }

    fn output_collector(&self, workspace: &Workspace) -> OutputCollector {
        OutputCollector {
            record: self.record.clone(),
            workspace: workspace.clone(),
            files: self.files.clone(),
            blob_store: self.blob_store.clone(),
            free_space: self.free_space(),
            reporter: self.reporter.clone(),
        }
    }

    fn ports(&self) -> PortForwarder {
        PortForwarder {
            record: self.record.clone(),
            machine: self.workspaces.machine.clone(),
            reporter: self.reporter.clone(),
        }
    }

    fn free_space(&self) -> FreeSpace {
        FreeSpace::new(self.record.clone(), self.files.clone(), self.reporter.clone())
    }
}
