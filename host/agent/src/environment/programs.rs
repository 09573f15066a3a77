//! Finds programs.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::Read,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use schedhost_protocol::command::FindProgram;

use super::base::{self, Environment};
use crate::{failure::Result, files::pattern};

/// The folders in which the installers of conda, mamba and micromamba put them.
const CONDA_FOLDERS: [&str; 7] = [
    "miniconda*/bin",
    "anaconda*/bin",
    "m*forge*/bin",
    ".local/bin",
    "/opt/conda/bin",
    "/opt/miniforge3/bin",
    "/opt/*conda*/bin",
];
const UV_FOLDERS: [&str; 2] = [".local/bin", ".cargo/bin"];

pub fn find_first(FindProgram { base, names }: FindProgram) -> Result<Option<String>> {
    let environment = Environment::load(&base);
    let found = names.iter().find_map(|name| find_installed(name, &environment));
    Ok(found.map(|path| path.to_string_lossy().into_owned()))
}

/// Looks for a program on `PATH`, and then where its installer puts it.
pub fn find_installed(name: &str, environment: &Environment) -> Option<PathBuf> {
    let home = environment.get("HOME").map_or_else(base::home, PathBuf::from);
    let patterns = match name {
        "conda" | "mamba" | "micromamba" => CONDA_FOLDERS.as_slice(),
        "uv" => &UV_FOLDERS,
        _ => &[],
    };
    let folders = patterns.iter().flat_map(|folders| pattern::expand(&home, folders));
    let mut installed = folders.map(|folder| folder.join(name));
    on_path(name.as_ref(), environment, &home).or_else(|| installed.find(|it| is_executable(it)))
}

/// Returns the file that a shell in `folder` would run for this name.
pub fn locate(name: &OsStr, environment: &Environment, folder: &Path) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(folder.join(name));
    }
    on_path(name, environment, folder)
}

pub fn on_path(name: &OsStr, environment: &Environment, folder: &Path) -> Option<PathBuf> {
    let mut candidates = env::split_paths(environment.path()).map(|it| folder.join(it).join(name));
    candidates.find(|candidate| is_executable(candidate))
}

pub fn is_binary(program: &Path) -> bool {
    let mut start = Vec::new();
    File::open(program).and_then(|file| file.take(128).read_to_end(&mut start)).ok();
    start.contains(&0)
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
