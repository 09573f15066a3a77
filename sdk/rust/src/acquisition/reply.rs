//! Collects the decisions of one call, and leaves out messages that the user has had already.

use std::collections::{BTreeMap, BTreeSet};

use super::Decision;
use crate::{JobId, Remark, Timestamp};

#[derive(Debug, Default)]
pub(super) struct Reply {
    decisions: Vec<Decision>,
    wake: Option<Timestamp>,
    /// What each job's user has been told. Unlike the other fields, this outlasts a call.
    sent: BTreeMap<JobId, SentMessages>,
}

#[derive(Debug, Default)]
struct SentMessages {
    explanation: Option<String>,
    warning_topics: BTreeSet<&'static str>,
}

impl Reply {
    pub fn push(&mut self, decision: Decision) {
        self.decisions.push(decision);
    }

    /// Asks for a call at `time`, unless an earlier one has been asked for.
    pub fn wake_at(&mut self, time: Timestamp) {
        self.wake = Some(self.wake.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn explain(&mut self, job: JobId, reason: &str) {
        let sent = self.sent.entry(job).or_default();
        if sent.explanation.as_deref() != Some(reason) {
            sent.explanation = Some(reason.into());
            self.push(Decision::Explain(Remark { job, text: reason.into() }));
        }
    }

    pub fn warn(&mut self, job: JobId, topic: &'static str, text: String) {
        let is_new = self.sent.entry(job).or_default().warning_topics.insert(topic);
        if is_new {
            self.push(Decision::Warn(Remark { job, text }));
        }
    }

    /// Records that the host has dropped a job's explanation, so that the same one is sent again.
    pub fn forget_explanation(&mut self, job: JobId) {
        if let Some(sent) = self.sent.get_mut(&job) {
            sent.explanation = None;
        }
    }

    pub fn forget_job(&mut self, job: JobId) {
        self.sent.remove(&job);
    }

    /// Returns the call's decisions, and leaves the reply empty for the next call.
    pub fn take_decisions(&mut self) -> Vec<Decision> {
        let mut decisions = std::mem::take(&mut self.decisions);
        decisions.extend(self.wake.take().map(Decision::WakeAt));
        decisions
    }
}
