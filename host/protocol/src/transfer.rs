//! Defines uploads and downloads. Both can go on from where they were interrupted.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::{Failure, RawPath, encoding::bounded_list, files::FileOperation};

/// The file in which the agent records how far an upload has come.
#[derive(Clone, Serialize, Deserialize)]
pub struct Journal {
    pub path: RawPath,
    /// Identifies the upload's entries. Progress that was made under another id does not count.
    pub id: String,
}

/// A place in an upload, before which everything has been written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub entry: u64,
    pub offset: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReadProgress(pub Journal);

/// Writes the [`Batch`]es that follow. A later upload with the same journal ends this one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Upload {
    /// The folder to which the pieces' paths are relative.
    pub folder: RawPath,
    pub journal: Journal,
    pub start: Position,
    /// These are carried out first, unless the upload goes on from an earlier one.
    pub before: Vec<FileOperation>,
    pub after: Vec<FileOperation>,
    /// Whether existing files are written over, which is far quicker than taking new blocks.
    pub overwrites: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Batch<'a> {
    #[serde(borrow)]
    pub pieces: Vec<Piece<'a>>,
    /// Where the next batch begins, or `None` if this is the last.
    pub next: Option<Position>,
}

impl Batch<'_> {
    pub const MAX_BYTES: usize = 1 << 20;
}

#[derive(Serialize, Deserialize)]
pub struct Piece<'a> {
    pub path: RawPath,
    #[serde(borrow)]
    pub content: Content<'a>,
}

#[derive(Serialize, Deserialize)]
pub enum Content<'a> {
    Folder,
    /// Sets the time of a folder whose entries have all been written, in seconds since 1970.
    FolderTime(u64),
    Link(RawPath),
    /// A second name for an earlier piece's file.
    SameAs(RawPath),
    File {
        attributes: FileAttributes,
        offset: u64,
        #[serde(borrow, with = "serde_bytes")]
        bytes: Cow<'a, [u8]>,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FileAttributes {
    pub size: u64,
    pub is_executable: bool,
    /// The time of modification, in seconds since 1970.
    pub modified: Option<u64>,
}

/// Begins a version of a data set with hard links to the unchanged files of its other versions.
/// The reply stays the same when the request is repeated, so that an upload can go on.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReuseFiles {
    /// The version's cache folder.
    pub folder: RawPath,
    pub manifest: Manifest,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    /// Whether jobs get hard links to the files, which are then read-only.
    pub is_shared: bool,
    /// Each file's path in the cache folder, and a stamp that changes whenever the file does.
    pub files: Vec<(RawPath, [u8; 16])>,
}

/// The indexes of the manifest's files that must be uploaded.
#[derive(Serialize, Deserialize)]
pub struct MissingFiles(pub Vec<u32>);

/// Sends bytes, as messages before the reply.
#[derive(Clone, Serialize, Deserialize)]
pub struct Download {
    pub source: Source,
    /// What the host has already, and is not sent again.
    pub received: Prefix,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    File(RawPath),
    /// A tar archive of these files and links of `folder`.
    Archive {
        folder: RawPath,
        #[serde(deserialize_with = "bounded_list")]
        entries: Vec<ArchiveEntry>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ArchiveEntry {
    pub path: RawPath,
    /// Whether a link stands for the file that it leads to.
    pub follows_link: bool,
}

/// The first bytes of a download.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Prefix {
    pub length: u64,
    pub crc32: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Downloaded {
    /// Everything was sent, apart from the archive's entries that could not be read.
    Complete { first_problem: Option<Failure> },
    /// The source no longer begins with what the host has, so nothing was sent.
    Changed,
}
