//! Metrics by round, or as a log gave them. Text is placed by percentages and only the lines
//! stretch, so a chart is readable at any width.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};
use maud::{Markup, html};
use schedhost_core::{Metrics, Round};

use super::{at, grid};
use crate::{axis::Scale, words};

const MOST_WORKERS: usize = 16;
/// Up to this many points get a dot each.
const MOST_DOTS: usize = 40;

/// A value, after its round's number or its place in the log.
type Point = (u32, f64);

pub fn by_round(names: &[&str], rounds: &[Round], means: &[Metrics]) -> Markup {
    let slots = rounds.iter().flat_map(|round| round.work.keys()).unique().sorted().collect_vec();
    // A lone worker's curve is the mean.
    let shown = if slots.len() > 1 { &slots[..slots.len().min(MOST_WORKERS)] } else { &[] };
    let numbers = rounds.iter().map(|round| round.number);
    let (first, last) = numbers.clone().minmax().into_option().unwrap_or_default();
    html! {
        @if !shown.is_empty() {
            ul.legend {
                li { i.line {} "mean, weighted by samples" }
                li { i.line.faint {}
                    @if shown.len() < slots.len() { "the first " (shown.len()) " workers" }
                    @else { "each worker" }
                }
            }
        }
        div.curves { @for &name in names {
            @let mean = series(name, numbers.clone().zip(means));
            @let workers = shown.iter().map(|&&slot| {
                let own = rounds.iter().filter_map(|r| Some((r.number, &r.work.get(&slot)?.metrics)));
                (slot, thin(&series(name, own), 80))
            });
            figure {
                figcaption { (words::name(name)) }
                @if mean.is_empty() { p.aside { "No round has a finite mean." } }
                @else { (chart("round", &Scale::between(first, last), &thin(&mean, 200), &workers.collect_vec())) }
            }
        } }
    }
}

pub fn logged(curves: &BTreeMap<String, Vec<f64>>) -> Markup {
    html! {
        div.curves { @for (name, values) in curves {
            @let finite = (1..).zip(values.iter().copied()).filter(|(_, value)| value.is_finite());
            @let points = finite.collect_vec();
            figure {
                figcaption { (words::name(name)) }
                @if !points.is_empty() {
                    (chart("value", &Scale::between(1, values.len() as u32), &thin(&points, 200), &[]))
                }
                @if points.len() < values.len() {
                    p.aside { (values.len() - points.len()) " of " (values.len()) " were not finite." }
                }
            }
        } }
        p.aside { "Values are numbered in the order in which they were printed." }
    }
}

fn series<'a>(name: &str, rounds: impl Iterator<Item = (u32, &'a Metrics)>) -> Vec<Point> {
    let points = rounds.filter_map(|(number, metrics)| Some((number, *metrics.get(name)?)));
    points.filter(|(_, value)| value.is_finite()).collect()
}

/// Keeps both ends, and the extremes of each of `parts` stretches, so that no spike is lost.
fn thin(points: &[Point], parts: usize) -> Vec<Point> {
    let stretches = points.chunks(points.len().div_ceil(parts).max(1));
    let extremes = stretches
        .filter_map(|stretch| stretch.iter().minmax_by(|a, b| a.1.total_cmp(&b.1)).into_option())
        .flat_map(|(low, high)| if low.0 < high.0 { [low, high] } else { [high, low] });
    chain!(points.first(), extremes, points.last()).copied().dedup().collect()
}

fn chart(unit: &str, x: &Scale, mean: &[Point], workers: &[(u32, Vec<Point>)]) -> Markup {
    let all = chain(mean, workers.iter().flat_map(|(_, points)| points));
    let y = Scale::over(all.map(|&(_, value)| value));
    let y_ticks = y.ticks(0.0);
    let margin = y_ticks.iter().map(|tick| tick.label.len()).max().unwrap_or(0) + 1;
    let place = |&(round, value): &Point| (x.fraction(round.into()), 1.0 - y.fraction(value));
    // The closing step of no length makes a lone point visible.
    let path = |points: &[Point]| {
        let pairs = points.iter().map(place).map(|(x, y)| format!("{:.0},{:.0}", x * 1e3, y * 1e3));
        format!("M{}h0", pairs.format(" "))
    };
    html! {
        div.plot style={ "padding-left:" (margin) "ch" } { svg {
            (grid(&x.ticks(1.0), &y_ticks))
            svg viewBox="0 0 1000 1000" preserveAspectRatio="none" {
                @for (slot, points) in workers.iter().filter(|(_, points)| !points.is_empty()) {
                    path.faint.lone[points.len() == 1] d=(path(points)) { title { "worker " (slot) } }
                }
                path d=(path(mean)) { @if !workers.is_empty() { title { "mean" } } }
            }
            @if mean.len() <= MOST_DOTS { @for point in mean {
                @let (x, y) = place(point);
                circle cx=(at(x)) cy=(at(y)) r="3" {
                    title { (unit) " " (point.0) ": " (words::number(point.1)) }
                }
            } }
        } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_ends_and_a_spike() {
        let value = |round| if round == 4321 { 9.0 } else { f64::from(round % 7) };
        let points = (1..=10_000).map(|round| (round, value(round))).collect_vec();
        let thinned = thin(&points, 40);
        assert!(thinned.len() <= 82 && thinned.is_sorted());
        assert!([0, 4320, 9999].iter().all(|&n| thinned.contains(&points[n])));
        assert_eq!(thin(&points[..80], 40), points[..80]);
    }
}
