//! Answers the host's questions about files.

use std::{
    fs,
    io::{Read, Seek, SeekFrom},
};

use schedhost_protocol::{
    Failure,
    files::{MeasureFiles, ReadFile, ResolvePath},
    member::{FileKind, FindCurrentTry},
};

use super::basic;
use crate::{
    environment::base,
    failure::{Context, Result},
};

pub fn read(ReadFile { path, offset, length }: &ReadFile) -> Result<Option<Vec<u8>>> {
    let Some(mut file) = basic::open(path).optional().cannot("read", &path.0)? else {
        return Ok(None);
    };
    let length = ReadFile::MAX_LENGTH.min(*length);
    let mut bytes = Vec::with_capacity(length as usize);
    file.seek(SeekFrom::Start(*offset)).cannot("read", &path.0)?;
    file.take(length).read_to_end(&mut bytes).cannot("read", &path.0)?;
    Ok(Some(bytes))
}

pub fn measure(MeasureFiles(paths): MeasureFiles) -> Result<Vec<Option<u64>>> {
    Ok(paths.iter().map(|path| Some(fs::metadata(&path.0).ok()?.len())).collect())
}

pub fn resolve(ResolvePath(path): ResolvePath) -> Result<String> {
    let path = base::expand_home(&path);
    if !path.exists() {
        return Err(Failure::new(format!("{} does not exist", path.display())));
    }
    Ok(path.to_string_lossy().into_owned())
}

pub fn current_try(FindCurrentTry(step): FindCurrentTry) -> Result<u32> {
    let folder = |number: u32| step.join(number.to_string());
    let latest = (1..).take_while(|&number| number == 1 || folder(number).is_dir()).last();
    let latest = latest.unwrap_or(1);
    // A crash may have left the claim empty, and then nothing can run in that folder.
    let is_spoilt = fs::metadata(folder(latest).join("pid")).is_ok_and(|claim| claim.len() == 0);
    Ok(latest + u32::from(is_spoilt))
}

/// Returns an entry's kind, or `None` for a socket and the like.
pub fn kind_of(metadata: &fs::Metadata) -> Option<FileKind> {
    match metadata.file_type() {
        kind if kind.is_file() => Some(FileKind::File),
        kind if kind.is_dir() => Some(FileKind::Folder),
        kind => kind.is_symlink().then_some(FileKind::Link),
    }
}
