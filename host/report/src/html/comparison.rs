//! The page that compares policies side by side after a simulation.

use std::time::Duration;

use itertools::Itertools;
use maud::{Markup, html};
use schedhost_core::{Timestamp, format_duration};

use super::elements::{css_percent, document, grid};
use crate::{
    axis::{Scale, Tick, TimeScale, time_ticks},
    format,
    timeline::Window,
};

/// How many colours the style sheet has for series.
const COLOURS: usize = 6;
const QUANTILES: usize = 400;

pub struct Comparison {
    pub title: String,
    /// Short phrases that describe what was simulated.
    pub facts: Vec<String>,
    /// The time that the contestants' series cover, in equal steps.
    pub span: Duration,
    pub policy_results: Vec<PolicyResults>,
}

/// One policy's results. `average`, `median`, `p95` and `p99` describe job completion times.
pub struct PolicyResults {
    pub name: String,
    pub average: Duration,
    pub median: Duration,
    pub p95: Duration,
    pub p99: Duration,
    pub average_wait: Duration,
    pub makespan: Duration,
    pub utilisation: f64,
    pub preemptions: usize,
    /// The jobs' completion times, shortest first.
    pub completion_times: Vec<Duration>,
    pub gpus_at_work: Vec<f64>,
    pub jobs_waiting: Vec<f64>,
}

/// A position in a plot. Both coordinates run from 0 to 1, rightwards and upwards.
type Point = (f64, f64);

/// Renders the comparison as one self-contained page, like [`html`](super::html).
pub fn comparison(Comparison { title, facts, span, policy_results }: &Comparison) -> String {
    let title = format::name(title);
    let body = html! {
        header { h1 { (title) } }
        ul.facts { @for fact in facts { li { (format::sentence(fact)) } } }
        section { h2 { "Results" } (table(policy_results)) }
        section {
            h2 { "Jobs completed within a time of their submission" }
            (legend(policy_results)) (distribution(policy_results))
        }
        section {
            h2 { "Jobs waiting" }
            (legend(policy_results)) (series(policy_results, *span, |policy| &policy.jobs_waiting))
        }
        section {
            h2 { "GPUs at work" }
            (legend(policy_results)) (series(policy_results, *span, |policy| &policy.gpus_at_work))
        }
    };
    document(&title, &body, "Simulated on a virtual clock")
}

fn table(policy_results: &[PolicyResults]) -> Markup {
    let times = |policy: &PolicyResults| {
        [
            policy.average,
            policy.median,
            policy.p95,
            policy.p99,
            policy.average_wait,
            policy.makespan,
        ]
    };
    let is_best = |column: usize, time: Duration| {
        let all = policy_results.iter().map(|policy| times(policy)[column]);
        all.clone().min() == Some(time) && all.max() != Some(time)
    };
    let longest = policy_results.iter().map(|policy| policy.average).max().unwrap_or_default();
    let longest = longest.max(Duration::from_millis(1));
    html! {
        div.scroll { table.contest {
            thead { tr {
                th { "Policy" } th {} th { "Average JCT" } th { "Median" } th { "p95" } th { "p99" }
                th { "Average wait" } th { "Makespan" } th { "Utilisation" } th { "Preemptions" }
            } }
            tbody { @for (index, policy) in policy_results.iter().enumerate() { tr.(colour(index)) {
                td { (format::name(&policy.name)) }
                td.bar { i style={ "width:" (css_percent(policy.average.div_duration_f64(longest))) } {} }
                @for (column, time) in times(policy).into_iter().enumerate() {
                    td.best[is_best(column, time)] { (format_duration(time)) }
                }
                td { (format::percent(Some(policy.utilisation))) }
                td { (policy.preemptions) }
            } } }
        } }
        p.aside {
            "A job's completion time (JCT) runs from its submission to its end. "
            "Bars show the average, and the best of each time is bold."
        }
    }
}

fn legend(policy_results: &[PolicyResults]) -> Markup {
    html! { ul.legend { @for (index, policy) in policy_results.iter().enumerate() {
        li { i.line.(colour(index)) {} (format::name(&policy.name)) }
    } } }
}

fn distribution(policy_results: &[PolicyResults]) -> Markup {
    let x = TimeScale::over(
        policy_results.iter().flat_map(|policy| policy.completion_times.iter().copied()),
    );
    let steps = |policy: &PolicyResults| {
        let times = &policy.completion_times;
        let count = times.len();
        let ranks = (1..=QUANTILES).map(|step| (step * count).div_ceil(QUANTILES)).dedup();
        let rises = [0].into_iter().chain(ranks).tuple_windows().filter_map(|(below, rank)| {
            let x = x.fraction(*times.get(rank.checked_sub(1)?)?);
            Some([below, rank].map(|rank| (x, rank as f64 / count as f64)))
        });
        rises.flatten().collect()
    };
    let quarter = |n: u32| Tick { fraction: f64::from(n) / 4.0, label: format!("{}%", n * 25) };
    plot(policy_results, &x.ticks(), &[0, 1, 2, 3, 4].map(quarter), steps)
}

fn series(
    policy_results: &[PolicyResults],
    span: Duration,
    values_of: fn(&PolicyResults) -> &Vec<f64>,
) -> Markup {
    let highest = policy_results.iter().flat_map(values_of).copied().fold(1.0, f64::max);
    let y = Scale::between(0, (highest - 1e-6).ceil() as u32);
    let x_ticks = time_ticks(Window { start: Timestamp(0), end: Timestamp(0) + span }, 8);
    plot(policy_results, &x_ticks, &y.ticks(1.0), |policy| {
        let x = |index: usize| (index as f64 + 0.5) / values_of(policy).len() as f64;
        values_of(policy)
            .iter()
            .enumerate()
            .map(|(index, &value)| (x(index), y.fraction(value)))
            .collect()
    })
}

fn plot(
    policy_results: &[PolicyResults],
    x_ticks: &[Tick],
    y_ticks: &[Tick],
    points: impl Fn(&PolicyResults) -> Vec<Point>,
) -> Markup {
    let path = |policy| {
        let pair = |(x, y): Point| format!("{:.1},{:.1}", x * 1e3, (1.0 - y) * 1e3);
        format!("M{}", points(policy).into_iter().map(pair).format(" "))
    };
    html! {
        div.plot.contest { svg {
            (grid(x_ticks, y_ticks))
            svg viewBox="0 0 1000 1000" preserveAspectRatio="none" {
                @for (index, policy) in policy_results.iter().enumerate() {
                    path.(colour(index)) d=(path(policy)) { title { (format::name(&policy.name)) } }
                }
            }
        } }
    }
}

fn colour(index: usize) -> String {
    format!("series{}", index % COLOURS)
}
