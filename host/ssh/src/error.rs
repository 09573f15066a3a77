//! The SSH error type, which tells a caller whether to retry, ask a question or give up.

use std::fmt::Display;

use crate::Question;

/// A failure to connect or to open a stream. Its text names the hop, the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    kind: ErrorKind,
}

#[derive(Clone, Debug)]
enum ErrorKind {
    Transient,
    Permanent,
    Unanswered(Question),
}

impl Error {
    /// Returns the question whose answer would let the next attempt go further, if there is one.
    pub fn question(&self) -> Option<&Question> {
        match &self.kind {
            ErrorKind::Unanswered(question) => Some(question),
            _ => None,
        }
    }

    /// Returns whether this is a network failure that may pass, as opposed to a refused key or a
    /// bad setting.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Transient)
    }

    pub(crate) fn network(cause: impl Display) -> Self {
        Self::transient(format!("{cause}; check that the machine is up and reachable"))
    }

    pub(crate) fn transient(message: impl Into<String>) -> Self {
        Self { message: sanitize(&message.into()), kind: ErrorKind::Transient }
    }

    pub(crate) fn permanent(message: impl Into<String>) -> Self {
        Self { message: sanitize(&message.into()), kind: ErrorKind::Permanent }
    }

    pub(crate) fn with_question(question: Question, cause: impl Display) -> Self {
        let message = format!("{cause}; answer on a terminal, or {}", question.alternative());
        Self { message, kind: ErrorKind::Unanswered(question) }
    }

    /// Prefixes the message with the place where the error happened.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    pub(crate) fn connection_closed() -> Self {
        Self::network("the connection was closed")
    }
}

/// Makes a message safe to print, because it may quote text from the server.
fn sanitize(message: &str) -> String {
    schedhost_core::one_line(message, 2000)
}

impl From<russh::Error> for Error {
    fn from(error: russh::Error) -> Self {
        use russh::Error::{Disconnect, HUP, IO, NoCommonAlgo, RecvError, SendError};
        match error {
            Disconnect | HUP | RecvError | SendError => Self::connection_closed(),
            IO(cause) => Self::network(cause.to_string().to_lowercase()),
            NoCommonAlgo { ours, theirs, .. } => Self::permanent(format!(
                "the server offers only {}; have it allow one of {}",
                theirs.join(","),
                ours.join(",")
            )),
            other => Self::network(other.to_string().to_lowercase()),
        }
    }
}
