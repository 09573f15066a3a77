//! Defines the crate's errors, which separate real failures from lost connections.

use std::{io, path::Path};

/// A step that failed for a reason other than the connection.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    /// The exit code, if a set-up command failed.
    pub exit_code: Option<i32>,
    /// The free bytes that the host's disk needs, if the step failed for lack of space.
    pub free_bytes_needed: Option<u64>,
}

impl Error {
    pub(crate) fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), exit_code: None, free_bytes_needed: None }
    }

    /// Returns a converter for I/O errors that concern `path` on the host.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| match schedhost_snapshot::Error::io("write", path, error) {
            schedhost_snapshot::Error::Io { cause, .. } => {
                Self::new(format!("{} on the host: {cause}", path.display()))
            }
            full => full.into(),
        }
    }

    pub(crate) fn with_code(self, code: i32) -> Self {
        Self { exit_code: Some(code), ..self }
    }

    /// Replaces the start of a failed command's message with `what`, and keeps its error line.
    pub(crate) fn renamed(self, what: &str) -> Self {
        let error_line =
            self.message.split_once(": ").map(|(_, error_line)| format!(": {error_line}"));
        Self::new(format!("{what}{}", error_line.unwrap_or_default()))
    }

    /// Prefixes the message with the name of the step that failed.
    pub(crate) fn during(self, step: &str) -> Self {
        Self { message: format!("{step} failed: {}", self.message), ..self }
    }
}

impl From<schedhost_snapshot::Error> for Error {
    fn from(error: schedhost_snapshot::Error) -> Self {
        match error {
            schedhost_snapshot::Error::Full { needed, .. } => {
                Self { free_bytes_needed: Some(needed), ..Self::new(error) }
            }
            _ => Self::new(error),
        }
    }
}

/// The reason why one try at a step failed.
#[derive(Debug)]
pub(crate) enum TryError {
    /// The connection was lost, so the step is worth repeating on the next one.
    Link(String),
    Failed(Error),
}

impl TryError {
    pub fn link(why: impl ToString) -> Self {
        Self::Link(why.to_string())
    }
}

impl From<Error> for TryError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Runs file work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::new)?
}

/// Makes text from a machine safe to print on one line of a terminal.
pub(crate) fn sanitize(bytes: &[u8]) -> String {
    schedhost_core::one_line(String::from_utf8_lossy(bytes).trim(), 500)
}
