//! Makes an installed environment or a build work in a copy at another path.

use std::{
    ffi::OsStr,
    fs,
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::Path,
};

use memchr::memmem;
use schedhost_protocol::{RawPath, files::Relocation};
use walkdir::WalkDir;

use super::basic::{self, children, create_folder, draft_of, write};
use crate::failure::{Context, Result};

const FILES_LIST: &str = "files-to-relocate";
const LINKS_LIST: &str = "links-to-relocate";
const BYTECODE_FOLDER: &str = "__pycache__";

/// Lists the text files and links in `folders` that contain `path`, one on each line.
pub fn find_paths(root: &Path, folders: &[RawPath], path: &str) -> Result {
    let finder = memmem::Finder::new(path);
    let mut buffer = Vec::new();
    let mut files = Vec::new();
    let mut links = Vec::new();
    let entries = folders.iter().flat_map(|folder| WalkDir::new(root.join(&folder.0))).flatten();
    for entry in entries {
        let list = if entry.file_type().is_symlink() && entry.file_name() != BYTECODE_FOLDER {
            let target = fs::read_link(entry.path()).unwrap_or_default();
            finder.find(target.as_os_str().as_bytes()).map(|_| &mut links)
        } else if entry.file_type().is_file() && entry.path().extension() != Some("pyc".as_ref()) {
            let is_found = is_text_with(entry.path(), &finder, &mut buffer).unwrap_or(false);
            is_found.then_some(&mut files)
        } else {
            None
        };
        if let (Some(list), Ok(name)) = (list, entry.path().strip_prefix(root)) {
            list.extend(name.as_os_str().as_bytes());
            list.push(b'\n');
        }
    }
    write(&root.join(FILES_LIST), files)?;
    write(&root.join(LINKS_LIST), links)
}

pub fn relocate(Relocation { original, old, new }: &Relocation, copy: &Path) -> Result {
    let listed = |name| -> Result<Vec<_>> {
        let list = fs::read(original.join(name)).cannot("read", original.join(name))?;
        let names = list.split(|&byte| byte == b'\n').filter(|name| !name.is_empty());
        Ok(names.map(|name| copy.join(OsStr::from_bytes(name))).collect())
    };
    for file in listed(FILES_LIST)?.iter().filter(|file| file.is_file()) {
        let text = fs::read(file).cannot("read", file)?;
        let permissions = fs::metadata(file).cannot("read", file)?.permissions();
        // The file is replaced, so that the original's hard link keeps its text.
        let draft = draft_of(file);
        write(&draft, replace_all(&text, old, new))?;
        fs::set_permissions(&draft, permissions).ok();
        fs::rename(&draft, file).cannot("replace", file)?;
    }
    for link in listed(LINKS_LIST)? {
        let Ok(target) = fs::read_link(&link) else { continue };
        let target = replace_all(target.as_os_str().as_bytes(), old, new);
        basic::remove(&link)?;
        symlink(OsStr::from_bytes(&target), &link).cannot("create", &link)?;
    }
    Ok(())
}

/// Links each `__pycache__` of an environment to a folder in `shared`. Each job has its own copy of
/// the environment, and would otherwise compile PyTorch again. Python checks a compiled module
/// against its source, so sharing is safe.
pub fn share_bytecode(environment: &Path, shared: &Path) -> Result {
    let entries = WalkDir::new(environment).into_iter().flatten();
    let folders: Vec<_> = entries.filter(|entry| entry.file_type().is_dir()).collect();
    for folder in folders.iter().map(|entry| entry.path()) {
        let link = folder.join(BYTECODE_FOLDER);
        let is_module = |path: &std::path::PathBuf| path.extension() == Some("py".as_ref());
        if fs::symlink_metadata(&link).is_err() && children(folder).iter().any(is_module) {
            let target = shared.join(folder.strip_prefix(environment).unwrap_or(folder));
            create_folder(&target)?;
            symlink(target, &link).cannot("create", &link)?;
        }
    }
    Ok(())
}

/// Returns whether a file contains the text and no NUL. It is read in pieces, since it may be huge.
fn is_text_with(file: &Path, finder: &memmem::Finder, buffer: &mut Vec<u8>) -> io::Result<bool> {
    let mut file = basic::open(file)?;
    let mut is_found = false;
    buffer.clear();
    while (&mut file).take(64 << 10).read_to_end(buffer)? > 0 {
        if memchr::memchr(0, buffer).is_some() {
            return Ok(false);
        }
        is_found |= finder.find(buffer).is_some();
        buffer.drain(..buffer.len().saturating_sub(finder.needle().len()));
    }
    Ok(is_found)
}

fn replace_all(text: &[u8], old: &str, new: &str) -> Vec<u8> {
    let mut replaced = Vec::with_capacity(text.len());
    let mut done = 0;
    for start in memmem::find_iter(text, old) {
        replaced.extend(&text[done..start]);
        replaced.extend(new.as_bytes());
        done = start + old.len();
    }
    replaced.extend(&text[done..]);
    replaced
}
