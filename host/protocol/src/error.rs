//! Says why a connection or a call cannot go on.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ProtocolError {
    #[error("the connection was closed")]
    Closed,
    #[error("it sent more than the {0} bytes that were expected")]
    TooLong(u64),
    #[error("it broke the protocol: {0}")]
    Violation(&'static str),
}
