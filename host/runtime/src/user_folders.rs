//! Finds schedhost's folders in the user's cache, configuration and state folders. All of a user's
//! projects share them.

use std::{env, path::PathBuf};

use crate::state::privacy;

pub fn cache_folder() -> Option<PathBuf> {
    xdg_subfolder("XDG_CACHE_HOME", ".cache").map(make_private)
}

pub(crate) fn config_folder() -> Option<PathBuf> {
    xdg_subfolder("XDG_CONFIG_HOME", ".config").map(make_private)
}

/// Returns the folder that holds a backup of each state folder with unfinished work. The folder may
/// not exist yet.
pub(crate) fn backups_folder() -> Option<PathBuf> {
    Some(xdg_subfolder("XDG_STATE_HOME", ".local/state")?.join("backups"))
}

fn xdg_subfolder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(in_home)))?.join("schedhost"))
}

/// If the folder cannot be created, the caller finds out when it writes there.
fn make_private(folder: PathBuf) -> PathBuf {
    privacy::create_private(&folder).ok();
    privacy::restrict_to_owner(&folder);
    folder
}
