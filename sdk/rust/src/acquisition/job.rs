//! Questions about one job, lot or rental.

use std::{ops::Range, str::FromStr};

use serde::de::DeserializeOwned;

use super::{Job, Lot, MarketId, Rental, RentalId, Stage, hours};
use crate::{Device, JobId, Machine, Needs, Role, Timestamp};

const GIGABYTE: f64 = 1e9;
/// The host assumes the same of an offer that does not state the size of its image.
const IMAGE_GB: f64 = 8.0;

fn number<T: FromStr>(labels: &[(String, String)], name: &str) -> Option<T> {
    labels.iter().find(|(key, _)| key == name)?.1.parse().ok()
}

impl Job {
    /// Each role, with its market and the numbers of its slots.
    pub fn parts(&self) -> impl Iterator<Item = (&Role, MarketId, Range<u32>)> {
        let mut end = 0;
        self.roles.iter().zip(&self.markets).map(move |(role, &market)| {
            end += role.slots;
            (role, market, end - role.slots..end)
        })
    }

    /// The role of `slot`, with its market and the numbers of its slots.
    pub fn part(&self, slot: u32) -> Option<(&Role, MarketId, Range<u32>)> {
        self.parts().find(|(.., slots)| slots.contains(&slot))
    }

    /// Whether it cannot start without `slot`.
    pub fn requires(&self, slot: u32) -> bool {
        self.part(slot).is_some_and(|(role, _, slots)| slot - slots.start < role.min_slots)
    }

    /// How many slots it has, in all its roles.
    pub fn size(&self) -> u32 {
        self.roles.iter().map(|role| role.slots).sum()
    }

    /// Whether its members must reach each other, so that its rentals must be in one cloud.
    pub fn needs_peers(&self) -> bool {
        self.is("peers")
    }

    /// Whether it saves checkpoints or rounds, from which it goes on after losing a machine.
    pub fn saves_work(&self) -> bool {
        self.is("saves")
    }

    /// Whether the role of `slot` allows spot machines.
    pub fn allows_spot(&self, slot: u32) -> bool {
        self.part(slot).is_some_and(|(role, ..)| role.allows_spot())
    }

    /// Reads a type from its `params`. An error names the key.
    pub fn read_params<T: DeserializeOwned>(&self) -> Result<T, String> {
        crate::glue::parse_settings(&self.params).map_err(|error| format!("params.{error}"))
    }

    /// The bytes that one of its machines is expected to receive in all, apart from the image.
    pub fn inbound_bytes(&self) -> u64 {
        number(&self.labels, "inbound-bytes").unwrap_or(self.upload_bytes)
    }

    /// The bytes that one of its machines is expected to send in all.
    pub fn outbound_bytes(&self) -> u64 {
        number(&self.labels, "outbound-bytes").unwrap_or(0)
    }

    fn is(&self, label: &str) -> bool {
        crate::types::holds(&self.labels, label)
    }

    /// How long it has yet to run, by its estimate, if nothing more is lost.
    pub fn work_left(&self, now: Timestamp) -> Option<u64> {
        let running = self.progress.running_since.map_or(0, |since| now.saturating_sub(since));
        Some(self.progress.estimate?.saturating_sub(self.progress.kept + running))
    }
}

impl Lot {
    /// The machine that renting it would give.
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

    /// Whether renting one of the two uses the other up.
    pub fn excludes(&self, other: &Self) -> bool {
        self.offer.unit.is_some()
            && self.offer.unit == other.offer.unit
            && self.cloud == other.cloud
    }

    /// How long it takes to receive this much, if its bandwidth is known.
    pub fn upload_time(&self, bytes: u64) -> u64 {
        let megabits = self.offer.bandwidth.filter(|&rate| rate > 0.0);
        megabits.map_or(0, |rate| (bytes as f64 * 8.0 / (rate * 1e3)) as u64)
    }

    /// The dollars for receiving `upload_bytes` and then running for `work`. It leaves out all
    /// other traffic, so rank lots by [`whole_cost`](Self::whole_cost).
    pub fn cost(&self, upload_bytes: u64, work: u64) -> f64 {
        self.time_cost(upload_bytes, work)
            + upload_bytes as f64 / GIGABYTE * self.offer.inbound_price
    }

    /// The dollars for renting it and running `job` on it for `work`: the paid time, the download
    /// of its image, and all of the job's traffic.
    pub fn whole_cost(&self, job: &Job, work: u64) -> f64 {
        let stated = number(&self.offer.labels, "image-gb").filter(|gb| (0.0..1e6).contains(gb));
        let image_cost = stated.unwrap_or(IMAGE_GB) * self.offer.inbound_price;
        self.time_cost(job.upload_bytes, work) + image_cost + self.traffic_cost(job)
    }

    /// The dollars for all that one of the job's machines receives and sends, apart from the image.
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

    /// The dollars for running `job` on it for `work`. It has its image already.
    pub fn whole_cost(&self, job: &Job, work: u64) -> f64 {
        let held = self.lot.upload_time(job.upload_bytes).saturating_add(work);
        hours(held) * self.price + self.lot.traffic_cost(job)
    }

    /// Whether it has no tenant, and is not on its way out.
    pub fn is_idle(&self) -> bool {
        self.tenants.is_empty() && self.stage != Stage::Leaving
    }

    /// Whether a slot of this job has it.
    pub fn houses(&self, job: JobId) -> bool {
        self.tenants.iter().any(|tenant| tenant.job == job)
    }

    /// Whether a slot in `market` with these needs may be assigned to it.
    pub fn takes(&self, market: MarketId, needs: &Needs) -> bool {
        self.stage != Stage::Leaving
            && self.markets.contains(&market)
            && self.room.fit(needs).is_some()
    }
}

impl Machine {
    /// Claims room for one more member, if there is any.
    pub fn admit(&mut self, needs: &Needs) -> bool {
        self.fit(needs).map(|devices| self.claim(needs, &devices)).is_some()
    }
}
