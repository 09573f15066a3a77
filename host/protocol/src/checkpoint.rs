//! Defines the requests that inspect a checkpoint on its machine.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{RawPath, encoding::bounded_list, member::FileKind};

#[derive(Clone, Serialize, Deserialize)]
pub struct ListCheckpoint(pub RawPath);

/// The entries of a folder or a file, without sockets and the like. A path that does not exist has
/// none.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Entries(#[serde(deserialize_with = "bounded_list")] pub Vec<Entry>);

impl Entries {
    pub const MAX_LENGTH: usize = 200_000;
}

/// Times are on the machine's clock, since 1970.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The path within the checkpoint, which is empty for the checkpoint itself.
    pub path: RawPath,
    pub kind: FileKind,
    pub size: u64,
    pub inode: u64,
    /// The time of birth tells a file from an earlier one with the same inode.
    pub born: Option<Duration>,
    pub modified: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SurveyCheckpoint {
    pub path: RawPath,
    pub member_folder: RawPath,
}

/// A checkpoint at one moment.
#[derive(Clone, Serialize, Deserialize)]
pub struct Survey {
    pub entries: Entries,
    /// The entries that some process has open for writing.
    #[serde(deserialize_with = "bounded_list")]
    pub open: Vec<RawPath>,
    /// The checkpoint's path with no link in it.
    pub real_path: RawPath,
    pub now: Duration,
    /// When the last of the member's processes started or ended.
    pub ended: Option<Duration>,
    pub free_bytes: Option<u64>,
}

/// Replaces the snapshot at `to`, and returns surveys from just before and just after. A file that
/// the snapshot misses shows either in the second survey or in the download.
#[derive(Clone, Serialize, Deserialize)]
pub struct SnapshotCheckpoint {
    pub checkpoint: SurveyCheckpoint,
    /// The snapshot's path. The folder that holds it is emptied.
    pub to: RawPath,
    pub kind: SnapshotKind,
}

/// How the files are kept from changing while they are downloaded.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SnapshotKind {
    /// Hard links cost nothing, and protect files from being replaced or deleted.
    Links,
    /// Only a second copy protects files from being overwritten.
    Copies,
}

/// The file in a member's folder that is touched for as long as the host follows the checkpoint.
pub const HOST_MARKER: &str = "surveyed";
/// The folder in a member's folder that holds each [`OfflineSnapshot`], under its id.
pub const OFFLINE_SNAPSHOTS: &str = "offline-snapshots";
/// The folder in an offline snapshot's folder that holds the copy, under the checkpoint's name.
pub const SNAPSHOT_FILES: &str = "files";

/// Has the machine take snapshots of a checkpoint by itself while the host is away.
#[derive(Clone, Serialize, Deserialize)]
pub struct SnapshotPlan {
    pub path: RawPath,
    pub every: Duration,
    pub settling_time: Duration,
}

/// Lists the offline snapshots of the member with this folder, oldest first.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListOfflineSnapshots(pub RawPath);

/// A copy of a settled checkpoint that the machine has made while the host was away.
#[derive(Clone, Serialize, Deserialize)]
pub struct OfflineSnapshot {
    /// A later snapshot has a higher id.
    pub id: u64,
    /// The original when it was copied. Only `now` is the time of the reply.
    pub survey: Survey,
    /// The text files that were being appended to, although they are not named like logs.
    #[serde(deserialize_with = "bounded_list")]
    pub appended: Vec<RawPath>,
}
