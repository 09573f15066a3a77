//! The protocol between the host and the agent on a machine: see docs/contributing/agent.md.
//!
//! A connection is any byte stream. It carries [`Frame`]s, which a [`Multiplexer`] sorts into one
//! [`Stream`] for each call. The host opens a call with a [`Request`], and the agent ends it with
//! the reply. [`Notice`]s and [`Event`]s belong to no call.
//!
//! This crate does no I/O, so the host's tasks and the agent's threads run the same code.

mod buffer;
pub mod checkpoint;
pub mod checkpoint_names;
pub mod command;
mod encoding;
mod error;
mod failure;
pub mod files;
mod frame;
pub mod gpu_claims;
pub mod machine;
mod mask;
pub mod member;
mod multiplexer;
mod notice;
pub mod process;
mod raw_path;
mod request;
pub mod transfer;
mod transfer_budget;
pub mod usage;
mod window;

pub use buffer::Buffer;
pub use encoding::{decode, encode};
pub use error::ProtocolError;
pub use failure::Failure;
pub use frame::{Frame, FrameKind, Header};
pub use mask::Mask;
pub use multiplexer::{Incoming, Message, Multiplexer, Stream};
pub use notice::{Event, Notice};
pub use raw_path::RawPath;
pub use request::{AnyRequest, Request};

/// The line that an agent prints before its first frame. Messages carry no field names, so the two
/// sides must have been built from the same sources.
pub const GREETING: &str = concat!("schedhost-agent ", env!("PROTOCOL_FINGERPRINT"));

/// The first argument of every run of the agent. It lets the host's own binary serve as one.
pub const AGENT_ARGUMENT: &str = "--agent";
