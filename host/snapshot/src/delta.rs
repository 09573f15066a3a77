//! What turns one snapshot into another on a machine.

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
    disk::Hashing,
    error::{Context, Error},
    snapshot::{Blob, Entry, Node},
};

const BUFFER: usize = 1 << 17;

/// The steps from an older snapshot to a newer: `remove`, `prune`, then unpack the
/// [tar stream](Vault::write_tar). Paths are relative and may start with a dash.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    /// For `rm -rf`: the files and links that went or changed, and the folders that became one.
    pub remove: Vec<PathBuf>,
    /// For `rmdir`: the folders that went, deepest first. It rightly fails on one where a set-up
    /// command left files.
    pub prune: Vec<PathBuf>,
    send: Vec<(PathBuf, Entry)>,
}

impl Delta {
    /// Whether the two snapshots have the same contents.
    pub fn is_empty(&self) -> bool {
        self.remove.is_empty() && self.prune.is_empty() && self.send.is_empty()
    }

    /// How many files and links are sent.
    pub fn files(&self) -> usize {
        self.send.iter().filter(|(_, entry)| entry.node != Node::Folder).count()
    }

    /// The total size of the files that are sent.
    pub fn bytes(&self) -> u64 {
        self.send.iter().filter_map(|(_, entry)| entry.blob()).map(|blob| blob.size).sum()
    }
}

impl Snapshot {
    /// What a machine that holds `from`, or nothing, needs in order to hold this snapshot.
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
        let mut tar = Builder::new(BufWriter::with_capacity(BUFFER, out));
        for (path, entry) in &delta.send {
            let header = describe(&mut tar, path, entry).map_err(Error::Send)?;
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
        let file = File::open(&stored).found().cannot("read", &stored)?;
        let file = file.ok_or_else(|| Error::Missing(blob.id()))?;
        let mut hasher = blake3::Hasher::new();
        let contents = BufReader::with_capacity(BUFFER, Hashing(file.take(blob.size), &mut hasher));
        tar.append(header, contents).map_err(Error::Send)?;
        if hasher.finalize() == blob.hash { Ok(()) } else { Err(Error::Damaged(stored)) }
    }
}

/// Makes an entry's header, and writes the long names that must precede it.
fn describe(tar: &mut Builder<impl Write>, path: &Path, entry: &Entry) -> io::Result<Header> {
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

/// As much of `name` as a header holds. If that is not all, the whole goes ahead in an entry of
/// its own. `Builder::append_data` does the same, but fails on some names that are not UTF-8.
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
