//! Our parts of the user's cache and configuration, which all their projects share.

use std::{env, path::PathBuf};

pub fn cache_folder() -> Option<PathBuf> {
    ours("XDG_CACHE_HOME", ".cache")
}

pub(crate) fn config_folder() -> Option<PathBuf> {
    ours("XDG_CONFIG_HOME", ".config")
}

fn ours(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(in_home)))?.join("schedhost"))
}
