//! All that the report says about one job.

use std::collections::BTreeSet;

use itertools::Itertools;
use maud::{Markup, html};
use schedhost_core::{EventKind, Job, Level, Metrics, Round, Timestamp, brief, counted, dollars};

use super::{MOST_METRICS, badge, curves, date, figure, lanes, rentals, showing};
use crate::{
    History, foremost,
    timeline::{Activity, Timeline},
    words,
};

const MOST_ROUNDS: usize = 100;
const MOST_NOTES: usize = 100;
const MOST_ERROR_LINES: usize = 100;

pub fn page(history: &History, now: Timestamp) -> Markup {
    html! {
        header { h1 { (words::name(&history.job.spec.name)) } (badge(history.job.state())) }
        (details(history, now))
    }
}

pub fn details(history: &History, now: Timestamp) -> Markup {
    let timeline = Timeline::new(history, now);
    let means = history.rounds.iter().map(Round::metrics).collect_vec();
    let names: BTreeSet<_> = means.iter().flat_map(Metrics::keys).map(String::as_str).collect();
    let shown = names.iter().copied().take(MOST_METRICS).collect_vec();
    html! {
        (facts(history.job, &timeline))
        (trouble(history))
        (figures(history, &timeline, now))
        (lanes::timeline(&timeline))
        (lanes::phases(&timeline))
        (rentals::section(history.rentals, now))
        @if !shown.is_empty() {
            section {
                h2 { "Metrics by round" }
                (curves::by_round(&shown, history.rounds, &means))
                (showing(shown.len(), names.len(), "metrics"))
            }
        }
        @if let Some(logged) = history.logged.filter(|logged| !logged.is_empty()) {
            section { h2 { "Metrics from the log" } (curves::logged(logged)) }
        }
        @if !history.rounds.is_empty() { (rounds(history, &means, &shown)) }
        (notes(history, timeline.window.map_or(history.job.submitted, |window| window.start)))
        (commands(history.job))
    }
}

/// The last round's means, unless the job reported a metric of the same name at its end.
pub fn final_metrics(history: &History) -> Metrics {
    let mut metrics = history.rounds.last().map(Round::metrics).unwrap_or_default();
    metrics.extend(history.job.metrics.clone());
    metrics
}

fn facts(job: &Job, timeline: &Timeline) -> Markup {
    let machines = job.members.iter().map(|member| &member.placement.machine).unique().count();
    html! {
        ul.facts {
            li { "job " (job.id) }
            @if let Some(window) = timeline.window {
                li {
                    (counted(timeline.lanes.len(), "worker")) " on "
                    (counted(machines, "machine"))
                }
                li { "started " (date(window.start)) }
            } @else {
                li { "submitted " (date(job.submitted)) }
            }
            @if let Some(revision) = &job.spec.revision { li { "commit " code { (revision) } } }
            @if job.attempts.len() > 1 { li { (job.attempts.len()) " attempts" } }
            @for (key, value) in words::matrix(job) { li { code { (words::name(key)) "=" (value) } } }
        }
    }
}

fn trouble(history: &History) -> Markup {
    let output = history.error_output.map(str::trim_end).filter(|output| !output.is_empty());
    let output =
        output.map(|text| text.lines().tail(MOST_ERROR_LINES).map(words::sentence).join("\n"));
    html! {
        @if history.reason().is_some() || output.is_some() {
            section.trouble.(history.job.state()) {
                @if let Some(reason) = history.reason() { p { (words::sentence(reason)) } }
                @if let Some(output) = output { pre { (output) } }
            }
        }
    }
}

