//! The errors that end a simulation.

use schedhost_core::{JobId, PlacementError};

/// Why a simulation could not continue. Each message is written to follow the policy's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.problem)]
    Plugin(schedhost_sandbox::Error),
    #[error("was overruled: {0}")]
    Refused(PlacementError),
    #[error(
        "has stalled: nothing runs and nothing is to come, yet it leaves {left} of the jobs \
         waiting, such as job {job} ({name}), which {why}"
    )]
    Stalled { left: usize, job: JobId, name: String, why: String },
    #[error("went on starting and preempting jobs for {0} calls without letting time pass")]
    TooManyCalls(usize),
    #[error("asked to be woken {0} times in a row, during which no job got any work done")]
    NoProgress(u32),
    #[error("loops on wake-ups: it asked for {0} in a row, less than a tenth of a second apart")]
    WakeUpLoop(u32),
}
