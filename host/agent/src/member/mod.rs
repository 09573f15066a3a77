//! Manages a member's folder, from its first copy of the project to its removal.

pub mod enter;
pub mod external_task;
pub mod folder;
pub mod outputs;
pub mod retirement;
