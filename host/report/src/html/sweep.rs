//! The overview of several jobs.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use maud::{Markup, html};
use schedhost_core::{Job, Metrics, State, Timestamp, counted, dollars, format_duration};

use super::{
    elements::{MAX_METRICS, badge, css_percent, figure, truncation_note},
    job, lanes,
};
use crate::{
    History, detailed_jobs, format,
    timeline::{Timeline, Window},
};

/// Up to this many jobs have a labelled row each; more share rows.
const MAX_LABELLED: usize = 24;
/// The minimum size of a bar, as a fraction of the chart.
const MIN_BAR_SIZE: f64 = 0.003;

struct Row<'a> {
    job: &'a Job,
    window: Option<Window>,
    metrics: Metrics,
}

pub fn page(jobs: &[History], now: Timestamp) -> Markup {
    let rows = jobs.iter().map(|history| Row {
        job: history.job,
        window: Timeline::new(history, now).window,
        metrics: job::final_metrics(history),
    });
    let rows = rows.collect_vec();
    let window = Window::around(rows.iter().filter_map(|row| row.window));
    let detailed = detailed_jobs(jobs);
    let cost = jobs.iter().filter_map(|history| history.cost(now)).reduce(|a, b| a + b);
    html! {
        header { h1 { (counted(jobs.len(), "job")) } }
        dl.figures {
            @if let Some(window) = window { (figure("Wall time", format_duration(window.length()), None)) }
            @for (state, count) in format::count_by_state(jobs) { (figure(&state.to_string(), count, None)) }
            @if let Some(cost) = cost { (figure("Cost", dollars(cost), None)) }
        }
        @if !jobs.is_empty() { (table(&rows, &detailed)) }
        @if let Some(window) = window {
            section {
                h2 { "Timeline" }
                ul.legend { @for (state, _) in format::count_by_state(jobs) { li { i.(state) {} (state) } } }
                (timeline(&rows, window))
            }
        }
        (truncation_note(detailed.len(), jobs.len(), "jobs in detail, failed ones first"))
        @for history in &detailed {
            details open[history.has_failed()] {
                summary id={ "job-" (history.job.id) } {
                    (label(history.job)) " " (badge(history.job.state()))
                }
                (job::details(history, now))
            }
        }
    }
}

fn table(rows: &[Row], detailed: &[&History]) -> Markup {
    let keys = rows.iter().flat_map(|row| row.job.spec.matrix.keys()).unique().collect_vec();
    let names: BTreeSet<_> = rows.iter().flat_map(|row| row.metrics.keys()).collect();
    let shown = || names.iter().take(MAX_METRICS);
    let reason = |job: &Job| Some(format::line(&job.ending.as_ref()?.reason_text()?, 200));
    html! {
        section {
            h2 { "Jobs" }
            div.scroll { table.jobs {
                thead { tr {
                    th { "job" } th { "state" }
                    @for key in &keys { th { (format::name(key)) } }
                    th { "time" }
                    @for name in shown() { th { (format::name(name)) } }
                } }
                tbody { @for Row { job, window, metrics } in rows { tr {
                    td {
                        @if detailed.iter().any(|history| history.job.id == job.id) {
                            a href={ "#job-" (job.id) } { (label(job)) }
                        } @else { (label(job)) }
                    }
                    td title=[reason(job)] { (badge(job.state())) }
                    @let matrix: BTreeMap<_, _> = format::matrix(job).collect();
                    @for key in &keys { td { (matrix.get(key.as_str()).map_or(format::NONE, |v| v)) } }
                    td { (window.map_or(format::NONE.into(), |window| format_duration(window.length()))) }
                    @for name in shown() { (job::metric_cell(job, metrics, name)) }
                } } }
            } }
            (truncation_note(MAX_METRICS, names.len(), "metrics"))
        }
    }
}

fn timeline(rows: &[Row], all: Window) -> Markup {
    let started = rows.iter().filter_map(|row| Some((row.job, row.window?))).collect_vec();
    let bar = |job: &Job, window: Window, top: f64, height: f64| {
        let start = all.fraction(window.start);
        // The bar is slightly shortened, so that consecutive jobs can be told apart.
        let width = (all.fraction(window.end) - start - 0.001).max(MIN_BAR_SIZE);
        html! {
            rect.(job.state()) x=(css_percent(start)) y=(css_percent(top)) width=(css_percent(width)) height=(css_percent(height)) {
                title { (label(job)) ": " (job.state()) ", " (format_duration(window.length())) }
            }
        }
    };
    if started.len() <= MAX_LABELLED {
        return html! {
            div.lanes {
                @for (job, window) in started {
                    div.label title=(label(job)) { (label(job)) }
                    div.track { svg { (bar(job, window, 0.0, 1.0)) } }
                }
                (lanes::time_axis(all))
            }
        };
    }
    let (mut bars, tracks) = pack(started);
    // Bars that are widened to be seen overlap, so failures are painted last.
    bars.sort_by_key(|(job, ..)| job.state() == State::Failed);
    let pitch = 1.0 / tracks as f64;
    html! {
        div.lanes.packed {
            div.track style={ "height:" ((tracks * 30).min(420)) "px" } { svg {
                @for (job, window, track) in bars {
                    (bar(job, window, track as f64 * pitch, (pitch * 0.8).max(MIN_BAR_SIZE)))
                }
            } }
            (lanes::time_axis(all))
        }
        p.aside { "Jobs that ran one after another share a row." }
    }
}

/// Packs the jobs onto as few tracks as possible without overlap, and also returns the track count.
fn pack(mut jobs: Vec<(&Job, Window)>) -> (Vec<(&Job, Window, usize)>, usize) {
    jobs.sort_by_key(|&(_, window)| window);
    let mut free_at = BTreeSet::new();
    let mut packed = Vec::new();
    for (job, window) in jobs {
        let track = match free_at.first() {
            Some(&(at, track)) if at <= window.start => {
                free_at.pop_first();
                track
            }
            _ => free_at.len(),
        };
        free_at.insert((window.end, track));
        packed.push((job, window, track));
    }
    (packed, free_at.len())
}

fn label(job: &Job) -> String {
    format!("#{} {}", job.id, format::name(&job.spec.name))
}
