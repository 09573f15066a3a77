//! Converts one row of a search into on-demand and spot offers.

use schedhost_sdk::{Enforcer, Offer};
use serde::Deserialize;

use crate::gpu_names::spell_out;

/// The suffix that tells a spot offer's id from the id of the same machine on demand.
pub const SPOT_SUFFIX: &str = "-spot";
pub const LOWEST_BID: f64 = 0.001;
/// The number of bid increments in a dollar.
pub const BID_STEPS: f64 = 10_000.0;
const HOURS_A_MONTH: f64 = 720.0;
/// The price in dollars a gigabyte for an offer that states none.
const ASSUMED_TRAFFIC_PRICE: f64 = 0.02;

/// An offer, in vast.ai's terms. Any number may come as a float.
#[derive(Deserialize)]
pub struct Ask {
    pub id: u64,
    pub machine_id: Option<u64>,
    pub verification: Option<String>,
    pub rentable: Option<bool>,
    pub rented: Option<bool>,
    pub external: Option<bool>,
    geolocation: Option<String>,
    gpu_name: Option<String>,
    pub gpu_arch: Option<String>,
    pub compute_cap: Option<f64>,
    num_gpus: Option<f64>,
    gpu_ram: Option<f64>,
    pub cuda_max_good: Option<f64>,
    cpu_cores: Option<f64>,
    cpu_cores_effective: Option<f64>,
    pub cpu_ram: Option<f64>,
    pub disk_space: Option<f64>,
    duration: Option<f64>,
    dph_base: Option<f64>,
    dph_total: Option<f64>,
    min_bid: Option<f64>,
    storage_cost: Option<f64>,
    inet_down: Option<f64>,
    inet_down_cost: Option<f64>,
    inet_up_cost: Option<f64>,
    reliability2: Option<f64>,
    /// Whether `cpu_ram` is known to be this offer's share, and not the whole machine's.
    #[serde(skip)]
    pub states_own_memory: bool,
}

impl Ask {
    /// Returns the on-demand or spot offer for this row, or `None` if its price is not known.
    pub fn offer(&self, disk_gb: u64, spot: bool, bid_margin: f64) -> Option<Offer> {
        let disk_price = match self.storage_cost {
            Some(monthly) => monthly * disk_gb as f64 / HOURS_A_MONTH,
            None => self.dph_total? - self.dph_base?,
        };
        let (id, machine_price) = if spot {
            let bid = self.min_bid.filter(|bid| *bid > 0.0)? * (1.0 + bid_margin.max(0.0));
            let bid = (bid * BID_STEPS - 1e-6).ceil() / BID_STEPS;
            (format!("{}{SPOT_SUFFIX}", self.id), bid.max(LOWEST_BID))
        } else {
            (self.id.to_string(), self.dph_base.or(self.dph_total.map(|all| all - disk_price))?)
        };
        (machine_price > 0.0 && disk_price >= 0.0).then(|| Offer {
            zone: self.zone().into(),
            cpus: (self.cpu_cores_effective.unwrap_or(1.0) * 1000.0) as u32,
            memory_mib: self.memory() as u64,
            gpus: self.num_gpus.unwrap_or_default() as u32,
            gpu_model: spell_out(self.gpu_name.as_deref().unwrap_or_default()),
            vram_mib: self.gpu_ram.unwrap_or_default() as u64,
            disk_gb,
            cuda: self.cuda_max_good,
            spot,
            takes_bids: spot,
            stopped_price: disk_price,
            inbound_price: self.inbound_price(),
            outbound_price: self.outbound_price(),
            lasts: self.duration.map(|seconds| (seconds * 1000.0) as u64),
            reliability: self.reliability2,
            bandwidth: self.inet_down,
            unit: Some(self.id.to_string()),
            enforcer: Enforcer::Watchdog,
            ..Offer::new(id, machine_price + disk_price)
        })
    }

    pub fn inbound_price(&self) -> f64 {
        self.inet_down_cost.unwrap_or(ASSUMED_TRAFFIC_PRICE)
    }

    pub fn outbound_price(&self) -> f64 {
        self.inet_up_cost.unwrap_or(ASSUMED_TRAFFIC_PRICE)
    }

    /// Returns the fraction of its machine that this offer rents.
    pub fn fraction(&self) -> f64 {
        let cores = self.cpu_cores_effective.zip(self.cpu_cores);
        let cores = cores.filter(|(ours, all)| *ours > 0.0 && *all > 0.0);
        cores.map_or(1.0, |(ours, all)| (ours / all).min(1.0))
    }

    /// Returns the memory that the renter can count on. `cpu_ram` may be the whole machine's.
    pub fn memory(&self) -> f64 {
        let fraction = if self.states_own_memory { 1.0 } else { self.fraction() };
        self.cpu_ram.unwrap_or_default() * fraction
    }

    /// Returns the location, such as "Washington, US". The part before the country may be blank.
    pub fn zone(&self) -> &str {
        self.geolocation.as_deref().unwrap_or_default().trim_matches([',', ' '])
    }
}
