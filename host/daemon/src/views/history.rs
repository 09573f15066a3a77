//! Makes the views of events and rounds.

use schedhost_api::views::{EventDetail, EventView, RoundView};
use schedhost_core::{Event, EventKind, Job, Level, Member, Round};

pub(crate) fn event(job: &Job, number: u64, event: &Event) -> EventView {
    let detail = match &event.what {
        EventKind::Span(span) => EventDetail::Span {
            slot: job.members.get(span.member.index).map(Member::slot),
            phase: span.phase,
            round: span.round,
            duration: span.end.since(span.start),
        },
        other => {
            let (level, text) = other.note().unwrap_or((Level::Info, String::new()));
            EventDetail::Note { level, text }
        }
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
        link: round.link(),
    }
}
