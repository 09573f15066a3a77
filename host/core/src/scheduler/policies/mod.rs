//! Tells the two policies what has changed, and checks and applies their decisions.

pub(super) mod acquisition;
pub(super) mod acquisition_feed;
mod orders;
pub(super) mod placement;
mod wake_up;
