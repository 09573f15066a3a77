//! Assembles the engine from its parts, starts its thread, and shuts it down.

use std::{
    fs::File,
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::{Result, anyhow};
use schedhost_api::SessionCredentials;
use schedhost_core::Scheduler;
use schedhost_store::{Store, settings::INSTALLATION};
use tokio::{sync::watch, task::JoinHandle, time::timeout};
use tracing::{Instrument, debug_span};

use super::{
    actions::ActionDispatcher,
    cloud_adapters::CloudAdapters,
    clouds::Clouds,
    controller::Controller,
    event_loop::{EventLoop, Message, Pending},
    handle::EngineHandle,
    hints::HintFinder,
    housekeeping::Housekeeping,
    job_files::JobFiles,
    machine_registry::MachineRegistry,
    policies::Policies,
};
use crate::{
    DaemonMode, Lock, LogGrowth, Plugins, StateFolder,
    launch::Planner,
    member::RunnerFactory,
    now,
    reports::ReportSender,
    tasks::{DaemonTasks, run_blocking},
};

/// How long clean-up on machines may delay a shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// An engine whose thread has been started. To shut it down, call [`stop`](Self::stop), drop every
/// copy of its store, and call [`close`](Self::close).
pub struct RunningEngine {
    handle: EngineHandle,
    state: StateFolder,
    store: Store,
    tasks: DaemonTasks,
    thread: JoinHandle<Result<SessionCredentials>>,
    backup_lock: Option<File>,
    lock: Lock,
}

impl RunningEngine {
    /// Restores the state that the last daemon stored, and starts the engine's thread.
    pub async fn start(
        state: StateFolder,
        lock: Lock,
        daemon_mode: DaemonMode,
        credentials: SessionCredentials,
    ) -> Result<Self> {
        let state = state.held_with(&lock);
        let start = move || {
            let store = state.open_store(&lock)?;
            let backup_lock = state.backup().and_then(|backup| backup.lock());
            let tasks = DaemonTasks::default();
            let (mut event_loop, handle) = assemble(&state, &store, &tasks, daemon_mode)?;
            event_loop.controller.restore(credentials)?;
            if event_loop.controller.has_rentals() {
                event_loop.housekeeping.back_up_files(event_loop.controller.plugin_blobs());
            }
            let span = tracing::Span::current();
            let thread = tokio::task::spawn_blocking(move || span.in_scope(|| event_loop.run()));
            Ok(Self { handle, state, store, tasks, thread, backup_lock, lock })
        };
        let span = debug_span!("daemon", pid = std::process::id(), mode = ?daemon_mode);
        run_blocking(start).instrument(span).await?
    }

    pub fn handle(&self) -> EngineHandle {
        self.handle.clone()
    }

    /// Returns the store, for reading only.
    pub fn store(&self) -> Store {
        self.store.clone()
    }

    pub fn state(&self) -> &StateFolder {
        &self.state
    }

    /// Ends the engine's thread, and returns the session credentials for the next daemon, or the
    /// error with which the engine had failed. Jobs keep running. This must be called only once.
    pub async fn stop(&mut self) -> Result<SessionCredentials> {
        if !self.state.is_gone() {
            let finished = async {
                self.tasks.signals.wait().await;
                self.tasks.clean_up.wait().await;
            };
            timeout(SHUTDOWN_GRACE, finished).await.ok();
        }
        self.tasks.clean_up.cancel();
        self.tasks.signals.cancel();
        self.tasks.repeatable.cancel();
        self.handle.send(Message::Quit);
        (&mut self.thread).await.map_err(|error| anyhow!("the scheduler failed: {error}"))?
    }

    /// Waits for the engine's tasks to end, closes the store, and releases the state folder's lock.
    pub async fn close(self) {
        let Self { state, store, tasks, backup_lock, lock, .. } = self;
        let cancelled = async {
            tasks.repeatable.wait().await;
            tasks.signals.wait().await;
            tasks.clean_up.wait().await;
        };
        timeout(SHUTDOWN_GRACE, cancelled).await.ok();
        tasks.file_work.wait().await;
        // Once the folder is gone, whatever is at its path belongs to another scheduler.
        if !state.is_gone() {
            store.close();
            if let Some(backup) = state.backup() {
                backup.remove_if_empty();
            }
        }
        drop(backup_lock);
        drop(lock);
    }
}

fn assemble(
    state: &StateFolder,
    store: &Store,
    tasks: &DaemonTasks,
    daemon_mode: DaemonMode,
) -> Result<(EventLoop, EngineHandle)> {
    let installation: Arc<str> = installation_id(store)?.into();
    let blob_store = state.blob_store()?;
    let plugins = Plugins::new(blob_store.clone())?;
    let (sender, inbox) = mpsc::channel();
    let report_sender = sender.clone();
    let reports = ReportSender::new(move |report| {
        report_sender.send(Message::Report(Box::new(report))).ok();
    });

    let adapters = CloudAdapters::new(state.clone(), installation.clone(), plugins.clone());
    let controller = Controller::new(
        Scheduler::new(now(), store.last_job_id()?),
        store.clone(),
        Policies::load(store, &plugins, &reports)?,
        Clouds::load(store.clone(), adapters.clone(), tasks.repeatable.clone(), reports.clone())?,
        MachineRegistry::load(
            store.clone(),
            state.clone(),
            installation.clone(),
            tasks.repeatable.clone(),
            reports.clone(),
        )?,
        daemon_mode,
    );
    let log_growth = LogGrowth::default();
    let runners = RunnerFactory::new(
        state.clone(),
        store.clone(),
        blob_store.clone(),
        plugins.clone(),
        tasks.repeatable.clone(),
        reports.clone(),
        log_growth.clone(),
    );
    let planner = Planner::new(state.clone(), installation, plugins.clone());
    let job_files = JobFiles::new(state.clone(), tasks.file_work.clone(), reports.clone());
    let event_loop = EventLoop {
        inbox,
        state: state.clone(),
        store: store.clone(),
        controller,
        dispatcher: ActionDispatcher::new(runners, planner, job_files, tasks, reports.clone()),
        hints: HintFinder::new(
            store.clone(),
            state.clone(),
            blob_store.clone(),
            tasks.clean_up.clone(),
            reports,
        ),
        housekeeping: Housekeeping::new(store.clone(), state.clone(), blob_store, tasks.clone()),
        commits: watch::Sender::default(),
        busy: watch::Sender::new(true),
        pending: Pending::default(),
    };
    let handle = EngineHandle::new(
        sender,
        &event_loop,
        plugins,
        adapters,
        tasks.signals.clone(),
        log_growth,
    );
    Ok((event_loop, handle))
}

/// Returns the id that distinguishes this state folder from every other, and creates it if needed.
fn installation_id(store: &Store) -> Result<String> {
    if let Some(installation) = store.setting(INSTALLATION)? {
        return Ok(installation);
    }
    let installation = format!("{:032x}", fastrand::u128(..));
    store.put_setting(INSTALLATION, &installation)?;
    Ok(installation)
}
