//! Computes the changes that turn one snapshot into another on a machine, and writes them as tar.

use std::{
    array,
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use tar::{Builder, EntryType, Header};

use crate::{
    BlobStore, Snapshot,
    disk::HashingReader,
    error::{Context, Error},
    snapshot::{Blob, Node, SnapshotEntry},
};

const BUFFER_BYTES: usize = 1 << 17;

/// The steps from an older snapshot to a newer: `remove`, `prune`, then unpack the
/// [tar stream](BlobStore::write_tar). Paths are relative and may start with a dash.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    /// The paths for `rm -rf`: files and links that were deleted or changed, and folders that were
    /// replaced by a file or link.
    pub remove: Vec<PathBuf>,
    /// The paths for `rmdir`: deleted folders, deepest first. `rmdir` is meant to fail on a folder
    /// in which a set-up command left files.
    pub prune: Vec<PathBuf>,
    send: Vec<(PathBuf, SnapshotEntry)>,
}

impl Delta {
    /// Returns whether the two snapshots have the same contents.
    pub fn is_empty(&self) -> bool {
        self.remove.is_empty() && self.prune.is_empty() && self.send.is_empty()
    }

    /// Returns the number of files and links that are sent.
    pub fn files(&self) -> usize {
        self.send.iter().filter(|(_, entry)| entry.node != Node::Folder).count()
    }

    /// Returns the total size of the files that are sent.
    pub fn bytes(&self) -> u64 {
        self.send.iter().filter_map(|(_, entry)| entry.blob()).map(|blob| blob.size).sum()
    }
}

impl Snapshot {
    /// Returns the changes that update a machine from the snapshot `from` to this one. `from` is
    /// `None` if the machine has no snapshot yet.
    pub fn delta(&self, from: Option<&Snapshot>) -> Delta {
        let mut delta = Delta::default();
        for (path, old) in from.iter().flat_map(|from| from.entries.iter()) {
            if delta.remove.last().is_some_and(|removed| path.starts_with(removed)) {
                continue;
            }
            match self.entries.get(path) {
                Some(new) if new.node == old.node => {}
                None if old.node == Node::Folder => delta.prune.push(path.clone()),
                _ => delta.remove.push(path.clone()),
            }
        }
        delta.prune.reverse();
        for (path, new) in self.entries.iter() {
            if from.and_then(|from| from.entries.get(path)).is_none_or(|old| old.node != new.node) {
                delta.send.push((path.clone(), new.clone()));
            }
        }
        delta
    }
}

impl BlobStore {
    /// Streams what `delta` sends as a GNU tar archive, with modes 644 and 755 and owner 0.
    ///
    /// After an error, what was written must not be used, even if it unpacks.
    pub fn write_tar(&self, delta: &Delta, out: impl Write) -> Result<(), Error> {
        let mut tar = Builder::new(BufWriter::with_capacity(BUFFER_BYTES, out));
        for (path, entry) in &delta.send {
            let header = prepare_header(&mut tar, path, entry).map_err(Error::Send)?;
            match entry.blob() {
                Some(blob) => self.append(&mut tar, &header, blob)?,
                None => tar.append(&header, io::empty()).map_err(Error::Send)?,
            }
        }
        tar.into_inner().and_then(|mut out| out.flush()).map_err(Error::Send)
    }

    fn append(
        &self,
        tar: &mut Builder<impl Write>,
        header: &Header,
        blob: Blob,
    ) -> Result<(), Error> {
        let stored = self.blobs.join(blob.id());
        let file = File::open(&stored).optional().cannot("read", &stored)?;
        let file = file.ok_or_else(|| Error::Missing(blob.id()))?;
        let mut hasher = blake3::Hasher::new();
        let contents = BufReader::with_capacity(
            BUFFER_BYTES,
            HashingReader(file.take(blob.size), &mut hasher),
        );
        tar.append(header, contents).map_err(Error::Send)?;
        if hasher.finalize() == blob.hash { Ok(()) } else { Err(Error::Damaged(stored)) }
    }
}

/// Makes an entry's header, and writes the long names that must precede it.
fn prepare_header(
    tar: &mut Builder<impl Write>,
    path: &Path,
    entry: &SnapshotEntry,
) -> io::Result<Header> {
    let mut header = match &entry.node {
        Node::Folder => header(EntryType::Directory, 0o755, 0),
        Node::Link { .. } => header(EntryType::Symlink, 0o755, 0),
        Node::File { blob, executable: true } => header(EntryType::Regular, 0o755, blob.size),
        Node::File { blob, executable: false } => header(EntryType::Regular, 0o644, blob.size),
    };
    let fields = header.as_old_mut();
    if let Node::Link { target } = &entry.node {
        fields.linkname = name_field(tar, EntryType::GNULongLink, target.as_bytes())?;
    }
    fields.name = name_field(tar, EntryType::GNULongName, path.as_os_str().as_bytes())?;
    header.set_mtime(entry.mtime);
    header.set_cksum();
    Ok(header)
}

/// Returns as much of `name` as fits in a header field. A longer name is first written in full as a
/// GNU long-name entry. `Builder::append_data` does the same, but fails on some non-UTF-8 names.
fn name_field(
    tar: &mut Builder<impl Write>,
    kind: EntryType,
    name: &[u8],
) -> io::Result<[u8; 100]> {
    let field = array::from_fn(|index| name.get(index).copied().unwrap_or_default());
    if name.len() >= field.len() {
        let mut header = header(kind, 0o644, name.len() as u64 + 1);
        header.set_path("@LongLink")?;
        header.set_cksum();
        tar.append(&header, name.chain(&[0][..]))?;
    }
    Ok(field)
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header
}
