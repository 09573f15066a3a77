//! Ties each request to its path and to the type of its response.

use serde::{Serialize, de::DeserializeOwned};

/// A request that is posted as JSON, and answered with JSON.
pub trait Request: Serialize + DeserializeOwned + Send + Sync + 'static {
    type Response: Serialize + DeserializeOwned + Send + 'static;

    const PATH: &'static str;
    /// Whether the request may be sent again when it is unknown if the daemon carried it out.
    const IS_REPEATABLE: bool = true;
}

/// The paths of the routes that stream bytes or lines, and so have no [`Request`] type.
pub mod paths {
    /// A `PUT` stores the body as a blob, such as a plugin's code.
    pub const BLOBS: &str = "/api/v1/blobs";
    /// A `PUT` stores the snapshot that the body streams.
    pub const SNAPSHOTS: &str = "/api/v1/snapshots";
    /// A `POST` of [`LastCapture`](crate::requests::LastCapture) returns bytes.
    pub const LAST_CAPTURE: &str = "/api/v1/snapshots/last-capture";
    /// A `POST` of [`ReadFile`](crate::requests::ReadFile) returns bytes.
    pub const FILE: &str = "/api/v1/files/read";
    /// A `POST` of [`Watch`](crate::requests::Watch) returns lines of JSON.
    pub const EVENTS: &str = "/api/v1/events";
}

/// Implements [`Request`] for a repeatable request.
macro_rules! route {
    ($path:literal: $request:ty => $response:ty) => {
        impl $crate::request::Request for $request {
            type Response = $response;

            const PATH: &'static str = concat!("/api/v1", $path);
        }
    };
}

pub(crate) use route;
