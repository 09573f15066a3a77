//! The calls to cloud adapters, and their replies. `wit/cloud.wit` explains each field.

mod fault;
mod rules;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    fault::Fault,
    rules::{CloudRules, boot_grace},
};
use crate::{MarketId, Offer, PluginRef, Query, RentalId, Timestamp, access::Credential};

/// The prefix of every label that schedhost puts on a rented machine.
pub const LABEL_PREFIX: &str = "schedhost-";

/// One table of `[clouds]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CloudSpec {
    /// The cloud's adapter, whose settings include `endpoint`.
    pub plugin: PluginRef,
    pub allow: Vec<String>,
    pub credential: Option<Credential>,
    /// The user's project.
    pub folder: PathBuf,
    pub rules: CloudRules,
}

/// A call to make, once the records that came with it are durable.
#[derive(Clone, Debug, PartialEq)]
pub struct CloudRequest {
    pub cloud: String,
    /// The runtime passes this back with the answer.
    pub subject: Subject,
    pub call: CloudCall,
}

/// What a call is about. Each subject has at most one call under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Account,
    Market(MarketId),
    Rental(RentalId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum CloudCall {
    Offers(Query),
    Create(Box<Purchase>),
    Poll { handle: String },
    List,
    Start { handle: String, expiry: Option<Timestamp> },
    Destroy { handle: String },
}

#[derive(Clone, Debug, PartialEq)]
pub enum CloudReply {
    Offers(Vec<Offer>),
    /// The reply to `Create` and `Poll`.
    Instance(Box<Instance>),
    Listing(Listing),
    /// The reply to `Start` and `Destroy`.
    Done,
}

impl CloudReply {
    pub(crate) fn into_offers(self) -> Result<Vec<Offer>, Fault> {
        match self {
            Self::Offers(offers) => Ok(offers),
            _ => Err(Fault::wrong_reply()),
        }
    }

    pub(crate) fn into_listing(self) -> Result<Listing, Fault> {
        match self {
            Self::Listing(listing) => Ok(listing),
            _ => Err(Fault::wrong_reply()),
        }
    }
}

/// An order for a machine, without the key and the watchdog, which the runtime adds.
#[derive(Clone, Debug, PartialEq)]
pub struct Purchase {
    pub offer: Offer,
    pub label: String,
    pub price: f64,
    pub image: Option<String>,
    /// When the machine must be gone. The watchdog is told the lease's expiry at the first login.
    pub expiry: Option<Timestamp>,
    pub unattended: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub id: String,
    pub handle: String,
    pub label: String,
    pub status: InstanceStatus,
    pub routes: Vec<Route>,
    pub address: Option<String>,
    pub host_keys: Vec<String>,
    pub price: Option<f64>,
    pub spot: Option<bool>,
    pub stopped_at: Option<Timestamp>,
    pub labels: BTreeMap<String, String>,
}

impl Instance {
    /// Returns the provider's last report on the download of the image, if that is under way.
    pub(crate) fn loading(&self) -> Option<&str> {
        self.labels.get("loading").map(String::as_str)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InstanceStatus {
    #[default]
    Starting,
    Running,
    Stopped,
    Unreachable,
    Failed(Fault),
    Gone,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub user: String,
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub instances: Vec<Instance>,
    pub gaps: Vec<String>,
}

/// What the host learns each time that it renews a rented machine's lease.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Contact {
    /// When the renewal was sent. The scheduler may hear of it much later, if the host sleeps.
    pub at: Timestamp,
    /// The bytes received and sent since the last contact, by the machine's own counters.
    pub received: u64,
    pub sent: u64,
    /// When the watchdog last stopped the machine, if that has not been reported before.
    pub stopped_at: Option<Timestamp>,
    pub latency: Duration,
    /// The best transfer rate to or from the machine since the last contact, in megabits a second.
    pub bandwidth: Option<f64>,
}
