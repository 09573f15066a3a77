//! Machines for rent, and what jobs ask of them. `wit/market.wit` explains each field of an offer.

mod query;
mod requirements;

use std::{collections::BTreeMap, fmt, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    query::{Objection, Query},
    requirements::RentalRequirements,
};
use crate::{
    Capacity, Device, Traffic, hardware::model_names::is_other_maker, needs::counted_units,
    traffic::GIGABYTE,
};

/// The size of a compressed CUDA image, for an offer that does not state the size of its own.
const IMAGE_GB: f64 = 8.0;

/// Identifies one pair of [`Needs`](crate::Needs) and [`RentalRequirements`], for as long as a
/// scheduler runs.
pub type MarketId = u32;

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

    pub fn has_nvidia_gpus(&self) -> bool {
        self.gpus > 0 && !is_other_maker(&self.gpu_model)
    }

    /// Returns the cost in dollars of this traffic on a new machine, with the image's download.
    pub fn traffic_cost(&self, traffic: Traffic) -> f64 {
        self.image_cost() + self.transfer_cost(traffic)
    }

    /// Returns the cost in dollars of this traffic alone.
    pub fn transfer_cost(&self, Traffic { inbound, outbound }: Traffic) -> f64 {
        let cost = inbound as f64 * self.inbound_price + outbound as f64 * self.outbound_price;
        cost / GIGABYTE as f64
    }

    /// Returns the cost in dollars of downloading the image, which happens before the host can
    /// count any traffic.
    pub fn image_cost(&self) -> f64 {
        let stated = self.labels.get("image-gb").and_then(|size| size.parse::<f64>().ok());
        let size = stated.filter(|size| (0.0..1e6).contains(size));
        size.unwrap_or(IMAGE_GB) * self.inbound_price
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpus {
            0 => f.write_str(&counted_units(self.cpus, "CPU"))?,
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
