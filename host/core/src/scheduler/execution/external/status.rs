//! Works out an external job's status from what a poll has found.

use crate::{ExitMarkers, ExternalPhase, ExternalStatus, Observation};

/// How many polls must fail, or not find the job, before that is believed.
pub(super) const POLLS_TO_CONFIRM: u32 = 3;

/// Returns the job's status, or why it is unknown. The external scheduler's queue is believed first,
/// then its history, and then the exit markers. A job is absent only if all of them could be read.
pub(super) fn interpret(observation: Observation) -> Result<ExternalStatus, String> {
    let (status, history, exit_markers) = match observation {
        Observation::Listed(status) => return Ok(status),
        Observation::Failed(why) => return Err(why),
        Observation::Unlisted { status, history, exit_markers } => (status, history, exit_markers),
    };
    if let Some(Ok(past)) = &history
        && past.phase.has_ended()
        && past.phase != ExternalPhase::Absent
    {
        return Ok(past.clone());
    }
    let phase = match (exit_markers.transpose()?, history) {
        (Some(ExitMarkers::AllSucceeded), _) => ExternalPhase::Succeeded,
        (Some(ExitMarkers::Failed { .. }), _) => ExternalPhase::Failed,
        (_, Some(Err(why))) => return Err(why),
        (Some(ExitMarkers::Unfinished | ExitMarkers::None) | None, _) => ExternalPhase::Absent,
    };
    Ok(ExternalStatus { phase, ..status })
}
