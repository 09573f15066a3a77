//! Defines the requests that fill, inspect and retire a member's folder.

use serde::{Deserialize, Serialize};

use crate::{RawPath, command::JobEnvironment, encoding::bounded_list, files::TemplateCopy};

/// Makes a member the owner of a folder that is named after an earlier member.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimFolder {
    pub folder: RawPath,
    pub member_name: String,
}

/// Gives a member its own copy of a template. An unfinished copy is replaced.
#[derive(Clone, Serialize, Deserialize)]
pub struct FillFolder {
    pub copy: TemplateCopy,
    pub environment: JobEnvironment,
    /// The cache folders that must stay for as long as the member does.
    pub uses: Vec<String>,
    /// Further files for the member's folder, each as a name and a text.
    pub files: Vec<(String, String)>,
    /// The member's mark, if a launcher needs the script `enter`.
    pub enter_mark: Option<u64>,
    /// This is `None` if the host has more to add, and will send [`FinishFolder`].
    pub finish: Option<Outputs>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Filled {
    Copied,
    /// An earlier request has finished the folder.
    AlreadyReady,
    /// The template holds another snapshot.
    Stale,
}

/// Marks a member's folder as ready. What changes from then on is the job's own work.
#[derive(Clone, Serialize, Deserialize)]
pub struct FinishFolder {
    pub folder: RawPath,
    pub outputs: Outputs,
}

/// Gives a member an environment and an empty project folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct DescribeFolder {
    pub folder: RawPath,
    pub environment: JobEnvironment,
}

/// Copies a mirror's project ahead of time, for the next member to take by a rename.
#[derive(Clone, Serialize, Deserialize)]
pub struct MakeSpareCopy {
    pub mirror: RawPath,
    pub snapshot: String,
}

/// Returns the number of a step's latest try, or of the next if a crash left that one unusable.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindCurrentTry(pub RawPath);

/// Finds a file of a shared data set that was written while the member ran.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindChangedData {
    pub folder: RawPath,
    pub index: usize,
}

/// Where a job's results may be.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outputs {
    pub patterns: Vec<OutputPattern>,
    /// Whether the whole project and the data sets are searched too.
    pub includes_everything: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OutputPattern {
    /// A path in the project, in which `*` and `?` are wildcards.
    pub pattern: String,
    pub is_in_data: bool,
}

/// Lists what a member has created or changed since its folder was finished.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListChanges {
    pub folder: RawPath,
    pub outputs: Outputs,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Changes {
    #[serde(deserialize_with = "bounded_list")]
    pub changes: Vec<Change>,
    /// The areas in which some folder could not be read.
    #[serde(deserialize_with = "bounded_list")]
    pub incomplete: Vec<Area>,
    /// Whether there are more changes than a list may have.
    pub has_too_many: bool,
    /// The project's path with no link in it.
    pub real_project: RawPath,
}

impl Changes {
    pub const MAX_CHANGES: usize = crate::encoding::MAX_LIST_LENGTH;
}

#[derive(Serialize, Deserialize)]
pub struct Change {
    pub area: Area,
    /// The path in the project, or in the member's `data` folder for [`Area::Data`].
    pub path: RawPath,
    pub kind: FileKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Area {
    /// The output with this index.
    Output(u32),
    Project,
    Data,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileKind {
    File,
    Link,
    Folder,
}

/// Moves members' folders among the ended ones, and removes all but the newest of those.
#[derive(Clone, Serialize, Deserialize)]
pub struct Retire {
    pub root: RawPath,
    /// Each entry is a folder's name and a member's. A folder that has passed to a later member
    /// stays.
    pub members: Vec<(String, String)>,
    pub keep: u32,
}
