//! The records of a job's events and rounds.

use std::collections::BTreeMap;

use schedhost_core as domain;

use super::{Record, Timestamp, member::MemberId};

record! {
    struct Event for domain::Event {
        at: Timestamp,
        what: EventKind,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum EventKind for domain::EventKind {
        Note(level: Level, text: String),
        Span(span: Span),
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Level for domain::Level {
        Info,
        Warning,
    }
}

record! {
    struct Span for domain::Span {
        member: MemberId,
        phase: Phase,
        round: Option<u32>,
        start: Timestamp,
        end: Timestamp,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Phase for domain::Phase {
        Setup,
        Send,
        Train,
        Receive,
    }
}

record! {
    struct Round for domain::Round {
        number: u32,
        started: Timestamp,
        ended: Timestamp,
        work: BTreeMap<u32, Work>,
    }
}

record! {
    struct Work for domain::Work {
        samples: u64,
        steps: u64,
        seconds: f64,
        metrics: BTreeMap<String, f64>,
    }
}
