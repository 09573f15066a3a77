//! Writes a snapshot's entries as a GNU tar archive.

use std::{
    array,
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use tar::{Builder, EntryType, Header};

use crate::{
    disk::HashingReader,
    entry::{Blob, Node, SnapshotEntry},
    error::{Context, Error},
    store_folder::StoreFolder,
};

const BUFFER_BYTES: usize = 1 << 17;

/// Writes `entries` to `out`, and takes the files' contents from `blobs`.
pub fn write(
    entries: &[(PathBuf, SnapshotEntry)],
    blobs: &StoreFolder,
    out: impl Write,
) -> Result<(), Error> {
    let mut tar = Builder::new(BufWriter::with_capacity(BUFFER_BYTES, out));
    for (path, entry) in entries {
        let header = prepare_header(&mut tar, path, entry).map_err(Error::Send)?;
        match entry.blob() {
            Some(blob) => append_blob(&mut tar, &header, blob, blobs)?,
            None => tar.append(&header, io::empty()).map_err(Error::Send)?,
        }
    }
    tar.into_inner().and_then(|mut out| out.flush()).map_err(Error::Send)
}

/// Appends a file's contents, and fails afterwards if they do not have the blob's hash.
fn append_blob(
    tar: &mut Builder<impl Write>,
    header: &Header,
    blob: Blob,
    blobs: &StoreFolder,
) -> Result<(), Error> {
    let stored = blobs.path_of(&blob.id());
    let file = File::open(&stored).optional().cannot("read", &stored)?;
    let file = file.ok_or_else(|| Error::Missing(blob.id()))?;
    let mut hasher = blake3::Hasher::new();
    let contents = HashingReader(file.take(blob.size), &mut hasher);
    tar.append(header, BufReader::with_capacity(BUFFER_BYTES, contents)).map_err(Error::Send)?;
    if hasher.finalize() == blob.hash { Ok(()) } else { Err(Error::Damaged(stored)) }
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
