//! An SSH client that follows the user's OpenSSH setup: a host that works with `ssh ALIAS` works
//! here.
//!
//! OpenSSH resolves its own configuration (`ssh -G`) and russh speaks the protocol. Nothing in
//! this crate prompts the user. When a person's answer is needed, the error carries a [`Question`].

mod auth;
mod connection;
mod destination;
mod environment;
mod error;
mod hop;
mod inbox;
mod key_file;
mod keyring;
mod known_hosts;
mod link;
mod question;
mod rented;
mod session;
mod stream;
mod target;
mod transport;

pub use connection::Connection;
#[doc(hidden)]
pub use environment::Environment;
pub use error::Error;
pub use question::{Answers, Question};
pub use rented::{Rented, ensure_key};
pub use stream::Stream;
pub use target::Target;
