//! SSH as people have it: a host that works with `ssh ALIAS` works here.
//!
//! OpenSSH resolves its own configuration (`ssh -G`) and russh speaks the protocol. Nothing in
//! this crate prompts: what only a person can answer comes back as a [`Question`].

mod auth;
mod carrier;
mod connection;
mod destination;
mod environment;
mod error;
mod hop;
mod key_file;
mod keyring;
mod known_hosts;
mod link;
mod question;
mod rented;
mod stream;
mod target;

pub use connection::Connection;
#[doc(hidden)]
pub use environment::Environment;
pub use error::Error;
pub use question::{Answers, Question};
pub use rented::{Rented, ensure_key};
pub use stream::Stream;
pub use target::Target;
