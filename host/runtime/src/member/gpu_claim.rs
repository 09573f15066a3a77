//! Claims a member's GPUs on its machine, so that no other scheduler gives them out.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
    time::Duration,
};

use anyhow::Result;
use schedhost_core::{Attempt, Job, Reason};
use schedhost_fleet::{ErrorKind, Workspace};
use tokio::time::sleep;

use super::{record::MemberRecord, reporter::Reporter};

/// The longest pause after a lost race doubles from this with each further loss.
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_DOUBLINGS: usize = 4;

/// Claims the GPUs of a member that is about to be set up. It fails only if another scheduler holds
/// one of them.
pub(super) async fn claim_for_setup(
    record: &MemberRecord,
    workspace: &Workspace,
    reporter: &Reporter,
) -> Result<()> {
    if let Some(pause) = backoff(record.job()) {
        sleep(pause).await;
    }
    if let Some(problem) = claim(record, workspace).await? {
        let machine = record.machine_name();
        reporter.warn(format!("other projects may be given the same GPUs of {machine}: {problem}"));
    }
    Ok(())
}

/// Fails if another scheduler holds one of the member's GPUs. Any other problem is only returned,
/// because a machine on which no claim can be written can still run jobs.
pub(super) async fn claim(record: &MemberRecord, workspace: &Workspace) -> Result<Option<String>> {
    match workspace.claim_gpus(record.id().job, &record.member().placement.devices).await {
        Ok(()) => Ok(None),
        Err(error) if matches!(error.kind(), ErrorKind::GpuTaken { .. }) => Err(error.into()),
        Err(error) => Ok(Some(error.to_string())),
    }
}

/// Returns a random pause for a job whose last attempt lost a GPU. Two gangs could otherwise take a
/// part of each other's GPUs again and again. All members of an attempt get the same pause.
fn backoff(job: &Job) -> Option<Duration> {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let has_lost = |attempt: &&Attempt| {
        attempt.ending().is_some_and(|it| matches!(it.reason, Some(Reason::GpuTaken { .. })))
    };
    let losses = job.attempts.iter().rev().skip(1).take_while(has_lost).count();
    let longest = FIRST_BACKOFF * (1u32 << losses.checked_sub(1)?.min(MAX_DOUBLINGS));
    let thousandths = SEED.hash_one((job.id, job.attempts.len())) % 1000;
    Some(longest * thousandths as u32 / 1000)
}
