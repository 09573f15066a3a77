//! Searches vast.ai's offers.
//!
//! Every row of a reply counts against a daily quota, so the server filters and sorts, and one
//! short reply is usually enough. A further request is made only if that reply cannot serve the
//! job.

use std::collections::BTreeSet;

use schedhost_sdk::{
    Offer,
    cloud::{Fault, Query, is_gpu, vram_range},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api, gpu_names,
    limits::{Limits, set_minimum},
    offers::Ask,
    settings::Vast,
};

const ROWS: usize = 16;
/// The most rows to ask for, for a large gang. The server sorts no more matches than this.
const MAX_ROWS: usize = 512;
/// The rows to ask for in each further request.
const EXTRA_ROWS: usize = 4;
const MIN_DISK_GB: u64 = 8;
/// If the job's traffic costs more dollars than this on every offer, cheaper traffic is sought.
const COSTLY_TRAFFIC: f64 = 0.5;

#[derive(Deserialize)]
struct Found {
    offers: Vec<Ask>,
}

pub struct Search<'a> {
    settings: &'a Vast,
    query: &'a Query,
    disk: u64,
    gpu_names: Option<Vec<String>>,
    limits: Limits,
}

impl<'a> Search<'a> {
    pub fn new(settings: &'a Vast, query: &'a Query) -> Result<Self, Fault> {
        let disk = query.disk_gb.unwrap_or(settings.disk).max(MIN_DISK_GB);
        let model = query.gpu_model.as_ref();
        let gpu_names =
            model.map(|model| gpu_names::for_model(settings.api(), model)).transpose()?;
        let limits = Limits::new(settings, query, gpu_names.as_deref());
        Ok(Self { settings, query, disk, gpu_names, limits })
    }

    pub fn run(&self) -> Result<Vec<Offer>, Fault> {
        let mut filters = self.job_filters();
        self.limits.add_to(&mut filters);
        let mut capped = filters.clone();
        // The server may sort only a sample of the matches, so the price narrows them down too.
        if let Some(price) = self.query.max_price {
            capped[self.price_field()] = json!({ "lte": price });
        }
        let gang = self.label_number("machines") as usize;
        let rows = gang.saturating_add(EXTRA_ROWS).clamp(ROWS, MAX_ROWS);
        let mut asks = self.fetch(&capped, rows)?;
        if asks.is_empty() {
            asks = self.near_misses(&filters)?;
        } else {
            let is_full = asks.len() >= rows;
            if is_full {
                asks.extend(self.with_cheaper_traffic(&asks, &capped)?);
            }
            self.check_memory(&mut asks, &capped, is_full)?;
        }

        let mut seen = BTreeSet::new();
        asks.retain(|ask| self.accepts(ask) && seen.insert(ask.id));
        let offers = |spot| {
            asks.iter().filter_map(move |ask| ask.offer(self.disk, spot, self.settings.bid_margin))
        };
        Ok(offers(false).chain(offers(true).filter(|_| self.query.spot)).collect())
    }

    fn fetch(&self, filters: &Value, rows: usize) -> Result<Vec<Ask>, Fault> {
        let mut body = filters.clone();
        // These rows have the lowest bid too, so spot offers need no search of their own.
        body["type"] = json!("on-demand");
        body["order"] = json!([[self.price_field(), "asc"]]);
        body["allocated_storage"] = json!(self.disk);
        body["limit"] = json!(rows);
        let request = self.settings.api().request("POST", "v0/bundles/").json(&body);
        Ok(api::send(request)?.read::<Found>()?.offers)
    }

