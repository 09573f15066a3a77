//! Holds the parts of a [`Workspace`](crate::Workspace): a member's folder, and the starting and
//! signalling of its processes.

mod control;
mod folder;
mod spawner;

pub(crate) use control::Control;
pub(crate) use folder::MemberFolder;
pub use folder::retired_path;
pub(crate) use spawner::Spawner;
