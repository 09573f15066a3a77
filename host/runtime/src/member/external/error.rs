//! The reasons for which a command for an external job can fail. Each message continues a sentence
//! that has named the job.

use std::sync::Arc;

/// This can be cloned, because several jobs may share the result of one status query.
#[derive(Clone, Debug, thiserror::Error)]
pub(in crate::member) enum CommandError {
    #[error("{0}")]
    SubmitHost(Arc<schedhost_fleet::Error>),
    /// The launcher failed, or gave this reason for refusing the command's output.
    #[error("{0}")]
    Launcher(String),
    /// The command failed, and this was its last line of stderr.
    #[error("{0}")]
    Failed(String),
    #[error("it ended with code {0}")]
    FailedSilently(i32),
    #[error("its status command printed too much")]
    StatusTooLong,
    #[error("it is over the job's max_log")]
    LogTooLong,
    #[error("its launcher cannot read past its first part")]
    LogCursorStuck,
    #[error("cannot write it on the host: {0}")]
    LogNotWritten(Arc<anyhow::Error>),
    #[error("its external scheduler does not forward signals")]
    SignalsUnsupported,
    #[error("it is not running")]
    NotRunning,
}

impl From<schedhost_fleet::Error> for CommandError {
    fn from(error: schedhost_fleet::Error) -> Self {
        Self::SubmitHost(Arc::new(error))
    }
}
