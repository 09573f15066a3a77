//! What clients ask of the engine.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{Dependency, Input, JobId, Signal, Stage, State, Submission, Timestamp};
use schedhost_fleet::Secrets;
use schedhost_store::Store;
use tokio::sync::mpsc;

use super::{Engine, secrets};
use crate::{
    Tenure, now,
    protocol::{Configuration, MachineStatus, Memory, Update},
};

impl Engine {
    /// Gives a warning, if the project's policy was not taken up.
    pub fn configure(&mut self, configuration: Configuration) -> Result<Option<String>> {
        let Configuration { project, machines, placement, insist } = configuration;
        self.roster.configure(project, machines, &mut self.scheduler)?;
        let unended = self
            .scheduler
            .jobs()
            .filter(|job| job.ending.is_none())
            .map(|job| job.id)
            .collect_vec();
        self.connect_for(&unended);
        if insist || (self.tenure != Tenure::Serving && unended.is_empty()) {
            self.policy.replace(placement, &self.services)?;
            return Ok(None);
        }
        let kept = &self.policy.plugin;
        let is_default =
            placement == schedhost_core::PluginRef::builtin(schedhost_sandbox::DEFAULT_PLACEMENT);
        Ok((*kept != placement && !is_default).then(|| {
            format!(
                "the running scheduler keeps its placement policy, {}; --plugin replaces it",
                kept.name
            )
        }))
    }

    pub fn remember(&mut self, Memory { secrets, passwords, answers }: Memory) {
        for (id, secrets) in secrets {
            self.supply_secrets(JobId(id), &secrets);
        }
        self.roster.passwords.extend(passwords);
        self.roster.answers.extend(answers);
        self.roster.update_logins();
        for name in self.roster.asking() {
            self.roster.wake(&name, &mut self.scheduler);
        }
    }

    pub fn memory(&self) -> Memory {
        Memory {
            secrets: self.secrets.all(),
            passwords: self.roster.passwords.clone(),
            answers: self.roster.answers.clone(),
        }
    }

