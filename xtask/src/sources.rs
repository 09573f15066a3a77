//! Holds what the builds of the committed plugins and agents share.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::tools;

/// Hashes the names and contents of these files and folders of the repository.
pub fn hash(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<blake3::Hash> {
    let root = tools::root();
    let mut hasher = blake3::Hasher::new();
    for path in paths {
        hash_tree(&mut hasher, &root, &root.join(path))?;
    }
    Ok(hasher.finalize())
}

/// Returns rustc flags that keep the registry's folder and `folders` out of panic messages.
pub fn path_remapping(folders: &[PathBuf]) -> Result<Vec<String>> {
    let registries = sorted_entries(&tools::cargo_home()?.join("registry/src"))?;
    let folders = registries.iter().chain(folders);
    Ok(folders.map(|folder| format!("--remap-path-prefix={}=", folder.display())).collect())
}

fn hash_tree(hasher: &mut blake3::Hasher, root: &Path, path: &Path) -> Result<()> {
    // An example may have been built in its own folder. Neither that output nor a README is a
    // source.
    if path.ends_with("target") || path.ends_with("README.md") {
        return Ok(());
    }
    if path.is_dir() {
        return sorted_entries(path)?.iter().try_for_each(|entry| hash_tree(hasher, root, entry));
    }
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    hasher.update(path.strip_prefix(root)?.as_os_str().as_encoded_bytes());
    hasher.update(blake3::hash(&bytes).as_bytes());
    Ok(())
}

pub fn sorted_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