fn figures(history: &History, timeline: &Timeline, now: Timestamp) -> Markup {
    let Some(window) = timeline.window else { return html! {} };
    let queued = window.start.since(history.job.submitted);
    let queued = (queued.as_secs() > 0).then(|| format!("after {} in the queue", brief(queued)));
    let times = history.rounds.iter().map(|round| round.ended.since(round.started));
    let median = times.sorted().nth(history.rounds.len() / 2);
    let after_setup = (timeline.training_share_after_setup())
        .map(|share| format!("{} after set-up", words::percent(Some(share))));
    let share = words::percent(timeline.totals().share(Activity::Train));
    let committed = history.job.training.committed;
    let metrics = final_metrics(history);
    let source = |name| match history.rounds.last() {
        Some(round) if !history.job.metrics.contains_key(name) => format!("round {}", round.number),
        _ if history.job.state().has_ended() => "final".into(),
        _ => "so far".into(),
    };
    html! {
        dl.figures {
            (figure("Wall time", brief(window.length()), queued))
            @if let Some(sgd) = history.job.spec.local_sgd {
                @let rounds = html! { (committed) small { " of " (sgd.rounds) } };
                (figure("Rounds", rounds, median.map(|time| format!("median {}", brief(time)))))
            }
            (figure(&format!("Time spent {}", timeline.work()), share, after_setup))
            @if let Some(cost) = history.cost(now) {
                (figure("Cost", dollars(cost), Some(counted(history.rentals.len(), "rental"))))
            }
            @for (name, &value) in metrics.iter().take(MOST_METRICS) {
                (figure(&words::name(name), words::metric(history.job, name, value), Some(source(name))))
            }
        }
        (showing(MOST_METRICS, metrics.len(), "metrics"))
    }
}

fn rounds(&History { job, rounds, .. }: &History, means: &[Metrics], names: &[&str]) -> Markup {
    let stride = rounds.len().div_ceil(MOST_ROUNDS);
    let is_shown = |&n: &usize| n == 0 || (n + 1) % stride == 0 || n + 1 == rounds.len();
    let shown = (0..rounds.len()).filter(is_shown).collect_vec();
    html! {
        section {
            h2 { "Rounds" }
            div.scroll { table {
                thead { tr {
                    th { "round" } th { "time" } th { "workers" } th { "samples" }
                    @for name in names { th { (words::name(name)) } }
                } }
                tbody { @for (round, means) in shown.iter().map(|&n| (&rounds[n], &means[n])) { tr {
                    td { (round.number) }
                    td { (brief(round.ended.since(round.started))) }
                    td { (round.work.len()) }
                    td { (round.samples()) }
                    @for name in names { (metric_cell(job, means, name)) }
                } } }
            } }
            (showing(shown.len(), rounds.len(), "rounds, evenly spaced"))
        }
    }
}

pub fn metric_cell(job: &Job, metrics: &Metrics, name: &str) -> Markup {
    let value = metrics.get(name).map(|&value| words::metric(job, name, value));
    html! { td { (value.as_deref().unwrap_or(words::NONE)) } }
}

fn notes(history: &History, start: Timestamp) -> Markup {
    let notes = history.events.iter().filter_map(|event| match &event.what {
        EventKind::Note(level, text) => Some((event.at, *level == Level::Warning, text)),
        EventKind::Span(_) => None,
    });
    let notes = notes.enumerate().collect_vec();
    let mut shown = foremost(&notes, MOST_NOTES, |&(_, (_, is_warning, _))| is_warning);
    shown.sort_by_key(|&&(n, (at, ..))| (at, n));
    html! {
        @if !notes.is_empty() {
            section {
                h2 { "Notes" }
                ol.notes { @for &&(_, (at, is_warning, text)) in &shown { li.warning[is_warning] {
                    span title=(date(at)) {
                        @if at < start { "−" (brief(start.since(at))) }
                        @else { (brief(at.since(start))) }
                    }
                    p { @if is_warning { strong { "Warning: " } } (words::sentence(text)) }
                } } }
                (showing(shown.len(), notes.len(), "notes, warnings before others"))
            }
        }
    }
}

fn commands(job: &Job) -> Markup {
    let quoted = |word: &String| {
        let word = word.lines().map(words::sentence).join("\n");
        shlex::try_quote(&word).map_or_else(|_| word.clone(), Into::into)
    };
    html! {
        section {
            h2 { "Command" }
            @for role in &job.spec.roles {
                @if job.spec.roles.len() > 1 { h3 { (words::name(&role.name)) } }
                pre { (role.command.iter().map(quoted).join(" ")) }
            }
        }
    }
}
