//! The project as it was submitted, and files coming home.
//!
//! A [`Vault`] captures a folder as a [`Snapshot`]. The [`Delta`] between two snapshots travels to
//! a machine as a tar stream. Results return through [`unpack`] and [`merge`]. Data sets are never
//! captured, only [`list`]ed.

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
mod vault;
mod walk;

pub use delta::Delta;
pub use error::Error;
pub use listing::{Listing, list};
pub use merge::merge;
pub use room::Room;
pub use rules::Rules;
pub use snapshot::Snapshot;
pub use unpack::{is_manageable, local_target, unpack};
pub use vault::Vault;
pub use walk::{Excluded, Survey, survey};
