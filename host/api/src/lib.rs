//! The daemon's API: typed requests, the views that answer them, and a client.
//!
//! The API is HTTP/1.1 over any byte stream. Each request is a type that implements [`Request`], and
//! is posted as JSON to that type's path. `docs/contributing/api.md` lists them. Both ends must be
//! of the same version.

mod client;
mod configuration;
mod credentials;
mod error;
mod request;
pub mod requests;
mod selection;
mod update;
pub mod views;

pub use client::{Client, ClientError, Peer, Updates};
pub use configuration::{Configuration, PolicyChoice};
pub use credentials::{SessionCredentials, Submitter};
pub use error::{ApiError, ErrorCode};
pub use request::{Request, paths};
pub use selection::{Projects, Scope, Selection};
pub use update::Update;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The header in which each end states its [`VERSION`].
pub const VERSION_HEADER: &str = "schedhost-version";
