//! What tasks and threads tell the engine.

use std::sync::Arc;

use schedhost_core::{Event, EventKind, Input, JobId, Level};
use schedhost_fleet::MachineEvent;

use crate::now;

pub(crate) enum Report {
    Input(Input),
    Event(JobId, Event),
    MachineEvent(String, MachineEvent),
    /// A policy's thread has a reply ready.
    PolicyReplied,
    /// The logs of these failed jobs have been searched, and their hints have been sent as events.
    HintsSent(Vec<JobId>),
}

/// Sends reports to the engine. A report is dropped if the engine has exited, which is safe because
/// the next engine finds out the same things again.
#[derive(Clone)]
pub(crate) struct ReportSender(Arc<dyn Fn(Report) + Send + Sync>);

impl ReportSender {
    pub fn new(send: impl Fn(Report) + Send + Sync + 'static) -> Self {
        Self(Arc::new(send))
    }

    pub fn send(&self, report: Report) {
        (self.0)(report);
    }

    pub fn input(&self, input: Input) {
        self.send(Report::Input(input));
    }

    pub fn event(&self, job: JobId, what: EventKind) {
        self.send(Report::Event(job, Event { at: now(), what }));
    }

    pub fn warn(&self, job: JobId, text: String) {
        self.event(job, EventKind::Note(Level::Warning, text));
    }
}
