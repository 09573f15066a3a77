//! A search for offers, and the reasons for which it rejects one.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{CloudRules, Needs, Offer, RentalRequirements, Traffic, dollars, gpu_name};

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
