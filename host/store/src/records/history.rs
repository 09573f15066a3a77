//! The records of a job's events and rounds.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core as domain;

use super::{Record, Timestamp, member::MemberId, reason::Reason, spec::Compression};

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
        Resumed,
        SharesGpus,
        RunsOnCpus,
        Placed { attempt: usize, machines: Vec<String> },
        SlotsAdded { slots: Vec<String>, machines: Vec<String> },
        SlotsReplaced { slots: Vec<String>, machines: Vec<String> },
        SeesNoGpu,
        DeviceSkipped { device: ForeignDevice },
        Retried { retry: u32, retries: u32, reason: Reason },
        Requeued { reason: Reason },
        RequeuedWithSameSave { reason: Reason },
        RequeuedWithoutSave { reason: Reason },
        MetricsMissing { names: Vec<String> },
        OutputsMissing { reason: Reason },
        MachineDown { machine: String, why: String },
        MachineBack { machine: String },
        RentalGone { machine: String, cost: f64 },
        MemberGivenUp { reason: Reason },
        MemberReplaced { slot: String, reason: Reason },
        MemberDropped { slot: String, reason: Reason },
        WorkerFailed { reason: Reason, is_replaced: bool },
        WorkerEvicted { index: u32 },
        FrozenTensorsNotSaved { count: usize },
        SlowLink(advice: LinkAdvice),
        ResultLeftOut { round: u32, worker: String, why: String },
        ExternalSubmitted { title: String },
        ExternalWaiting { title: String, detail: String },
        ExternalStarted { title: String },
        ExternalRequeued { title: String, detail: String },
        ExternalCancelFailed { title: String, why: String, retry_period: Duration, job: u64 },
        ExternalCancelGivenUp { title: String, why: String },
        ExternalStatusUnavailable { scheduler: String, why: String },
    }
}

record! {
    struct ForeignDevice for domain::ForeignDevice {
        machine: String,
        index: u32,
        user: String,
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
        #[serde(default, skip_serializing_if = "Option::is_none")]
        schedule: Option<String>,
        #[serde(default)]
        link: LinkUse,
    }
}

record! {
    #[derive(Default)]
    struct LinkUse for domain::LinkUse {
        sent_bytes: u64,
        received_bytes: u64,
        time: Duration,
    }
}

record! {
    struct LinkAdvice for domain::LinkAdvice {
        link_time: Duration,
        training_time: Duration,
        compress: Option<Compression>,
        overlap: bool,
        rounds: u32,
    }
}
