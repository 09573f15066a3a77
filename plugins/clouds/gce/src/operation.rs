//! Reads Google's operations. A request that changes something returns an operation at once, and
//! the operation succeeds or fails later.

use schedhost_sdk::cloud::Fault;
use serde::Deserialize;

use crate::api;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    pub name: String,
    status: String,
    http_error_status_code: Option<u16>,
    error: Option<Errors>,
}

#[derive(Deserialize)]
struct Errors {
    #[serde(default)]
    errors: Vec<Error>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Error {
    code: String,
    message: String,
}

impl Operation {
    /// Returns how the operation ended, or `None` while it is still running.
    pub fn outcome(&self) -> Option<Result<(), Fault>> {
        let outcome = || self.error.as_ref().map_or(Ok(()), |error| Err(self.fault(error)));
        (self.status == "DONE").then(outcome)
    }

    fn fault(&self, errors: &Errors) -> Fault {
        let unexplained = Error::default();
        let Error { code, message } = errors.errors.first().unwrap_or(&unexplained);
        let message = format!("Google says: {message} ({code})");
        match (code.as_str(), self.http_error_status_code) {
            ("QUOTA_EXCEEDED", _) => api::out_of_quota(message),
            ("RESOURCE_NOT_READY" | "RESOURCE_OPERATION_RATE_EXCEEDED", _) => Fault::Busy(message),
            // The VM was preempted, or vanished, while it was starting.
            ("UNSUPPORTED_OPERATION" | "RESOURCE_NOT_FOUND", _) => Fault::Unavailable(message),
            (code, _) if code.contains("POOL_") => Fault::Unavailable(message),
            (_, Some(400 | 412)) => Fault::Invalid(message),
            (_, Some(401 | 403)) => Fault::Denied(message),
            _ => Fault::Unavailable(message),
        }
    }
}
