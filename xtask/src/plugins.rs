//! Builds the committed plugins, and detects when they are older than their sources.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};
use wit_component::ComponentEncoder;

use crate::{
    sources::{self, sorted_entries},
    tools::{self, WASM_TARGET},
};

/// This file has one line for each plugin, with a hash of what the plugin was built from.
const HASHES: &str = "plugins/built-from.txt";
const KINDS: [&str; 4] =
    ["plugins/clouds", "plugins/launchers", "plugins/policies", "plugins/fixtures"];
/// Each Rust plugin in this folder is a workspace of its own.
const EXAMPLES: &str = "examples/plugins";
const SHARED_SOURCES: [&str; 5] =
    ["wit", "sdk/rust/Cargo.toml", "sdk/rust/src", "plugins/Cargo.toml", "plugins/Cargo.lock"];

pub fn rebuild(names: &[String]) -> Result<()> {
    let root = tools::root();
    let target = tools::target_folder()?.join("wasm");
    let mut plugins = crates(&root)?;
    if let Some(name) =
        names.iter().find(|name| !plugins.iter().any(|plugin| plugin.ends_with(name)))
    {
        bail!("there is no plugin {name}");
    }
    plugins.retain(|plugin| names.is_empty() || names.iter().any(|name| plugin.ends_with(name)));
    for workspace in workspaces()? {
        let members: Vec<_> =
            plugins.iter().filter(|plugin| plugin.starts_with(&workspace)).collect();
        if members.is_empty() {
            continue;
        }
        let mut cargo = tools::wasm_cargo("build --release --manifest-path")?;
        cargo.arg(workspace.join("Cargo.toml"));
        cargo.args(["--target", WASM_TARGET, "--target-dir"]).arg(&target);
        for plugin in members {
            cargo.arg("--package").arg(package(&root.join(plugin))?);
        }
        let flags = sources::path_remapping(&[tools::root()])?.join("\x1f");
        tools::run(cargo.env("CARGO_ENCODED_RUSTFLAGS", flags))?;
    }

    let modules = target.join(WASM_TARGET).join("release");
    for plugin in plugins {
        let name = package(&root.join(&plugin))?.replace('-', "_");
        let module = fs::read(modules.join(name).with_extension("wasm"))?;
        let component = ComponentEncoder::default().validate(true).module(&module)?.encode()?;
        let file = plugin.with_extension("wasm");
        println!("{} ({} KB)", file.display(), component.len() / 1000);
        fs::write(root.join(file), component)?;
    }
    // After a partial build the other plugins may be stale, and the hashes must still show that.
    if names.is_empty() {
        fs::write(root.join(HASHES), hashes(&root)?)?;
    }
    Ok(())
}

/// Returns a plugin's package name. It may differ from the folder's name, which plugins of two
/// kinds may share.
fn package(folder: &Path) -> Result<String> {
    let manifest: toml::Table = fs::read_to_string(folder.join("Cargo.toml"))?.parse()?;
    let name = manifest.get("package").and_then(|package| package.get("name")?.as_str());
    Ok(name.with_context(|| format!("{} is no package", folder.display()))?.to_owned())
}

/// Returns a native cargo command with these arguments for the SDK and each workspace of plugins.
pub fn in_each_workspace(arguments: &str) -> Result<Vec<Command>> {
    let target = tools::target_folder()?.join("plugins");
    let commands = workspaces()?.into_iter().map(|workspace| {
        let mut command = tools::cargo(arguments);
        command.current_dir(tools::root().join(workspace)).env("CARGO_TARGET_DIR", &target);
        command
    });
    Ok(commands.collect())
}

/// Returns the SDK's workspace and those of the plugins, relative to the repository's root.
fn workspaces() -> Result<Vec<PathBuf>> {
    let examples = crates(&tools::root())?.into_iter().filter(|path| path.starts_with(EXAMPLES));
    Ok(["sdk/rust", "plugins"].map(PathBuf::from).into_iter().chain(examples).collect())
}

/// Returns each plugin's folder, relative to `root`. A plugin's component is next to its folder.
fn crates(root: &Path) -> Result<Vec<PathBuf>> {
    let mut crates = Vec::new();
    for kind in KINDS.into_iter().chain([EXAMPLES]) {
        let is_crate = |entry: &&PathBuf| entry.join("Cargo.toml").is_file();
        for folder in sorted_entries(&root.join(kind))?.iter().filter(is_crate) {
            crates.push(folder.strip_prefix(root)?.to_owned());
        }
    }
    Ok(crates)
}

/// Returns one line for each plugin, with a hash of its sources and its component together.
fn hashes(root: &Path) -> Result<String> {
    let line = |plugin: &PathBuf| {
        let component = plugin.with_extension("wasm");
        let paths = SHARED_SOURCES.map(Path::new).into_iter().chain([&**plugin, &component]);
        Ok(format!("{} {}\n", sources::hash(paths)?, component.display()))
    };
    crates(root)?.iter().map(line).collect()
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
