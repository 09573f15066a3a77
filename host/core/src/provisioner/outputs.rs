//! What a rental tells the scheduler, and what it asks of the provisioner's other parts.

use std::time::Duration;

use crate::{Cause, CloudCall, Level, Timestamp};

/// The reason given for a revocation. It follows the machine's name in a message.
pub(crate) const REVOKED_REASON: &str = "was taken back by its provider";

/// An event about a rental that the scheduler must handle.
pub(crate) enum RentalEvent {
    /// The rental's jobs are to be given this note, which follows the machine's name.
    Note(Level, String),
    Ready,
    /// The rental is ending, and its members can still be stopped gracefully.
    Draining,
    /// The provider revoked the rental while it drained, after its end already had another cause.
    RevokedWhileDraining,
    /// The machine is gone or is being destroyed, so nothing more can be downloaded from it.
    Lost,
    /// The machine failed to start. If `is_permanent`, no other offer would do better.
    FailedToStart {
        is_permanent: bool,
    },
    /// The provider has answered a call about the rental.
    Observed,
    Ended,
}

/// An effect that a rental has outside itself.
pub enum Output {
    Event(RentalEvent),
    Call(CloudCall),
    /// Nothing more is to be rented on the rental's cloud, for this reason.
    HaltCloud(String),
    /// The rental's offer is to be hidden for `span`, because it failed to start.
    HideOffer {
        cause: Cause,
        span: Duration,
    },
    /// The rental's cloud is to be listed at once.
    ListNow,
    /// The host may not exit until it has listed the rental's cloud at or after this time.
    RequireListing(Timestamp),
}