    pub fn submit(
        &mut self,
        submissions: Vec<Submission>,
        secrets: &Secrets,
    ) -> Result<Vec<JobId>> {
        let store = self.services.store.clone();
        let specs = || submissions.iter().flat_map(|submission| &submission.specs);
        for spec in specs() {
            if let Some(name) =
                spec.secrets.iter().find(|name| secrets::find(name, secrets).is_none())
            {
                bail!(
                    "job {} needs the secret {name}; set that variable, and run again",
                    spec.name
                );
            }
            if let Some(name) =
                spec.on.iter().find(|name| self.scheduler.machines().all(|m| m.name != **name))
            {
                let known =
                    self.machines(false).iter().map(|machine| machine.view.name.clone()).join(", ");
                bail!(
                    "job {} is to run on {name}, and there is no such machine; the fleet has {known}",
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
        // Before they are queued, so that none is failed for a machine that was down a while ago.
        let candidates =
            specs().flat_map(|spec| self.scheduler.candidates(spec).map(|m| m.name.clone()));
        for name in candidates.collect::<BTreeSet<_>>() {
            self.roster.wake(&name, &mut self.scheduler);
        }
        let ids = self.scheduler.submit(submissions, |id| stored_state(&store, id));
        ids.iter().for_each(|&id| self.supply_secrets(id, secrets));
        Ok(ids)
    }

    /// Queues again those of `ids` that failed or were cancelled.
    pub fn resume(&mut self, ids: Vec<JobId>, memory: Memory) -> Result<()> {
        let store = self.services.store.clone();
        for &id in &ids {
            let Some(job) = store.job(id)?.filter(|job| job.state() != State::Succeeded) else {
                continue;
            };
            for name in self.scheduler.candidates(&job.spec).map(|m| m.name.clone()).collect_vec() {
                self.roster.wake(&name, &mut self.scheduler);
            }
            self.scheduler.resume(job, |id| stored_state(&store, id));
        }
        self.remember(memory);
        self.adopt(&ids);
        Ok(())
    }

    pub fn signal(&mut self, ids: &[JobId], signal: Signal, reason: &str) {
        // Latest first, so that each is cancelled for this reason and not for its dependency's.
        ids.iter().rev().for_each(|&id| self.scheduler.signal(id, signal, reason));
    }

    pub fn why_waiting(&self, id: JobId) -> Option<String> {
        let why = self.scheduler.why_waiting(id)?;
        Some(
            self.policy
                .complaint()
                .map_or(why, |complaint| format!("waits for its policy: {complaint}")),
        )
    }

    pub fn machines(&mut self, wake: bool) -> Vec<MachineStatus> {
        for status in self.roster.statuses(&self.scheduler).iter().filter(|_| wake) {
            self.roster.wake(&status.view.name, &mut self.scheduler);
        }
        self.roster.statuses(&self.scheduler)
    }

    pub fn connected_machines(&self) -> Vec<std::sync::Arc<schedhost_fleet::Machine>> {
        self.roster.connected()
    }

    pub fn watch(&mut self, ids: Vec<JobId>) -> Result<mpsc::UnboundedReceiver<Update>> {
        let (store, (sender, updates)) = (&self.services.store, mpsc::unbounded_channel());
        for &id in &ids {
            let events = store
                .events(id)?
                .into_iter()
                .map(|(number, event)| Update::Event(id, number, event));
            let rounds = store.rounds(id)?.into_iter().map(|round| Update::Round(id, round));
            let job = store.job(id)?.map(|job| Update::Job(Box::new(job)));
            events.chain(rounds).chain(job).try_for_each(|update| sender.send(update))?;
        }
        self.watchers.push((ids.into_iter().collect(), sender));
        Ok(updates)
    }

    /// Sees that jobs taken from the store have their secrets and their machines.
    pub(super) fn adopt(&mut self, ids: &[JobId]) {
        ids.iter().for_each(|&id| self.supply_secrets(id, &Secrets::new()));
        self.connect_for(ids);
    }

    /// At most once a day, drops the snapshots and plugin copies that no job can need again.
    pub(super) fn collect_garbage(&self) -> Result<()> {
        /// The snapshots of the latest jobs stay too, as machines' mirrors are updated from them.
        const RECENT: usize = 100;
        let (store, vault) = (self.services.store.clone(), self.services.vault.clone());
        let last: Option<Timestamp> = store.setting("collected")?;
        if last.is_some_and(|last| now().since(last) < Duration::from_secs(86400)) {
            return Ok(());
        }
        store.put_setting("collected", &now())?;
        let mut needed: BTreeSet<_> = self.policy.plugin.blob.iter().cloned().collect();
        self.services.file_work.spawn_blocking(move || {
            let collect = || {
                for (age, job) in store.jobs().rev().enumerate() {
                    let job = job?;
                    if age < RECENT || job.state() != State::Succeeded {
                        needed.insert(job.spec.snapshot.clone());
                        needed.extend(
                            job.spec.launchers.iter().filter_map(|launcher| launcher.blob.clone()),
                        );
                    }
                }
                anyhow::Ok(vault.retain(&needed)?)
            };
            if let Err(error) = { collect }() {
                tracing::warn!("dropping old snapshots failed: {error:#}");
            }
        });
        Ok(())
    }

    fn supply_secrets(&mut self, id: JobId, offered: &Secrets) {
        if let Some(job) = self
            .scheduler
            .job(id)
            .filter(|job| job.ending.is_none() && !job.spec.secrets.is_empty())
        {
            let missing = self.secrets.supply(job, offered);
            self.scheduler.handle(Input::SecretsMissing(id, missing));
        }
    }

    /// Connects the machines that these jobs are on, or may be placed on.
    fn connect_for(&mut self, ids: &[JobId]) {
        for job in ids.iter().filter_map(|&id| self.scheduler.job(id)) {
            let members = job.members.iter().filter(|member| member.stage != Stage::Released);
            let candidates = self.scheduler.candidates(&job.spec).filter(|_| job.ending.is_none());
            for name in members.map(|m| &m.placement.machine).chain(candidates.map(|m| &m.name)) {
                self.roster.machine(name);
            }
        }
    }
}

/// A record that cannot be read counts as a failure, so that nothing runs on its strength.
fn stored_state(store: &Store, id: JobId) -> Option<State> {
    store.job(id).map_or(Some(State::Failed), |job| job.map(|job| job.state()))
}
