//! The sections of the HTML report that describe one job.

use std::collections::BTreeSet;

use itertools::Itertools;
use maud::{Markup, html};
use schedhost_core::{Job, Level, Metrics, Round, Timestamp, counted, dollars, format_duration};

use super::{
    curves,
    elements::{MAX_METRICS, badge, date, figure, truncation_note},
    lanes, rentals, usage,
};
use crate::{
    History, format,
    timeline::{Activity, Timeline},
    urgent_first,
};

const MAX_ROUNDS: usize = 100;
const MAX_NOTES: usize = 100;
const MAX_ERROR_LINES: usize = 100;

pub fn page(history: &History, now: Timestamp) -> Markup {
    html! {
        header { h1 { (format::name(&history.job.spec.name)) } (badge(history.job.state())) }
        (details(history, now))
    }
}

pub fn details(history: &History, now: Timestamp) -> Markup {
    let timeline = Timeline::new(history, now);
    let means = history.rounds.iter().map(Round::metrics).collect_vec();
    let names: BTreeSet<_> = means.iter().flat_map(Metrics::keys).map(String::as_str).collect();
    let shown = names.iter().copied().take(MAX_METRICS).collect_vec();
    html! {
        (facts(history.job, &timeline))
        (failure_details(history))
        (figures(history, &timeline, now))
        (lanes::timeline(&timeline))
        (lanes::phases(&timeline))
        (usage::section(history.job))
        (rentals::section(history.rentals, now))
        @if !shown.is_empty() {
            section {
                h2 { "Metrics by round" }
                (curves::by_round(&shown, history.rounds, &means))
                (truncation_note(shown.len(), names.len(), "metrics"))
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

/// Returns the job's own metrics, plus the last round's means for names that it did not report.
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
            @for (key, value) in format::matrix(job) { li { code { (format::name(key)) "=" (value) } } }
        }
    }
}

fn failure_details(history: &History) -> Markup {
    let output = history.error_output.map(str::trim_end).filter(|output| !output.is_empty());
    let output =
        output.map(|text| text.lines().tail(MAX_ERROR_LINES).map(format::sentence).join("\n"));
    html! {
        @if history.reason().is_some() || output.is_some() {
            section.trouble.(history.job.state()) {
                @if let Some(reason) = history.reason() { p { (format::sentence(&reason)) } }
                @if let Some(output) = output { pre { (output) } }
            }
        }
    }
}

fn figures(history: &History, timeline: &Timeline, now: Timestamp) -> Markup {
    let Some(window) = timeline.window else { return html! {} };
    let queued = window.start.since(history.job.submitted);
    let queued =
        (queued.as_secs() > 0).then(|| format!("after {} in the queue", format_duration(queued)));
    let times = history.rounds.iter().map(|round| round.ended.since(round.started));
    let median = times.sorted().nth(history.rounds.len() / 2);
    let after_setup = (timeline.training_share_after_setup())
        .map(|share| format!("{} after set-up", format::percent(Some(share))));
    let share = format::percent(timeline.totals().share(Activity::Train));
    let committed = history.job.training.committed;
    let metrics = final_metrics(history);
    let source = |name| match history.rounds.last() {
        Some(round) if !history.job.metrics.contains_key(name) => format!("round {}", round.number),
        _ if history.job.state().has_ended() => "final".into(),
        _ => "so far".into(),
    };
    html! {
        dl.figures {
            (figure("Wall time", format_duration(window.length()), queued))
            @if let Some(sgd) = history.job.spec.local_sgd {
                @let rounds = html! { (committed) small { " of " (sgd.rounds) } };
                (figure("Rounds", rounds, median.map(|time| format!("median {}", format_duration(time)))))
            }
            (figure(&format!("Time spent {}", timeline.work_label()), share, after_setup))
            @if let Some(cost) = history.cost(now) {
                (figure("Cost", dollars(cost), Some(counted(history.rentals.len(), "rental"))))
            }
            @for (name, &value) in metrics.iter().take(MAX_METRICS) {
                (figure(&format::name(name), format::metric(history.job, name, value), Some(source(name))))
            }
        }
        (truncation_note(MAX_METRICS, metrics.len(), "metrics"))
    }
}

fn rounds(&History { job, rounds, .. }: &History, means: &[Metrics], names: &[&str]) -> Markup {
    let stride = rounds.len().div_ceil(MAX_ROUNDS);
    let is_shown = |&n: &usize| n == 0 || (n + 1) % stride == 0 || n + 1 == rounds.len();
    let shown = (0..rounds.len()).filter(is_shown).collect_vec();
    let uses_link = rounds.iter().any(|round| round.link().received_bytes > 0);
    html! {
        section {
            h2 { "Rounds" }
            div.scroll { table {
                thead { tr {
                    th { "round" } th { "time" } th { "workers" } th { "samples" }
                    @if uses_link { th { "sent" } th { "received" } th { "time on the link" } }
                    @for name in names { th { (format::name(name)) } }
                } }
                tbody { @for (round, means) in shown.iter().map(|&n| (&rounds[n], &means[n])) { tr {
                    td { (round.number) }
                    td { (format_duration(round.ended.since(round.started))) }
                    td { (round.work.len()) }
                    td { (round.samples()) }
                    @if uses_link {
                        @let link = round.link();
                        td { (format::bytes(link.sent_bytes)) }
                        td { (format::bytes(link.received_bytes)) }
                        td { (format_duration(link.time)) }
                    }
                    @for name in names { (metric_cell(job, means, name)) }
                } } }
            } }
            (truncation_note(shown.len(), rounds.len(), "rounds, evenly spaced"))
        }
    }
}

pub fn metric_cell(job: &Job, metrics: &Metrics, name: &str) -> Markup {
    let value = metrics.get(name).map(|&value| format::metric(job, name, value));
    html! { td { (value.as_deref().unwrap_or(format::NONE)) } }
}

fn notes(history: &History, start: Timestamp) -> Markup {
    let notes = history.events.iter().filter_map(|event| Some((event.at, event.what.note()?)));
    let notes = notes.collect_vec();
    let notes = notes.iter().map(|(at, (level, text))| (*at, *level == Level::Warning, text));
    let notes = notes.enumerate().collect_vec();
    let mut shown = urgent_first(&notes, MAX_NOTES, |&(_, (_, is_warning, _))| is_warning);
    shown.sort_by_key(|&&(n, (at, ..))| (at, n));
    html! {
        @if !notes.is_empty() {
            section {
                h2 { "Notes" }
                ol.notes { @for &&(_, (at, is_warning, text)) in &shown { li.warning[is_warning] {
                    span title=(date(at)) {
                        @if at < start { "−" (format_duration(start.since(at))) }
                        @else { (format_duration(at.since(start))) }
                    }
                    p { @if is_warning { strong { "Warning: " } } (format::sentence(text)) }
                } } }
                (truncation_note(shown.len(), notes.len(), "notes, warnings before others"))
            }
        }
    }
}

fn commands(job: &Job) -> Markup {
    let quoted = |word: &String| {
        let word = word.lines().map(format::sentence).join("\n");
        shlex::try_quote(&word).map_or_else(|_| word.clone(), Into::into)
    };
    html! {
        section {
            h2 { "Command" }
            @for role in &job.spec.roles {
                @if job.spec.roles.len() > 1 { h3 { (format::name(&role.name)) } }
                pre { (role.command.iter().map(quoted).join(" ")) }
            }
        }
    }
}
