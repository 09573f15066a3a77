//! Takes snapshots of a checkpoint while the host is away: see docs/concepts/checkpoints.md.
//!
//! `schedule` decides when to look, `snapshotter` decides whether to copy, from the `changes` that
//! it sees, and `store` keeps the copies. The host judges which of them is whole.

mod changes;
pub mod schedule;
mod snapshotter;
pub mod store;
