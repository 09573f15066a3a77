//! The engine's handlers for the requests of clients.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{
    Accounts, Dependency, Input, Job, JobId, JobSpec, PluginRef, Signal, Stage, State, Submission,
};
use schedhost_fleet::{Machine, Variables};

use schedhost_sandbox::PluginKind;
use schedhost_store::Store;
use tokio::sync::mpsc;

use super::{Engine, secrets};
use crate::{
    DaemonMode,
    price_quote::Quoter,
    protocol::{Configuration, MachineStatus, SessionCredentials, Submitter, Teardown, Update},
    state::location::paths_of_project,
};

impl Engine {
    /// Applies a project's configuration. Returns a warning for each of the project's policies that
    /// was not adopted.
    pub fn configure(&mut self, configuration: Configuration) -> Result<Vec<String>> {
        let Configuration { project, machines, clouds, budget, placement, acquisition } =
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
        let warnings = [
            self.placement_policy.propose(
                placement.plugin,
                may_replace || placement.force,
                &self.services,
            )?,
            self.acquisition_policy.propose(
                acquisition.plugin,
                may_replace || acquisition.force,
                &self.services,
            )?,
        ];
        Ok(warnings.into_iter().flatten().collect())
    }

    /// Replaces the policy of this kind, and returns the name of the previous one.
    pub fn swap(&mut self, kind: PluginKind, policy: PluginRef) -> Result<String> {
        match kind {
            PluginKind::Placement => self.placement_policy.replace(policy, &self.services),
            PluginKind::Acquisition => self.acquisition_policy.replace(policy, &self.services),
            PluginKind::Launcher | PluginKind::Cloud => bail!("{} is not a policy", policy.name),
        }
    }

    pub fn add_credentials(&mut self, credentials: SessionCredentials) {
        let SessionCredentials { submitters, passwords, answers, environments } = credentials;
        self.clouds.offer_environments(environments, &mut self.scheduler);
        for Submitter { jobs, environment } in submitters {
            jobs.into_iter().for_each(|id| self.supply_secrets(id, Some(&environment)));
        }
        self.machine_registry.passwords.extend(passwords);
        self.machine_registry.answers.extend(answers);
        self.machine_registry.update_logins();
        for name in self.machine_registry.awaiting_input() {
            self.machine_registry.connect_or_retry(&name, &mut self.scheduler);
        }
    }

    pub fn session_credentials(&self) -> SessionCredentials {
        SessionCredentials {
            submitters: self.secrets.submitters(),
            passwords: self.machine_registry.passwords.clone(),
            answers: self.machine_registry.answers.clone(),
            environments: self.clouds.environments.clone(),
        }
    }

    pub fn submit(
        &mut self,
        submissions: Vec<Submission>,
        environment: &Arc<Variables>,
    ) -> Result<Vec<JobId>> {
        let store = self.services.store.clone();
        let specs = || submissions.iter().flat_map(|submission| &submission.specs);
        for spec in specs() {
            if let Some(name) =
                spec.secrets.iter().find(|name| secrets::find(name, Some(environment)).is_none())
            {
                bail!(
                    "job {} needs the secret {name}; set that variable, and run again",
                    spec.name
                );
            }
            if let Some(name) = spec.on.iter().find(|name| !self.machine_registry.owns(name)) {
                let known =
                    self.machines(false).iter().map(|machine| machine.view.name.clone()).join(", ");
                bail!(
                    "job {} is to run on {name}, and there is no such machine; \
                     the fleet has {known}",
                    spec.name
                );
            }
        }
        for dependency in submissions.iter().flat_map(|submission| &submission.after) {
            if let Dependency::Job(id) = dependency
                && store.job(*id)?.is_none()
            {
                bail!("there is no job {id} to run after");
            }
        }
        self.wake_candidates(specs());
        let ids = self.scheduler.submit(submissions, |id| stored_state(&store, id));
        ids.iter().for_each(|&id| self.supply_secrets(id, Some(environment)));
        Ok(ids)
    }

