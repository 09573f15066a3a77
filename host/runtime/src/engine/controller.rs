//! Applies inputs and requests to the scheduler, and keeps its machines, clouds, policies and secrets
//! in step with it. [`EngineHandle`](super::EngineHandle) says what each request means.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
use schedhost_api::{Configuration, SessionCredentials, Submitter, requests::Teardown};
use schedhost_core::{
    Accounts, Budget, CloudSpec, Dependency, Effects, Input, Job, JobId, JobSpec, PluginRef,
    Scheduler, Signal, Stage, State, Submission,
};
use schedhost_fleet::{Machine, MachineEvent, Variables};
use schedhost_sandbox::PluginKind;
use schedhost_store::Store;

use super::{
    clouds::Clouds,
    error::EngineError,
    machine_registry::MachineRegistry,
    machine_registry::MachineStatus,
    policies::Policies,
    secrets::{self, SecretKeeper},
};
use crate::{DaemonMode, debug_log, now, state::location::paths_of_project};

type Result<T> = std::result::Result<T, EngineError>;

pub(super) struct Controller {
    scheduler: Scheduler,
    store: Store,
    policies: Policies,
    clouds: Clouds,
    machine_registry: MachineRegistry,
    secrets: SecretKeeper,
    daemon_mode: DaemonMode,
}

impl Controller {
    pub fn new(
        scheduler: Scheduler,
        store: Store,
        policies: Policies,
        clouds: Clouds,
        machine_registry: MachineRegistry,
        daemon_mode: DaemonMode,
    ) -> Self {
        let secrets = SecretKeeper::default();
        Self { scheduler, store, policies, clouds, machine_registry, secrets, daemon_mode }
    }

    /// Gives the scheduler the state that the last daemon stored.
    pub fn restore(&mut self, credentials: SessionCredentials) -> anyhow::Result<()> {
        self.clouds.restore(&mut self.scheduler)?;
        self.machine_registry.register_machines(&mut self.scheduler);
        for rental in self.scheduler.rentals() {
            self.machine_registry.sync_rental(rental, self.clouds.specs());
        }
        let mut ids = Vec::new();
        for job in self.store.unfinalized_jobs()? {
            ids.push(job.id);
            self.scheduler.restore(job);
        }
        self.add_credentials(credentials);
        self.adopt(&ids);
        Ok(())
    }

    pub fn tick(&mut self) {
        self.scheduler.tick(now());
    }

    pub fn handle_input(&mut self, input: Input) {
        debug_log::handle_input(&mut self.scheduler, input);
    }

    pub fn handle_machine_event(&mut self, name: String, event: MachineEvent) {
        self.machine_registry.handle_event(name, event, &mut self.scheduler);
    }

    /// Consults the policies, and returns all that is to be stored and done.
    pub fn decide(&mut self) -> Effects {
        self.policies.consult(&mut self.scheduler);
        self.scheduler.take_effects()
    }

    /// Acts on effects that have been stored: it follows the rentals, takes and starts the cloud
    /// calls, and forgets the secrets of the jobs that have ended.
    pub fn follow_up(&mut self, effects: &mut Effects) {
        for rental in &effects.rentals {
            self.machine_registry.sync_rental(rental, self.clouds.specs());
        }
        for request in effects.requests.drain(..) {
            self.clouds.call(request);
        }
        for job in effects.jobs.iter().filter(|job| job.ending.is_some()) {
            self.secrets.forget(job.id);
        }
    }

    pub fn time_until_next_wake(&self) -> Option<Duration> {
        self.policies.time_until_next_wake(self.scheduler.next_wake())
    }

    pub fn is_awaiting_policies(&self) -> bool {
        self.policies.is_any_awaited()
    }

    pub fn has_work(&self) -> bool {
        self.scheduler.has_work()
    }

    pub fn has_rentals(&self) -> bool {
        self.scheduler.rentals().next().is_some()
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.scheduler.job(id)
    }

    pub fn secrets(&self) -> &SecretKeeper {
        &self.secrets
    }

    pub fn connect(&mut self, machine: &str) -> Option<Arc<Machine>> {
        self.machine_registry.connect(machine)
    }

    /// Returns the ids of the stored copies of the policies and cloud adapters that are in use.
    pub fn plugin_blobs(&self) -> BTreeSet<String> {
        let adapters = self.clouds.specs().values().map(|spec| &spec.plugin);
        let policies = [self.policies.placement.plugin(), self.policies.acquisition.plugin()];
        adapters.chain(policies).filter_map(|plugin| plugin.blob.clone()).collect()
    }

