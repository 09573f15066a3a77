//! The limits that the adapter's settings put on a search, beyond what the job asks for.

use schedhost_sdk::cloud::Query;
use serde_json::{Value, json};

use crate::{
    gpu_names::is_amd,
    offers::Ask,
    settings::{GpuArch, Vast},
};

/// The limits of one search. The defaults exclude machines that a current PyTorch cannot use, and
/// very high traffic prices.
pub struct Limits {
    gpu_arch: Option<&'static str>,
    /// The lowest compute capability as vast.ai writes it, where 750 stands for 7.5.
    min_compute_cap: f64,
    min_cuda: f64,
    max_traffic_price: f64,
}

impl Limits {
    /// `gpu_names` has vast.ai's names for the job's `gpu`, if the job names one.
    pub fn new(settings: &Vast, query: &Query, gpu_names: Option<&[String]>) -> Self {
        let is_nvidia = match gpu_names {
            Some(names) => !names.iter().all(|name| is_amd(name)),
            None => settings.gpu_arch == GpuArch::Nvidia,
        };
        let takes_any_gpu = query.gpus > 0 && gpu_names.is_none();
        let limits_card = is_nvidia && takes_any_gpu;
        let limits_driver = is_nvidia && query.gpus > 0 && query.cuda.is_none();
        let min_compute_cap = (settings.min_compute_capability * 100.0).round();
        Self {
            gpu_arch: takes_any_gpu.then_some(if is_nvidia { "nvidia" } else { "amd" }),
            min_compute_cap: if limits_card { min_compute_cap } else { 0.0 },
            min_cuda: if limits_driver { settings.min_cuda } else { 0.0 },
            max_traffic_price: settings.max_traffic_price,
        }
    }

    pub fn add_to(&self, filters: &mut Value) {
        if let Some(arch) = &self.gpu_arch {
            filters["gpu_arch"] = json!({ "eq": arch });
        }
        set_minimum(filters, "compute_cap", self.min_compute_cap);
        set_minimum(filters, "cuda_max_good", self.min_cuda);
        for field in ["inet_down_cost", "inet_up_cost"] {
            filters[field] = json!({ "lte": self.max_traffic_price });
        }
    }

    /// Returns the first setting that rules out this offer, with its value.
    pub fn excluding_setting(&self, ask: &Ask) -> Option<String> {
        let is_below = |value: Option<f64>, minimum| value.is_some_and(|value| value < minimum);
        if let (Some(wanted), Some(arch)) = (self.gpu_arch, &ask.gpu_arch)
            && wanted != arch
        {
            Some(format!("gpu_arch = \"{wanted}\""))
        } else if is_below(ask.compute_cap, self.min_compute_cap) {
            Some(format!("min_compute_capability = {:.1}", self.min_compute_cap / 100.0))
        } else if is_below(ask.cuda_max_good, self.min_cuda) {
            Some(format!("min_cuda = {:.1}", self.min_cuda))
        } else if ask.inbound_price().max(ask.outbound_price()) > self.max_traffic_price {
            Some(format!("max_traffic_price = {}", self.max_traffic_price))
        } else {
            None
        }
    }
}

/// Adds a lower bound, unless it is 0. A whole number is sent as an integer, as the API declares.
pub fn set_minimum(filters: &mut Value, field: &str, minimum: f64) {
    if minimum > 0.0 {
        let is_whole = minimum.fract() == 0.0;
        filters[field]["gte"] = if is_whole { json!(minimum as u64) } else { json!(minimum) };
    }
}
