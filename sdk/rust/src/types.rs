//! Conveniences for the types that all kinds of plugin share.

use crate::{Needs, Progress, Role};

impl Role {
    /// Creates a role that needs all of its slots in order to start.
    pub fn new(name: &str, slots: u32, needs: Needs) -> Self {
        Self { name: name.into(), slots, min_slots: slots, needs, labels: Vec::new() }
    }

    /// Returns whether the job ends when this role does.
    pub fn leads(&self) -> bool {
        is_label_true(&self.labels, "leads")
    }

    /// Returns whether the role may run on spot machines.
    pub fn allows_spot(&self) -> bool {
        is_label_true(&self.labels, "spot")
    }
}

/// The default is the progress of a job that has not run, and has no estimate or deadline.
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

pub(crate) fn is_label_true(labels: &[(String, String)], label: &str) -> bool {
    labels.iter().any(|(name, value)| name == label && value == "true")
}
