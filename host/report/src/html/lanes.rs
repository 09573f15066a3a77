//! The workers' timelines, and their time by phase.

use std::fmt::Write;

use itertools::Itertools;
use maud::{Markup, html};
use schedhost_core::format_duration;

use super::elements::{css_percent, truncation_note};
use crate::{
    axis, format,
    timeline::{Activity, Lane, Timeline, Totals, Window},
};

const MAX_LANES: usize = 64;
/// A chart that exceeds either limit is drawn in columns. The first limit keeps the file small, and
/// beyond the second, short phases would fall between pixels.
const MAX_SEGMENTS: usize = 1500;
const MAX_SEGMENTS_PER_LANE: usize = 400;
const COLUMNS: usize = 240;
/// The steps in a column's height, about a pixel each.
const LEVELS: f64 = 24.0;

pub fn timeline(timeline: &Timeline) -> Markup {
    html! {
        section {
            h2 { "Timeline" }
            @if let Some(window) = timeline.window {
                ul.legend {
                    @for (activity, name) in timeline.legend() { li { i.(class(activity)) {} (name) } }
                    @if timeline.lanes.iter().any(|lane| !lane.handovers.is_empty()) {
                        li { b { "▼" } "replaced or retried" }
                    }
                }
                (chart(timeline, window))
                @if let Some(zoom) = timeline.zoom() {
                    h3 { "From the first round, " (format_duration(zoom.start.since(window.start))) " in" }
                    (chart(timeline, zoom))
                }
                (truncation_note(MAX_LANES, timeline.lanes.len(), "workers"))
            } @else {
                p.aside { "The job has not started." }
            }
        }
    }
}

fn chart(timeline: &Timeline, window: Window) -> Markup {
    let lanes = || timeline.lanes.iter().take(MAX_LANES);
    let limit = MAX_SEGMENTS.min(MAX_SEGMENTS_PER_LANE * timeline.lanes.len());
    let is_dense = lanes().flat_map(|lane| lane.within(window)).nth(limit).is_some();
    html! {
        div.lanes {
            @for lane in lanes() {
                div.label title=(lane.machines) { (lane.name) " " small { (lane.machines) } }
                div.track {
                    @if is_dense { (columns(timeline, lane, window)) }
                    @else { (segments(timeline, lane, window)) }
                    (handovers(lane, window))
                }
            }
            (time_axis(window))
        }
        @if is_dense { p.aside { "Phases too short to draw are stacked by their share of the time." } }
    }
}

fn segments(timeline: &Timeline, lane: &Lane, window: Window) -> Markup {
    html! {
        svg role="img" aria-label={ "Timeline of " (lane.name) } {
            @for segment in lane.within(window) {
                @let start = window.fraction(segment.window.start);
                @let end = window.fraction(segment.window.end);
                rect.(class(segment.activity)) x=(css_percent(start)) width=(css_percent(end - start)) height="100%" {
                    title {
                        (timeline.name_of(segment.activity)) " " (format_duration(segment.window.length()))
                        @if let Some(round) = segment.round { ", round " (round) }
                    }
                }
            }
        }
    }
}

/// Stacks the activities in each column, so that no amount of rounds hides the short phases.
fn columns(timeline: &Timeline, lane: &Lane, window: Window) -> Markup {
    use Activity::*;
    let stack = [Train, Send, Receive, Setup, Wait];
    let columns = lane.columns(window, COLUMNS).collect_vec();
    let totals: Totals = lane.within(window).sum();
    // Each layer reaches down to the baseline, and the lower layers are painted over it.
    let outline = |layers: &[Activity]| {
        let tops = columns.iter().map(|column| {
            let share: f64 = layers.iter().filter_map(|&layer| column.share(layer)).sum();
            (LEVELS * (1.0 - share)).round() as u32
        });
        let mut path = format!("M0 {LEVELS}");
        for (count, top) in tops.dedup_with_count() {
            let _ = write!(path, "V{top}h{count}");
        }
        format!("{path}V{LEVELS}z")
    };
    html! {
        svg role="img" aria-label={ "Timeline of " (lane.name) }
            viewBox={ "0 0 " (COLUMNS) " " (LEVELS) } preserveAspectRatio="none" {
            @for (n, &activity) in stack.iter().enumerate().rev() {
                @if !totals.of(activity).is_zero() {
                    path.(class(activity)) d=(outline(&stack[..=n])) {
                        title { (timeline.name_of(activity)) " " (format_duration(totals.of(activity))) " in all" }
                    }
                }
            }
        }
    }
}

fn handovers(lane: &Lane, window: Window) -> Markup {
    let marks = lane.handovers_in(window).map(|handover| (window.fraction(handover.at), handover));
    html! {
        @for (fraction, handover) in marks.unique_by(|(fraction, _)| (fraction * 100.0) as u32) {
            b.handover style={ "left:" (css_percent(fraction)) } title=(handover.text) { "▼" }
        }
    }
}

pub fn time_axis(window: Window) -> Markup {
    html! {
        div.axis {
            @for tick in axis::time_ticks(window, 7) {
                span style={ "left:" (css_percent(tick.fraction)) } { (tick.label) }
            }
        }
    }
}

pub fn phases(timeline: &Timeline) -> Markup {
    let all = timeline.totals();
    let cells = |totals: Totals| {
        html! {
            td.shares { div { @for (activity, name) in timeline.legend() {
                @if let Some(share) = totals.share(activity) {
                    i.(class(activity)) style={ "width:" (css_percent(share)) } title=(name) {}
                }
            } } }
            @for (activity, _) in timeline.legend() {
                td { (format_duration(totals.of(activity))) " " small { (format::percent(totals.share(activity))) } }
            }
        }
    };
    html! {
        @if !all.all().is_zero() {
            section {
                h2 { "Time by phase" }
                div.scroll.phases { table {
                    thead { tr {
                        td {} td.shares {}
                        @for (activity, name) in timeline.legend() { th { i.(class(activity)) {} (name) } }
                    } }
                    tbody { @for lane in timeline.lanes.iter().take(MAX_LANES) {
                        tr { td { (lane.name) } (cells(lane.totals())) }
                    } }
                    @if timeline.lanes.len() > 1 { tfoot { tr { td { "all" } (cells(all)) } } }
                } }
                (truncation_note(MAX_LANES, timeline.lanes.len(), "workers"))
            }
        }
    }
}

fn class(activity: Activity) -> &'static str {
    match activity {
        Activity::Setup => "setup",
        Activity::Send => "send",
        Activity::Train => "train",
        Activity::Receive => "receive",
        Activity::Wait => "wait",
    }
}
