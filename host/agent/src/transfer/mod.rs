//! Receives and sends files.

mod archive;
pub mod download;
pub mod reuse;
pub mod upload;
