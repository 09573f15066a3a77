//! The clouds on record, and calling them. One stays on record for good, since a machine of ours
//! may always turn up there.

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

/// How many commands' environments are kept for the sake of their credentials.
const ENVIRONMENTS: usize = 4;
/// How long the offers that a user was quoted may stand in for a search.
const QUOTE_LIFE: Duration = Duration::from_secs(120);

pub(super) struct Clouds {
    services: Arc<Services>,
    record: CloudSettings,
    /// Opened when first needed.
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
    /// Spares the provider, whose searches may be rationed, the same one again.
    pub fn keep(&self, query: Query, offers: Vec<Offer>) {
        let mut quoted = self.quoted.lock().unwrap_or_else(PoisonError::into_inner);
        quoted.retain(|(other, at, _)| *other != query && at.elapsed() < QUOTE_LIFE);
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
        (at.elapsed() < QUOTE_LIFE).then_some(offers)
    }
}

impl Clouds {
    /// Takes back the clouds, the budget and every rental.
    pub fn load(services: Arc<Services>, scheduler: &mut Scheduler) -> Result<Self> {
        let record = services.store.setting(settings::CLOUDS)?.unwrap_or_default();
        let clouds = Self { services, record, open: BTreeMap::new(), environments: Vec::new() };
        clouds.tell(scheduler)?;
        clouds.services.store.rentals()?.into_iter().for_each(|r| scheduler.restore_rental(r));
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
        self.tell(scheduler)
    }

    /// A command has come, and perhaps with the key that was missing.
    pub fn offer(&mut self, environments: Vec<Arc<Variables>>, scheduler: &mut Scheduler) {
        for environment in environments {
            if self.environments.last() != Some(&environment) {
                self.open.values().for_each(|c| c.adapter.offer_environment(environment.clone()));
                self.environments.retain(|other| *other != environment);
                self.environments.push(environment);
                self.open_all(scheduler);
            }
        }
        self.environments.drain(..self.environments.len().saturating_sub(ENVIRONMENTS));
    }

    pub fn specs(&self) -> &BTreeMap<String, CloudSpec> {
        &self.record.clouds
    }

    pub fn get(&mut self, name: &str) -> Result<Cloud> {
        if let Some(cloud) = self.open.get(name) {
            return Ok(cloud.clone());
        }
        let Some(spec) = self.record.clouds.get(name) else { bail!("there is no cloud {name}") };
        let Services { state, plugins, .. } = &*self.services;
        let public_key = schedhost_ssh::ensure_key(&state.rental_key())?;
        let tenant =
            RenterIdentity { project: self.project()?, scratch: state.rentals(), public_key };
        let adapter = Adapter::open(plugins, spec, tenant, Arc::new(super::environment_here()))?;
        self.environments.iter().for_each(|offered| adapter.offer_environment(offered.clone()));
        let cloud = Cloud { adapter, rules: spec.rules, quoted: Arc::default() };
        Ok(self.open.entry(name.to_owned()).or_insert(cloud).clone())
    }

    pub fn call(&mut self, CloudRequest { cloud: name, subject, call }: CloudRequest) {
        let (services, cloud) = (self.services.clone(), self.get(&name));
        // Dropped with the engine: the next one takes the call for unanswered.
        tokio::spawn(self.services.quitting.clone().run_until_cancelled_owned(async move {
            let answer = match cloud {
                Ok(cloud) => cloud.call(call).await,
                Err(error) => Err(Fault::Denied(format!("{error:#}"))),
            };
            services.input(Input::CloudAnswered { cloud: name, subject, answer });
        }));
    }

    fn tell(&self, scheduler: &mut Scheduler) -> Result<()> {
        if !self.record.clouds.is_empty() {
            scheduler.label_rentals(format!("{}-", self.project()?));
        }
        scheduler.set_budget(self.record.budget.as_ref().map(|(_, b)| *b).unwrap_or_default());
        self.open_all(scheduler);
        Ok(())
    }

    fn open_all(&self, scheduler: &mut Scheduler) {
        self.record.clouds.iter().for_each(|(name, spec)| scheduler.open_cloud(name, spec.rules));
    }

    /// The path counts, so that a copy of a state folder takes none of the original's for strays.
    fn project(&self) -> Result<String> {
        let Services { state, installation, .. } = &*self.services;
        let path = state.path().canonicalize()?;
        Ok(LabelPrefix::current()?.project(&format!("{installation}{}", path.display())))
    }
}
