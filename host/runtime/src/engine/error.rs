//! The reasons for which the engine refuses a request.

use schedhost_core::{JobId, Signal};

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    /// The engine exited before it answered, so the request may be sent to the next daemon.
    #[error("the scheduler is shutting down")]
    Stopped,
    #[error("job {job} needs the secret {secret}; set that variable, and run again")]
    MissingSecret { job: String, secret: String },
    #[error(
        "job {job} is to run on {machine}, and there is no such machine; the fleet has {}",
        known.join(", ")
    )]
    UnknownMachine { job: String, machine: String, known: Vec<String> },
    #[error("there is no job {0} to run after")]
    UnknownDependency(JobId),
    #[error("there is no cloud {0}")]
    UnknownCloud(String),
    #[error(
        "the address or workdir of {machine} changed while job {job} is on it; \
         let the job end or kill it, or give the machine a new name"
    )]
    MachineMoved { machine: String, job: JobId },
    #[error(
        "the endpoint of cloud {cloud} changed while {machine} is rented there; \
         run `schedhost down` first, or give the new cloud another name"
    )]
    CloudMoved { cloud: String, machine: String },
    #[error("{0} is not a policy")]
    NotAPolicy(String),
    #[error("{0} has not arrived, as a machine is unreachable")]
    SignalNotDelivered(Signal),
    /// A plugin could not be loaded, or refused its settings.
    #[error("{0:#}")]
    Plugin(anyhow::Error),
    #[error(transparent)]
    Store(#[from] schedhost_store::Error),
    #[error("{0:#}")]
    Other(anyhow::Error),
}

impl From<anyhow::Error> for EngineError {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}
