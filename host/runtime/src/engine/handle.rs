//! The async interface to the engine. Whatever a request must wait for, such as a machine or a
//! compiler, it waits for here and not on the engine's thread.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, mpsc},
    time::Duration,
};

use futures::future::join_all;
use schedhost_api::{Configuration, SessionCredentials, requests::Teardown};
use schedhost_core::{Accounts, Budget, JobId, JobSpec, PluginRef, Signal, Submission};
use schedhost_fleet::{LiveUsage, Variables};
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};

use super::{
    cloud_adapters::{Cloud, CloudAdapters},
    commits::Commits,
    controller::Controller,
    error::EngineError,
    event_loop::{EventLoop, Message, ReplyTime, Request},
    machine_registry::MachineStatus,
};
use crate::{
    Adapter, LogGrowth, Plugins,
    tasks::{TaskGroup, run_blocking},
};

/// How long a request waits for machines to reconnect, or to report on their devices.
const MACHINE_CHECK_TIMEOUT: Duration = Duration::from_secs(3);
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(30);

type Result<T> = std::result::Result<T, EngineError>;

/// Each method returns once its effects are durable. A handle does not keep the store open.
#[derive(Clone)]
pub struct EngineHandle {
    inbox: mpsc::Sender<Message>,
    commits: watch::Receiver<Commits>,
    busy: watch::Receiver<bool>,
    plugins: Plugins,
    adapters: CloudAdapters,
    signals: TaskGroup,
    log_growth: LogGrowth,
}

/// What is needed to estimate the price of some jobs.
pub struct QuoteInputs {
    /// The clouds that the jobs may rent from.
    pub clouds: BTreeMap<String, Cloud>,
    /// The acquisition policy.
    pub policy: PluginRef,
    pub accounts: Accounts,
}

impl EngineHandle {
    pub(super) fn new(
        inbox: mpsc::Sender<Message>,
        event_loop: &EventLoop,
        plugins: Plugins,
        adapters: CloudAdapters,
        signals: TaskGroup,
        log_growth: LogGrowth,
    ) -> Self {
        let commits = event_loop.commits.subscribe();
        let busy = event_loop.busy.subscribe();
        Self { inbox, commits, busy, plugins, adapters, signals, log_growth }
    }

    /// Returns a channel that changes with each commit, and closes when the engine exits.
    pub fn commits(&self) -> watch::Receiver<Commits> {
        self.commits.clone()
    }

    /// Returns a channel that says whether the scheduler has unfinished work.
    pub fn busy(&self) -> watch::Receiver<bool> {
        self.busy.clone()
    }

    pub fn log_growth(&self) -> &LogGrowth {
        &self.log_growth
    }

    pub fn plugins(&self) -> &Plugins {
        &self.plugins
    }

    /// Waits until the engine's thread has ended, because it was stopped or has failed.
    pub async fn exited(&self) {
        self.busy().wait_for(|_| false).await.ok();
    }

    /// Applies a project's configuration. Returns a warning for each of the project's policies that
    /// was not adopted.
    pub async fn configure(&self, configuration: Configuration) -> Result<Vec<String>> {
        self.call(|controller| controller.configure(configuration)).await?
    }

    pub async fn set_budget(&self, project: PathBuf, budget: Budget) -> Result<()> {
        self.call(move |controller| controller.set_budget(&project, budget)).await?
    }

    pub async fn add_credentials(&self, credentials: SessionCredentials) -> Result<()> {
        self.call(|controller| controller.add_credentials(credentials)).await
    }

    /// Returns the passwords and environments that a successor needs.
    pub async fn session_credentials(&self) -> Result<SessionCredentials> {
        self.call(|controller| controller.session_credentials()).await
    }

    /// Queues jobs, whose secrets are taken from `environment`, and returns their ids.
    pub async fn submit(
        &self,
        submissions: Vec<Submission>,
        environment: Arc<Variables>,
    ) -> Result<Vec<JobId>> {
        if submissions.iter().flat_map(|submission| &submission.specs).any(JobSpec::wants_gpus) {
            let machines = self.call(|controller| controller.connected_machines()).await?;
            let checks = machines.iter().map(|machine| machine.check_devices());
            timeout(MACHINE_CHECK_TIMEOUT, join_all(checks)).await.ok();
        }
        let submit =
            move |controller: &mut Controller| controller.submit(submissions, &environment);
        self.request(ReplyTime::AfterPolicies, submit).await?
    }

    /// Queues again those of `ids` that failed or were cancelled. With `rounds`, it extends
    /// local-SGD jobs to that many rounds, whichever way they ended.
    pub async fn resume(
        &self,
        ids: Vec<JobId>,
        rounds: Option<u32>,
        credentials: SessionCredentials,
    ) -> Result<()> {
        let resume =
            move |controller: &mut Controller| controller.resume(&ids, rounds, credentials);
        self.request(ReplyTime::AfterPolicies, resume).await?
    }

