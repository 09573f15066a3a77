//! Inspects a checkpoint on its machine, and takes snapshots of it there.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::{
    listing::{Listing, MAX_ENTRIES, checkpoint_name},
    survey::{Snapshot, Survey},
};
use crate::{
    Error,
    member::MemberFolder,
    quote::{quote_path, sh},
    session::Lane,
};

pub(super) const FUNCTIONS: &str = include_str!("../../sh/checkpoint.sh");
/// A listing fails if a file is deleted while it is being made, so it is tried this many times.
const TRIES: usize = 4;

/// A member's checkpoint on its machine.
pub(super) struct RemoteCheckpoint {
    pub member: MemberFolder,
    /// The checkpoint's path within the project.
    pub relative_path: PathBuf,
}

impl RemoteCheckpoint {
    /// Returns the checkpoint's path on the machine.
    pub fn path(&self) -> PathBuf {
        Path::new(&self.member.project()).join(&self.relative_path)
    }

    pub async fn survey(&self) -> Result<Survey, Error> {
        let output = self.inspect("facts; list \"$path\"").await?;
        let fields = output.split(|&byte| byte == 0).collect_vec();
        let survey = fields.split_last().and_then(|(entries, facts)| Survey::parse(facts, entries));
        survey.ok_or_else(unreadable)
    }

    /// Replaces the snapshot, and returns the surveys from just before and just after.
    pub async fn take_snapshot(&self, kind: Snapshot) -> Result<[Survey; 2], Error> {
        let option = if kind == Snapshot::Links { "-RPpl" } else { "-RPp" };
        // A file that `cp` misses shows either in the second survey or in the download.
        let script = sh!(
            r#"remove {}; mkdir {}
            facts; list "$path"; printf '\0'
            cp {} "$real" {} 2>/dev/null || :
            list "$path"; printf '\0'; facts"#,
            self.snapshot_folder(),
            self.snapshot_folder(),
            option,
            self.snapshot_path()?.display(),
        );
        let output = self.inspect(&script).await?;
        let fields = output.split(|&byte| byte == 0).collect_vec();
        let parse = || {
            let before = Survey::parse(fields.get(..5)?, fields.get(5)?)?;
            let after = Survey::parse(fields.get(7..12)?, fields.get(6)?)?;
            Some([before, after])
        };
        parse().ok_or_else(unreadable)
    }

    /// Frees the machine's disk. A failure is ignored, since the next snapshot or the member's
    /// clean-up also removes this one.
    pub async fn remove_snapshot(&self) {
        let script = sh!("remove {}", self.snapshot_folder());
        self.member.link().run(Lane::Slow, &script).await.ok();
    }

    pub fn snapshot_path(&self) -> Result<PathBuf, Error> {
        Ok(Path::new(&self.snapshot_folder()).join(checkpoint_name(&self.relative_path)?))
    }

    fn snapshot_folder(&self) -> String {
        format!("{}/checkpoint-snapshot", self.member.path())
    }

    pub async fn list(&self, path: &Path) -> Result<Listing, Error> {
        let output = self.inspect(&format!("list {}", quote_path(path))).await?;
        Listing::parse(&output).ok_or_else(unreadable)
    }

    async fn inspect(&self, commands: &str) -> Result<Vec<u8>, Error> {
        let variables = sh!("path={} member={}\n", self.path().display(), self.member.path());
        let script = &[FUNCTIONS, &variables, commands].concat();
        let run = || self.member.link().run_for_bytes(Lane::Transfer, script);
        for _ in 1..TRIES {
            if let Ok(output) = run().await {
                return Ok(output);
            }
        }
        run().await
    }
}

fn unreadable() -> Error {
    Error::invalid_reply(format!(
        "its list of files is malformed, has over {MAX_ENTRIES} entries, or has too long a name"
    ))
}
