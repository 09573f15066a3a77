//! Claims and fills a member's folder.

use std::{fs, os::unix::fs::FileExt, path::Path};

use schedhost_protocol::{
    Failure,
    command::JobEnvironment,
    member::{ClaimFolder, DescribeFolder, FillFolder, Filled, MakeSpareCopy},
};

use super::{enter, outputs};
use crate::{
    environment::job::description_path,
    failure::{Context, Result},
    files::{
        basic::{self, create_folder, read_text, remove, write},
        copy::{Files, copy_tree},
        lock::Lock,
        pattern, template,
    },
};

pub fn claim(ClaimFolder { folder, member_name }: ClaimFolder) -> Result {
    if !folder.is_dir() {
        // The folder appears together with its `owner` file, so that nobody mistakes it for the
        // folder of the slot's first member.
        let draft = folder.with_file_name(format!(".{member_name}-new"));
        create_folder(&draft)?;
        write(&draft.join("owner"), format!("{member_name}\n"))?;
        fs::rename(&draft, &folder.0).cannot("create", &folder.0)?;
    }
    if read_text(&folder.join("owner")).trim_end() != member_name {
        let folder = folder.display();
        return Err(Failure::new(format!("an earlier attempt still has the folder {folder}")));
    }
    Ok(())
}

pub fn fill(request: FillFolder) -> Result<Filled> {
    let FillFolder { copy, environment, uses, files, enter_mark, finish } = request;
    let folder = &copy.to.0;
    // A request that has outlived its connection may still be at work.
    let lock = Lock::wait(&description_path(folder))?;
    if folder.join(outputs::READY).exists() {
        return Ok(Filled::AlreadyReady);
    }
    if !template::is_current(&copy) {
        return Ok(Filled::Stale);
    }
    if folder.is_dir() {
        let unfinished = ["upload", "project", "env", "data"];
        unfinished.iter().try_for_each(|name| remove(&folder.join(name)))?;
    }
    template::copy(&copy)?;
    if !template::is_current(&copy) {
        return Ok(Filled::Stale);
    }
    basic::refresh(&copy.template.with_file_name("used"));

    write_description(&lock, &environment, folder)?;
    write(&folder.join("uses"), uses.iter().map(|cache| format!("{cache}\n")).collect::<String>())?;
    files.iter().try_for_each(|(name, text)| write(&folder.join(name), text))?;
    if let Some(mark) = enter_mark {
        write(&folder.join("enter"), enter::script(mark))?;
    }
    finish.map_or(Ok(()), |outputs| outputs::finish(folder, &outputs))?;
    Ok(Filled::Copied)
}

pub fn describe(DescribeFolder { folder, environment }: DescribeFolder) -> Result {
    let lock = Lock::wait(&description_path(&folder))?;
    create_folder(&folder.join("project"))?;
    write_description(&lock, &environment, &folder)
}

pub fn make_spare_copy(MakeSpareCopy { mirror, snapshot }: MakeSpareCopy) -> Result {
    let _lock = Lock::wait(&mirror.join("busy"))?;
    let spare = mirror.join(format!("spare-{snapshot}"));
    let is_current = || read_text(&mirror.join("id")) == snapshot;
    if !is_current() || spare.is_dir() {
        return Ok(());
    }
    pattern::expand(&mirror, "spare*").iter().try_for_each(|old| remove(old))?;
    let draft = mirror.join("spare");
    let copied = copy_tree(&mirror.join("template/project"), &draft, Files::Copied);
    if copied.is_ok() && is_current() { basic::rename(&draft, &spare) } else { remove(&draft) }
}

/// Writes a member's environment into its lock file, which saves a short job one more file.
fn write_description(lock: &Lock, environment: &JobEnvironment, folder: &Path) -> Result {
    let json = serde_json::to_vec(environment).map_err(Failure::new)?;
    let written = lock.0.write_all_at(&json, 0).and_then(|()| lock.0.set_len(json.len() as u64));
    written.cannot("write", description_path(folder))
}
