//! Removes what schedhost left on the machine and has not used for long.

use std::{
    cmp::Reverse,
    fs,
    path::{Path, PathBuf},
    process,
    time::Duration,
};

use schedhost_protocol::{
    machine::{EmptyTrash, FillTrash},
    process::marker,
};

use crate::{
    failure::Result,
    files::{
        basic::{self, create_folder, empty_folder, refresh},
        pattern::expand,
        versions,
    },
};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Each of these is a pattern for a file, and the days after which that file's folder is removed.
const LIMITS: [(&str, u32); 5] = [
    ("work/*/ended/*/stopped", 8),
    ("work/*/members/*/stopped", 32),
    ("work/*/mirrors/*/used", 31),
    ("cache/*/*/used", 31),
    ("agents-*/*/used", 31),
];
/// Environments are large, and each edit of a package list makes one. So those beyond this many
/// are kept for only a day.
const KEPT_ENVIRONMENTS: usize = 8;

pub fn fill(FillTrash { workdir, in_use }: FillTrash) -> Result {
    for keep in expand(&workdir, &format!("work/*/*/*/{}", marker::KEEP)) {
        refresh(&keep.with_file_name(marker::STOPPED));
    }
    // A job or a scheduler may outlast any of the limits, so the caches that they use are refreshed.
    let in_use = in_use.into_iter().map(|folder| folder.0);
    for folder in in_use.chain(versions::used_by_members(&workdir)) {
        refresh(&folder.join("used"));
    }

    let older_than = |days| move |file: &PathBuf| age(file) > Some(DAY * days);
    let mut old = Vec::new();
    for (pattern, days) in LIMITS {
        old.extend(expand(&workdir, pattern).into_iter().filter(older_than(days)));
    }
    let mut environments = expand(&workdir, "cache/*/env-*/used");
    environments.sort_by_cached_key(|used| Reverse(basic::modified(used)));
    old.extend(environments.into_iter().skip(KEPT_ENVIRONMENTS).filter(older_than(1)));

    let trash = workdir.join("trash");
    create_folder(&trash)?;
    let prefix = format!("{}-{}", process::id(), basic::now().as_secs());
    for (index, folder) in old.iter().filter_map(|file| file.parent()).enumerate() {
        // Another scheduler may have been quicker, or the folder may be another user's.
        fs::rename(folder, trash.join(format!("{prefix}-{index}"))).ok();
    }
    for file in expand(&workdir, "work/*/members/.*").into_iter().filter(older_than(32)) {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        if !file.with_file_name(name.trim_start_matches('.')).exists() {
            fs::remove_file(&file).ok();
        }
    }
    Ok(())
}

pub fn empty(EmptyTrash { workdir }: EmptyTrash) -> Result {
    empty_folder(&workdir.join("trash"))
}

fn age(file: &Path) -> Option<Duration> {
    basic::now().checked_sub(basic::modified(file)?)
}
