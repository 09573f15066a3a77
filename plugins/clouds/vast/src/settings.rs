//! The adapter's settings and their defaults.

use schedhost_sdk::cloud::{Endpoint, Pace};
use serde::Deserialize;

use crate::api::Api;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vast {
    pub endpoint: Endpoint,
    pub pace: Pace,
    pub user: String,
    /// The image for a job that names none.
    pub image: String,
    /// The disk size in GB for a job that gives none.
    pub disk: u64,
    /// How far over the lowest bid a spot offer is priced, as a fraction of it.
    pub bid_margin: f64,
    /// Whether machines that vast.ai has not verified will do.
    pub unverified: bool,
    /// The two-letter codes of the countries to rent in. An empty list allows any country.
    pub countries: Vec<String>,
    /// The GPU maker for a job that names no `gpu`.
    pub gpu_arch: GpuArch,
    /// The lowest compute capability for a job that names no `gpu`.
    pub min_compute_capability: f64,
    /// The lowest CUDA version for a job that gives no `cuda`.
    pub min_cuda: f64,
    /// The highest traffic price, in dollars a gigabyte, for each direction.
    pub max_traffic_price: f64,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum GpuArch {
    Nvidia,
    Amd,
}

impl Default for Vast {
    fn default() -> Self {
        Self {
            endpoint: Endpoint::new("https://console.vast.ai"),
            pace: Pace::default(),
            user: "root".into(),
            image: "vastai/base-image:@vastai-automatic-tag".into(),
            disk: 32,
            bid_margin: 0.1,
            unverified: false,
            countries: Vec::new(),
            // The PyTorch that pip installs by default needs these three.
            gpu_arch: GpuArch::Nvidia,
            min_compute_capability: 7.5,
            min_cuda: 13.0,
            max_traffic_price: 0.05,
        }
    }
}

impl Vast {
    pub fn api(&self) -> Api<'_> {
        Api(&self.endpoint)
    }
}
