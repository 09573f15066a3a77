//! Puts an attempt's results where the user will look for them.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use schedhost_core::{Job, State};

use crate::{JobFolder, endings};

/// Saves the job's model, merges its members' outputs, and warns of outputs that are missing. It is
/// safe to repeat.
pub(super) fn gather(job: &Job, folder: &JobFolder, warn: impl Fn(String)) -> Result<()> {
    if job.training.committed > 0 {
        folder.models(job).save(job.training.committed)?;
    }
    let outputs = folder.outputs(job);
    fs::create_dir_all(&outputs).with_context(|| format!("cannot create {}", outputs.display()))?;
    // If members disagree on a file, the leader's version wins and the others are kept beside it.
    let precedence = |member: &&schedhost_core::Member| {
        (job.training.leader != Some(member.id), member.slot(), std::cmp::Reverse(member.id))
    };
    for member in job.latest_members().filter(|member| !member.lost).sorted_by_key(precedence) {
        let clashes = outputs.join(format!("worker-{}", member.slot()));
        schedhost_snapshot::merge(&folder.incoming(member.id), &outputs, &clashes)?;
    }
    for member in job.latest_members().filter(|member| member.lost) {
        schedhost_fleet::remove_spool(&folder.incoming(member.id));
    }
    if endings::open_attempt_outcome(job) == Some(State::Succeeded) {
        let literal =
            job.spec.outputs.iter().filter(|path| !path.to_string_lossy().contains(['*', '?']));
        let is_missing = |path: &&PathBuf| match fs::read_dir(outputs.join(path)) {
            Ok(mut entries) => entries.next().is_none(),
            Err(_) => outputs.join(path).symlink_metadata().is_err(),
        };
        for missing in literal.filter(is_missing) {
            let mut text = format!("the job did not write its output {}", missing.display());
            if job.spec.downloads_changes {
                text += ", so everything that it did write was downloaded";
            }
            warn(text);
        }
    }
    Ok(())
}