    /// Queues again those of `ids` that failed or were cancelled.
    pub fn resume(&mut self, ids: Vec<JobId>, credentials: SessionCredentials) -> Result<()> {
        let store = self.services.store.clone();
        for &id in &ids {
            let Some(job) = store.job(id)?.filter(|job| job.state() != State::Succeeded) else {
                continue;
            };
            self.wake_candidates([&*job.spec]);
            self.scheduler.resume(job, |id| stored_state(&store, id));
        }
        self.add_credentials(credentials);
        self.adopt(&ids);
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
            .acquisition_policy
            .failure_message()
            .filter(|_| may_rent)
            .or(self.placement_policy.failure_message());
        Some(failure.map_or(why, |failure| format!("waits for its policy: {failure}")))
    }

    pub fn quoter(&mut self, specs: &[JobSpec]) -> Result<Quoter> {
        let roles = specs.iter().flat_map(|spec| &spec.roles);
        let names = roles.flat_map(|role| &role.requirements.clouds).unique();
        let clouds = names.map(|name| anyhow::Ok((name.clone(), self.clouds.get_or_open(name)?)));
        let clouds = clouds.try_collect()?;
        Ok(Quoter {
            clouds,
            policy: self.acquisition_policy.plugin.clone(),
            accounts: self.accounts(),
        })
    }

    pub fn accounts(&self) -> Accounts {
        self.scheduler.accounts()
    }

    /// Releases the rentals of one project, or of all projects. It first cancels the jobs that
    /// would otherwise rent again.
    pub fn down(&mut self, project: Option<&Path>) -> Result<Teardown> {
        let store = &self.services.store;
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
        self.scheduler
            .release_rentals("is released", |rental| !other_projects_rentals.contains(&rental.id));
        Ok(Teardown { cancelled, other_projects_rentals })
    }

    pub fn machines(&mut self, wake: bool) -> Vec<MachineStatus> {
        for status in self.machine_registry.statuses(&self.scheduler).iter().filter(|_| wake) {
            self.machine_registry.connect_or_retry(&status.view.name, &mut self.scheduler);
        }
        self.machine_registry.statuses(&self.scheduler)
    }

    pub fn connected_machines(&self) -> Vec<Arc<Machine>> {
        self.machine_registry.connected()
    }

    pub fn watch(&mut self, ids: Vec<JobId>) -> Result<mpsc::UnboundedReceiver<Update>> {
        let store = &self.services.store;
        let (sender, updates) = mpsc::unbounded_channel();
        for &id in &ids {
            let events = store
                .events(id)?
                .into_iter()
                .map(|(number, event)| Update::Event(id, number, event));
            let rounds = store.rounds(id)?.into_iter().map(|round| Update::Round(id, round));
            let job = store.job(id)?;
            let rentals = job.iter().flat_map(|job| &job.rentals).map(|&id| store.rental(id));
            let rentals: Vec<_> = rentals.flatten_ok().map_ok(Box::new).try_collect()?;
            let job = job.map(|job| Update::Job(Box::new(job)));
            let past = events.chain(rounds).chain(rentals.into_iter().map(Update::Rental));
            past.chain(job).try_for_each(|update| sender.send(update))?;
        }
        self.watchers.push((ids.into_iter().collect(), sender));
        Ok(updates)
    }

    /// Supplies the secrets of jobs that were loaded from the store, and connects their machines.
    pub(super) fn adopt(&mut self, ids: &[JobId]) {
        ids.iter().for_each(|&id| self.supply_secrets(id, None));
        self.connect_for(ids);
    }

    fn supply_secrets(&mut self, id: JobId, offered: Option<&Arc<Variables>>) {
        if let Some(job) = self.scheduler.job(id).filter(|job| job.ending.is_none()) {
            let missing = self.secrets.supply(job, offered);
            if !job.spec.secrets.is_empty() {
                self.scheduler.handle(Input::SecretsMissing(id, missing));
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
