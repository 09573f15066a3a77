//! Gives a member or a step its own copy of the project, the environment and the data sets.

use std::{fs, os::unix::fs::symlink, path::Path};

use schedhost_protocol::files::{DataCopy, TemplateCopy};

use super::{
    basic::{create_folder, make_room, read_text, write},
    copy::{Files, copy_tree},
    relocation,
};
use crate::failure::{Context, Result};

/// Returns whether the template holds the snapshot that is to be copied.
pub fn is_current(copy: &TemplateCopy) -> bool {
    read_text(&copy.template.with_file_name("id")) == copy.snapshot
}

/// Makes the copy. Its folder may exist, but must have none of the parts yet.
pub fn copy(copy: &TemplateCopy) -> Result {
    let TemplateCopy { template, to, spare, environment, data, links, relocation, .. } = copy;
    create_folder(to)?;
    let project = to.join("project");
    let has_taken_spare =
        spare.as_ref().is_some_and(|spare| fs::rename(&spare.0, &project).is_ok());
    if !has_taken_spare {
        copy_tree(&template.join("project"), &project, Files::Copied)?;
    }
    if let Some(environment) = environment {
        copy_tree(environment, &to.join("env"), Files::Linked)?;
    }
    data.iter().try_for_each(|data| copy_data(data, to))?;
    for (path, target) in links {
        let link = make_room(&project, path)?;
        symlink(&target.0, &link).cannot("create", &link)?;
    }
    relocation.as_ref().map_or(Ok(()), |relocation| relocation::relocate(relocation, to))
}

fn copy_data(DataCopy { index, cache, path, is_shared }: &DataCopy, to: &Path) -> Result {
    create_folder(&to.join("data"))?;
    let how = if *is_shared { Files::Linked } else { Files::Copied };
    copy_tree(&Path::new(cache).join(path), &to.join(format!("data/{index}")), how)?;
    if *is_shared {
        write(&to.join(format!("shared-{index}")), format!("{cache}\n{path}\n"))?;
    }
    Ok(())
}
