//! Stores a project as it was submitted, and unpacks the files that are downloaded from machines.
//!
//! A client [`capture`]s a folder as a [`Snapshot`], which a [`BlobStore`] receives.
//! The [`Delta`] between two snapshots is sent
//! to a machine. Downloaded results go through [`unpack`] and [`merge`]. Data sets
//! are never captured, only [`list`]ed.

mod blob_store;
mod cache;
mod capture;
mod delta;
mod disk;
mod disk_guard;
mod entry;
mod error;
mod link;
mod listing;
mod merge;
mod rules;
mod snapshot;
mod store_folder;
mod unpack;
mod upload;
mod walk;

pub use blob_store::BlobStore;
pub use capture::capture;
pub use delta::Delta;
pub use disk_guard::DiskGuard;
pub use entry::{Blob, Node, SnapshotEntry};
pub use error::Error;
pub use listing::{Listing, list};
pub use merge::merge;
pub use rules::{Excluded, IgnoreRules, Reserved};
pub use snapshot::Snapshot;
pub use unpack::{is_within_path_limits, local_target, unpack};
pub use walk::{Survey, survey};
