//! Requests that price and queue jobs. The daemon validates the jobs' keys for both.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use schedhost_core::{JobId, Needs, RentalRequirements, Revision};
use schedhost_fleet::Variables;
use schedhost_spec::draft::JobRequest;
use serde::{Deserialize, Serialize};

use crate::{Request, request::route, views::RentalView};

/// The job tables that are submitted together, and the uploads that they use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    /// The project's folder on the client's machine.
    pub project: PathBuf,
    pub jobs: Vec<JobRequest>,
    /// The names of the project's own machines, in the config's order.
    #[serde(default)]
    pub machines: Vec<String>,
    #[serde(default)]
    pub uploads: Uploads,
}

/// The ids under which a client has uploaded a batch's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Uploads {
    /// The project's snapshot. Only jobs for an external scheduler that shares no files need none.
    pub snapshot: Option<String>,
    /// The git commit that the project was at.
    pub revision: Option<Revision>,
    /// The blob that lists each data set's files, by the data set's absolute path.
    pub data_listings: BTreeMap<PathBuf, String>,
    /// The blob of each plugin file, by the name that jobs use. Other names are built-ins.
    pub plugins: BTreeMap<String, String>,
}

/// Estimates what a batch would rent, without queueing it. It fails if a job could rent nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct QuoteJobs(pub Batch);
route!("/jobs/quote": QuoteJobs => Quote);

#[derive(Debug, Serialize, Deserialize)]
pub struct Quote {
    pub rentals: Vec<RentalView>,
    /// Sentences about the cost, the budget and what happens while the host is away.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// Whether the jobs need consent. They do not if a budget's `total` limits what is spent.
    pub needs_consent: bool,
    /// The limit that agreeing to this quote sets.
    pub price_limit: PriceLimit,
    /// Whether no GPU is on offer, and the quote is for running on free CPUs instead.
    pub without_optional_gpus: bool,
}

/// How much a user has agreed to pay for each rented machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PriceLimit {
    /// Only machines that cost nothing may be rented.
    Free,
    /// Each role that matches a cap, and has no `max_price` of its own, gets that cap.
    Caps(Vec<PriceCap>),
    /// Only the jobs' own `max_price` applies.
    Any,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PriceCap {
    pub needs: Needs,
    pub requirements: RentalRequirements,
    pub dollars_per_hour: f64,
}

impl PriceCap {
    /// When a quoted offer is gone, its replacement may cost this many times as much, unless the
    /// job has a `max_price`.
    pub const FACTOR: f64 = 1.5;
}

/// Queues a batch. The jobs are on disk when the response comes.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubmitJobs {
    pub batch: Batch,
    /// The jobs' secrets are taken from this, and their processes on the daemon's machine inherit it.
    /// The default is the daemon's own environment.
    pub environment: Option<Arc<Variables>>,
    /// Jobs that may rent are refused without this, unless a budget has a `total`.
    pub consent: Option<PriceLimit>,
    /// This repeats [`Quote::without_optional_gpus`].
    #[serde(default)]
    pub without_optional_gpus: bool,
}

impl Request for SubmitJobs {
    type Response = Submitted;

    const PATH: &'static str = "/api/v1/jobs/submit";
    const IS_REPEATABLE: bool = false;
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Submitted {
    pub jobs: Vec<JobId>,
    pub warnings: Vec<String>,
}
