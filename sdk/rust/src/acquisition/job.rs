//! Queries on one job, cloud offer or rental.

use std::{ops::Range, str::FromStr};

use serde::de::DeserializeOwned;

use super::{Job, Lot, MarketId, Rental, RentalId, Stage, hours};
use crate::{Device, JobId, Machine, Needs, Role, Timestamp};

const GIGABYTE: f64 = 1e9;
/// The image size for an offer that states none. The host assumes the same size.
const IMAGE_GB: f64 = 8.0;

fn parse_label<T: FromStr>(labels: &[(String, String)], name: &str) -> Option<T> {
    labels.iter().find(|(key, _)| key == name)?.1.parse().ok()
}

impl Job {
    /// Returns each role, with its market and the numbers of its slots.
    pub fn parts(&self) -> impl Iterator<Item = (&Role, MarketId, Range<u32>)> {
        let mut end = 0;
        self.roles.iter().zip(&self.markets).map(move |(role, &market)| {
            end += role.slots;
            (role, market, end - role.slots..end)
        })
    }

    /// Returns the role of `slot`, with its market and the numbers of its slots.
    pub fn part(&self, slot: u32) -> Option<(&Role, MarketId, Range<u32>)> {
        self.parts().find(|(.., slots)| slots.contains(&slot))
    }

    /// Returns the markets of these slots, without duplicates.
    pub fn markets_of(&self, slots: &[u32]) -> Vec<MarketId> {
        let used = self.parts().filter(|(.., own)| slots.iter().any(|slot| own.contains(slot)));
        let mut markets: Vec<_> = used.map(|(_, market, _)| market).collect();
        markets.sort_unstable();
        markets.dedup();
        markets
    }

    /// Returns whether the job needs `slot` in order to start.
    pub fn requires(&self, slot: u32) -> bool {
        self.part(slot).is_some_and(|(role, _, slots)| slot - slots.start < role.min_slots)
    }

    /// Returns the number of slots in all the job's roles.
    pub fn size(&self) -> u32 {
        self.roles.iter().map(|role| role.slots).sum()
    }

    /// Returns whether the job's members must reach each other, so its rentals must be in one
    /// cloud.
    pub fn needs_peers(&self) -> bool {
        self.has_label("peers")
    }

    /// Returns whether the job saves checkpoints or rounds, from which it resumes after losing a
    /// machine.
    pub fn saves_work(&self) -> bool {
        self.has_label("saves")
    }

    /// Returns whether the role of `slot` allows spot machines.
    pub fn allows_spot(&self, slot: u32) -> bool {
        self.part(slot).is_some_and(|(role, ..)| role.allows_spot())
    }

    /// Parses the job's `params` as a `T`. An error names the key.
    pub fn read_params<T: DeserializeOwned>(&self) -> Result<T, String> {
        crate::glue::parse_settings(&self.params).map_err(|error| format!("params.{error}"))
    }

    /// Returns the bytes that one of the job's machines is expected to receive, apart from the
    /// image.
    pub fn inbound_bytes(&self) -> u64 {
        parse_label(&self.labels, "inbound-bytes").unwrap_or(self.upload_bytes)
    }

    /// Returns the bytes that one of the job's machines is expected to send.
    pub fn outbound_bytes(&self) -> u64 {
        parse_label(&self.labels, "outbound-bytes").unwrap_or(0)
    }

    fn has_label(&self, label: &str) -> bool {
        crate::types::is_label_true(&self.labels, label)
    }

    /// Returns the job's remaining running time by its estimate, assuming that no more work is
    /// lost.
    pub fn work_left(&self, now: Timestamp) -> Option<u64> {
        let running = self.progress.running_since.map_or(0, |since| now.saturating_sub(since));
        Some(self.progress.estimate?.saturating_sub(self.progress.kept + running))
    }
}

impl Lot {
    /// Returns the idle machine that renting this offer would provide.
    pub fn machine(&self) -> Machine {
        let offer = &self.offer;
        let device = |index| Device {
            index,
            model: offer.gpu_model.clone(),
            memory_mib: offer.vram_mib,
            free: 1000,
        };
        Machine {
            name: offer.id.clone(),
            reserved: true,
            cpus: offer.cpus,
            free_cpus: offer.cpus,
            memory_mib: offer.memory_mib,
            free_memory_mib: offer.memory_mib,
            devices: (0..offer.gpus).map(device).collect(),
            labels: Vec::new(),
        }
    }

