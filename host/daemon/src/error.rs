//! Turns the failures of handlers into responses.

use std::io;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use schedhost_api::ApiError;
use schedhost_runtime::EngineError;
use tokio::task::JoinError;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A handler's failure. Any error that is not an [`ApiError`] already counts as the daemon's own.
#[derive(Debug)]
pub(crate) struct Error(pub ApiError);

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let Self(error) = self;
        tracing::debug!(code = ?error.code, "the request failed");
        let status = StatusCode::from_u16(error.code.http_status());
        (status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Json(error)).into_response()
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl From<EngineError> for Error {
    fn from(error: EngineError) -> Self {
        Self(match error {
            EngineError::Stopped => ApiError::unavailable(),
            EngineError::Store(_) | EngineError::Other(_) => ApiError::internal(error),
            _ => ApiError::invalid(error),
        })
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self(ApiError::internal(error))
    }
}

impl From<schedhost_store::Error> for Error {
    fn from(error: schedhost_store::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<schedhost_snapshot::Error> for Error {
    fn from(error: schedhost_snapshot::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        anyhow::Error::from(error).context("the scheduler failed to handle the request").into()
    }
}
