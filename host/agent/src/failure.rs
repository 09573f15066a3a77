//! Turns I/O errors into failures that name their cause.

use std::{
    io::{self, ErrorKind},
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use schedhost_protocol::Failure;

pub type Result<T = ()> = std::result::Result<T, Failure>;

pub trait Context<T> {
    /// Describes an error as "cannot ACTION PATH: cause".
    fn cannot(self, action: &str, path: impl AsRef<Path>) -> Result<T>;

    /// Turns the error for a missing file into `None`.
    fn optional(self) -> io::Result<Option<T>>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(Into::into).map_err(|error| Failure {
            message: format!("cannot {action} {}: {}", path.as_ref().display(), describe(&error)),
            is_disk_full: matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded),
        })
    }

    fn optional(self) -> io::Result<Option<T>> {
        match self.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

/// Returns an error's text without its number, which means nothing to users.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

/// Locks a mutex. A panic in another request is no reason to fail this one.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
