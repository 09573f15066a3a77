//! Offers the catalog's shapes in the zones that have them. Only an order shows what is in stock.

use std::collections::BTreeSet;

use schedhost_sdk::{
    Enforcer, Level, Offer,
    cloud::{Fault, Query},
    log,
};
use serde::Deserialize;

use crate::{
    api,
    catalog::{Shape, regional_factor},
    name::{Name, region},
    scheduling::MAX_RUN,
    settings::Gce,
};

const MIN_DISK_GB: u64 = 10;
const HOURS_A_MONTH: f64 = 730.0;
const EXTERNAL_IP_PRICE: f64 = 0.005;
const OUTBOUND_PRICE: f64 = 0.12;
const MINUTE: u64 = 60_000;
/// The CUDA version that the driver in the default image supports.
const DEFAULT_CUDA: f64 = 13.0;

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    items: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

pub struct Search<'a> {
    pub settings: &'a Gce,
    pub query: &'a Query,
}

impl Search<'_> {
    /// Returns the offers of all zones. They are few, so the host filters by model, size and price.
    pub fn run(&self) -> Result<Vec<Offer>, Fault> {
        if self.settings.zones.is_empty() {
            return Err(Fault::Invalid("`zones` is empty; name at least one".into()));
        }
        let project = self.settings.project()?;
        let mut offers = Vec::new();
        let mut faults = Vec::new();
        for Name(zone) in &self.settings.zones {
            match self.search_zone(&project, zone) {
                Ok(found) => offers.extend(found),
                Err(busy @ Fault::Busy(_)) => return Err(busy),
                Err(fault) => faults.push((zone, fault)),
            }
        }
        if faults.len() == self.settings.zones.len() {
            return Err(faults.swap_remove(0).1);
        }
        for (zone, fault) in faults {
            log(Level::Warn, &format!("{zone} is left out: {}", fault.message()));
        }
        Ok(offers)
    }

    fn search_zone(&self, project: &str, zone: &str) -> Result<Vec<Offer>, Fault> {
        let shapes =
            self.settings.prices.0.iter().filter(|(_, shape)| shape.gpus >= self.query.gpus);
        let path = format!("projects/{project}/zones/{zone}");
        let wanted = shapes.clone().map(|(_, shape)| &*shape.machine_type);
        let machine_types = self.existing(&format!("{path}/machineTypes"), wanted.collect())?;
        let wanted = shapes.clone().filter_map(|(_, shape)| shape.accelerator.as_deref());
        let accelerators = self.existing(&format!("{path}/acceleratorTypes"), wanted.collect())?;

        let present = shapes.filter(|(_, shape)| {
            machine_types.contains(&shape.machine_type)
                && shape.accelerator.as_ref().is_none_or(|name| accelerators.contains(name))
        });
        let disk = self.query.disk_gb.unwrap_or(self.settings.disk).max(MIN_DISK_GB);
        let offers = present.flat_map(|(name, shape)| {
            let kinds = [false].into_iter().chain(self.query.spot.then_some(true));
            kinds.filter_map(move |spot| self.offer(zone, name, shape, disk, spot))
        });
        Ok(offers.collect())
    }

    /// Returns those of `names` that exist in the collection at `path`.
    fn existing(&self, path: &str, names: BTreeSet<&str>) -> Result<BTreeSet<String>, Fault> {
        if names.is_empty() {
            return Ok(BTreeSet::new());
        }
        let filter = format!("name eq \"{}\"", Vec::from_iter(names).join("|"));
        let pages: Vec<Page> =
            api::pages(self.settings.api().request("GET", path).query("filter", filter))?;
        Ok(pages.into_iter().flat_map(|page| page.items).map(|item| item.name).collect())
    }

    fn offer(&self, zone: &str, name: &str, shape: &Shape, disk: u64, spot: bool) -> Option<Offer> {
        let listed = if self.settings.disk_type(shape) == "pd-ssd" { 0.17 } else { 0.10 };
        let monthly =
            self.settings.disk_price.unwrap_or(listed * regional_factor(region(zone))).max(0.0);
        let disk_price = monthly * disk as f64 / HOURS_A_MONTH;
        let address_price = if self.settings.external_ip { EXTERNAL_IP_PRICE } else { 0.0 };
        let price = shape.price(region(zone), spot)? + disk_price + address_price;
        let id = format!("{zone}/{name}/{}", if spot { "spot" } else { "on-demand" });
        Some(Offer {
            zone: zone.into(),
            cpus: shape.cpus.saturating_mul(1000),
            memory_mib: (shape.memory * 1024.0) as u64,
            gpus: shape.gpus,
            gpu_model: shape.gpu.clone(),
            vram_mib: (shape.vram * 1024.0) as u64,
            disk_gb: disk,
            cuda: (shape.gpus > 0 && self.settings.image.is_none()).then_some(DEFAULT_CUDA),
            spot,
            stopped_price: disk_price,
            outbound_price: OUTBOUND_PRICE,
            minimum: MINUTE,
            lasts: Some(MAX_RUN),
            enforcer: Enforcer::Provider,
            ..Offer::new(id, price)
        })
    }
}
