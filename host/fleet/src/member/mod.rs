//! Holds the parts of a [`Workspace`](crate::Workspace): a member's folder, the environment that
//! its processes inherit, and the starting and signalling of those processes.

mod environment;
mod folder;
mod hooks;
mod signaller;
mod spawner;

pub(crate) use environment::InheritedEnvironment;
pub(crate) use folder::MemberFolder;
pub use folder::retired_path;
pub(crate) use signaller::{Signaller, has_descendants};
pub(crate) use spawner::Spawner;
