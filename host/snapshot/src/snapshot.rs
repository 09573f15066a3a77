//! A project's contents at one moment, and the manifest that stores them.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::error::Error;

const MAGIC: &[u8] = b"schedhost snapshot ";
const VERSION: &[u8] = b"1\n";
/// As many links as Linux follows in one path.
const MAX_LINKS: usize = 40;

/// The contents of a file, kept in the vault under their hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub hash: [u8; 32],
    pub size: u64,
}

impl Blob {
    pub fn id(&self) -> String {
        blake3::Hash::from(self.hash).to_string()
    }
}

/// All of an entry that counts towards a snapshot's id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    Folder,
    File { blob: Blob, executable: bool },
    Link { target: OsString },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub node: Node,
    /// Seconds since 1970.
    pub mtime: u64,
}

impl Entry {
    pub fn blob(&self) -> Option<Blob> {
        match self.node {
            Node::File { blob, .. } => Some(blob),
            Node::Folder | Node::Link { .. } => None,
        }
    }
}

/// A project as it was captured. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Snapshot {
    id: String,
    /// Paths sort by component, so a folder comes directly before all that it holds.
    pub(crate) entries: Arc<BTreeMap<PathBuf, Entry>>,
}

impl Snapshot {
    pub(crate) fn new(entries: BTreeMap<PathBuf, Entry>) -> Self {
        Self { id: digest(&entries, Path::new("")), entries: Arc::new(entries) }
    }

    /// The BLAKE3 hash, in hex, of names, contents, link targets and executable bits.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// How many files, folders and links it has.
    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The total size of the files.
    pub fn bytes(&self) -> u64 {
        self.entries.values().filter_map(Entry::blob).map(|blob| blob.size).sum()
    }

    /// The paths of its regular files.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let files = self.entries.iter().filter(|(_, entry)| entry.blob().is_some());
        files.map(|(path, _)| path.as_path())
    }

    /// The plain path and the size of the file that `path` leads to, through internal links.
    pub fn file(&self, path: &Path) -> Option<(PathBuf, u64)> {
        let path = self.resolve(path)?;
        let size = self.entries.get(&path)?.blob()?.size;
        Some((path, size))
    }

    /// A hash of the file at `path`, or of everything beneath the folder there.
    /// `None` if `path`, followed through links, leads to nothing in the snapshot.
    pub fn fingerprint(&self, path: &Path) -> Option<String> {
        let path = self.resolve(path)?;
        Some(self.blob(&path).map_or_else(|| digest(&self.entries, &path), |blob| blob.id()))
    }

    /// The contents of the file at `path`, through internal links.
    pub(crate) fn blob(&self, path: &Path) -> Option<Blob> {
        self.entries.get(&self.resolve(path)?)?.blob()
    }

    /// The file or folder that `path` leads to. The project itself is the empty path.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let mut resolved = PathBuf::new();
        let mut pending: Vec<_> = path.components().rev().collect();
        let mut links = 0;
        while let Some(component) = pending.pop() {
            match component {
                Component::Normal(name) => resolved.push(name),
                Component::CurDir => continue,
                Component::ParentDir if resolved.pop() => continue,
                _ => return None,
            }
            if let Node::Link { target } = &self.entries.get(&resolved)?.node {
                links += 1;
                if links > MAX_LINKS {
                    return None;
                }
                resolved.pop();
                pending.extend(Path::new(target).components().rev());
            }
        }
        Some(resolved)
    }

    pub(crate) fn manifest(&self) -> Vec<u8> {
        // Serde takes any `OsStr`, but only a UTF-8 `Path`.
        let entries = self.entries.iter().map(|(path, entry)| (path.as_os_str(), entry));
        postcard::to_extend(&Vec::from_iter(entries), [MAGIC, VERSION].concat())
            .expect("plain data encodes into memory")
    }

    /// Decodes the manifest that was read from `file`, which is named after its id.
    pub(crate) fn from_manifest(manifest: &[u8], file: &Path) -> Result<Self, Error> {
        let damaged = || Error::Damaged(file.to_owned());
        let versioned = manifest.strip_prefix(MAGIC).ok_or_else(damaged)?;
        let body = versioned.strip_prefix(VERSION).ok_or_else(|| Error::Format(file.to_owned()))?;
        let entries: Vec<(OsString, Entry)> = postcard::from_bytes(body).map_err(|_| damaged())?;
        let entries = entries.into_iter().map(|(path, entry)| (path.into(), entry));
        let snapshot = Self::new(entries.collect());
        if file.ends_with(&snapshot.id) { Ok(snapshot) } else { Err(damaged()) }
    }
}

/// Hashes everything beneath `folder`. Neither a name nor a link's target can hold a zero byte.
fn digest(entries: &BTreeMap<PathBuf, Entry>, folder: &Path) -> String {
    let mut hasher = blake3::Hasher::new_derive_key("schedhost snapshot 1");
    for (path, entry) in entries.range(folder.to_owned()..) {
        let Ok(name) = path.strip_prefix(folder) else { break };
        hasher.update(name.as_os_str().as_bytes()).update(b"\0");
        match &entry.node {
            Node::Folder => hasher.update(b"d"),
            Node::File { blob, executable: false } => hasher.update(b"f").update(&blob.hash),
            Node::File { blob, executable: true } => hasher.update(b"x").update(&blob.hash),
            Node::Link { target } => hasher.update(b"l").update(target.as_bytes()).update(b"\0"),
        };
    }
    hasher.finalize().to_string()
}
