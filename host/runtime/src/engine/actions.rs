//! Starts a task for each of the core's actions.

use std::{collections::BTreeMap, fs, sync::Arc};

use schedhost_core::{Action, Allocation, Effects, Input, Job, Level, MemberId, State, Timestamp};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{Engine, gather::gather};
use crate::{
    launch::{plan_and_check, plan_external},
    member::{MemberRunner, RoundRequest},
};

/// The task that is working for a member. A member has one task at a time.
pub(super) struct MemberTask {
    task: AbortOnDropHandle<()>,
    round_requests: Option<mpsc::UnboundedSender<RoundRequest>>,
}

impl Engine {
    pub(super) fn act(&mut self, effects: Effects) {
        effects
            .rentals
            .iter()
            .for_each(|rental| self.machine_registry.sync_rental(rental, self.clouds.specs()));
        effects.requests.into_iter().for_each(|request| self.clouds.call(request));
        // A finalized job has left the scheduler by now, but its last actions still need its
        // record.
        let mut jobs: BTreeMap<_, _> =
            effects.jobs.into_iter().map(|job| (job.id, Arc::new(job))).collect();
        for job in jobs.values().filter(|job| job.ending.is_some()) {
            self.secrets.forget(job.id);
            if job.state() == State::Succeeded && job.spec.local_sgd.is_some() {
                fs::remove_dir_all(self.services.state.job(job.id).models(job).folder).ok();
            }
        }
        for action in effects.actions {
            let id = action.job();
            if let (None, Some(job)) = (jobs.get(&id), self.scheduler.job(id)) {
                jobs.insert(id, Arc::new(job.clone()));
            }
            let started = jobs.get(&id).and_then(|job| self.start(action, job.clone()));
            if started.is_none() {
                tracing::debug!(job = id.0, "an action's target no longer exists");
            }
        }
    }

    fn start(&mut self, action: Action, job: Arc<Job>) -> Option<()> {
        let services = self.services.clone();
        let folder = self.services.state.job(job.id);
        match action {
            Action::Prepare(id) => {
                let runner = self.runner(id, job)?;
                self.replace_task(id, None, runner.prepare());
            }
            Action::Start(id) => {
                let runner = self.runner(id, job)?;
                let (round_requests, inbox) = mpsc::unbounded_channel();
                self.replace_task(id, Some(round_requests), runner.run(inbox));
            }
            Action::Stop(id, signal) => {
                let runner = self.runner(id, job)?;
                self.replace_task(id, None, runner.stop(signal));
            }
            Action::Signal(id, signal) => services.spawn_background(
                services.signals.track_future(self.runner(id, job)?.notify(signal)),
            ),
            Action::Discard(id) => {
                self.members.remove(&id);
                services.spawn_background(self.runner(id, job)?.discard());
            }
            Action::WorkerCommand(id, command) => {
                let request = RoundRequest {
                    command,
                    models: folder.models(&job),
                    committed: job.training.committed,
                    is_counted: job.training.counted.contains(&id.index),
                };
                self.members.get(&id)?.round_requests.as_ref()?.send(request).ok()?;
            }
            Action::Plan(allocation) => self.plan(allocation, job.submitted),
            Action::Average { round, results, steps, .. } => {
                self.average(&job, round, results, steps)
            }
            Action::DropModel { round, .. } => folder.models(&job).remove(round),
            Action::Gather(id) => {
                self.services.file_work.spawn_blocking(move || {
                    let warn = |text| services.note(id, Level::Warning, text);
                    let outcome = gather(&job, &folder, warn).map_err(|error| format!("{error:#}"));
                    services.input(Input::Gathered(id, outcome));
                });
            }
        }
        Some(())
    }

    fn runner(&mut self, id: MemberId, job: Arc<Job>) -> Option<MemberRunner> {
        let member = job.members.get(id.index)?.clone();
        let machine = self.machine_registry.connect(&member.placement.machine)?;
        Some(MemberRunner {
            services: self.services.clone(),
            secrets: self.secrets.secrets(id.job),
            environment: self.secrets.environment(id.job),
            machine,
            job,
            member,
        })
    }

    /// Cancels a member's task, and starts `work` once that task has completely ended.
    fn replace_task(
        &mut self,
        id: MemberId,
        round_requests: Option<mpsc::UnboundedSender<RoundRequest>>,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        let previous = self.members.remove(&id).map(|previous| previous.task);
        let task = tokio::spawn(async move {
            if let Some(previous) = previous {
                previous.abort();
                previous.await.ok();
            }
            work.await;
        });
        self.members.insert(id, MemberTask { task: AbortOnDropHandle::new(task), round_requests });
    }

    fn plan(&mut self, allocation: Allocation, submitted: Timestamp) {
        let members: Vec<_> =
            allocation.member_allocations.iter().map(|allocated| allocated.member).collect();
        let names =
            allocation.member_allocations.iter().map(|allocated| &allocated.placement.machine);
        let machines = names
            .filter_map(|name| Some((name.clone(), self.machine_registry.connect(name)?)))
            .collect();
        let services = self.services.clone();
        let Some(&first) = members.first() else { return };
        // Planning runs as the first member's task, so that stopping the gang cancels it.
        self.replace_task(first, None, async move {
            if allocation.spec.delegation.is_some() {
                return services
                    .input(plan_external(&services, first, allocation, submitted).await);
            }
            let plan = plan_and_check(&services, allocation, submitted, machines).await;
            services.input(Input::Planned(members, plan.map_err(|error| format!("{error:#}"))));
        });
    }

    fn average(
        &self,
        job: &Job,
        round: u32,
        results: Vec<(MemberId, u64)>,
        steps: BTreeMap<MemberId, u64>,
    ) {
        let services = self.services.clone();
        let id = job.id;
        let models = services.state.job(id).models(job);
        self.services.file_work.spawn_blocking(move || {
            let averaged =
                models.average(round, &results, &steps).map_err(|error| format!("{error:#}"));
            for warning in averaged.iter().flat_map(|averaged| &averaged.warnings) {
                services.note(id, Level::Warning, warning.clone());
            }
            services.input(Input::Averaged {
                job: id,
                round,
                left_out: averaged.map(|averaged| averaged.left_out),
            });
        });
    }
}
