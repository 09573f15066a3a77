//! The frame of a page, and the small elements that several pages use.

use std::time::{Duration, UNIX_EPOCH};

use maud::{DOCTYPE, Markup, PreEscaped, Render, html};
use schedhost_core::{State, Timestamp};

use crate::axis::Tick;

pub const MAX_METRICS: usize = 12;
const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

pub fn document(title: &str, body: &Markup, footer: &str) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · schedhost" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                main { p.brand { "schedhost report" } (body) }
                footer { (footer) }
            }
        }
    };
    page.into_string()
}

pub fn date(at: Timestamp) -> String {
    // RFC 3339 ends with the year 9999.
    let time = UNIX_EPOCH + Duration::from_millis(at.0.min(253_402_300_799_999));
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC")
}

pub fn badge(state: State) -> Markup {
    html! { span.badge.(state) { (state) } }
}

/// Renders a headline figure.
pub fn figure(label: &str, value: impl Render, detail: Option<String>) -> Markup {
    html! {
        div { dt { (label) } dd { (value) } @if let Some(detail) = detail { dd.detail { (detail) } } }
    }
}

/// Renders a plot's grid lines and the labels of its axes.
pub fn grid(x_ticks: &[Tick], y_ticks: &[Tick]) -> Markup {
    html! {
        @for tick in y_ticks {
            @let y = css_percent(1.0 - tick.fraction);
            line x2="100%" y1=(y) y2=(y) {}
            text.y x="-7" y=(y) dy="4" { (tick.label) }
        }
        @for tick in x_ticks { text x=(css_percent(tick.fraction)) y="100%" dy="18" { (tick.label) } }
    }
}

/// Renders a note that a list is truncated, or nothing if the list is complete.
pub fn truncation_note(shown: usize, all: usize, things: &str) -> Markup {
    html! { @if shown < all { p.aside { "Showing " (shown) " of " (all) " " (things) "." } } }
}

/// Formats a fraction as a CSS or SVG length.
pub fn css_percent(fraction: f64) -> String {
    format!("{:.2}%", fraction * 100.0)
}