    fn price_field(&self) -> &'static str {
        if self.query.spot { "min_bid" } else { "dph_total" }
    }

    fn job_filters(&self) -> Value {
        let Self { settings, query, .. } = self;
        let mut filters = json!({
            "external": { "eq": false },
            "rentable": { "eq": true },
            "rented": { "eq": false },
        });
        let mut least_vram = query.vram_mib;
        if let (Some(names), Some(wanted)) = (&self.gpu_names, &query.gpu_model) {
            filters["gpu_name"] = json!({ "in": names });
            // The host accepts a name that states the wanted size, whatever the memory.
            let states_size = names.iter().any(|name| is_gpu(name, 0, wanted));
            if let Some(range) = vram_range(wanted).filter(|_| !states_size) {
                least_vram = least_vram.max(*range.start());
                filters["gpu_ram"] = json!({ "lte": range.end() });
            }
        }
        let minimums = [
            // A row without a GPU offers storage only.
            ("num_gpus", f64::from(query.gpus.max(1))),
            ("gpu_ram", least_vram as f64),
            ("cpu_cores_effective", f64::from(query.cpus) / 1000.0),
            ("cpu_ram", query.memory_mib as f64),
            ("disk_space", self.disk as f64),
            ("cuda_max_good", query.cuda.unwrap_or_default()),
            ("reliability", query.min_reliability),
            ("inet_down", query.min_bandwidth),
        ];
        for (field, minimum) in minimums {
            set_minimum(&mut filters, field, minimum);
        }
        if !settings.unverified {
            filters["verified"] = json!({ "eq": true });
        }
        if !settings.countries.is_empty() {
            let codes: Vec<_> = settings.countries.iter().map(|code| code.to_uppercase()).collect();
            filters["geolocation"] = json!({ "in": codes });
        }
        filters
    }

    /// Finds out why nothing matched. Offers that only cost too much are returned, for the host to
    /// quote their price. If the settings are the cause, the error names them.
    fn near_misses(&self, uncapped: &Value) -> Result<Vec<Ask>, Fault> {
        if self.query.max_price.is_some() {
            let asks = self.fetch(uncapped, EXTRA_ROWS)?;
            if !asks.is_empty() {
                return Ok(asks);
            }
        }
        let asks = self.fetch(&self.job_filters(), EXTRA_ROWS)?;
        let excluding_settings: Option<BTreeSet<_>> =
            asks.iter().map(|ask| self.limits.excluding_setting(ask)).collect();
        match excluding_settings.filter(|settings| !settings.is_empty()) {
            Some(settings) => Err(Fault::Unavailable(format!(
                "every offer that suits the job is ruled out by the cloud's settings ({}); \
                 ask for another GPU, or change them in the cloud's `settings`",
                Vec::from_iter(settings).join(", ")
            ))),
            None => Ok(asks),
        }
    }

    /// Fetches offers with cheaper traffic if traffic is costly on all of `asks`. With much
    /// traffic, the lowest hourly prices need not include the lowest total.
    fn with_cheaper_traffic(&self, asks: &[Ask], filters: &Value) -> Result<Vec<Ask>, Fault> {
        let (inbound, outbound) =
            (self.label_number("inbound-gb"), self.label_number("outbound-gb"));
        let cost = |ask: &Ask| inbound * ask.inbound_price() + outbound * ask.outbound_price();
        let lowest = asks.iter().map(cost).fold(f64::INFINITY, f64::min);
        if lowest <= COSTLY_TRAFFIC {
            return Ok(Vec::new());
        }
        let mut filters = filters.clone();
        for (field, gigabytes) in [("inet_down_cost", inbound), ("inet_up_cost", outbound)] {
            // Each direction may cost a quarter as much, so the whole is at most half.
            let ceiling = (lowest / 4.0 / gigabytes).min(self.settings.max_traffic_price);
            filters[field] = json!({ "lte": ceiling });
        }
        self.fetch(&filters, EXTRA_ROWS)
    }

    fn label_number(&self, label: &str) -> f64 {
        let value = self.query.labels.iter().find(|(name, _)| name == label);
        let number = value.and_then(|(_, value)| value.parse::<f64>().ok());
        number.filter(|number| number.is_finite() && *number > 0.0).unwrap_or(0.0)
    }

    /// Sources disagree on whether `cpu_ram` is an offer's share or its whole machine's. Where that
    /// decides whether an offer will do, other offers of the same machine show which it is.
    fn check_memory(
        &self,
        asks: &mut Vec<Ask>,
        filters: &Value,
        is_full: bool,
    ) -> Result<(), Fault> {
        let wanted = self.query.memory_mib as f64;
        let is_in_doubt = |ask: &&Ask| ask.memory() < wanted && ask.cpu_ram >= Some(wanted);
        let in_doubt: Vec<_> = asks.iter().filter(is_in_doubt).collect();
        let Some(first) = in_doubt.first() else { return Ok(()) };
        if self.states_own_memory(first)? {
            for ask in asks.iter_mut() {
                ask.states_own_memory = true;
            }
        } else if is_full && asks.len() - in_doubt.len() < EXTRA_ROWS {
            let fraction = in_doubt.iter().map(|ask| ask.fraction()).fold(1.0, f64::min);
            let mut filters = filters.clone();
            set_minimum(&mut filters, "cpu_ram", (wanted / fraction).ceil());
            asks.extend(self.fetch(&filters, EXTRA_ROWS)?);
        }
        Ok(())
    }

    /// Returns whether another offer of the same machine states memory in proportion to its size.
    fn states_own_memory(&self, ask: &Ask) -> Result<bool, Fault> {
        let (Some(machine), Some(memory)) = (ask.machine_id, ask.cpu_ram) else { return Ok(false) };
        let filters = json!({ "machine_id": { "eq": machine }, "num_gpus": { "gt": 1 } });
        let is_in_proportion = |other: &Ask| {
            let size = other.fraction() / ask.fraction();
            let stated = other.cpu_ram.unwrap_or_default() / memory;
            other.machine_id == ask.machine_id
                && (size - 1.0).abs() > 0.1
                && (stated / size - 1.0).abs() < 0.05
        };
        Ok(self.fetch(&filters, EXTRA_ROWS)?.iter().any(is_in_proportion))
    }

    /// Returns whether a row passes those filters that the host cannot check for itself.
    fn accepts(&self, ask: &Ask) -> bool {
        let Vast { unverified, countries, .. } = self.settings;
        let is_verified = ask.verification.as_deref() == Some("verified");
        let country = ask.zone().rsplit([',', ' ']).next().unwrap_or_default();
        let is_wanted = |code: &String| code.eq_ignore_ascii_case(country);
        (*unverified || is_verified)
            && (countries.is_empty() || countries.iter().any(is_wanted))
            && ask.rentable != Some(false)
            && ask.rented != Some(true)
            && ask.external != Some(true)
            && ask.disk_space.is_none_or(|space| space >= self.disk as f64)
            && self.limits.excluding_setting(ask).is_none()
    }
}
