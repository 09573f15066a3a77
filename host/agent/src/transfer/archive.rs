//! Writes files and links as a GNU tar archive.

use std::{
    array,
    collections::HashMap,
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use schedhost_protocol::{Failure, transfer::ArchiveEntry};
use tar::{EntryType, Header};

use crate::{failure::Context, files::basic};

const BLOCK_BYTES: u64 = 512;

/// Writes the archive, and returns the first problem with an entry. Such an entry is left out, or is
/// filled up with zeros.
pub fn write(
    folder: &Path,
    entries: &[ArchiveEntry],
    output: impl Write,
) -> io::Result<Option<Failure>> {
    let mut writer = Writer { output, buffer: vec![0; 128 << 10], first_names: HashMap::new() };
    let mut first_problem = None;
    for ArchiveEntry { path, follows_link } in entries {
        let source = folder.join(&path.0);
        let name = Path::new(".").join(&path.0);
        let appended = match Source::open(&source, *follows_link) {
            Ok(source) => writer.append(name, source)?,
            Err(error) => Err(error),
        };
        first_problem = first_problem.or(appended.cannot("read", &source).err());
    }
    writer.write_zeros(2 * BLOCK_BYTES)?;
    Ok(first_problem)
}

enum Source {
    File(File, Metadata),
    Link(PathBuf),
}

impl Source {
    fn open(path: &Path, follows_link: bool) -> io::Result<Self> {
        if !follows_link && let Ok(target) = fs::read_link(path) {
            return Ok(Self::Link(target));
        }
        let file = basic::open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is no longer a file"));
        }
        Ok(Self::File(file, metadata))
    }
}

struct Writer<W> {
    output: W,
    buffer: Vec<u8>,
    /// The name under which each file with several names was sent, by its device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Writer<W> {
    /// Appends an entry. The outer error is the output's, and the inner one is the entry's.
    fn append(&mut self, name: PathBuf, source: Source) -> io::Result<io::Result<()>> {
        let (file, metadata) = match source {
            Source::Link(target) => {
                return self.write_header(header(EntryType::Symlink), &name, &target).map(Ok);
            }
            Source::File(file, metadata) => (file, metadata),
        };
        let identity = (metadata.dev(), metadata.ino());
        if let Some(first) = self.first_names.get(&identity).cloned() {
            return self.write_header(header(EntryType::Link), &name, &first).map(Ok);
        }
        let mut header = header(EntryType::Regular);
        header.set_mode(metadata.mode() & 0o777);
        header.set_size(metadata.len());
        header.set_mtime(basic::modified_of(&metadata).as_secs());
        self.write_header(header, &name, "".as_ref())?;
        if metadata.nlink() > 1 {
            self.first_names.insert(identity, name);
        }
        self.write_contents(file, metadata.len())
    }

    fn write_contents(&mut self, mut file: File, size: u64) -> io::Result<io::Result<()>> {
        let mut left = size;
        let mut outcome = Ok(());
        while left > 0 && outcome.is_ok() {
            let wanted = left.min(self.buffer.len() as u64) as usize;
            match file.read(&mut self.buffer[..wanted]) {
                Ok(0) => outcome = Err(io::Error::other("it shrank while it was being read")),
                Ok(count) => {
                    self.output.write_all(&self.buffer[..count])?;
                    left -= count as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => outcome = Err(error),
            }
        }
        self.write_zeros(left + size.next_multiple_of(BLOCK_BYTES) - size)?;
        Ok(outcome)
    }

    fn write_header(&mut self, mut header: Header, name: &Path, target: &Path) -> io::Result<()> {
        header.as_old_mut().linkname = self.name_field(EntryType::GNULongLink, target)?;
        header.as_old_mut().name = self.name_field(EntryType::GNULongName, name)?;
        header.set_cksum();
        self.output.write_all(header.as_bytes())
    }

    /// Returns as much of `name` as fits in a header. A longer name is first written in full as an
    /// entry of this kind. `tar::Builder` does the same, but fails on some names that are not UTF-8.
    fn name_field(&mut self, kind: EntryType, name: &Path) -> io::Result<[u8; 100]> {
        let name = name.as_os_str().as_bytes();
        let field = array::from_fn(|index| name.get(index).copied().unwrap_or_default());
        if name.len() >= field.len() {
            let size = name.len() as u64 + 1;
            let mut header = header(kind);
            header.set_size(size);
            self.write_header(header, "@LongLink".as_ref(), "".as_ref())?;
            self.output.write_all(name)?;
            self.write_zeros(size.next_multiple_of(BLOCK_BYTES) - name.len() as u64)?;
        }
        Ok(field)
    }

    fn write_zeros(&mut self, count: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(count), &mut self.output).map(drop)
    }
}

fn header(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(0o777);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}