    /// Signals or cancels jobs. A cancellation is stored, so it is sure to be carried out. Any other
    /// signal is not stored, so this waits until the signal has been delivered.
    pub async fn signal(&self, ids: Vec<JobId>, signal: Signal, reason: String) -> Result<()> {
        self.reconnect_machines_of(ids.clone()).await?;
        self.call(move |controller| controller.signal(&ids, signal, &reason)).await?;
        if signal.cancels() {
            return Ok(());
        }
        let delivered = timeout(SIGNAL_TIMEOUT, self.signals.wait()).await;
        delivered.map_err(|_| EngineError::SignalNotDelivered(signal))
    }

    /// Returns, for each of these jobs in turn, why it waits.
    pub async fn why_waiting(&self, ids: Vec<JobId>) -> Result<Vec<Option<String>>> {
        self.call(|controller| ids.into_iter().map(|id| controller.why_waiting(id)).collect()).await
    }

    /// Returns what each running member uses, by the name of its machine.
    pub async fn usage(&self) -> Result<BTreeMap<String, Vec<LiveUsage>>> {
        let machines = self.call(|controller| controller.connected_machines()).await?;
        Ok(machines.iter().map(|machine| (machine.name().to_owned(), machine.usage())).collect())
    }

    pub async fn machines(&self) -> Result<Vec<MachineStatus>> {
        self.call(|controller| controller.machines()).await
    }

    /// Starts connecting to the machines that are not connected, and lists all machines.
    pub async fn connect_machines(&self) -> Result<Vec<MachineStatus>> {
        self.call(Controller::connect_machines).await
    }

    /// Returns the budget, the spending and the rentals.
    pub async fn accounts(&self) -> Result<Accounts> {
        self.call(|controller| controller.accounts()).await
    }

    /// Releases the rentals of one project, or of all projects. It first cancels the jobs that
    /// would otherwise rent again.
    pub async fn down(&self, project: Option<PathBuf>) -> Result<Teardown> {
        self.call(move |controller| controller.down(project.as_deref())).await?
    }

    /// Opens the adapter of each configured cloud, and returns them by name.
    pub async fn open_clouds(&self) -> Result<BTreeMap<String, Result<Adapter>>> {
        let mut adapters = BTreeMap::new();
        for (name, spec) in self.call(|controller| controller.cloud_specs()).await? {
            let cloud = self.adapters.open(&name, Some(spec)).await;
            adapters.insert(name, cloud.map(|cloud| cloud.adapter));
        }
        Ok(adapters)
    }

    pub async fn quote_inputs(&self, specs: &[JobSpec]) -> Result<QuoteInputs> {
        let (configured, policy, accounts) = self
            .call(|controller| {
                (controller.cloud_specs(), controller.acquisition_policy(), controller.accounts())
            })
            .await?;
        let mut clouds = BTreeMap::new();
        for spec in specs {
            for role in &spec.roles {
                for name in &role.requirements.clouds {
                    let cloud = self.adapters.open(name, configured.get(name).cloned()).await?;
                    clouds.insert(name.clone(), cloud);
                }
            }
        }
        Ok(QuoteInputs { clouds, policy, accounts })
    }

    /// Replaces the policy of this plugin's kind, and returns the name of the previous one.
    pub async fn swap_policy(&self, policy: PluginRef) -> Result<String> {
        let plugins = self.plugins.clone();
        let wanted = policy.clone();
        let loaded = run_blocking(move || plugins.load(&wanted)).await;
        let kind = loaded.map_err(anyhow::Error::from)?.map_err(EngineError::Plugin)?.kind();
        let swap = move |controller: &mut Controller| controller.swap_policy(kind, policy);
        self.request(ReplyTime::AfterPolicies, swap).await?
    }

    /// Tells watchers that the scheduler is exiting, and that no other should be started.
    pub async fn halt(&self, reason: String) -> Result<()> {
        self.send(Message::Halt(reason));
        self.call(|_| ()).await
    }

    /// Sends a message to the engine. The message is dropped if the engine has exited.
    pub(super) fn send(&self, message: Message) {
        self.inbox.send(message).ok();
    }

    /// Tries once more to reach these jobs' machines, because a cancellation does not wait for a
    /// machine that is down.
    async fn reconnect_machines_of(&self, ids: Vec<JobId>) -> Result<()> {
        let machines = self.call(move |controller| controller.unreachable_machines(&ids)).await?;
        let attempts = machines.iter().map(|machine| machine.reconnect());
        timeout(MACHINE_CHECK_TIMEOUT, join_all(attempts)).await.ok();
        Ok(())
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Controller) -> T + Send + 'static,
    ) -> Result<T> {
        self.request(ReplyTime::AfterCommit, work).await
    }

    /// Runs `work` on the engine's thread, and returns its result.
    async fn request<T: Send + 'static>(
        &self,
        reply_time: ReplyTime,
        work: impl FnOnce(&mut Controller) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        let request: Request = Box::new(|controller| {
            let value = work(controller);
            Box::new(|| {
                sender.send(value).ok();
            })
        });
        self.send(Message::Request(request, reply_time));
        answer.await.map_err(|_| EngineError::Stopped)
    }
}
