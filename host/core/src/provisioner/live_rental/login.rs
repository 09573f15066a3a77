//! Whether the host can log in to a rented machine over SSH.

use std::time::Duration;

use crate::Timestamp;

pub enum Login {
    /// No login has been tried since the host or the machine started.
    Untried,
    LoggedIn,
    Failing {
        since: Timestamp,
        /// The reason for the latest failure.
        reason: String,
    },
}

impl Login {
    pub fn is_logged_in(&self) -> bool {
        matches!(self, Self::LoggedIn)
    }

    pub fn failure(&self) -> Option<&str> {
        match self {
            Self::Failing { reason, .. } => Some(reason),
            Self::Untried | Self::LoggedIn => None,
        }
    }

    pub fn fail(&mut self, reason: String, now: Timestamp) {
        let since = match self {
            Self::Failing { since, .. } => *since,
            Self::Untried | Self::LoggedIn => now,
        };
        *self = Self::Failing { since, reason };
    }

    /// Keeps `span` from counting towards the time for which logins have failed.
    pub fn extend_timeout(&mut self, span: Duration) {
        if let Self::Failing { since, .. } = self {
            *since = *since + span;
        }
    }
}