    pub fn configure(&mut self, configuration: Configuration) -> Result<Vec<String>> {
        let Configuration { project, machines, clouds, budget, mut placement, mut acquisition } =
            configuration;
        self.clouds.configure(&project, clouds, budget, &mut self.scheduler)?;
        self.machine_registry.configure(project, machines, &mut self.scheduler)?;
        let unended = self
            .scheduler
            .jobs()
            .filter(|job| job.ending.is_none())
            .map(|job| job.id)
            .collect_vec();
        self.connect_for(&unended);
        let may_replace = self.daemon_mode != DaemonMode::Serving && unended.is_empty();
        placement.force |= may_replace;
        acquisition.force |= may_replace;
        let placement_warning = self.policies.placement.propose(placement)?;
        let acquisition_warning = self.policies.acquisition.propose(acquisition)?;
        Ok(placement_warning.into_iter().chain(acquisition_warning).collect())
    }

    pub fn set_budget(&mut self, project: &Path, budget: Budget) -> Result<()> {
        self.clouds.configure(project, BTreeMap::new(), Some(budget), &mut self.scheduler)
    }

    pub fn swap_policy(&mut self, kind: PluginKind, policy: PluginRef) -> Result<String> {
        self.policies.swap(kind, policy)
    }

    pub fn add_credentials(&mut self, credentials: SessionCredentials) {
        let SessionCredentials { submitters, passwords, answers, environments } = credentials;
        self.clouds.offer_environments(environments, &mut self.scheduler);
        for Submitter { jobs, environment } in submitters {
            jobs.into_iter().for_each(|id| self.supply_secrets(id, Some(&environment)));
        }
        self.machine_registry.add_logins(passwords, answers, &mut self.scheduler);
    }

    pub fn session_credentials(&self) -> SessionCredentials {
        let (passwords, answers) = self.machine_registry.logins();
        let submitters = self.secrets.submitters();
        SessionCredentials {
            submitters,
            passwords,
            answers,
            environments: self.clouds.environments(),
        }
    }

    pub fn submit(
        &mut self,
        submissions: Vec<Submission>,
        environment: &Arc<Variables>,
    ) -> Result<Vec<JobId>> {
        let store = self.store.clone();
        let specs = || submissions.iter().flat_map(|submission| &submission.specs);
        for spec in specs() {
            if let Some(name) =
                spec.secrets.iter().find(|name| secrets::find(name, Some(environment)).is_none())
            {
                return Err(EngineError::MissingSecret {
                    job: spec.name.clone(),
                    secret: name.clone(),
                });
            }
            if let Some(name) = spec.on.iter().find(|name| !self.machine_registry.owns(name)) {
                let known = self.machines().into_iter().map(|machine| machine.view.name).collect();
                return Err(EngineError::UnknownMachine {
                    job: spec.name.clone(),
                    machine: name.clone(),
                    known,
                });
            }
        }
        for dependency in submissions.iter().flat_map(|submission| &submission.after) {
            if let Dependency::Job(id) = dependency
                && store.job(*id)?.is_none()
            {
                return Err(EngineError::UnknownDependency(*id));
            }
        }
        self.wake_candidates(specs());
        let ids = self.scheduler.submit(submissions, |id| stored_state(&store, id));
        ids.iter().for_each(|&id| self.supply_secrets(id, Some(environment)));
        Ok(ids)
    }

    pub fn resume(
        &mut self,
        ids: &[JobId],
        rounds: Option<u32>,
        credentials: SessionCredentials,
    ) -> Result<()> {
        let store = self.store.clone();
        for &id in ids {
            let is_wanted = |job: &Job| rounds.is_some() || job.state() != State::Succeeded;
            let Some(job) = store.job(id)?.filter(is_wanted) else { continue };
            self.wake_candidates([&*job.spec]);
            self.scheduler.resume(job, rounds, |id| stored_state(&store, id));
        }
        self.add_credentials(credentials);
        self.adopt(ids);
        Ok(())
    }

    pub fn signal(&mut self, ids: &[JobId], signal: Signal, reason: &str) {
        // The latest jobs come first, so that each is cancelled for this reason and not because its
        // dependency was cancelled.
        ids.iter().rev().for_each(|&id| self.scheduler.signal(id, signal, reason));
    }

    /// Returns the machines that are down and have an active member of these jobs.
    pub fn unreachable_machines(&mut self, ids: &[JobId]) -> Vec<Arc<Machine>> {
        let members = ids
            .iter()
            .filter_map(|&id| self.scheduler.job(id))
            .flat_map(|job| job.active_members());
        let names = members.map(|member| &member.placement.machine).unique();
        names
            .filter(|name| self.scheduler.is_down(name))
            .filter_map(|name| self.machine_registry.connect(name))
            .collect()
    }

