//! The keys of `schedhost.toml`, and how a job's keys become the specs that the scheduler runs.
//!
//! A client parses the [`config`], applies its flags, calls [`inspect_files`], and puts the results
//! in a [`draft::JobRequest`]. A [`draft::Drafter`] needs none of the client's files to validate it.

pub mod config;
pub mod draft;
mod inspect;
mod matrix;

pub use inspect::inspect_files;
