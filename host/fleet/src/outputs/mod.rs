//! Finds what a member wrote, and downloads it.

mod download;
mod written;

pub(crate) use download::OutputDownload;
pub use download::remove_spool;
pub(crate) use written::outputs_of;
