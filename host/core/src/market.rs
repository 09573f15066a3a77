//! Machines for rent, and what jobs ask of them. `wit/market.wit` explains each field of an offer.

use std::{collections::BTreeMap, fmt, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Capacity, CloudRules, Device, Needs, Traffic, gpu_name, units};

/// Identifies one pair of [`Needs`] and [`RentalRequirements`], for as long as a scheduler runs.
pub type MarketId = u32;

/// What a role asks of a rented machine, beyond its [`Needs`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RentalRequirements {
    /// The clouds on which the role may rent. It rents nothing if this is empty.
    pub clouds: Vec<String>,
    pub spot: bool,
    /// The highest price for one machine, in dollars an hour.
    pub max_price: Option<f64>,
    pub disk_gb: Option<u64>,
    pub image: Option<String>,
    pub cuda: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Query {
    pub needs: Needs,
    /// Recordings of `doctor --rent` have this field under the name that WIT gives it.
    #[serde(rename = "wish")]
    pub requirements: RentalRequirements,
    pub min_reliability: f64,
    pub min_bandwidth: f64,
    /// What one machine is expected to receive, apart from its image, and to send.
    pub inbound_gb: u64,
    pub outbound_gb: u64,
    /// The most machines that one job may need at once.
    pub machines: u32,
}

impl Query {
    pub fn new(needs: &Needs, requirements: &RentalRequirements, rules: &CloudRules) -> Self {
        let CloudRules { min_reliability, min_bandwidth, .. } = *rules;
        Self {
            needs: needs.clone(),
            requirements: requirements.clone(),
            min_reliability,
            min_bandwidth,
            ..Self::default()
        }
    }

    /// Adds the expected traffic. The figures are rounded, so that a search made for a quote can be
    /// reused for the job itself.
    pub fn with_traffic(self, traffic: Traffic) -> Self {
        let gigabytes = |bytes: u64| (bytes as f64 / 1e9).round() as u64;
        Self {
            inbound_gb: gigabytes(traffic.inbound),
            outbound_gb: gigabytes(traffic.outbound),
            ..self
        }
    }

    /// Returns the first reason to reject an offer. A figure that the offer does not state is never
    /// such a reason.
    pub fn objection(&self, offer: &Offer) -> Option<Objection> {
        let Self { needs, requirements, .. } = self;
        let is_below = |value: Option<f64>, floor| value.is_some_and(|value| value < floor);
        let is_model = |wanted: &String| gpu_name::is_gpu(&offer.gpu_model, offer.vram_mib, wanted);
        let checks = [
            (!offer.is_valid(), Objection::Invalid),
            (needs.gpus > 0 && !needs.gpu_model.as_ref().is_none_or(is_model), Objection::Model),
            (offer.gpus < needs.gpus, Objection::Gpus),
            (needs.gpus > 0 && offer.vram_mib < needs.vram_mib, Objection::Vram),
            (offer.cpus < needs.cpus, Objection::Cpus),
            (offer.memory_mib < needs.memory_mib, Objection::Memory),
            (offer.disk_gb < requirements.disk_gb.unwrap_or(0), Objection::Disk),
            (is_below(offer.cuda, requirements.cuda.unwrap_or(0.0)), Objection::Cuda),
            (offer.spot && !requirements.spot, Objection::Spot),
            (is_below(offer.reliability, self.min_reliability), Objection::Reliability),
            (is_below(offer.bandwidth, self.min_bandwidth), Objection::Bandwidth),
            (is_below(requirements.max_price, offer.price), Objection::Price),
        ];
        checks.into_iter().find_map(|(fails, objection)| fails.then_some(objection))
    }

    /// Explains why none of `offers` can be rented.
    pub fn explain(&self, offers: &[Offer]) -> String {
        let by_objection = offers.iter().into_group_map_by(|offer| self.objection(offer));
        let describe = |(objection, offers): (Option<Objection>, Vec<&Offer>)| {
            let detail = match (objection, &self.needs.gpu_model) {
                (Some(Objection::Model), Some(wanted)) => {
                    format!(" (the nearest are {})", nearest_models(wanted, &offers))
                }
                (Some(Objection::Price), _) => {
                    let prices = offers.iter().map(|offer| offer.price);
                    format!(" (from {} an hour)", dollars(prices.fold(f64::INFINITY, f64::min)))
                }
                _ => String::new(),
            };
            let why = objection.map_or("are taken or have just failed".into(), |o| o.to_string());
            format!("{} {why}{detail}", offers.len())
        };
        let parts = by_objection.into_iter().sorted_by_key(|(objection, _)| *objection);
        match offers.len() {
            0 => format!("it has no offer for {}", self.needs),
            count => format!("of {count} offers, {}", parts.map(describe).join(", ")),
        }
    }
}

