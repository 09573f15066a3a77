//! Formats offers and rentals as tables, JSON and CSV.

use std::time::Duration;

use itertools::Itertools;
use schedhost_api::views::RentalView;
use schedhost_core::{Cause, CloudOffer, Offer, Timestamp, dollars, format_duration, units};
use schedhost_runtime::now;
use serde_json::{Value, json};

use super::format::{table, table_without, time};

pub fn offers_table(cloud_offers: &[CloudOffer], whole_cost: impl Fn(&Offer) -> f64) -> String {
    let figure = |value: Option<f64>, show: fn(f64) -> String| value.map(show).unwrap_or_default();
    let row = |CloudOffer { cloud, offer }: &CloudOffer| {
        let gpus = format!("{} x {} ({} GB)", offer.gpus, offer.gpu_model, gb(offer.vram_mib));
        [
            cloud.clone(),
            if offer.gpus > 0 { gpus } else { "none".into() },
            units(offer.cpus).to_string(),
            format!("{} GB", gb(offer.memory_mib)),
            format!("{} GB", offer.disk_gb),
            figure(offer.cuda, |version| format!("{version:.1}")),
            figure(offer.bandwidth, |rate| format!("{rate:.0}")),
            figure(offer.reliability, |share| format!("{:.1}%", share * 100.0)),
            offer.zone.clone(),
            kind(offer.spot).into(),
            dollars(offer.price),
            dollars(offer.inbound_price),
            dollars(offer.outbound_price),
            dollars(whole_cost(offer)),
        ]
    };
    let header = [
        "CLOUD",
        "GPUS",
        "CPUS",
        "MEMORY",
        "DISK",
        "CUDA",
        "MBIT/S",
        "RELIABLE",
        "ZONE",
        "KIND",
        "AN HOUR",
        "A GB IN",
        "A GB OUT",
        "EST. TOTAL",
    ];
    table(header, cloud_offers.iter().map(row))
}

pub fn offers_json(cloud_offers: &[CloudOffer], whole_cost: impl Fn(&Offer) -> f64) -> Value {
    let offer = |CloudOffer { cloud, offer }: &CloudOffer| {
        json!({
            "cloud": cloud,
            "id": offer.id,
            "zone": offer.zone,
            "gpus": offer.gpus,
            "gpu": offer.gpu_model,
            "vram_mib": offer.vram_mib,
            "cpus": units(offer.cpus),
            "memory_mib": offer.memory_mib,
            "disk_gb": offer.disk_gb,
            "cuda": offer.cuda,
            "spot": offer.spot,
            "usd_per_hour": offer.price,
            "stopped_usd_per_hour": offer.stopped_price,
            "inbound_usd_per_gb": offer.inbound_price,
            "outbound_usd_per_gb": offer.outbound_price,
            "whole_cost_usd": whole_cost(offer),
            "reliability": offer.reliability,
            "bandwidth_mbps": offer.bandwidth,
        })
    };
    json!({ "offers": cloud_offers.iter().map(offer).collect::<Value>() })
}

pub fn plan_table(rentals: &[RentalView]) -> String {
    let row = |rental: &RentalView| {
        let RentalView { cloud, offer, expiry, times, .. } = rental;
        let life = expiry.map(|expiry| format_duration(expiry.since(times.ordered)));
        [
            cloud.clone(),
            offer.to_string(),
            format!("{} GB", offer.disk_gb),
            dollars(rental.price_per_hour),
            dollars(offer.inbound_price),
            dollars(offer.outbound_price),
            dollars(rental.traffic_estimate),
            life.unwrap_or_default(),
        ]
    };
    let header =
        ["CLOUD", "MACHINE", "DISK", "AN HOUR", "A GB IN", "A GB OUT", "TRAFFIC", "EXPIRES IN"];
    table(header, rentals.iter().map(row))
}

pub fn rentals_table(rentals: &[RentalView]) -> String {
    let row = |rental: &RentalView| {
        let left =
            rental.expiry.map(|at| format!("expires in {}", format_duration(at.since(now()))));
        [
            rental.name.clone(),
            rental.offer.to_string(),
            rental.stage.to_string(),
            rental.jobs.iter().join(","),
            format_duration(rental.lifetime),
            dollars(rental.price_per_hour),
            dollars(rental.cost),
            rental.usage.map(|usage| usage.to_string()).unwrap_or_default(),
            rental.end.as_ref().map(|end| end.reason.clone()).or(left).unwrap_or_default(),
        ]
    };
    let header = ["RENTAL", "MACHINE", "STATE", "JOBS", "TIME", "AN HOUR", "COST", "USAGE", "NOTE"];
    let hidden = rentals.iter().all(|rental| rental.usage.is_none()).then_some("USAGE");
    table_without(hidden, header, rentals.iter().map(row))
}

/// The keys of a rental's JSON, which are the columns of its CSV.
const COLUMNS: [&str; 25] = [
    "name",
    "cloud",
    "label",
    "provider_id",
    "offer",
    "zone",
    "gpus",
    "gpu",
    "spot",
    "jobs",
    "state",
    "ordered",
    "expiry",
    "gone",
    "accepted_s",
    "booted_s",
    "ready_s",
    "lifetime_s",
    "revoked",
    "cause",
    "reason",
    "usd_per_hour",
    "cost_usd",
    "latency_ms",
    "bandwidth_mbps",
];

fn values(rental: &RentalView) -> [Value; COLUMNS.len()] {
    let RentalView { cloud, offer, times, end, .. } = rental;
    let after = |at: Option<Timestamp>| json!(at.map(|at| at.since(times.ordered).as_secs_f64()));
    [
        json!(rental.name),
        json!(cloud),
        json!(rental.label),
        json!(rental.provider_id),
        json!(offer.id),
        json!(offer.zone),
        json!(offer.gpus),
        json!(offer.gpu_model),
        json!(offer.spot),
        json!(rental.jobs),
        json!(rental.stage),
        json!(time(times.ordered)),
        json!(rental.expiry.map(time)),
        json!(times.gone.map(time)),
        after(times.accepted),
        after(times.booted),
        after(times.ready),
        json!(rental.lifetime.as_secs_f64()),
        json!(end.as_ref().is_some_and(|end| end.cause == Cause::Revoked)),
        json!(end.as_ref().map(|end| end.cause)),
        json!(end.as_ref().map(|end| &end.reason)),
        json!(rental.price_per_hour),
        json!(rental.cost),
        json!(rental.latency.map(|latency| latency.div_duration_f64(Duration::from_millis(1)))),
        json!(rental.bandwidth_mbps),
    ]
}

pub fn rentals_json(rentals: &[RentalView]) -> Value {
    let object = |rental| Value::from_iter(COLUMNS.into_iter().zip(values(rental)));
    rentals.iter().map(object).collect()
}

pub fn rentals_csv(rentals: &[RentalView]) -> anyhow::Result<Vec<u8>> {
    let cell = |value: Value| match value {
        Value::Null => String::new(),
        Value::Array(items) => items.iter().join(" "),
        // The quote keeps a spreadsheet from running a provider's text as a formula.
        Value::String(text) if text.starts_with(['=', '+', '-', '@']) => format!("'{text}"),
        Value::String(text) => text,
        other => other.to_string(),
    };
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(COLUMNS)?;
    rentals.iter().try_for_each(|rental| csv.write_record(values(rental).map(cell)))?;
    Ok(csv.into_inner()?)
}

fn kind(spot: bool) -> &'static str {
    if spot { "spot" } else { "on demand" }
}

fn gb(mib: u64) -> u64 {
    mib.saturating_add(512) / 1024
}