    pub fn why_waiting(&self, id: JobId) -> Option<String> {
        let why = self.scheduler.why_waiting(id)?;
        let may_rent = self.scheduler.job(id)?.spec.may_rent();
        let failure = self
            .policies
            .acquisition
            .failure_message()
            .filter(|_| may_rent)
            .or(self.policies.placement.failure_message());
        Some(failure.map_or(why, |failure| format!("waits for its policy: {failure}")))
    }

    pub fn cloud_specs(&self) -> BTreeMap<String, CloudSpec> {
        self.clouds.specs().clone()
    }

    pub fn acquisition_policy(&self) -> PluginRef {
        self.policies.acquisition.plugin().clone()
    }

    pub fn accounts(&self) -> Accounts {
        self.scheduler.accounts()
    }

    pub fn down(&mut self, project: Option<&Path>) -> Result<Teardown> {
        let store = &self.store;
        let paths = project.map(|project| paths_of_project(store, project)).transpose()?;
        let is_chosen =
            |job: &Job| paths.as_ref().is_none_or(|paths| paths.contains(&job.spec.project));
        let mut other_projects_rentals = Vec::new();
        for rental in self.scheduler.rentals() {
            // An idle machine belongs to the project that used it last.
            let mut assignments = rental.current_assignments().collect_vec();
            if assignments.is_empty() {
                assignments.extend(rental.assignments.last());
            }
            let jobs: Vec<_> =
                assignments.iter().map(|assignment| store.job(assignment.job)).try_collect()?;
            if !jobs.iter().flatten().all(is_chosen) {
                other_projects_rentals.push(rental.id);
            }
        }
        let renters =
            self.scheduler.jobs().filter(|job| job.ending.is_none() && job.spec.may_rent());
        let cancelled = renters.filter(|job| is_chosen(job)).map(|job| job.id).collect_vec();
        self.signal(&cancelled, Signal::Term, "cancelled by `schedhost down`");
        self.scheduler.release_rentals("was released by `schedhost down`", |rental| {
            !other_projects_rentals.contains(&rental.id)
        });
        Ok(Teardown { cancelled, other_projects_rentals })
    }

    pub fn machines(&self) -> Vec<MachineStatus> {
        self.machine_registry.statuses(&self.scheduler)
    }

    pub fn connect_machines(&mut self) -> Vec<MachineStatus> {
        for status in self.machines() {
            self.machine_registry.connect_or_retry(&status.view.name, &mut self.scheduler);
        }
        self.machines()
    }

    pub fn connected_machines(&self) -> Vec<Arc<Machine>> {
        self.machine_registry.connected()
    }

    /// Supplies the secrets of jobs that were loaded from the store, and connects their machines.
    fn adopt(&mut self, ids: &[JobId]) {
        ids.iter().for_each(|&id| self.supply_secrets(id, None));
        self.connect_for(ids);
    }

    fn supply_secrets(&mut self, id: JobId, offered: Option<&Arc<Variables>>) {
        if let Some(job) = self.scheduler.job(id).filter(|job| job.ending.is_none()) {
            let missing = self.secrets.supply(job, offered);
            if !job.spec.secrets.is_empty() {
                self.handle_input(Input::SecretsMissing(id, missing));
            }
        }
    }

    /// Connects or retries the machines that new jobs may run on, so that no job fails because a
    /// machine was down a while ago.
    fn wake_candidates<'a>(&mut self, specs: impl IntoIterator<Item = &'a JobSpec>) {
        let candidates = specs.into_iter().flat_map(|spec| self.scheduler.candidates(spec));
        for name in candidates.map(|machine| machine.name.clone()).collect::<BTreeSet<_>>() {
            self.machine_registry.connect_or_retry(&name, &mut self.scheduler);
        }
    }

    /// Connects the machines that these jobs are on, or may be placed on.
    fn connect_for(&mut self, ids: &[JobId]) {
        for job in ids.iter().filter_map(|&id| self.scheduler.job(id)) {
            let members = job.members.iter().filter(|member| member.stage != Stage::Released);
            let candidates = self.scheduler.candidates(&job.spec).filter(|_| job.ending.is_none());
            for name in members.map(|m| &m.placement.machine).chain(candidates.map(|m| &m.name)) {
                self.machine_registry.connect(name);
            }
        }
    }
}

/// Returns the stored state of a job. A record that cannot be read counts as a failure, so that no
/// job which depends on it is started.
fn stored_state(store: &Store, id: JobId) -> Option<State> {
    store.job(id).map_or(Some(State::Failed), |job| job.map(|job| job.state()))
}
