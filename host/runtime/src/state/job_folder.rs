//! The layout of one job's folder in a state folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use schedhost_api::views::{LogKind, LogView, OutputStream};
use schedhost_core::{Job, MemberId};
use schedhost_fleet::Logs;

use crate::models::Models;

const LOGS: &str = "logs";

/// The host's folder for one job's downloaded logs, outputs, checkpoints and models.
#[derive(Clone, Debug)]
pub struct JobFolder(pub(super) PathBuf);

impl JobFolder {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the folder that has a folder of logs for each member, named by its index.
    pub fn all_logs(&self) -> PathBuf {
        self.0.join(LOGS)
    }

    pub fn member_logs(&self, member: MemberId) -> PathBuf {
        self.all_logs().join(member.index.to_string())
    }

    pub fn logs(&self, member: MemberId, process: usize) -> Logs {
        Logs::at(&self.member_logs(member).join(process.to_string()))
    }

    /// Returns the logs of a member's set-up commands, oldest first.
    pub fn setup_logs(&self, member: MemberId) -> Vec<Logs> {
        let entries = fs::read_dir(self.member_logs(member)).into_iter().flatten().flatten();
        let mut files: Vec<_> =
            entries.filter(|e| e.file_name().as_encoded_bytes().starts_with(b"setup-")).collect();
        files.sort_by_cached_key(|file| {
            file.metadata().and_then(|metadata| metadata.modified()).ok()
        });
        let stems = files.iter().map(|file| file.path().with_extension(""));
        itertools::Itertools::unique(stems).map(|stem| Logs::at(&stem)).collect()
    }

    /// Describes a file in a member's folder of logs, which has `size` bytes.
    pub fn log_view(member: MemberId, kind: LogKind, file: &Path, size: u64) -> Option<LogView> {
        let is_stderr = Logs::at(file).stderr == file;
        Some(LogView {
            job: member.job,
            member: member.index,
            kind,
            stream: if is_stderr { OutputStream::Stderr } else { OutputStream::Stdout },
            path: format!("{LOGS}/{}/{}", member.index, file.file_name()?.to_str()?),
            size,
            tail_offset: 0,
        })
    }

    /// Returns the latest attempt's output folder. Each has its own, so a retry overwrites nothing.
    pub fn outputs(&self, job: &Job) -> PathBuf {
        let attempt = job.run_number(job.attempts.len());
        self.0.join(if attempt > 1 { format!("outputs-{attempt}") } else { "outputs".into() })
    }

    pub(crate) fn checkpoints(&self) -> PathBuf {
        self.0.join("checkpoints")
    }

    /// Returns the path of a slot's latest checkpoint, which is a folder or a file. The path stays
    /// the same from one checkpoint to the next.
    pub fn checkpoint(&self, slot: u32) -> Option<PathBuf> {
        Some(fs::read_dir(self.checkpoints().join(slot.to_string())).ok()?.next()?.ok()?.path())
    }

    /// Returns the checkpoint of the lowest slot that has one.
    pub fn first_checkpoint(&self, job: &Job) -> Option<PathBuf> {
        job.spec.checkpoint.as_ref()?;
        (0..job.spec.slot_count()).find_map(|slot| self.checkpoint(slot))
    }

    /// Returns the folder where a member's outputs wait to be merged with the other members'.
    pub(crate) fn incoming(&self, member: MemberId) -> PathBuf {
        self.0.join(format!("incoming-{}", member.index))
    }

    pub(crate) fn saved_model(&self) -> PathBuf {
        self.0.join("model.safetensors")
    }

    pub(crate) fn models(&self, job: &Job) -> Models {
        Models::new(self.0.join("rounds"), self.saved_model(), job)
    }

    /// Returns the saved model of a job that has ended, or the last round's model of a running job.
    pub fn model(&self, job: &Job) -> Option<PathBuf> {
        (job.training.committed > 0).then(|| match job.ending {
            Some(_) => self.saved_model(),
            None => self.models(job).after(job.training.committed).weights,
        })
    }
}
