//! What went wrong, and what a caller can do about it.

use std::fmt::Display;

use crate::Question;

/// A failure to connect or to open a stream. Its text names the hop, the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    kind: Kind,
}

#[derive(Clone, Debug)]
enum Kind {
    Transient,
    Permanent,
    Unanswered(Question),
}

impl Error {
    /// The question whose answer would let the next attempt go further.
    pub fn question(&self) -> Option<&Question> {
        match &self.kind {
            Kind::Unanswered(question) => Some(question),
            _ => None,
        }
    }

    /// Whether this is network trouble that may pass, as against a refused key or a bad setting.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, Kind::Transient)
    }

    pub(crate) fn network(cause: impl Display) -> Self {
        Self::transient(format!("{cause}; check that the machine is up and reachable"))
    }

    pub(crate) fn transient(message: impl Into<String>) -> Self {
        Self { message: tame(&message.into()), kind: Kind::Transient }
    }

    pub(crate) fn permanent(message: impl Into<String>) -> Self {
        Self { message: tame(&message.into()), kind: Kind::Permanent }
    }

    pub(crate) fn asking(question: Question, cause: impl Display) -> Self {
        let message = format!("{cause}; answer on a terminal, or {}", question.alternative());
        Self { message, kind: Kind::Unanswered(question) }
    }

    /// Says where it happened.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    pub(crate) fn hung_up() -> Self {
        Self::network("the connection was closed")
    }
}

/// A message may quote the server.
fn tame(message: &str) -> String {
    schedhost_core::one_line(message, 2000)
}

impl From<russh::Error> for Error {
    fn from(error: russh::Error) -> Self {
        use russh::Error::{Disconnect, HUP, IO, NoCommonAlgo, RecvError, SendError};
        match error {
            Disconnect | HUP | RecvError | SendError => Self::hung_up(),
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
