//! The body of every response that is not a success.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    /// A message for the user, with the cause and the remedy.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// The request is malformed, or asks for something that the daemon refuses.
    Invalid,
    /// The caller may not use this daemon.
    Forbidden,
    NotFound,
    /// The jobs may cost money, and neither the caller nor a budget has agreed to that.
    ConsentRequired,
    /// The client and the daemon are of different versions.
    VersionMismatch,
    /// The daemon is shutting down and did nothing, so it is safe to ask the next daemon.
    Unavailable,
    /// The daemon failed, for example to read its records.
    Internal,
}

impl ApiError {
    /// Makes an error whose message includes the causes of `error`, if it is one that has any.
    pub fn new(code: ErrorCode, error: impl Display) -> Self {
        Self { code, message: format!("{error:#}") }
    }

    pub fn invalid(error: impl Display) -> Self {
        Self::new(ErrorCode::Invalid, error)
    }

    pub fn not_found(error: impl Display) -> Self {
        Self::new(ErrorCode::NotFound, error)
    }

    pub fn internal(error: impl Display) -> Self {
        Self::new(ErrorCode::Internal, error)
    }

    pub fn unavailable() -> Self {
        Self::new(ErrorCode::Unavailable, "the scheduler is shutting down; try again")
    }
}

impl ErrorCode {
    pub fn http_status(self) -> u16 {
        match self {
            Self::Invalid | Self::VersionMismatch => 400,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::ConsentRequired => 409,
            Self::Internal => 500,
            Self::Unavailable => 503,
        }
    }
}
