//! The committed plugins: building them, and telling when they are older than their sources.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use wit_component::ComponentEncoder;

use crate::tools::{self, WASM_TARGET};

/// What each plugin was built from, a line each.
const HASHES: &str = "plugins/built-from.txt";
const KINDS: [&str; 4] =
    ["plugins/clouds", "plugins/launchers", "plugins/policies", "plugins/fixtures"];
const SHARED_SOURCES: [&str; 5] =
    ["wit", "sdk/rust/Cargo.toml", "sdk/rust/src", "plugins/Cargo.toml", "plugins/Cargo.lock"];

pub fn rebuild(names: &[String]) -> Result<()> {
    let (root, target) = (tools::root(), tools::target_folder()?.join("wasm"));
    let mut cargo = tools::wasm_cargo("build --release --manifest-path plugins/Cargo.toml")?;
    cargo.args(["--target", WASM_TARGET, "--target-dir"]).arg(&target);
    cargo.args(names.iter().flat_map(|name| ["--package", name]));
    tools::run(cargo.env("CARGO_ENCODED_RUSTFLAGS", path_remapping(&root)?))?;

    let modules = target.join(WASM_TARGET).join("release");
    let is_wanted = |plugin: &PathBuf| names.iter().any(|name| plugin.ends_with(name));
    for plugin in crates(&root)?.into_iter().filter(|plugin| names.is_empty() || is_wanted(plugin))
    {
        let name = plugin.file_name().unwrap_or_default().to_string_lossy().replace('-', "_");
        let module = fs::read(modules.join(name).with_extension("wasm"))?;
        let component = ComponentEncoder::default().validate(true).module(&module)?.encode()?;
        let file = plugin.with_extension("wasm");
        println!("{} ({} KB)", file.display(), component.len() / 1000);
        fs::write(root.join(file), component)?;
    }
    // After a partial build the others may be stale, which the hashes should go on showing.
    if names.is_empty() {
        fs::write(root.join(HASHES), hashes(&root)?)?;
    }
    Ok(())
}

/// Keeps the builder's own folders out of the panic messages in committed files.
fn path_remapping(root: &Path) -> Result<String> {
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let registries = sorted_entries(&cargo_home.context("no home folder")?.join("registry/src"))?;
    let folders = registries.iter().map(PathBuf::as_path).chain([root]);
    let flags = folders.map(|folder| format!("--remap-path-prefix={}=", folder.display()));
    Ok(flags.collect::<Vec<_>>().join("\x1f"))
}

/// Each plugin's folder, from the root. Its component lies beside it.
fn crates(root: &Path) -> Result<Vec<PathBuf>> {
    let mut crates = Vec::new();
    for kind in KINDS {
        for folder in sorted_entries(&root.join(kind))?.iter().filter(|entry| entry.is_dir()) {
            crates.push(folder.strip_prefix(root)?.to_owned());
        }
    }
    Ok(crates)
}

/// For each plugin, one hash of its sources and its component together.
fn hashes(root: &Path) -> Result<String> {
    let line = |plugin: &PathBuf| {
        let (mut hasher, component) = (blake3::Hasher::new(), plugin.with_extension("wasm"));
        for path in SHARED_SOURCES.map(Path::new).into_iter().chain([&**plugin, &component]) {
            hash_tree(&mut hasher, root, &root.join(path))?;
        }
        Ok(format!("{} {}\n", hasher.finalize(), component.display()))
    };
    crates(root)?.iter().map(line).collect()
}

fn hash_tree(hasher: &mut blake3::Hasher, root: &Path, path: &Path) -> Result<()> {
    if path.is_dir() {
        return sorted_entries(path)?.iter().try_for_each(|entry| hash_tree(hasher, root, entry));
    }
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    hasher.update(path.strip_prefix(root)?.as_os_str().as_encoded_bytes());
    hasher.update(blake3::hash(&bytes).as_bytes());
    Ok(())
}

fn sorted_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_plugins_are_as_new_as_their_sources() {
        let root = tools::root();
        let recorded = fs::read_to_string(root.join(HASHES)).unwrap();
        assert_eq!(hashes(&root).unwrap(), recorded, "run `cargo xtask plugins`");
    }
}
