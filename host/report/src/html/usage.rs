//! The table of what each member of a job used.

use itertools::Itertools;
use maud::{Markup, html};
use schedhost_core::{Job, Member, Usage, UsageSummary};

use super::elements::truncation_note;
use crate::format;

const MAX_MEMBERS: usize = 100;

pub fn section(job: &Job) -> Markup {
    let sampled = job.members.iter().filter_map(|member| Some((member, member.usage?)));
    let sampled = sampled.collect_vec();
    let shown = &sampled[sampled.len().saturating_sub(MAX_MEMBERS)..];
    let labels = Usage::default().figures().map(|(label, _)| label);
    html! {
        @if !shown.is_empty() {
            section {
                h2 { "Usage" }
                div.scroll { table {
                    thead { tr {
                        th { "worker" }
                        @for label in labels { th { "mean " (label) } th { "peak " (label) } }
                    } }
                    tbody { @for (member, summary) in shown { (row(job, member, summary)) } }
                } }
                (truncation_note(shown.len(), sampled.len(), "workers, the latest ones"))
            }
        }
    }
}

fn row(job: &Job, member: &Member, summary: &UsageSummary) -> Markup {
    let name = format!("{} on {}", job.spec.slot_name(member.slot()), member.placement.machine);
    let figures = summary.mean().figures().into_iter().interleave(summary.peak().figures());
    html! {
        tr {
            td {
                (format::name(&name))
                @if job.attempts.len() > 1 { ", attempt " (member.attempt) }
            }
            @for (_, text) in figures { td { (text.as_deref().unwrap_or(format::NONE)) } }
        }
    }
}
