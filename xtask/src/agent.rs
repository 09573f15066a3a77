//! Builds the committed agents, and detects when they are older than their sources.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{sources, tools};

const FOLDER: &str = "host/fleet/agents";
/// This file has one line for each agent, with a hash of what the agent was built from.
const HASHES: &str = "host/fleet/agents/built-from.txt";
const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
const SOURCES: [&str; 7] = [
    "host/agent/Cargo.toml",
    "host/agent/src",
    "host/codec/Cargo.toml",
    "host/codec/src",
    "host/protocol/Cargo.toml",
    "host/protocol/build.rs",
    "host/protocol/src",
];
/// Each machine is sent an agent, and each rebuild stays in the repository's history.
const MAX_BYTES: usize = 3_000_000;

#[derive(clap::Args)]
pub struct Options {
    /// Build only for this architecture, which leaves the other agent stale
    #[arg(long, value_parser = ARCHITECTURES)]
    only: Option<String>,
}

pub fn rebuild(Options { only }: &Options) -> Result<()> {
    let root = tools::root();
    let target_folder = tools::target_folder()?.join("agent-build");
    let is_wanted = |architecture: &&str| only.as_ref().is_none_or(|only| only == architecture);
    for architecture in ARCHITECTURES.into_iter().filter(is_wanted) {
        let target = format!("{architecture}-unknown-linux-musl");
        let mut cargo = cross_compiling_cargo()?;
        tools::run(cargo.args(["--target", &target, "--target-dir"]).arg(&target_folder))?;
        let binary = fs::read(target_folder.join(target).join("agent/schedhost-agent"))?;
        let file = binary_path(architecture);
        println!("{} ({} KB)", file.display(), binary.len() / 1000);
        ensure!(binary.len() < MAX_BYTES, "an agent must have less than {MAX_BYTES} bytes");
        fs::write(root.join(file), binary)?;
    }
    if only.is_none() {
        fs::write(root.join(HASHES), hashes()?)?;
    }
    Ok(())
}

/// Returns a command that builds the agent. Zig supplies musl and the linker, and the standard
/// library is built from source, because conda-forge has none for musl.
fn cross_compiling_cargo() -> Result<Command> {
    let rust = tools::conda("agent-rust", &["rust=1.96.0", "rust-src=1.96.0"])?
        .context("building the agent needs micromamba, mamba or conda")?;
    let zig = tools::venv("agent-zig", &["cargo-zigbuild==0.24.1", "ziglang==0.17.1"])?;
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = [zig.join("bin"), rust.join("bin")].into_iter().chain(env::split_paths(&path));
    let mut flags = sources::path_remapping(&[tools::root(), rust.clone()])?;
    flags.push("-Clink-self-contained=no".into());

    let mut cargo = tools::cargo(
        "zigbuild --package schedhost-agent --profile agent -Zbuild-std=std,panic_abort",
    );
    cargo.env("PATH", env::join_paths(folders)?).env_remove("CARGO").env("RUSTC_BOOTSTRAP", "1");
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}

fn binary_path(architecture: &str) -> PathBuf {
    format!("{FOLDER}/linux-{architecture}").into()
}

/// Returns one line for each agent, with a hash of its sources and its binary together.
fn hashes() -> Result<String> {
    let line = |architecture| {
        let binary = binary_path(architecture);
        let paths = SOURCES.map(PathBuf::from).into_iter().chain([binary.clone()]);
        Ok(format!("{} {}\n", sources::hash(paths)?, binary.display()))
    };
    ARCHITECTURES.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_agents_are_as_new_as_their_sources() {
        let recorded = fs::read_to_string(tools::root().join(HASHES)).unwrap();
        assert_eq!(hashes().unwrap(), recorded, "run `cargo xtask agent`");
    }
}
