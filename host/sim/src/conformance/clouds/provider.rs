//! The providers that a cloud adapter can be tested against.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use schedhost_core::{Timestamp, access::CloudIo};

use super::recording::Recording;

/// The source of the replies to the adapter's requests.
pub enum Provider {
    Live(Live),
    Recorded(Box<Recording>),
    /// There is no provider, so only the rules that need no successful reply can be tested.
    Nobody,
}

/// A provider, or a stand-in for one, at which machines are really made.
pub struct Live {
    pub cloud_io: Arc<dyn CloudIo>,
    /// The same cloud I/O, but with an invalid key.
    pub wrong_key_io: Option<Arc<dyn CloudIo>>,
    /// A tag for this run's labels, made of lower-case letters and digits, that no other run has.
    pub tag: String,
    pub now: Timestamp,
    /// Builds an order's watchdog script from its expiry and how long it may be left unattended.
    pub watchdog: fn(Option<Timestamp>, Duration) -> String,
    /// How long a machine may take to start, to be listed, or to disappear.
    pub timeout: Duration,
    /// Setting this flag ends the test early. The machines that it created are still destroyed.
    pub interrupted: Arc<AtomicBool>,
}
