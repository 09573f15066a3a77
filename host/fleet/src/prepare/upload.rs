//! Uploads files from the host's disk in parts, so that no archive of them all has to exist.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use tar::{Builder, EntryType, Header};

use crate::{Error, error::blocking, link::Link, quote::sh};

/// The size of a part, which is the most that an interrupted upload has to send again.
const PART_BYTES: u64 = 16 << 20;
const BLOCK_BYTES: u64 = 1 << 20;
/// Roughly the bytes that a file adds to an archive, beyond its contents.
const ENTRY_OVERHEAD: u64 = 1024;

pub(super) struct UploadEntry {
    /// The path on the machine, relative to the destination folder.
    pub path: PathBuf,
    pub contents: Contents,
}

pub(super) enum Contents {
    Folder,
    File {
        source: PathBuf,
        size: u64,
    },
    Link(PathBuf),
    /// A second name for an earlier entry's file.
    SameAs(PathBuf),
}

/// One request of an upload. The same entries always yield the same parts, so a count of the parts
/// that were sent is enough to resume.
pub(super) enum Part {
    Archive(Vec<UploadEntry>),
    Piece { source: PathBuf, path: PathBuf, offset: u64, length: u64 },
}

pub(super) fn parts(entries: impl IntoIterator<Item = UploadEntry>) -> Vec<Part> {
    let mut parts = Vec::new();
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    for entry in entries {
        if let Contents::File { source, size } = &entry.contents {
            // A name that is not UTF-8 cannot be written in a script, but can in an archive.
            if *size >= PART_BYTES && entry.path.to_str().is_some() {
                parts.extend((0..*size).step_by(PART_BYTES as usize).map(|offset| Part::Piece {
                    source: source.clone(),
                    path: entry.path.clone(),
                    offset,
                    length: PART_BYTES.min(size - offset),
                }));
                continue;
            }
            batch_bytes += size;
        }
        batch.push(entry);
        batch_bytes += ENTRY_OVERHEAD;
        if batch_bytes >= PART_BYTES {
            parts.push(Part::Archive(std::mem::take(&mut batch)));
            batch_bytes = 0;
        }
    }
    if !batch.is_empty() {
        parts.push(Part::Archive(batch));
    }
    parts
}

impl Part {
    /// Uploads the part into the folder `into`, and then runs the shell text `then` there.
    pub async fn send(self, link: &Link, into: &str, then: &str) -> Result<(), Error> {
        match self {
            Self::Archive(entries) => {
                let archive = blocking(move || archive(&entries)).await?;
                let script = sh!(
                    "cd {}; save part.$$ {}; tar -xof part.$$; rm part.$$\n",
                    into,
                    archive.len()
                );
                link.feed_bytes(&(script + then), &archive).await
            }
            Self::Piece { source, path, offset, length } => {
                // The file is written in place, so a piece that arrives twice does no harm.
                let mut script = sh!(
                    r#"cd {}; file=./{}; mkdir -p "${{file%/*}}"
                    head -c {} | dd of="$file" bs={} seek={} conv=notrunc
                    [ "$(sizes "$file")" -ge {} ]
                    "#,
                    into,
                    path.display(),
                    length,
                    BLOCK_BYTES,
                    offset / BLOCK_BYTES,
                    offset + length
                );
                let mode = fs::metadata(&source).map_err(Error::at(&source))?.permissions().mode();
                if mode & 0o100 != 0 {
                    script += "chmod +x \"$file\"\n";
                }
                link.feed_file(&|| script.clone() + then, &source, offset, length).await
            }
        }
    }
}

fn archive(entries: &[UploadEntry]) -> Result<Vec<u8>, Error> {
    let mut archive = Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.sparse(false);
    for UploadEntry { path, contents } in entries {
        let appended = match contents {
            Contents::File { source, .. } => {
                let file = File::open(source);
                file.and_then(|mut file| archive.append_file(path, &mut file))
                    .map_err(Error::at(source))?;
                continue;
            }
            Contents::Folder => {
                archive.append_data(&mut header(EntryType::Directory), path, io::empty())
            }
            Contents::Link(target) => {
                archive.append_link(&mut header(EntryType::Symlink), path, target)
            }
            Contents::SameAs(first) => {
                archive.append_link(&mut header(EntryType::Link), path, first)
            }
        };
        appended.map_err(Error::at(path))?;
    }
    archive.into_inner().map_err(Error::on_host)
}

fn header(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_000_000_000);
    header
}
