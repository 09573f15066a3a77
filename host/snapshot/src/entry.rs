//! Defines a snapshot's entries: its files, folders and links.

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf};

use serde::{Deserialize, Serialize};

/// The entries of a snapshot. Paths sort by component, so a folder comes directly before its contents.
pub type Entries = BTreeMap<PathBuf, SnapshotEntry>;

/// A reference to a file's contents, which the blob store keeps under their hash.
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

/// The part of an entry that counts towards a snapshot's id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    Folder,
    File { blob: Blob, executable: bool },
    Link { target: OsString },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotEntry {
    pub node: Node,
    /// The modification time, in seconds since 1970.
    pub mtime: u64,
}

impl SnapshotEntry {
    pub fn blob(&self) -> Option<Blob> {
        match self.node {
            Node::File { blob, .. } => Some(blob),
            Node::Folder | Node::Link { .. } => None,
        }
    }
}
