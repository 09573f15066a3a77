//! The error with which an agent answers a request.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub message: String,
    pub is_disk_full: bool,
}

impl Failure {
    pub fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), is_disk_full: false }
    }
}

impl From<crate::ProtocolError> for Failure {
    fn from(error: crate::ProtocolError) -> Self {
        Self::new(error)
    }
}
