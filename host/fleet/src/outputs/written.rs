//! Chooses which of the files that a member created or changed are downloaded.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use schedhost_core::JobSpec;
use schedhost_protocol::member::{Area, Change, Changes, FileKind, OutputPattern, Outputs};

use crate::Error;

/// Folders that tools fill by themselves, and can fill again.
const CACHE_FOLDERS: [&str; 12] = [
    "__pycache__",
    ".cache",
    ".git",
    ".ipynb_checkpoints",
    ".nv",
    ".pixi",
    ".triton",
    ".venv",
    "node_modules",
    "site-packages",
    "torch_compile_debug",
    "unsloth_compiled_cache",
];
/// A folder that holds one of these is a cache or an environment, whatever its name.
const CACHE_MARKERS: [&str; 3] = ["CACHEDIR.TAG", "conda-meta", "pyvenv.cfg"];

/// What a member wrote at one of its `outputs`, or in its whole folder.
#[derive(Default)]
struct Section {
    entries: BTreeMap<PathBuf, FileKind>,
    is_incomplete: bool,
}

/// The paths to download, relative to the project's folder.
pub(crate) struct Selection {
    pub entries: BTreeMap<PathBuf, FileKind>,
    /// Whether some folder that matters could not be read.
    pub is_incomplete: bool,
}

/// Says where the agent is to look for a job's results.
pub(crate) fn outputs_of(spec: &JobSpec) -> Outputs {
    let pattern = |output: &PathBuf| OutputPattern {
        pattern: output.to_string_lossy().into(),
        is_in_data: spec.data.keys().any(|data| output.starts_with(data)),
    };
    let patterns = spec.outputs.iter().map(pattern).collect();
    Outputs { patterns, includes_everything: spec.downloads_changes }
}

pub(crate) fn choose(spec: &JobSpec, changes: Changes) -> Result<Selection, Error> {
    let unreadable = || Error::invalid_reply("the machine's list of files was invalid");
    let mut sections = sort(spec, changes).ok_or_else(unreadable)?;
    let whole_folder = sections.pop().filter(|_| spec.downloads_changes);
    let has_files =
        |section: &Section| section.entries.values().any(|kind| *kind != FileKind::Folder);
    let has_all_listed = !sections.is_empty() && sections.iter().all(has_files);

    let mut selection = Selection { entries: BTreeMap::new(), is_incomplete: false };
    let unlisted = whole_folder.filter(|_| !has_all_listed).map(|all| without_caches(spec, all));
    for section in unlisted.into_iter().chain(sections) {
        selection.is_incomplete |= section.is_incomplete;
        selection.entries.extend(section.entries);
    }
    Ok(selection)
}

fn without_caches(spec: &JobSpec, mut section: Section) -> Section {
    let is_marker = |path: &&PathBuf| CACHE_MARKERS.iter().any(|name| path.ends_with(name));
    let marked = section.entries.keys().filter(is_marker).filter_map(|path| path.parent());
    // The checkpoint has been downloaded already.
    let checkpoint = spec.checkpoint.iter().map(|checkpoint| checkpoint.path.as_path());
    let skipped: BTreeSet<PathBuf> =
        marked.filter(|path| *path != Path::new("")).chain(checkpoint).map(Into::into).collect();
    let is_cache = |name: &OsStr| {
        CACHE_FOLDERS.iter().any(|cache| name == *cache) || name.as_bytes().ends_with(b".egg-info")
    };
    section.entries.retain(|path, kind| {
        *kind != FileKind::Folder
            && !path.iter().any(is_cache)
            && !path.ancestors().any(|folder| skipped.contains(folder))
    });
    section
}

/// Returns a section for each output, and then one for the whole folder. Returns `None` if a change
/// is in no area that was asked for, or lies outside the project.
fn sort(spec: &JobSpec, changes: Changes) -> Option<Vec<Section>> {
    let count = spec.outputs.len();
    let mut sections = Vec::from_iter(std::iter::repeat_with(Section::default).take(count + 1));
    let index_of = |area| match area {
        Area::Output(index) => Some(index as usize).filter(|&index| index < count),
        Area::Project | Area::Data => Some(count),
    };
    for area in changes.incomplete {
        sections[index_of(area)?].is_incomplete = true;
    }
    for Change { area, path, kind } in changes.changes {
        let mut path = path.0;
        if area == Area::Data {
            let mut parts = path.iter();
            let Some(index) = parts.next().and_then(|index| index.to_str()?.parse().ok()) else {
                continue;
            };
            path = spec.data.keys().nth(index)?.join(parts.as_path());
        }
        let path: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return None;
        }
        if path != Path::new("") {
            sections[index_of(area)?].entries.insert(path, kind);
        }
    }
    Some(sections)
}
