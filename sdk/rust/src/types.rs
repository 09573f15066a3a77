//! Conveniences for the types that all kinds of plugin share.

use crate::{Needs, Progress, Role};

impl Role {
    /// One that cannot start without all of its slots.
    pub fn new(name: &str, slots: u32, needs: Needs) -> Self {
        Self { name: name.into(), slots, min_slots: slots, needs, labels: Vec::new() }
    }

    /// Whether the job ends when this role does.
    pub fn leads(&self) -> bool {
        holds(&self.labels, "leads")
    }

    /// Whether it may run on spot machines.
    pub fn allows_spot(&self) -> bool {
        holds(&self.labels, "spot")
    }
}

/// That of a job which has not run, and whose user has said nothing of its time.
impl Default for Progress {
    fn default() -> Self {
        Self {
            estimate: None,
            deadline: None,
            ran: 0,
            kept: 0,
            running_since: None,
            saved_at: None,
            fraction: None,
            throughput: None,
        }
    }
}

pub(crate) fn holds(labels: &[(String, String)], label: &str) -> bool {
    labels.iter().any(|(name, value)| name == label && value == "true")
}
