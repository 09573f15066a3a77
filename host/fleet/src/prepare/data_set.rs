//! Describes a data set that a machine has.

use std::path::PathBuf;

/// Each member gets a full copy of a data set up to this size, and hard links to a larger one.
pub(super) const MAX_COPIED_BYTES: u64 = 256 << 20;

#[derive(Clone)]
pub(super) struct DataSet {
    /// The position among the job's data sets.
    pub index: usize,
    /// Where the job finds the data set in its project.
    pub path: PathBuf,
    pub location: Location,
    /// Identifies the contents, as far as they are known.
    pub version: String,
}

#[derive(Clone)]
pub(super) enum Location {
    /// The job gets a link to this path, which is the user's own.
    External(String),
    /// The data set is `data` in this cache folder. Members share the files of a large one.
    Cached { folder: String, is_shared: bool },
}

impl DataSet {
    /// Returns the path of a member's copy, relative to the member's folder.
    pub fn copy_path(&self) -> String {
        format!("data/{}", self.index)
    }

    pub fn cache(&self) -> Option<&str> {
        match &self.location {
            Location::Cached { folder, .. } => Some(folder),
            Location::External(_) => None,
        }
    }

    pub fn external_path(&self) -> Option<&str> {
        match &self.location {
            Location::External(path) => Some(path),
            Location::Cached { .. } => None,
        }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.location, Location::Cached { is_shared: true, .. })
    }
}
