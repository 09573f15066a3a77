//! Defines the requests that read and change files.

use serde::{Deserialize, Serialize};

use crate::RawPath;

/// One change to a machine's files. Paths are absolute, or relative to the home folder.
#[derive(Clone, Serialize, Deserialize)]
pub enum FileOperation {
    /// Creates a folder and its parents.
    CreateFolder(RawPath),
    /// Replaces a file, whole or not at all.
    Write {
        path: RawPath,
        text: String,
    },
    Append {
        path: RawPath,
        text: String,
    },
    /// Creates a file if it is missing, and sets its time to now.
    Touch(RawPath),
    /// Removes a file or a whole folder, if it exists.
    Remove(RawPath),
    /// Removes what is in a folder.
    Empty(RawPath),
    /// Removes a folder, unless something is in it.
    RemoveIfEmpty(RawPath),
    /// Removes a file or a link, so that a folder can take its place.
    RemoveUnlessFolder(RawPath),
    /// Replaces `to`, unless `from` is gone because that has been done.
    Rename {
        from: RawPath,
        to: RawPath,
    },
    /// Works like `Rename` for `path` within `tree`, and changes nothing outside `tree`.
    MoveInto {
        from: RawPath,
        tree: RawPath,
        path: RawPath,
    },
    /// Replaces the file `to`, in one step, with a hard link to `from` or else with a copy.
    Link {
        from: RawPath,
        to: RawPath,
    },
    /// Renames a file so that it can be written over, unless it is missing or has other names.
    Recycle {
        from: RawPath,
        to: RawPath,
    },
    /// Writes to a FIFO, if somebody reads it.
    Wake(RawPath),
    /// Opens a file, which makes a network disk report its true size.
    Reopen(RawPath),
    /// Carries out an operation, and ignores its failure.
    Try(Box<FileOperation>),

    CopyTemplate(Box<TemplateCopy>),
    /// Lists the text files and links in these folders of `root` that contain `path`, so that copies
    /// can be relocated.
    FindPaths {
        root: RawPath,
        folders: Vec<RawPath>,
        path: String,
    },
    /// Makes every copy of a Python environment keep its compiled modules in one folder.
    ShareBytecode {
        environment: RawPath,
        shared: RawPath,
    },
    /// Makes shared data read-only.
    Protect(RawPath),
    /// Protects data that has more than `bytes`, and then creates the file `marker`.
    ProtectIfLarger {
        path: RawPath,
        bytes: u64,
        marker: RawPath,
    },
    /// Lets [`FindModified`] find the files in these folders of `root` that are written from now on.
    Seal {
        root: RawPath,
        folders: Vec<RawPath>,
    },
    /// Removes the other versions of an upload or a build, unless a member uses them.
    DropVersions {
        kept: RawPath,
        workdir: RawPath,
    },
}

impl FileOperation {
    pub fn write(path: impl Into<RawPath>, text: impl ToString) -> Self {
        Self::Write { path: path.into(), text: text.to_string() }
    }

    #[must_use]
    pub fn ignoring_failure(self) -> Self {
        Self::Try(Box::new(self))
    }
}

/// A copy of cached folders for a member or a step. It has `project`, `env` and `data/N`.
#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateCopy {
    /// The folder that holds `project`. The file `id` beside it names the project's snapshot.
    pub template: RawPath,
    pub snapshot: String,
    pub to: RawPath,
    /// A ready copy of the project, which is taken if it exists.
    pub spare: Option<RawPath>,
    /// The Python environment, whose files become hard links.
    pub environment: Option<RawPath>,
    pub data: Vec<DataCopy>,
    /// The links to make, each as a path in the project and a target.
    pub links: Vec<(RawPath, RawPath)>,
    pub relocation: Option<Relocation>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DataCopy {
    pub index: usize,
    /// The folder that was sealed, and the data's path within it.
    pub cache: String,
    pub path: String,
    /// Whether the files become hard links.
    pub is_shared: bool,
}

/// Replaces `old` by `new` in what [`FileOperation::FindPaths`] found in `original`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Relocation {
    pub original: RawPath,
    pub old: String,
    pub new: String,
}

/// Carries out operations in order, and returns false if they were skipped.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Apply {
    /// A file that is locked meanwhile. A request that was cancelled before it got the lock does
    /// nothing, so it cannot overtake a later one.
    pub lock: Option<RawPath>,
    /// The operations are skipped if any of these exists.
    pub unless: Vec<RawPath>,
    pub operations: Vec<FileOperation>,
}

impl Apply {
    pub fn all(operations: impl IntoIterator<Item = FileOperation>) -> Self {
        Self { operations: operations.into_iter().collect(), ..Self::default() }
    }
}

/// Reads at most `length` bytes of a file. The reply is `None` if there is no such file.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadFile {
    pub path: RawPath,
    pub offset: u64,
    pub length: u64,
}

impl ReadFile {
    pub const MAX_LENGTH: u64 = 4 << 20;
}

/// Returns the size of each of these paths that exists.
#[derive(Clone, Serialize, Deserialize)]
pub struct MeasureFiles(pub Vec<RawPath>);

/// Makes a user's path absolute, from the home folder. It fails if nothing is there.
#[derive(Clone, Serialize, Deserialize)]
pub struct ResolvePath(pub String);

/// Finds a file in these folders of `root` that was written after `root` was sealed.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindModified {
    pub root: RawPath,
    pub folders: Vec<RawPath>,
}
