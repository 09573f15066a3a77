//! Starts a task for each of the core's actions, and keeps those tasks informed of their jobs.

use std::{collections::HashMap, sync::Arc};

use schedhost_core::{Action, Allocation, Input, Job, JobId, MemberId, State, Timestamp};
use tokio::sync::{mpsc, watch};

use super::{controller::Controller, job_files::JobFiles, member_tasks::MemberTasks};
use crate::{
    debug_log,
    launch::Planner,
    member::{MemberRecord, MemberRunner, RunnerFactory},
    reports::ReportSender,
    tasks::{DaemonTasks, Panic, TaskGroup},
};

pub(super) struct ActionDispatcher {
    runners: RunnerFactory,
    planner: Planner,
    job_files: JobFiles,
    member_tasks: MemberTasks,
    clean_up_tasks: TaskGroup,
    signal_tasks: TaskGroup,
    reports: ReportSender,
    /// The latest stored records of the unfinalized jobs, which their members' tasks watch.
    records: HashMap<JobId, watch::Sender<Arc<Job>>>,
}

impl ActionDispatcher {
    pub fn new(
        runners: RunnerFactory,
        planner: Planner,
        job_files: JobFiles,
        tasks: &DaemonTasks,
        reports: ReportSender,
    ) -> Self {
        Self {
            runners,
            planner,
            job_files,
            member_tasks: MemberTasks::new(tasks.repeatable.clone()),
            clean_up_tasks: tasks.clean_up.clone(),
            signal_tasks: tasks.signals.clone(),
            reports,
            records: HashMap::new(),
        }
    }

    /// Passes on the job records that have just been stored, and starts the actions.
    pub fn dispatch(&mut self, jobs: Vec<Job>, actions: Vec<Action>, controller: &mut Controller) {
        let mut finalized = Vec::new();
        for job in jobs {
            if job.state() == State::Succeeded && job.spec.local_sgd.is_some() {
                self.job_files.delete_round_models(&job);
            }
            if job.is_finalized() {
                finalized.push(job.id);
            }
            self.publish(job);
        }
        for action in actions {
            debug_log::action(&action);
            let id = action.job();
            let started =
                self.job(id, controller).and_then(|job| self.start(action, job, controller));
            if started.is_none() {
                tracing::debug!(job = id.0, "an action's target no longer exists");
            }
        }
        // A finalized job has left the scheduler by now, but its last actions needed its record.
        for id in finalized {
            self.records.remove(&id);
            self.job_files.forget(id);
        }
    }

    fn publish(&mut self, job: Job) {
        let job = Arc::new(job);
        let sender = self.records.entry(job.id).or_insert_with(|| watch::Sender::new(job.clone()));
        sender.send_replace(job);
    }

    /// Returns a job's latest record. That of a restored job is first taken from the scheduler.
    fn job(&mut self, id: JobId, controller: &Controller) -> Option<Arc<Job>> {
        if !self.records.contains_key(&id) {
            self.publish(controller.job(id)?.clone());
        }
        Some(self.records.get(&id)?.borrow().clone())
    }

    fn start(&mut self, action: Action, job: Arc<Job>, controller: &mut Controller) -> Option<()> {
        match action {
            Action::Prepare(id) => {
                let runner = self.runner(id, controller)?;
                self.member_tasks.replace(id, runner.fault_on_panic(), runner.prepare());
            }
            Action::Plan(allocation) => self.plan(allocation, job.submitted, controller)?,
            Action::Start(id) => {
                let runner = self.runner(id, controller)?;
                let (round_sender, round_requests) = mpsc::unbounded_channel();
                let (command_sender, commands) = mpsc::unbounded_channel();
                let on_panic = runner.fault_on_panic();
                self.member_tasks.replace(id, on_panic, runner.run(round_requests, commands));
                self.member_tasks.route_round_requests(id, round_sender);
                self.member_tasks.route_external_commands(id, command_sender);
            }
            Action::Stop(id, signal) => {
                let runner = self.runner(id, controller)?;
                let (command_sender, commands) = mpsc::unbounded_channel();
                let on_panic = runner.release_on_panic();
                self.member_tasks.replace(id, on_panic, runner.stop(signal, commands));
                self.member_tasks.route_external_commands(id, command_sender);
            }
            Action::External(id, command) => {
                self.member_tasks.send_external_command(id, command)?
            }
            Action::Signal(id, signal) => {
                let runner = self.runner(id, controller)?;
                let on_panic = runner.warn_on_panic();
                let _span = debug_log::member_span(id).entered();
                self.signal_tasks.spawn(runner.signal(signal), on_panic);
            }
            Action::Discard(id) => {
                self.member_tasks.cancel(id);
                let runner = self.runner(id, controller)?;
                let _span = debug_log::member_span(id).entered();
                self.clean_up_tasks.spawn(runner.discard(), Panic::log);
            }
            Action::WorkerCommand(id, command) => {
                let request = self.job_files.round_request(job, id, command);
                self.member_tasks.send_round_request(id, request)?;
            }
            Action::Average { round, results, steps, .. } => {
                self.job_files.average(&job, round, results, steps);
            }
            Action::DropModel { round, .. } => self.job_files.delete_model(&job, round),
            Action::Gather(_) => self.job_files.gather(job),
        }
        Some(())
    }

    fn runner(&self, id: MemberId, controller: &mut Controller) -> Option<MemberRunner> {
        let record = MemberRecord::new(id, self.records.get(&id.job)?.subscribe())?;
        let machine = controller.connect(record.machine_name())?;
        let secrets = controller.secrets().of(record.job());
        let environment = controller.secrets().environment(id.job);
        Some(self.runners.runner(record, machine, secrets, environment))
    }

    fn plan(
        &mut self,
        allocation: Allocation,
        submitted: Timestamp,
        controller: &mut Controller,
    ) -> Option<()> {
        let allocated = &allocation.member_allocations;
        let members: Vec<_> = allocated.iter().map(|allocated| allocated.member).collect();
        let first = *members.first()?;
        let machines = allocated
            .iter()
            .map(|allocated| &allocated.placement.machine)
            .filter_map(|name| Some((name.clone(), controller.connect(name)?)))
            .collect();
        let reports = self.reports.clone();
        let on_panic =
            move |panic: Panic| reports.input(Input::Planned(members, Err(panic.to_string())));
        let reports = self.reports.clone();
        let planner = self.planner.clone();
        let work =
            async move { reports.input(planner.plan(allocation, submitted, machines).await) };
        // Planning runs as the first member's task, so that stopping the gang cancels it.
        self.member_tasks.replace(first, on_panic, work);
        Some(())
    }
}
