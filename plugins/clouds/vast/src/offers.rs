//! Searching the market.

use schedhost_sdk::{
    Enforcer, Offer,
    cloud::{Fault, Query, is_model},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Vast, api};

/// What tells a spot offer's id from that of the same machine on demand.
pub const SPOT_SUFFIX: &str = "-spot";
pub const LOWEST_BID: f64 = 0.001;
/// Bids are whole numbers of this many to the dollar.
pub const BID_STEPS: f64 = 10_000.0;
/// A reply holds no more, so the server has to do the filtering and the sorting.
const MOST_OFFERS: u32 = 64;
const SMALLEST_DISK: u64 = 8;
const HOURS_A_MONTH: f64 = 720.0;
/// For a gigabyte, where an offer does not say.
const ASSUMED_TRAFFIC_PRICE: f64 = 0.02;
const NEAR_NAMES: usize = 3;

#[derive(Deserialize)]
struct Found {
    offers: Vec<Ask>,
}

#[derive(Deserialize)]
struct Names {
    gpu_names: Vec<String>,
}

/// An offer, in vast.ai's terms. Any number may come as a float.
#[derive(Deserialize)]
struct Ask {
    id: u64,
    verification: Option<String>,
    rentable: Option<bool>,
    rented: Option<bool>,
    external: Option<bool>,
    geolocation: Option<String>,
    gpu_name: Option<String>,
    num_gpus: Option<f64>,
    gpu_ram: Option<f64>,
    cuda_max_good: Option<f64>,
    cpu_cores: Option<f64>,
    cpu_cores_effective: Option<f64>,
    cpu_ram: Option<f64>,
    disk_space: Option<f64>,
    duration: Option<f64>,
    dph_base: Option<f64>,
    dph_total: Option<f64>,
    min_bid: Option<f64>,
    storage_cost: Option<f64>,
    inet_down: Option<f64>,
    inet_down_cost: Option<f64>,
    inet_up_cost: Option<f64>,
    reliability2: Option<f64>,
}

impl Vast {
    pub fn search(&self, query: &Query) -> Result<Vec<Offer>, Fault> {
        let disk = query.disk_gb.unwrap_or(self.disk).max(SMALLEST_DISK);
        let mut filters = self.filters(query, disk);
        if let Some(wanted) = &query.gpu_model {
            filters["gpu_name"] = json!({ "in": self.gpu_names(wanted)? });
        }
        let mut offers = Vec::new();
        for spot in [false].into_iter().chain(query.spot.then_some(true)) {
            filters["type"] = json!(if spot { "bid" } else { "on-demand" });
            let request = self.request("POST", "v0/bundles/").json(&filters);
            let Found { offers: asks } = api::send(request)?.read()?;
            let suitable = asks.iter().filter(|ask| self.accepts(ask, disk));
            offers.extend(suitable.filter_map(|ask| ask.offer(disk, spot, self.bid_margin)));
        }
        Ok(offers)
    }

    /// The cheapest come first, so a price cap would only hide what the user is missing.
    fn filters(&self, query: &Query, disk: u64) -> Value {
        let mut filters = json!({
            "external": { "eq": false },
            "rentable": { "eq": true },
            "rented": { "eq": false },
            "order": [["dph_total", "asc"]],
            "limit": MOST_OFFERS,
            "allocated_storage": disk,
        });
        let floors = [
            ("num_gpus", f64::from(query.gpus)),
            ("gpu_ram", query.vram_mib as f64),
            ("cpu_cores_effective", f64::from(query.cpus) / 1000.0),
            ("cpu_ram", query.memory_mib as f64),
            ("disk_space", disk as f64),
            ("cuda_max_good", query.cuda.unwrap_or_default()),
            ("reliability", query.min_reliability),
            ("inet_down", query.min_bandwidth),
        ];
        for (field, floor) in floors.into_iter().filter(|(_, floor)| *floor > 0.0) {
            let floor = if floor.fract() == 0.0 { json!(floor as u64) } else { json!(floor) };
            filters[field] = json!({ "gte": floor });
        }
        if !self.unverified {
            filters["verified"] = json!({ "eq": true });
        }
        if !self.countries.is_empty() {
            let codes: Vec<_> = self.countries.iter().map(|code| code.to_uppercase()).collect();
            filters["geolocation"] = json!({ "in": codes });
        }
        filters
    }

    /// vast.ai's names for a model. For one that it does not know, the nearest: the host refuses
    /// their offers, and suggests them.
    fn gpu_names(&self, wanted: &str) -> Result<Vec<String>, Fault> {
        let Names { gpu_names } = api::send(self.request("GET", "v0/gpu_names/unique/"))?.read()?;
        let (named, mut others): (Vec<_>, Vec<_>) =
            gpu_names.into_iter().partition(|name| is_model(name, wanted));
        if !named.is_empty() {
            return Ok(named);
        }
        let bare = |name: &str| name.replace([' ', '_', '-'], "").to_lowercase();
        others.sort_by_cached_key(|name| strsim::osa_distance(&bare(name), &bare(wanted)));
        others.truncate(NEAR_NAMES);
        Ok(others)
    }

    /// Repeats those filters that the host cannot.
    fn accepts(&self, ask: &Ask, disk: u64) -> bool {
        let is_verified = ask.verification.as_deref() == Some("verified");
        let country = ask.zone().rsplit([',', ' ']).next().unwrap_or_default();
        let is_wanted = |code: &String| code.eq_ignore_ascii_case(country);
        (self.unverified || is_verified)
            && (self.countries.is_empty() || self.countries.iter().any(is_wanted))
            && ask.rentable != Some(false)
            && ask.rented != Some(true)
            && ask.external != Some(true)
            && ask.disk_space.is_none_or(|space| space >= disk as f64)
    }
}

impl Ask {
    /// None if its price is not known.
    fn offer(&self, disk_gb: u64, spot: bool, bid_margin: f64) -> Option<Offer> {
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
            gpu_model: self.gpu_name.clone().unwrap_or_default(),
            vram_mib: self.gpu_ram.unwrap_or_default() as u64,
            disk_gb,
            cuda: self.cuda_max_good,
            spot,
            takes_bids: spot,
            stopped_price: disk_price,
            inbound_price: self.inet_down_cost.unwrap_or(ASSUMED_TRAFFIC_PRICE),
            outbound_price: self.inet_up_cost.unwrap_or(ASSUMED_TRAFFIC_PRICE),
            lasts: self.duration.map(|seconds| (seconds * 1000.0) as u64),
            reliability: self.reliability2,
            bandwidth: self.inet_down,
            unit: Some(self.id.to_string()),
            enforcer: Enforcer::Watchdog,
            ..Offer::new(id, machine_price + disk_price)
        })
    }

    /// `cpu_ram` may be the whole machine's, so only our share of it is promised.
    fn memory(&self) -> f64 {
        let cores = self.cpu_cores_effective.zip(self.cpu_cores);
        self.cpu_ram.unwrap_or_default() * cores.map_or(1.0, |(ours, all)| (ours / all).min(1.0))
    }

    /// Such as "Washington, US"; the place may be left blank.
    fn zone(&self) -> &str {
        self.geolocation.as_deref().unwrap_or_default().trim_matches([',', ' '])
    }
}
