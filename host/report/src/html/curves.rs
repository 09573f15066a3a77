//! Charts of metrics, by round or as read from a log. Text is placed by percentages and only the
//! lines stretch, so a chart is readable at any width.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};
use maud::{Markup, html};
use schedhost_core::{Metrics, Round};

use super::elements::{css_percent, grid};
use crate::{axis::Scale, format};

const MAX_WORKERS: usize = 16;
/// Up to this many points get a dot each.
const MAX_DOTS: usize = 40;

/// A round's number or a position in the log, and the metric's value there.
type Point = (u32, f64);

pub fn by_round(names: &[&str], rounds: &[Round], means: &[Metrics]) -> Markup {
    let slots = rounds.iter().flat_map(|round| round.work.keys()).unique().sorted().collect_vec();
    // A single worker's curve equals the mean, so it is not drawn separately.
    let shown = if slots.len() > 1 { &slots[..slots.len().min(MAX_WORKERS)] } else { &[] };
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
                (slot, downsample(&series(name, own), 80))
            });
            figure {
                figcaption { (format::name(name)) }
                @if mean.is_empty() { p.aside { "No round has a finite mean." } }
                @else { (chart("round", &Scale::between(first, last), &downsample(&mean, 200), &workers.collect_vec())) }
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
                figcaption { (format::name(name)) }
                @if !points.is_empty() {
                    (chart("value", &Scale::between(1, values.len() as u32), &downsample(&points, 200), &[]))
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

/// Reduces the points to both ends and the extremes of each of `parts` chunks, so no spike is lost.
fn downsample(points: &[Point], parts: usize) -> Vec<Point> {
    let chunks = points.chunks(points.len().div_ceil(parts).max(1));
    let extremes = chunks
        .filter_map(|chunk| chunk.iter().minmax_by(|a, b| a.1.total_cmp(&b.1)).into_option())
        .flat_map(|(low, high)| if low.0 < high.0 { [low, high] } else { [high, low] });
    chain!(points.first(), extremes, points.last()).copied().dedup().collect()
}

fn chart(unit: &str, x: &Scale, mean: &[Point], workers: &[(u32, Vec<Point>)]) -> Markup {
    let all = chain(mean, workers.iter().flat_map(|(_, points)| points));
    let y = Scale::over(all.map(|&(_, value)| value));
    let y_ticks = y.ticks(0.0);
    let margin = y_ticks.iter().map(|tick| tick.label.len()).max().unwrap_or(0) + 1;
    let place = |&(round, value): &Point| (x.fraction(round.into()), 1.0 - y.fraction(value));
    // The closing step of zero length makes a single point visible.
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
            @if mean.len() <= MAX_DOTS { @for point in mean {
                @let (x, y) = place(point);
                circle cx=(css_percent(x)) cy=(css_percent(y)) r="3" {
                    title { (unit) " " (point.0) ": " (format::number(point.1)) }
                }
            } }
        } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn downsampling_keeps_the_ends_and_a_spike() {
        let value = |round| if round == 4321 { 9.0 } else { f64::from(round % 7) };
        let points = (1..=10_000).map(|round| (round, value(round))).collect_vec();
        let downsampled = downsample(&points, 40);
        assert!(downsampled.len() <= 82 && downsampled.is_sorted());
        assert!([0, 4320, 9999].iter().all(|&n| downsampled.contains(&points[n])));
        assert_eq!(downsample(&points[..80], 40), points[..80]);
    }
}
