//! Opens each cloud's adapter when it is first needed, and gives it the environments that may hold
//! its credential.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use schedhost_core::{CloudCall, CloudReply, CloudRules, CloudSpec, Fault, Offer, Query};
use schedhost_fleet::Variables;

use super::{error::EngineError, secrets::current_environment};
use crate::{Adapter, LabelPrefix, Plugins, RenterIdentity, StateFolder, tasks::spawn_thread};

/// How many recent commands' environments are kept, because they may hold cloud credentials.
const MAX_ENVIRONMENTS: usize = 4;
/// How long the offers that a user was quoted may be used in place of a new search.
const QUOTE_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct CloudAdapters {
    state: StateFolder,
    installation: Arc<str>,
    plugins: Plugins,
    /// This is held while an adapter is opened, so that the rentals' SSH key is created only once.
    opening: Arc<Mutex<()>>,
    opened: Arc<Mutex<Opened>>,
}

#[derive(Default)]
struct Opened {
    /// Each open cloud, with the spec from which it was opened.
    clouds: BTreeMap<String, (CloudSpec, Cloud)>,
    environments: Vec<Arc<Variables>>,
}

impl CloudAdapters {
    pub fn new(state: StateFolder, installation: Arc<str>, plugins: Plugins) -> Self {
        Self { state, installation, plugins, opening: Arc::default(), opened: Arc::default() }
    }

    /// Returns the cloud, after opening its adapter if that is not open with this spec. `spec` is
    /// `None` for a cloud that is not configured.
    pub async fn open(&self, name: &str, spec: Option<CloudSpec>) -> Result<Cloud, EngineError> {
        let spec = spec.ok_or_else(|| EngineError::UnknownCloud(name.to_owned()))?;
        if let Some(cloud) = self.find(name, &spec) {
            return Ok(cloud);
        }
        let adapters = self.clone();
        let name = name.to_owned();
        let open = async { spawn_thread("cloud", move || adapters.open_now(name, spec))?.await? };
        open.await.map_err(EngineError::Plugin)
    }

    /// Offers a command's environment to the adapters. Returns whether it differs from the last one.
    pub fn offer_environment(&self, environment: Arc<Variables>) -> bool {
        let Opened { clouds, environments } = &mut *self.lock_opened();
        if environments.last() == Some(&environment) {
            return false;
        }
        for (_, cloud) in clouds.values() {
            cloud.adapter.offer_environment(environment.clone());
        }
        environments.retain(|other| *other != environment);
        environments.push(environment);
        environments.drain(..environments.len().saturating_sub(MAX_ENVIRONMENTS));
        true
    }

    pub fn environments(&self) -> Vec<Arc<Variables>> {
        self.lock_opened().environments.clone()
    }

    /// Returns the start of the labels of this state folder's rentals. It depends on the folder's
    /// path, so that a copy of a state folder does not mistake the original's rentals for strays.
    pub fn project(&self) -> Result<String> {
        let path = self.state.path().canonicalize()?;
        Ok(LabelPrefix::current()?.project(&format!("{}{}", self.installation, path.display())))
    }

    /// Opens an adapter, which may mean compiling it.
    fn open_now(&self, name: String, spec: CloudSpec) -> Result<Cloud> {
        let _guard = self.opening.lock();
        if let Some(cloud) = self.find(&name, &spec) {
            return Ok(cloud);
        }
        let project = self.project()?;
        let public_key = schedhost_ssh::ensure_key(&self.state.rental_key())?;
        let renter = RenterIdentity { project, scratch: self.state.rentals(), public_key };
        let adapter = Adapter::open(&self.plugins, &spec, renter, Arc::new(current_environment()))?;
        let mut opened = self.lock_opened();
        for environment in &opened.environments {
            adapter.offer_environment(environment.clone());
        }
        let cloud = Cloud { adapter, rules: spec.rules, quoted: Arc::default() };
        opened.clouds.insert(name, (spec, cloud.clone()));
        Ok(cloud)
    }

    fn find(&self, name: &str, spec: &CloudSpec) -> Option<Cloud> {
        let opened = self.lock_opened();
        let (opened_with, cloud) = opened.clouds.get(name)?;
        (opened_with == spec).then(|| cloud.clone())
    }

    fn lock_opened(&self) -> MutexGuard<'_, Opened> {
        self.opened.lock()
    }
}

/// An adapter, and the offers from it that a user has just been quoted.
#[derive(Clone)]
pub struct Cloud {
    pub adapter: Adapter,
    pub rules: CloudRules,
    quoted: Arc<Mutex<Vec<Search>>>,
}

type Search = (Query, Instant, Vec<Offer>);

impl Cloud {
    /// Caches the result of a search so that it is not repeated, because the provider may limit the
    /// rate of searches.
    pub fn cache_offers(&self, query: Query, offers: Vec<Offer>) {
        let mut quoted = self.quoted.lock();
        quoted.retain(|(other, at, _)| *other != query && at.elapsed() < QUOTE_LIFETIME);
        quoted.push((query, Instant::now(), offers));
    }

    pub(super) async fn call(&self, call: CloudCall) -> Result<CloudReply, Fault> {
        match &call {
            CloudCall::Offers(query) if let Some(offers) = self.take_quoted(query) => {
                Ok(CloudReply::Offers(offers))
            }
            _ => self.adapter.call(call).await,
        }
    }

    fn take_quoted(&self, query: &Query) -> Option<Vec<Offer>> {
        let mut quoted = self.quoted.lock();
        let index = quoted.iter().position(|(other, ..)| other == query)?;
        let (_, at, offers) = quoted.swap_remove(index);
        (at.elapsed() < QUOTE_LIFETIME).then_some(offers)
    }
}
