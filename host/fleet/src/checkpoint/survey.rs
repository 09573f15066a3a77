//! Inspects a checkpoint on its machine, and takes snapshots of it there.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use schedhost_core::Timestamp;

use super::{
    CheckpointSync, FUNCTIONS,
    listing::{Listing, MAX_ENTRIES, parse_time},
};
use crate::{
    Error,
    quote::{quote_path, sh},
    session::Lane,
};

/// A listing fails if a file is deleted while it is being made, so it is tried this many times.
const TRIES: usize = 4;

pub(super) struct Survey {
    pub listing: Listing,
    /// The files that are open for writing.
    pub open: BTreeSet<PathBuf>,
    /// The checkpoint's path with no link in it.
    pub real_path: PathBuf,
    /// When the member's last process ended, if all have, on the machine's clock.
    pub ended: Option<Duration>,
    pub free_bytes: Option<u64>,
    machine_time: Option<Duration>,
    host_time: Timestamp,
}

/// How the files are kept from changing while they are downloaded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Snapshot {
    /// Hard links cost nothing, and protect files from being replaced or deleted.
    Links,
    /// Only a second copy protects files from being overwritten.
    Copies,
}

impl Survey {
    /// Reads what `facts` and `list` in `sh/checkpoint.sh` print.
    fn parse(facts: &[&[u8]], entries: &[u8]) -> Option<Self> {
        let &[real_path, open, machine_time, ended, disks] = facts else { return None };
        let path = |bytes| Path::new(OsStr::from_bytes(bytes));
        let real_path = path(real_path);
        let open = open.split(|&byte| byte == b'\n').filter_map(|line| {
            Some(path(line.strip_prefix(b">")?).strip_prefix(real_path).ok()?.to_owned())
        });
        let host_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Some(Self {
            listing: Listing::parse(entries)?,
            open: open.collect(),
            real_path: real_path.to_owned(),
            ended: String::from_utf8_lossy(ended).lines().filter_map(parse_time).max(),
            free_bytes: String::from_utf8_lossy(disks).lines().filter_map(free_bytes).min(),
            machine_time: parse_time(&String::from_utf8_lossy(machine_time)),
            host_time: Timestamp(0) + host_time,
        })
    }

    /// Converts a time on the machine's clock, so that times from several machines compare.
    pub fn on_host_clock(&self, time: Duration) -> Timestamp {
        self.host_time.before(self.machine_time.unwrap_or(time).saturating_sub(time))
    }

    /// Returns whether a snapshot would leave the job enough disk space for its next save.
    pub fn has_room_for_snapshot(&self) -> bool {
        self.free_bytes.is_some_and(|free| free / 2 > self.listing.bytes())
    }
}

/// Reads a line of `df -Pk`, in which the free space comes just before the percentage.
fn free_bytes(line: &str) -> Option<u64> {
    let (free, _) = line.split_whitespace().tuple_windows().find(|(_, it)| it.ends_with('%'))?;
    Some(free.parse::<u64>().ok()?.saturating_mul(1024))
}

impl CheckpointSync {
    pub(super) async fn survey(&self) -> Result<Survey, Error> {
        let output = self.inspect("facts; list \"$path\"").await?;
        let fields = output.split(|&byte| byte == 0).collect_vec();
        let survey = fields.split_last().and_then(|(entries, facts)| Survey::parse(facts, entries));
        survey.ok_or_else(unreadable)
    }

    /// Replaces the snapshot, and returns the surveys from just before and just after.
    pub(super) async fn take_snapshot(&self, kind: Snapshot) -> Result<[Survey; 2], Error> {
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
    pub(super) async fn remove_snapshot(&self) {
        let script = sh!("remove {}", self.snapshot_folder());
        self.workspace.machine.run(Lane::Slow, &script).await.ok();
    }

    pub(super) fn snapshot_path(&self) -> Result<PathBuf, Error> {
        Ok(Path::new(&self.snapshot_folder()).join(self.name()?))
    }

    fn snapshot_folder(&self) -> String {
        format!("{}/checkpoint-snapshot", self.workspace.folder)
    }

    pub(super) async fn list(&self, path: &Path) -> Result<Listing, Error> {
        let output = self.inspect(&format!("list {}", quote_path(path))).await?;
        Listing::parse(&output).ok_or_else(unreadable)
    }

    async fn inspect(&self, commands: &str) -> Result<Vec<u8>, Error> {
        let variables = sh!("path={} member={}\n", self.remote().display(), self.workspace.folder);
        let script = &[FUNCTIONS, &variables, commands].concat();
        let machine = &self.workspace.machine;
        let run = || {
            machine.retry_on_reconnect(|session| async move {
                session.run(Lane::Transfer, script).await
            })
        };
        for _ in 1..TRIES {
            if let Ok(output) = run().await {
                return Ok(output);
            }
        }
        run().await
    }
}

fn unreadable() -> Error {
    Error::new(format!(
        "its list of files is malformed, has over {MAX_ENTRIES} entries, or has too long a name"
    ))
}
