//! Finds the files that a member created or changed, and chooses those to download.
//!
//! Preparing a member lists its files. Whatever differs from that baseline is the job's own work.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use itertools::Itertools;
use memchr::memmem;
use schedhost_core::JobSpec;

use crate::{
    Error,
    quote::{glob, sh},
};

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
/// An awk program that prints the records that the baseline lacks, including the further lines of
/// names that contain newlines.
const WITHOUT_BASELINE: &str = r#"BEGIN { while ((getline line <"../baseline") > 0) known[line] }
/^\/\// { is_new = /^\/\/[#!]/ || !($0 in known) }
is_new"#;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileKind {
    File,
    Link,
    Folder,
}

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

/// Returns shell text that writes the baseline. It must run in the member's folder.
pub(crate) fn baseline_script(spec: &JobSpec) -> String {
    if !spec.has_outputs() {
        return String::new();
    }
    format!(
        "(cd project; {}) >baseline 2>/dev/null || fail 'cannot write baseline (is the disk full?)'\n",
        list(spec)
    )
}

/// Returns shell text that prints what [`choose`] reads. It must run in the project's folder.
pub(crate) fn changes_script(spec: &JobSpec) -> String {
    format!("{{ {}; }} | {}", list(spec), sh!("LC_ALL=C awk {}", WITHOUT_BASELINE))
}

/// Returns shell text that lists one section for each output, and then one for the whole folder.
/// Each section begins with `//#`, and has `//!` if it is incomplete.
fn list(spec: &JobSpec) -> String {
    let mut sections = Vec::new();
    for output in &spec.outputs {
        let is_data = spec.data.keys().any(|data| output.starts_with(data));
        let record = if is_data { "$shared_record" } else { "$stat_record" };
        // An output that is itself a link is followed; links within a folder stay links.
        sections.push(format!(
            r#"for path in ./{}; do
                if [ -d "$path" ]; then list_files "$path/." "{record}"
                elif [ -f "$path" ]; then LC_ALL=C TZ=UTC0 stat -L "$stat_option" "{record}" "$path"
                fi || echo '//!'
            done"#,
            glob(&output.to_string_lossy())
        ));
    }
    if spec.downloads_changes {
        let whole_folder = r#"list_files . "$stat_record" &&
            { [ ! -d ../data ] || list_files ../data "$shared_record"; } || echo '//!'"#;
        sections.push(whole_folder.into());
    }
    sections.iter().map(|section| format!("echo '//#'; {section}")).join("\n")
}

pub(crate) fn choose(spec: &JobSpec, changes: &[u8]) -> Result<Selection, Error> {
    let unreadable = || Error::invalid_reply("the machine's list of files was invalid");
    let mut sections = parse(spec, changes).ok_or_else(unreadable)?;
    let whole_folder = if spec.downloads_changes { sections.pop() } else { None };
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

fn parse(spec: &JobSpec, changes: &[u8]) -> Option<Vec<Section>> {
    let mut sections = Vec::<Section>::new();
    let Some(changes) = changes.strip_suffix(b"\n") else {
        return changes.is_empty().then_some(sections);
    };
    let mut start = 0;
    for end in memmem::find_iter(changes, b"\n//").chain([changes.len()]) {
        match changes.get(start..end)?.strip_prefix(b"//")? {
            b"#" => sections.push(Section::default()),
            b"!" => sections.last_mut()?.is_incomplete = true,
            record => sections.last_mut()?.entries.extend(parse_record(spec, record)?),
        }
        start = end + 1;
    }
    Some(sections)
}

/// A record is a mode in hex, a stamp, a slash and a path. The inner `None` is for an entry that
/// cannot be downloaded, such as a socket.
fn parse_record(spec: &JobSpec, record: &[u8]) -> Option<Option<(PathBuf, FileKind)>> {
    let (stamp, path) = record.splitn(2, |byte| *byte == b'/').collect_tuple()?;
    let mode = str::from_utf8(stamp).ok()?.split(' ').next()?;
    let kind = match u32::from_str_radix(mode, 16).ok()? >> 12 {
        0o10 => FileKind::File,
        0o12 => FileKind::Link,
        0o04 => FileKind::Folder,
        _ => return Some(None),
    };
    let mut path = PathBuf::from(OsStr::from_bytes(path));
    if let Ok(in_data) = path.strip_prefix("../data") {
        let mut parts = in_data.iter();
        let Some(index) = parts.next().and_then(|index| index.to_str()?.parse().ok()) else {
            return Some(None);
        };
        path = spec.data.keys().nth(index)?.join(parts.as_path());
    }
    let path: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
    let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    is_inside.then_some((path != Path::new("")).then_some((path, kind)))
}
