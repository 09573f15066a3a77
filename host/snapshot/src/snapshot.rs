//! Defines a snapshot, which is a project's contents at one moment, and its stored manifest.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use crate::{
    delta::Delta,
    entry::{Blob, Entries, Node, SnapshotEntry},
    error::Error,
};

const MAGIC: &[u8] = b"schedhost snapshot ";
const VERSION: &[u8] = b"1\n";
/// The most links that are followed in one path. Linux has the same limit.
const MAX_LINKS: usize = 40;

/// A project as it was captured. Cloning a snapshot is cheap.
#[derive(Clone, Debug)]
pub struct Snapshot {
    id: String,
    entries: Arc<Entries>,
}

impl Snapshot {
    pub(crate) fn new(entries: Entries) -> Self {
        Self { id: digest(&entries, Path::new("")), entries: Arc::new(entries) }
    }

    /// Returns the BLAKE3 hash, in hex, of the names, contents, link targets and executable bits.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns the number of files, folders and links.
    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// Returns the total size of the files.
    pub fn bytes(&self) -> u64 {
        self.blobs().map(|blob| blob.size).sum()
    }

    pub(crate) fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.entries.values().filter_map(SnapshotEntry::blob)
    }

    /// Returns the changes that update a machine from the snapshot `from` to this one. `from` is
    /// `None` if the machine has no snapshot yet.
    pub fn delta(&self, from: Option<&Snapshot>) -> Delta {
        match from {
            Some(from) => Delta::between(&from.entries, &self.entries),
            None => Delta::between(&Entries::new(), &self.entries),
        }
    }

    /// Returns the paths of the regular files.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let files = self.entries.iter().filter(|(_, entry)| entry.blob().is_some());
        files.map(|(path, _)| path.as_path())
    }

    /// Returns the resolved path and the size of the file at `path`, following internal links.
    pub fn file(&self, path: &Path) -> Option<(PathBuf, u64)> {
        let path = self.resolve(path)?;
        let size = self.entries.get(&path)?.blob()?.size;
        Some((path, size))
    }

    /// Returns a hash of the file at `path`, or of everything beneath the folder there. Returns
    /// `None` if `path`, followed through links, leads to nothing in the snapshot.
    pub fn fingerprint(&self, path: &Path) -> Option<String> {
        let path = self.resolve(path)?;
        Some(self.blob(&path).map_or_else(|| digest(&self.entries, &path), |blob| blob.id()))
    }

    /// Returns the blob of the file at `path`, following internal links.
    pub(crate) fn blob(&self, path: &Path) -> Option<Blob> {
        self.entries.get(&self.resolve(path)?)?.blob()
    }

    /// Follows the links in `path`, and returns the path of the file or folder that it leads to.
    /// The project itself is the empty path.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let mut resolved = PathBuf::new();
        let mut pending: Vec<_> = path.components().rev().collect();
        let mut links = 0;
        while let Some(component) = pending.pop() {
            match component {
                Component::Normal(name) => resolved.push(name),
                Component::CurDir => continue,
                Component::ParentDir => {
                    if !resolved.pop() {
                        return None;
                    }
                    continue;
                }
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
        // Serde can serialize any `OsStr`, but a `Path` only if it is UTF-8.
        let entries = self.entries.iter().map(|(path, entry)| (path.as_os_str(), entry));
        postcard::to_extend(&Vec::from_iter(entries), [MAGIC, VERSION].concat())
            .expect("plain data encodes into memory")
    }

    /// Decodes a manifest. `file` names it in errors.
    pub(crate) fn from_manifest(manifest: &[u8], file: &Path) -> Result<Self, Error> {
        let damaged = || Error::Damaged(file.to_owned());
        let versioned = manifest.strip_prefix(MAGIC).ok_or_else(damaged)?;
        let body = versioned.strip_prefix(VERSION).ok_or_else(|| Error::Format(file.to_owned()))?;
        let entries: Vec<(OsString, SnapshotEntry)> =
            postcard::from_bytes(body).map_err(|_| damaged())?;
        let entries = entries.into_iter().map(|(path, entry)| (path.into(), entry));
        let entries: Entries = entries.collect();
        // The paths are unpacked on machines, so none may lead out of the project.
        let is_inside =
            |path: &PathBuf| path.components().all(|part| matches!(part, Component::Normal(_)));
        if entries.keys().all(is_inside) { Ok(Self::new(entries)) } else { Err(damaged()) }
    }
}

/// Hashes everything beneath `folder`. A zero byte is a safe separator, because neither a name nor
/// a link's target can contain one.
fn digest(entries: &Entries, folder: &Path) -> String {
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
