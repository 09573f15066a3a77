//! Carries out the host's file operations.

use std::{fs, io::Read, os::unix::fs::MetadataExt, path::Path};

use schedhost_protocol::{
    Failure,
    files::{Apply, FileOperation},
};

use super::{basic, copy, lock::Lock, relocation, seal, template, versions};
use crate::{call::Call, failure::Result};

pub fn apply(Apply { lock, unless, operations }: Apply, call: &Call) -> Result<bool> {
    let lock = lock.as_deref().map(Lock::wait).transpose()?;
    if (lock.is_some() && call.is_cancelled()) || unless.iter().any(|path| path.exists()) {
        return Ok(false);
    }
    carry_out_all(&operations)?;
    Ok(true)
}

pub fn carry_out_all(operations: &[FileOperation]) -> Result {
    operations.iter().try_for_each(carry_out)
}

fn has_one_name(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_file() && found.nlink() == 1)
}

pub fn carry_out(operation: &FileOperation) -> Result {
    use FileOperation::*;
    match operation {
        CreateFolder(folder) => basic::create_folder(folder)?,
        Write { path, text } => basic::replace(path, text)?,
        Append { path, text } => basic::append(path, text)?,
        Touch(path) => basic::touch(path)?,
        Remove(path) => basic::remove(path)?,
        Empty(folder) => basic::empty_folder(folder)?,
        RemoveIfEmpty(folder) => _ = fs::remove_dir(&folder.0),
        RemoveUnlessFolder(path) if basic::is_real_folder(path) => {}
        RemoveUnlessFolder(path) => basic::remove(path)?,
        Rename { from, to } => basic::rename(from, to)?,
        MoveInto { from, .. } if fs::symlink_metadata(&from.0).is_err() => {}
        MoveInto { from, tree, path } => basic::rename(from, &basic::make_room(tree, path)?)?,
        Link { from, to } => copy::replace_with_link(from, to)?,
        Recycle { from, to } if has_one_name(from) => _ = fs::rename(&from.0, &to.0),
        Recycle { .. } => {}
        Wake(fifo) => basic::wake(fifo, b""),
        Reopen(path) => _ = basic::open(path).and_then(|mut file| file.read(&mut [0])),
        Try(operation) => _ = carry_out(operation),

        CopyTemplate(copy) => {
            template::copy(copy)?;
            if !template::is_current(copy) {
                return Err(Failure::new("another scheduler changed the project during the copy"));
            }
        }
        FindPaths { root, folders, path } => relocation::find_paths(root, folders, path)?,
        ShareBytecode { environment, shared } => relocation::share_bytecode(environment, shared)?,
        Protect(data) => seal::protect(data)?,
        ProtectIfLarger { path, bytes, .. } if seal::total_bytes(path) <= *bytes => {}
        ProtectIfLarger { path, marker, .. } => {
            seal::protect(path)?;
            basic::touch(marker)?;
        }
        Seal { root, folders } => seal::seal(root, folders)?,
        DropVersions { kept, workdir } => versions::drop_others(kept, workdir)?,
    }
    Ok(())
}
