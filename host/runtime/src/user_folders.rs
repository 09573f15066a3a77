//! Our parts of the user's cache, configuration and state, which all their projects share.

use std::{env, path::PathBuf};

use crate::state::privacy;

pub fn cache_folder() -> Option<PathBuf> {
    ours("XDG_CACHE_HOME", ".cache").map(make_private)
}

pub(crate) fn config_folder() -> Option<PathBuf> {
    ours("XDG_CONFIG_HOME", ".config").map(make_private)
}

/// It holds a backup of each state folder that has unfinished work, and may not exist yet.
pub(crate) fn backups_folder() -> Option<PathBuf> {
    Some(ours("XDG_STATE_HOME", ".local/state")?.join("backups"))
}

fn ours(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(in_home)))?.join("schedhost"))
}

/// If the folder cannot be created, the caller finds out when it writes there.
fn make_private(folder: PathBuf) -> PathBuf {
    privacy::create_private(&folder).ok();
    privacy::close(&folder);
    folder
}
