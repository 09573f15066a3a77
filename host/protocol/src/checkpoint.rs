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
