use std::{io, path::Path};

/// A step that failed for a reason other than the connection.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    /// That of a set-up command.
    pub exit_code: Option<i32>,
    /// The bytes that the host's disk must have room for, if that is what was wrong.
    pub room_needed: Option<u64>,
}

impl Error {
    pub(crate) fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), exit_code: None, room_needed: None }
    }

    /// A failure with a file on the host.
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

    /// Replaces what a failed command's message says before its own last words.
    pub(crate) fn renamed(self, what: &str) -> Self {
        let words = self.message.split_once(": ").map(|(_, words)| format!(": {words}"));
        Self::new(format!("{what}{}", words.unwrap_or_default()))
    }

    /// Says which step it was.
    pub(crate) fn during(self, step: &str) -> Self {
        Self { message: format!("{step} failed: {}", self.message), ..self }
    }
}

impl From<schedhost_snapshot::Error> for Error {
    fn from(error: schedhost_snapshot::Error) -> Self {
        match error {
            schedhost_snapshot::Error::Full { needed, .. } => {
                Self { room_needed: Some(needed), ..Self::new(error) }
            }
            _ => Self::new(error),
        }
    }
}

/// Why one try at a step came to nothing.
#[derive(Debug)]
pub(crate) enum TryError {
    /// Worth repeating on the next connection.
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

/// A machine's text, made fit for one line of a terminal.
pub(crate) fn tame(bytes: &[u8]) -> String {
    schedhost_core::one_line(String::from_utf8_lossy(bytes).trim(), 500)
}
