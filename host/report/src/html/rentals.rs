//! The table of the machines that were rented for a job.

use std::time::Duration;

use maud::{Markup, html};
use schedhost_core::{Rental, RentalTimes, Timestamp, dollars, format_duration};

use super::elements::truncation_note;
use crate::{format, urgent_first};

const MAX_RENTALS: usize = 100;

pub fn section(rentals: &[Rental], now: Timestamp) -> Markup {
    let mut shown = urgent_first(rentals, MAX_RENTALS, |rental| rental.times.ready.is_some());
    shown.sort_by_key(|rental| rental.id);
    html! {
        @if !rentals.is_empty() {
            section {
                h2 { "Rentals" }
                div.scroll { table.rentals {
                    thead { tr {
                        th { "name" } th { "machine" }
                        th title="From the order until the provider accepted it" { "order" }
                        th title="From then until the provider said that it ran" { "boot" }
                        th title="From then until the SSH login succeeded" { "login" }
                        th { "lifetime" } th { "latency" } th { "Mbit/s" }
                        th { "an hour" } th { "cost" } th { "end" }
                    } }
                    tbody { @for rental in &shown { (row(rental, now)) } }
                } }
                (truncation_note(shown.len(), rentals.len(), "rentals, those that ran before others"))
            }
        }
    }
}

fn row(rental: &Rental, now: Timestamp) -> Markup {
    let RentalTimes { ordered, accepted, booted, ready, .. } = rental.times;
    let cell = |text: Option<String>| html! { td { (text.as_deref().unwrap_or(format::NONE)) } };
    let phase =
        |from: Option<Timestamp>, to: Option<Timestamp>| Some(format_duration(to?.since(from?)));
    let millis = |span: Duration| format!("{:.1}ms", span.as_secs_f64() * 1e3);
    let end = rental.end.as_ref();
    html! {
        tr {
            td { (format::name(&rental.machine())) }
            td { (format::sentence(&rental.cloud_offer.offer.to_string())) }
            (cell(phase(Some(ordered), accepted)))
            (cell(phase(accepted, booted)))
            (cell(phase(booted, ready)))
            td { (format_duration(rental.lifetime(now))) }
            (cell(rental.latency.map(millis)))
            (cell(rental.bandwidth.map(|rate| format!("{rate:.0}"))))
            td { (dollars(rental.price)) }
            td { (dollars(rental.cost(now))) }
            td title=[end.map(|end| format::sentence(&end.reason))] {
                (end.map_or(rental.stage.to_string(), |end| end.cause.to_string()))
            }
        }
    }
}
