//! Tracks the configured clouds, and calls their adapters. A cloud is never removed from the store,
//! because one of our machines may turn up there at any time.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Result;
use schedhost_core::{Budget, CloudRequest, CloudSpec, Fault, Input, Scheduler};
use schedhost_fleet::Variables;
use schedhost_store::{
    Store,
    settings::{self, CloudSettings},
};

use super::{cloud_adapters::CloudAdapters, error::EngineError};
use crate::{
    debug_log,
    reports::ReportSender,
    tasks::{Panic, TaskGroup, catch_async_panic},
};

pub(super) struct Clouds {
    store: Store,
    record: CloudSettings,
    adapters: CloudAdapters,
    tasks: TaskGroup,
    reports: ReportSender,
}

impl Clouds {
    pub fn load(
        store: Store,
        adapters: CloudAdapters,
        tasks: TaskGroup,
        reports: ReportSender,
    ) -> Result<Self> {
        let record = store.setting(settings::CLOUDS)?.unwrap_or_default();
        Ok(Self { store, record, adapters, tasks, reports })
    }

    /// Gives the scheduler the stored clouds, the budget and every rental.
    pub fn restore(&self, scheduler: &mut Scheduler) -> Result<()> {
        self.configure_scheduler(scheduler)?;
        for rental in self.store.rentals()? {
            scheduler.restore_rental(rental);
        }
        Ok(())
    }

    pub fn configure(
        &mut self,
        project: &Path,
        clouds: BTreeMap<String, CloudSpec>,
        budget: Option<Budget>,
        scheduler: &mut Scheduler,
    ) -> Result<(), EngineError> {
        let mut record = self.record.clone();
        record.budget.take_if(|(setter, _)| setter == project);
        record.budget = budget.map(|budget| (project.to_owned(), budget)).or(record.budget);
        for (name, spec) in clouds {
            let endpoint = |spec: &CloudSpec| spec.plugin.settings.get("endpoint").cloned();
            let old = record.clouds.insert(name.clone(), spec.clone());
            if old.as_ref().is_some_and(|old| endpoint(old) != endpoint(&spec))
                && let Some(rental) =
                    scheduler.rentals().find(|rental| rental.cloud_offer.cloud == name)
            {
                return Err(EngineError::CloudMoved { cloud: name, machine: rental.machine() });
            }
        }
        if record != self.record {
            self.store.put_setting(settings::CLOUDS, &record)?;
            self.record = record;
        }
        Ok(self.configure_scheduler(scheduler)?)
    }

    /// Offers commands' environments to the adapters, because one may hold a key that was missing.
    pub fn offer_environments(
        &mut self,
        environments: Vec<Arc<Variables>>,
        scheduler: &mut Scheduler,
    ) {
        for environment in environments {
            let is_new = self.adapters.offer_environment(environment);
            if is_new {
                self.open_all(scheduler);
            }
        }
    }

    pub fn environments(&self) -> Vec<Arc<Variables>> {
        self.adapters.environments()
    }

    pub fn specs(&self) -> &BTreeMap<String, CloudSpec> {
        &self.record.clouds
    }

    /// Starts a call. It is cancelled when the engine quits, and the next engine treats it as
    /// unanswered.
    pub fn call(&self, request: CloudRequest) {
        let _span = debug_log::cloud_call_span(&request).entered();
        let CloudRequest { cloud: name, subject, call } = request;
        debug_log::cloud_request(&call);
        let spec = self.record.clouds.get(&name).cloned();
        let adapters = self.adapters.clone();
        let reports = self.reports.clone();
        let work = async move {
            let answer = catch_async_panic(async {
                let cloud = adapters.open(&name, spec).await;
                cloud.map_err(|error| Fault::Denied(error.to_string()))?.call(call).await
            });
            let answer =
                answer.await.unwrap_or_else(|panic| Err(Fault::Unknown(panic.to_string())));
            reports.input(Input::CloudAnswered { cloud: name, subject, answer });
        };
        self.tasks.spawn(work, Panic::log);
    }

    fn configure_scheduler(&self, scheduler: &mut Scheduler) -> Result<()> {
        if !self.record.clouds.is_empty() {
            scheduler.label_rentals(format!("{}-", self.adapters.project()?));
        }
        scheduler
            .set_budget(self.record.budget.as_ref().map(|(_, budget)| *budget).unwrap_or_default());
        self.open_all(scheduler);
        Ok(())
    }

    fn open_all(&self, scheduler: &mut Scheduler) {
        self.record.clouds.iter().for_each(|(name, spec)| scheduler.open_cloud(name, spec.rules));
    }
}
