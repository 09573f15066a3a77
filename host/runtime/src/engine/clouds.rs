//! Tracks the configured clouds, and calls their adapters. A cloud is never removed from the store,
//! because one of our machines may turn up there at any time.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use schedhost_core::{
    Budget, CloudCall, CloudReply, CloudRequest, CloudRules, CloudSpec, Fault, Input, Offer, Query,
    Scheduler,
};
use schedhost_fleet::Variables;
use schedhost_store::settings::{self, CloudSettings};

use super::Services;
use crate::{Adapter, LabelPrefix, RenterIdentity};

/// How many recent commands' environments are kept, because they may hold cloud credentials.
const MAX_ENVIRONMENTS: usize = 4;
/// How long the offers that a user was quoted may be used in place of a new search.
const QUOTE_LIFETIME: Duration = Duration::from_secs(120);

pub(super) struct Clouds {
    services: Arc<Services>,
    record: CloudSettings,
    /// The clouds whose adapters have been opened. Each is opened when it is first needed.
    open: BTreeMap<String, Cloud>,
    pub environments: Vec<Arc<Variables>>,
}

/// An adapter, and the offers from it that a user has just been quoted.
#[derive(Clone)]
pub(crate) struct Cloud {
    pub adapter: Adapter,
    pub rules: CloudRules,
    quoted: Arc<Mutex<Vec<Search>>>,
}

type Search = (Query, Instant, Vec<Offer>);

impl Cloud {
    /// Caches the result of a search so that it is not repeated, because the provider may limit the
    /// rate of searches.
    pub fn cache_offers(&self, query: Query, offers: Vec<Offer>) {
        let mut quoted = self.quoted.lock().unwrap_or_else(PoisonError::into_inner);
        quoted.retain(|(other, at, _)| *other != query && at.elapsed() < QUOTE_LIFETIME);
        quoted.push((query, Instant::now(), offers));
    }

    async fn call(&self, call: CloudCall) -> Result<CloudReply, Fault> {
        match &call {
            CloudCall::Offers(query) if let Some(offers) = self.take_quoted(query) => {
                Ok(CloudReply::Offers(offers))
            }
            _ => self.adapter.call(call).await,
        }
    }

    fn take_quoted(&self, query: &Query) -> Option<Vec<Offer>> {
        let mut quoted = self.quoted.lock().unwrap_or_else(PoisonError::into_inner);
        let index = quoted.iter().position(|(other, ..)| other == query)?;
        let (_, at, offers) = quoted.swap_remove(index);
        (at.elapsed() < QUOTE_LIFETIME).then_some(offers)
    }
}

impl Clouds {
    /// Restores the clouds, the budget and every rental from the store.
    pub fn load(services: Arc<Services>, scheduler: &mut Scheduler) -> Result<Self> {
        let record = services.store.setting(settings::CLOUDS)?.unwrap_or_default();
        let clouds = Self { services, record, open: BTreeMap::new(), environments: Vec::new() };
        clouds.configure_scheduler(scheduler)?;
        for rental in clouds.services.store.rentals()? {
            scheduler.restore_rental(rental);
        }
        Ok(clouds)
    }

    pub fn configure(
        &mut self,
        project: &Path,
        clouds: BTreeMap<String, CloudSpec>,
        budget: Option<Budget>,
        scheduler: &mut Scheduler,
    ) -> Result<()> {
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
                bail!(
                    "the endpoint of cloud {name} changed while {} is rented there; \
                     run `schedhost down` first, or give the new cloud another name",
                    rental.machine()
                );
            }
            if old != Some(spec) {
                self.open.remove(&name);
            }
        }
        if record != self.record {
            self.services.store.put_setting(settings::CLOUDS, &record)?;
            self.record = record;
        }
        self.configure_scheduler(scheduler)
    }

    /// Offers commands' environments to the adapters, because one may hold a key that was missing.
    pub fn offer_environments(
        &mut self,
        environments: Vec<Arc<Variables>>,
        scheduler: &mut Scheduler,
    ) {
        for environment in environments {
            if self.environments.last() != Some(&environment) {
                for cloud in self.open.values() {
                    cloud.adapter.offer_environment(environment.clone());
                }
                self.environments.retain(|other| *other != environment);
                self.environments.push(environment);
                self.open_all(scheduler);
            }
        }
        self.environments.drain(..self.environments.len().saturating_sub(MAX_ENVIRONMENTS));
    }

    pub fn specs(&self) -> &BTreeMap<String, CloudSpec> {
        &self.record.clouds
    }

    pub fn get_or_open(&mut self, name: &str) -> Result<Cloud> {
        if let Some(cloud) = self.open.get(name) {
            return Ok(cloud.clone());
        }
        let Some(spec) = self.record.clouds.get(name) else { bail!("there is no cloud {name}") };
        let Services { state, plugins, .. } = &*self.services;
        let public_key = schedhost_ssh::ensure_key(&state.rental_key())?;
        let renter =
            RenterIdentity { project: self.project()?, scratch: state.rentals(), public_key };
        let adapter = Adapter::open(plugins, spec, renter, Arc::new(super::current_environment()))?;
        self.environments.iter().for_each(|offered| adapter.offer_environment(offered.clone()));
        let cloud = Cloud { adapter, rules: spec.rules, quoted: Arc::default() };
        Ok(self.open.entry(name.to_owned()).or_insert(cloud).clone())
    }

    pub fn call(&mut self, CloudRequest { cloud: name, subject, call }: CloudRequest) {
        let services = self.services.clone();
        let cloud = self.get_or_open(&name);
        // The call is cancelled when the engine quits, and the next engine treats it as unanswered.
        tokio::spawn(self.services.quitting.clone().run_until_cancelled_owned(async move {
            let answer = match cloud {
                Ok(cloud) => cloud.call(call).await,
                Err(error) => Err(Fault::Denied(format!("{error:#}"))),
            };
            services.input(Input::CloudAnswered { cloud: name, subject, answer });
        }));
    }

    fn configure_scheduler(&self, scheduler: &mut Scheduler) -> Result<()> {
        if !self.record.clouds.is_empty() {
            scheduler.label_rentals(format!("{}-", self.project()?));
        }
        scheduler
            .set_budget(self.record.budget.as_ref().map(|(_, budget)| *budget).unwrap_or_default());
        self.open_all(scheduler);
        Ok(())
    }

    fn open_all(&self, scheduler: &mut Scheduler) {
        self.record.clouds.iter().for_each(|(name, spec)| scheduler.open_cloud(name, spec.rules));
    }

    /// Returns the start of the labels of this state folder's rentals. It depends on the folder's
    /// path, so that a copy of a state folder does not mistake the original's rentals for strays.
    fn project(&self) -> Result<String> {
        let Services { state, installation, .. } = &*self.services;
        let path = state.path().canonicalize()?;
        Ok(LabelPrefix::current()?.project(&format!("{installation}{}", path.display())))
    }
}
