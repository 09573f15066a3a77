//! Defines the crate's errors, which separate real failures from lost connections.

use std::{io, path::Path, time::Duration};

use schedhost_protocol::{Failure, ProtocolError};

/// A step that failed for a reason other than the connection.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What kind of failure an [`Error`] is.
#[derive(Clone, Debug, PartialEq)]
pub enum ErrorKind {
    /// A command that installs packages, fetches data or runs `setup` exited with this code.
    CommandFailed {
        code: i32,
        error_line: Option<String>,
    },
    /// The project or the job asks for something that cannot be read or installed.
    InvalidProject,
    /// A data set is no longer what was submitted.
    DataChanged,
    /// A download has more bytes or files than its limit allows.
    TooLarge,
    /// One machine of a gang cannot connect to another.
    PeerUnreachable,
    /// Another scheduler has claimed the GPU with this index.
    GpuTaken {
        index: u32,
        owner: String,
    },
    /// The host's disk needs this many free bytes for the step to succeed.
    HostDiskFull {
        needed: u64,
    },
    /// Some other operation on the host failed, such as reading a file or binding a port.
    Host,
    MachineDiskFull,
    /// The machine's reply was malformed, or longer than expected.
    InvalidReply,
    /// Some other operation on the machine failed.
    Machine,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn on_host(message: impl ToString) -> Self {
        Self::new(ErrorKind::Host, message)
    }

    pub(crate) fn on_machine(message: impl ToString) -> Self {
        Self::new(ErrorKind::Machine, message)
    }

    pub(crate) fn invalid_reply(message: impl ToString) -> Self {
        Self::new(ErrorKind::InvalidReply, message)
    }

    pub(crate) fn invalid_project(message: impl ToString) -> Self {
        Self::new(ErrorKind::InvalidProject, message)
    }

    /// Returns a converter for I/O errors that concern `path` on the host.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| match schedhost_snapshot::Error::io("write", path, error) {
            schedhost_snapshot::Error::Io { cause, .. } => {
                Self::on_host(format!("{} on the host: {cause}", path.display()))
            }
            full => full.into(),
        }
    }

    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// Returns whether the same step may succeed later, or on another machine, with no change to
    /// the job. A lasting failure needs the user to change the job, its project or its data.
    pub fn is_transient(&self) -> bool {
        use ErrorKind::*;
        match self.kind {
            CommandFailed { .. } | InvalidProject | DataChanged | TooLarge => false,
            PeerUnreachable
            | GpuTaken { .. }
            | HostDiskFull { .. }
            | Host
            | MachineDiskFull
            | InvalidReply
            | Machine => true,
        }
    }

    pub(crate) fn is_host_disk_full(&self) -> bool {
        matches!(self.kind, ErrorKind::HostDiskFull { .. })
    }

    /// Prefixes the message with the name of the step that failed.
    pub(crate) fn during(self, step: &str) -> Self {
        Self { message: format!("{step} failed: {}", self.message), ..self }
    }
}

impl From<schedhost_snapshot::Error> for Error {
    fn from(error: schedhost_snapshot::Error) -> Self {
        use schedhost_snapshot::Error::{DownloadTooLarge, Full, TooManyFiles};
        let kind = match error {
            Full { needed, .. } => ErrorKind::HostDiskFull { needed },
            DownloadTooLarge(_) | TooManyFiles => ErrorKind::TooLarge,
            _ => ErrorKind::Host,
        };
        Self::new(kind, error)
    }
}

impl From<Failure> for Error {
    fn from(Failure { message, is_disk_full }: Failure) -> Self {
        let message = sanitize(message.as_bytes());
        if !is_disk_full {
            return Self::on_machine(message);
        }
        let remedy = "make room there, or give it another `workdir` or a rental more `disk`";
        Self::new(
            ErrorKind::MachineDiskFull,
            format!("{message}; the machine's disk is full; {remedy}"),
        )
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
    /// Returns whether the other side closed the stream, and did not stall or misbehave.
    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Link(why) if *why == ProtocolError::Closed.to_string())
    }

    pub fn link(why: impl ToString) -> Self {
        Self::Link(why.to_string())
    }

    pub fn stalled(timeout: Duration) -> Self {
        Self::Link(format!(
            "timed out: no progress for {}",
            schedhost_core::format_duration(timeout)
        ))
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
    tokio::task::spawn_blocking(work).await.map_err(Error::on_host)?
}

/// Makes text from a machine safe to print on one line of a terminal.
pub(crate) fn sanitize(bytes: &[u8]) -> String {
    schedhost_core::one_line(String::from_utf8_lossy(bytes).trim(), 500)
}

/// Returns `headline`, followed by a failed command's error line if it printed one.
pub(crate) fn with_error_line(headline: &str, error_line: Option<&str>) -> String {
    match error_line {
        Some(error_line) => format!("{headline}: {error_line}"),
        None => headline.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naming_the_step_keeps_the_kind() {
        let kind = ErrorKind::CommandFailed { code: 3, error_line: None };
        let error = Error::new(kind.clone(), "it broke").during("fetching");
        assert_eq!(error.to_string(), "fetching failed: it broke");
        assert_eq!(error.kind(), &kind);
        assert!(!error.is_transient());
    }

    #[test]
    fn a_full_host_disk_is_told_from_other_io_errors() {
        let convert = Error::at(Path::new("."));
        let full = convert(io::ErrorKind::StorageFull.into());
        assert!(full.is_host_disk_full());
        assert!(full.is_transient());
        assert_eq!(convert(io::ErrorKind::NotFound.into()).kind(), &ErrorKind::Host);
    }
}