    /// Returns whether renting one of the two offers makes the other unavailable.
    pub fn excludes(&self, other: &Self) -> bool {
        self.offer.unit.is_some()
            && self.offer.unit == other.offer.unit
            && self.cloud == other.cloud
    }

    /// Returns how long the machine takes to receive `bytes`, or 0 if its bandwidth is unknown.
    pub fn upload_time(&self, bytes: u64) -> u64 {
        let megabits = self.offer.bandwidth.filter(|&rate| rate > 0.0);
        megabits.map_or(0, |rate| (bytes as f64 * 8.0 / (rate * 1e3)) as u64)
    }

    /// Returns the dollars for receiving `upload_bytes` and then running for `work`. This leaves
    /// out all other traffic, so rank offers by [`whole_cost`](Self::whole_cost).
    pub fn cost(&self, upload_bytes: u64, work: u64) -> f64 {
        self.time_cost(upload_bytes, work)
            + upload_bytes as f64 / GIGABYTE * self.offer.inbound_price
    }

    /// Returns the dollars for renting this offer and running `job` on it for `work`: the paid
    /// time, the download of the image, and all of the job's traffic.
    pub fn whole_cost(&self, job: &Job, work: u64) -> f64 {
        let stated =
            parse_label(&self.offer.labels, "image-gb").filter(|gb| (0.0..1e6).contains(gb));
        let image_cost = stated.unwrap_or(IMAGE_GB) * self.offer.inbound_price;
        self.time_cost(job.upload_bytes, work) + image_cost + self.traffic_cost(job)
    }

    /// Returns the dollars for the traffic of one of the job's machines, apart from the image.
    pub fn traffic_cost(&self, job: &Job) -> f64 {
        let inbound = job.inbound_bytes() as f64 * self.offer.inbound_price;
        let outbound = job.outbound_bytes() as f64 * self.offer.outbound_price;
        (inbound + outbound) / GIGABYTE
    }

    fn time_cost(&self, upload_bytes: u64, work: u64) -> f64 {
        let held = self.upload_time(upload_bytes).saturating_add(work).max(self.offer.minimum);
        hours(held) * self.offer.price
    }
}

impl Rental {
    pub(super) fn ordered(
        id: RentalId,
        lot: Lot,
        price: f64,
        markets: Vec<MarketId>,
        now: Timestamp,
    ) -> Self {
        Self {
            id,
            room: lot.machine(),
            lot,
            price,
            stage: Stage::Pending,
            ordered: now,
            ready_at: None,
            expiry: None,
            tenants: Vec::new(),
            idle_since: None,
            markets,
            labels: Vec::new(),
        }
    }

    /// Returns the dollars for running `job` on this rental for `work`. The image is not counted,
    /// since the rental has it already.
    pub fn whole_cost(&self, job: &Job, work: u64) -> f64 {
        let held = self.lot.upload_time(job.upload_bytes).saturating_add(work);
        hours(held) * self.price + self.lot.traffic_cost(job)
    }

    /// Returns whether the rental has no assigned slot, and is not being released.
    pub fn is_idle(&self) -> bool {
        self.tenants.is_empty() && self.stage != Stage::Leaving
    }

    /// Returns whether a slot of this job is assigned to the rental.
    pub fn houses(&self, job: JobId) -> bool {
        self.tenants.iter().any(|tenant| tenant.job == job)
    }

    /// Returns whether a slot in `market` with these needs may be assigned to the rental.
    pub fn takes(&self, market: MarketId, needs: &Needs) -> bool {
        self.stage != Stage::Leaving
            && self.markets.contains(&market)
            && self.room.fit(needs).is_some()
    }
}

impl Machine {
    /// Claims resources for one more member if it fits, and returns whether it did.
    pub fn admit(&mut self, needs: &Needs) -> bool {
        let Some(devices) = self.fit(needs) else { return false };
        self.claim(needs, &devices);
        true
    }
}
