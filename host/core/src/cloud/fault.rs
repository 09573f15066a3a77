//! The ways in which a call to a cloud fails. `wit/cloud.wit` explains each.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unknown(String),
}

impl Fault {
    /// Returns the fault for a reply that does not belong to its call.
    pub(crate) fn wrong_reply() -> Self {
        Self::Unknown("its adapter returned the wrong kind of reply".into())
    }

    pub(crate) fn message(&self) -> &str {
        let (Self::Unavailable(message)
        | Self::Busy(message)
        | Self::Denied(message)
        | Self::Invalid(message)
        | Self::Unknown(message)) = self;
        message
    }
}
