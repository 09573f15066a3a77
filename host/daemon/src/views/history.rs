//! Makes the views of events and rounds.

use schedhost_api::views::{EventDetail, EventView, RoundView};
use schedhost_core::{Event, EventKind, Job, Member, Round};

pub(crate) fn event(job: &Job, number: u64, event: &Event) -> EventView {
    let detail = match &event.what {
        EventKind::Note(level, text) => EventDetail::Note { level: *level, text: text.clone() },
        EventKind::Span(span) => EventDetail::Span {
            slot: job.members.get(span.member.index).map(Member::slot),
            phase: span.phase,
            round: span.round,
            duration: span.end.since(span.start),
        },
    };
    EventView { number, at: event.at, detail }
}

pub(crate) fn round(round: &Round) -> RoundView {
    RoundView {
        number: round.number,
        started: round.started,
        ended: round.ended,
        workers: round.work.len(),
        samples: round.samples(),
        metrics: round.metrics(),
    }
}