fn nearest_models(wanted: &str, offers: &[&Offer]) -> String {
    let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    // Where only the size is wrong, the name alone would look like a match.
    let name = |offer: &&Offer| {
        if gpu_name::is_model(&offer.gpu_model, wanted) {
            format!("{} {}GB", offer.gpu_model, offer.vram_mib.div_ceil(1024))
        } else {
            offer.gpu_model.clone()
        }
    };
    let models = offers.iter().filter(|offer| !offer.gpu_model.is_empty()).map(name).unique();
    models.k_smallest_by_key(3, |m| strsim::levenshtein(&letters(m), &letters(wanted))).join(", ")
}

/// A reason to reject an offer. Each message finishes the sentence "3 offers ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, thiserror::Error)]
pub enum Objection {
    #[error("are invalid")]
    Invalid,
    #[error("have another GPU model")]
    Model,
    #[error("have too few GPUs")]
    Gpus,
    #[error("have too little GPU memory")]
    Vram,
    #[error("have too few CPUs")]
    Cpus,
    #[error("have too little memory")]
    Memory,
    #[error("have too little disk")]
    Disk,
    #[error("have too old a CUDA driver")]
    Cuda,
    #[error("are spot machines, which need spot = true")]
    Spot,
    #[error("are below the cloud's min_reliability")]
    Reliability,
    #[error("are below the cloud's min_bandwidth")]
    Bandwidth,
    #[error("cost more than max_price")]
    Price,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Enforcer {
    Provider,
    Watchdog,
    #[default]
    Nobody,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub id: String,
    pub zone: String,
    /// The number of CPUs, in thousandths.
    pub cpus: u32,
    pub memory_mib: u64,
    pub gpus: u32,
    pub gpu_model: String,
    pub vram_mib: u64,
    pub disk_gb: u64,
    pub cuda: Option<f64>,
    pub spot: bool,
    pub price: f64,
    pub takes_bids: bool,
    pub stopped_price: f64,
    pub inbound_price: f64,
    pub outbound_price: f64,
    pub minimum: Duration,
    pub lasts: Option<Duration>,
    pub reliability: Option<f64>,
    pub bandwidth: Option<f64>,
    pub unit: Option<String>,
    pub enforcer: Enforcer,
    pub labels: BTreeMap<String, String>,
}

impl Offer {
    const MAX_GPUS: u32 = 1024;

    /// Returns whether the offer's figures are within range, so that they can be summed and stored.
    pub fn is_valid(&self) -> bool {
        let prices = [self.price, self.stopped_price, self.inbound_price, self.outbound_price];
        let figures = [self.cuda, self.reliability, self.bandwidth].into_iter().flatten();
        self.gpus <= Self::MAX_GPUS && figures.chain(prices).all(|n| (0.0..1e9).contains(&n))
    }

    pub fn capacity(&self) -> Capacity {
        let device =
            |index| Device { index, model: self.gpu_model.clone(), memory_mib: self.vram_mib };
        Capacity {
            cpus: self.cpus,
            memory_mib: self.memory_mib,
            devices: (0..self.gpus).map(device).collect(),
            gpu_fault: None,
        }
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpus {
            0 => write!(f, "{} CPU", units(self.cpus))?,
            gpus => write!(f, "{gpus} x {}", self.gpu_model)?,
        }
        if !self.zone.is_empty() {
            write!(f, " in {}", self.zone)?;
        }
        f.write_str(if self.spot { ", spot" } else { "" })
    }
}

/// An offer, and the cloud that makes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CloudOffer {
    pub cloud: String,
    pub offer: Offer,
}

/// Formats an amount to the cent, or to a tenth of a cent if it is under a dollar.
pub fn dollars(amount: f64) -> String {
    let is_small = amount != 0.0 && amount.abs() < 1.0;
    let text = format!("${:.*}", if is_small { 3 } else { 2 }, amount + 0.0);
    text.strip_suffix('0').filter(|_| is_small).map_or(text.clone(), str::to_owned)
}
