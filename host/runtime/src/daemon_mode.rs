//! How long a daemon runs.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DaemonMode {
    /// The daemon runs for as long as one command needs it.
    Command,
    /// The daemon runs until no job and no client is left.
    Background,
    /// The daemon runs until it is stopped.
    Serving,
}
