//! The calls to cloud adapters, and their replies. `wit/cloud.wit` explains each field.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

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

/// How the host deals with one cloud.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CloudRules {
    /// The longest interval between two polls of a machine that is starting or being destroyed.
    pub poll: Duration,
    /// How long a machine may take to accept the host's first login.
    pub boot: Duration,
    /// How long after an unanswered order its machine is still expected.
    pub settle: Duration,
    /// How long a machine may be unreachable while its provider says that it runs.
    pub lost_after: Duration,
    /// How long a machine with no work and no host goes on running.
    pub unattended: Duration,
    /// The longest that a machine is kept.
    pub expiry: Duration,
    /// Whether a job's `max_run` or `estimate` may exceed `expiry`, because the user set none.
    pub jobs_may_outlast_expiry: bool,
    /// How long the budget pays for the disk of a machine that has stopped with results on it.
    pub keep_disk: Duration,
    pub min_reliability: f64,
    /// The lowest acceptable bandwidth, in megabits a second.
    pub min_bandwidth: f64,
    /// Whether the cloud's machines can reach each other.
    pub peers: bool,
}

impl Default for CloudRules {
    fn default() -> Self {
        Self {
            poll: Duration::from_secs(10),
            boot: Duration::from_secs(15 * 60),
            settle: Duration::from_secs(90),
            lost_after: Duration::from_secs(5 * 60),
            unattended: Duration::from_secs(15 * 60),
            expiry: Duration::from_secs(24 * 3600),
            jobs_may_outlast_expiry: false,
            keep_disk: Duration::from_hours(3 * 24),
            min_reliability: 0.9,
            min_bandwidth: 50.0,
            peers: true,
        }
    }
}

impl CloudRules {
    /// Returns how long a watchdog waits for the host after a boot before it acts on an old expiry.
    pub fn boot_grace(&self) -> Duration {
        boot_grace(self.unattended)
    }
}

/// Returns [`CloudRules::boot_grace`] for a cloud with this `unattended` setting.
pub fn boot_grace(unattended: Duration) -> Duration {
    unattended.clamp(Duration::from_secs(20), Duration::from_mins(5))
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unknown(String),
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
