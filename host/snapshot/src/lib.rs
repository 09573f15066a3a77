//! The project as it was submitted, and files coming home.
//!
//! A [`BlobStore`] captures a folder as a [`Snapshot`]. The [`Delta`] between two snapshots travels to
//! a machine as a tar stream. Results return through [`unpack`] and [`merge`]. Data sets are never
//! captured, only [`list`]ed.

mod blob_store;
mod cache;
mod capture;
mod delta;
mod disk;
mod error;
mod link;
mod listing;
mod merge;
mod room;
mod rules;
mod snapshot;
mod unpack;
mod walk;

pub use blob_store::BlobStore;
pub use delta::Delta;
pub use error::Error;
pub use listing::{Listing, list};
pub use merge::merge;
pub use room::DiskGuard;
pub use rules::Rules;
pub use snapshot::Snapshot;
pub use unpack::{is_manageable, local_target, unpack};
pub use walk::{Excluded, Survey, survey};
