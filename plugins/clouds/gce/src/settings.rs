//! The adapter's settings and their defaults.

use schedhost_sdk::{
    Offer,
    cloud::{Endpoint, Fault, Pace, Route, http},
};
use serde::Deserialize;

use crate::{
    api::Api,
    catalog::{Catalog, Shape},
    name::Name,
};

/// The machine series that cannot boot from a persistent disk.
const NEED_HYPERDISK: [&str; 5] = ["a3-ultragpu", "a4-", "g4-", "c4", "n4"];

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gce {
    pub endpoint: Endpoint,
    pub pace: Pace,
    /// The Google project. The default is the one that the host finds with the credential.
    project: Option<Name>,
    /// The zones to rent in. Among equal offers, those of earlier zones are tried first.
    pub zones: Vec<Name>,
    pub user: Name,
    pub ssh_port: u16,
    pub prices: Catalog,
    /// The disk image for a job that names none.
    pub image: Option<String>,
    /// The disk size in GB for a job that gives none.
    pub disk: u64,
    pub disk_type: Option<Name>,
    /// The disk's price in dollars for one GB for a month.
    pub disk_price: Option<f64>,
    pub network: Option<String>,
    pub subnetwork: Option<String>,
    /// Network tags, for firewall rules.
    pub tags: Vec<Name>,
    /// Whether a VM gets an external address. Without one, the host must be inside the network.
    pub external_ip: bool,
    /// How many polls of a running VM may wait for it to publish its host keys.
    pub host_key_polls: u32,
    /// The least run limit, in seconds. Google's is 30, counted from when the request arrives.
    pub shortest_run: u64,
}

impl Default for Gce {
    fn default() -> Self {
        Self {
            endpoint: Endpoint::new("https://compute.googleapis.com"),
            pace: Pace::default(),
            project: None,
            zones: ["a", "b", "c", "f"].map(|zone| Name(format!("us-central1-{zone}"))).into(),
            user: Name("schedhost".into()),
            ssh_port: 22,
            prices: Catalog::default(),
            image: None,
            disk: 50,
            disk_type: None,
            disk_price: None,
            network: None,
            subnetwork: None,
            tags: Vec::new(),
            external_ip: true,
            host_key_polls: 20,
            shortest_run: 120,
        }
    }
}

impl Gce {
    pub fn api(&self) -> Api<'_> {
        Api(&self.endpoint)
    }

    pub fn ssh_route(&self, host: String) -> Route {
        Route { user: self.user.0.clone(), host, port: self.ssh_port }
    }

    /// Returns the shape that one of our offers was made from.
    pub fn shape(&self, offer: &Offer) -> Result<&Shape, Fault> {
        let shape = offer.id.split('/').nth(1).and_then(|name| self.prices.0.get(name));
        shape.ok_or_else(|| Fault::Unavailable(format!("`{}` is no longer in `prices`", offer.id)))
    }

    pub fn disk_type(&self, shape: &Shape) -> &str {
        let needs_hyperdisk =
            NEED_HYPERDISK.iter().any(|series| shape.machine_type.starts_with(series));
        let usual = if needs_hyperdisk { "hyperdisk-balanced" } else { "pd-balanced" };
        self.disk_type.as_ref().map_or(usual, |name| &name.0)
    }

    pub fn project(&self) -> Result<String, Fault> {
        let project = match &self.project {
            Some(project) => Some(project.0.clone()),
            None => http::account("project")?,
        };
        let remedy = "no Google project is named; set `project` in the cloud's settings or the variable \
             GOOGLE_CLOUD_PROJECT, or run `gcloud config set project`";
        let project = project.ok_or_else(|| Fault::Denied(remedy.into()))?;
        Ok(Name::try_from(project).map_err(Fault::Denied)?.0)
    }
}
