//! Reads an upload's entries into batches of about one frame each.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::UNIX_EPOCH,
};

use bytes::Bytes;
use schedhost_protocol::{
    Frame, encode,
    transfer::{Batch, Content, FileAttributes, Piece, Position},
};

use super::entry::{Contents, FileOrigin, UploadEntry};
use crate::Error;

/// This leaves room in the frame for the name and the attributes of a batch's last piece.
const BATCH_BYTES: u64 = Frame::MAX_BODY_BYTES as u64 - (16 << 10);

pub(super) struct BatchReader {
    entries: Arc<[UploadEntry]>,
    /// This is `None` once the last batch has been read.
    position: Option<Position>,
    /// The cost of the entries before the current one.
    finished_bytes: u64,
    open: Option<OpenFile>,
}

struct OpenFile {
    file: File,
    attributes: FileAttributes,
    /// The hash so far, and the one that a blob must end with.
    check: Option<(blake3::Hasher, [u8; 32])>,
}

impl BatchReader {
    pub fn new(entries: Arc<[UploadEntry]>, start: Position) -> Result<Self, Error> {
        let is_valid = match entries.get(start.entry as usize).map(|entry| &entry.contents) {
            Some(Contents::File { size, .. }) => start.offset <= *size,
            Some(Contents::Growing(file)) => start.offset <= file.size,
            Some(_) => start.offset == 0,
            None => start == Position::default(),
        };
        if !is_valid {
            return Err(Error::invalid_reply("it claims to have more than was sent"));
        }
        let finished_bytes = entries[..start.entry as usize].iter().map(UploadEntry::cost).sum();
        Ok(Self { entries, position: Some(start), finished_bytes, open: None })
    }

    pub fn done_bytes(&self) -> u64 {
        self.finished_bytes + self.position.map_or(0, |position| position.offset)
    }

    /// Returns the next batch, encoded. An upload with no entries has one empty batch.
    pub fn next_batch(&mut self) -> Result<Option<Bytes>, Error> {
        let Some(mut position) = self.position else { return Ok(None) };
        let entries = self.entries.clone();
        let full_at = self.done_bytes() + BATCH_BYTES;
        let mut pieces = Vec::new();
        while let Some(entry) = entries.get(position.entry as usize)
            && let Some(room @ 1..) = full_at.checked_sub(self.finished_bytes + position.offset)
        {
            let content = self.read(&entry.contents, position.offset, room)?;
            match &content {
                Content::File { attributes, offset, bytes }
                    if offset + (bytes.len() as u64) < attributes.size =>
                {
                    position.offset += bytes.len() as u64;
                }
                _ => {
                    position = Position { entry: position.entry + 1, offset: 0 };
                    self.finished_bytes += entry.cost();
                }
            }
            pieces.push(Piece { path: (&entry.path).into(), content });
        }
        self.position = Some(position).filter(|next| next.entry < entries.len() as u64);
        Ok(Some(encode(&Batch { pieces, next: self.position })))
    }

    /// Reads an entry, or up to `room` bytes of a file. A file stays open if more is to come.
    fn read<'a>(
        &mut self,
        contents: &'a Contents,
        offset: u64,
        room: u64,
    ) -> Result<Content<'a>, Error> {
        Ok(match contents {
            Contents::Folder => Content::Folder,
            Contents::FolderTime(seconds) => Content::FolderTime(*seconds),
            Contents::Link(target) => Content::Link(target.into()),
            Contents::SameAs(first) => Content::SameAs(first.into()),
            Contents::Embedded { bytes, is_executable } => {
                let size = bytes.len() as u64;
                let attributes =
                    FileAttributes { size, is_executable: *is_executable, modified: None };
                Content::File { attributes, offset, bytes: Cow::Borrowed(bytes) }
            }
            Contents::Growing(file) => {
                let size = file.size;
                let attributes = FileAttributes { size, is_executable: false, modified: None };
                let bytes = file.read(offset, room.min(size - offset)).map_err(Error::on_host)?;
                Content::File { attributes, offset, bytes: bytes.into() }
            }
            Contents::File { source, size, origin } => {
                let mut open = match self.open.take() {
                    Some(open) => open,
                    None => OpenFile::at(source, *size, origin, offset)?,
                };
                let length = room.min(size - offset);
                let bytes = open.read(source, length)?;
                let attributes = open.attributes;
                if offset + length < *size {
                    self.open = Some(open);
                } else if open.check.is_some_and(|(hasher, hash)| hasher.finalize() != hash) {
                    return Err(schedhost_snapshot::Error::Damaged(source.clone()).into());
                }
                Content::File { attributes, offset, bytes: bytes.into() }
            }
        })
    }
}

impl OpenFile {
    fn at(source: &Path, size: u64, origin: &FileOrigin, offset: u64) -> Result<Self, Error> {
        let open = || -> io::Result<Self> {
            let mut file = File::open(source)?;
            let (is_executable, modified, check) = match *origin {
                FileOrigin::Blob { hash, is_executable, modified } => {
                    let mut hasher = blake3::Hasher::new();
                    if offset > 0 {
                        hasher.update_reader((&file).take(offset))?;
                    }
                    (is_executable, Some(modified), Some((hasher, hash)))
                }
                FileOrigin::Disk { modified } => {
                    let since_1970 = modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
                    let is_executable = file.metadata()?.permissions().mode() & 0o100 != 0;
                    (is_executable, since_1970.map(|time| time.as_secs()), None)
                }
            };
            if offset > 0 {
                file.seek(SeekFrom::Start(offset))?;
            }
            Ok(Self { file, attributes: FileAttributes { size, is_executable, modified }, check })
        };
        open().map_err(|error| match (error.kind(), origin) {
            (io::ErrorKind::NotFound, FileOrigin::Blob { hash, .. }) => {
                schedhost_snapshot::Error::Missing(blake3::Hash::from(*hash).to_string()).into()
            }
            _ => Error::at(source)(error),
        })
    }

    fn read(&mut self, source: &Path, length: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; length as usize];
        match (self.file.read_exact(&mut bytes), &mut self.check) {
            (Ok(()), Some((hasher, _))) => _ = hasher.update(&bytes),
            (Ok(()), None) => {}
            (Err(error), Some(_)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(schedhost_snapshot::Error::Damaged(source.to_owned()).into());
            }
            (Err(error), _) => return Err(Error::at(source)(error)),
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Reads a blob that should hold `original`, from `offset` to the batch that ends the upload.
    fn read_blob(original: &[u8], stored: &[u8], offset: u64) -> Result<(), Error> {
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("blob");
        fs::write(&source, stored).unwrap();
        let hash = blake3::hash(original).into();
        let origin = FileOrigin::Blob { hash, is_executable: false, modified: 0 };
        let contents = Contents::File { source, size: original.len() as u64, origin };
        let entries = [UploadEntry::new("file", contents)].into();
        let mut reader = BatchReader::new(entries, Position { entry: 0, offset })?;
        while reader.next_batch()?.is_some() {}
        Ok(())
    }

    #[test]
    fn a_damaged_blob_fails_its_upload_even_if_that_goes_on_after_the_damage() {
        let original = vec![7; 3 * BATCH_BYTES as usize];
        let mut changed = original.clone();
        changed[5] = 8;
        let truncated = &original[..original.len() - 1];
        for offset in [0, BATCH_BYTES] {
            read_blob(&original, &original, offset).unwrap();
            for stored in [&changed[..], truncated] {
                let error = read_blob(&original, stored, offset).unwrap_err().to_string();
                assert!(error.contains("is damaged"), "{error}");
            }
        }
    }
}
