//! Finds a Rust toolchain that builds for wasm: the user's own, or conda-forge's in our cache.

use std::{
    env, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use dialoguer::Confirm;

use crate::output::terminal::{self, say};

pub const TARGET: &str = "wasm32-unknown-unknown";
const CONDA_PACKAGES: [&str; 2] = ["rust=1.96.0", "rust-std-wasm32-unknown-unknown=1.96.0"];

/// The folder whose `bin` goes first on the PATH, or `None` for the user's own toolchain.
pub struct Toolchain(Option<PathBuf>);

impl Toolchain {
    /// Finds a toolchain, or offers to download one. `folder` is the plugin's, which may choose
    /// among rustup's toolchains. The user's own Rust is never changed.
    pub fn find(folder: &Path, may_fetch: bool) -> Result<Self> {
        let cache = schedhost_runtime::cache_folder().map(|cache| cache.join("rust"));
        let known = [Self(None), Self(cache.clone())];
        if let Some(toolchain) = known.into_iter().find(|known| known.has_target(folder)) {
            return Ok(toolchain);
        }
        let problem = if is_installed("rustc") {
            format!("Rust has no {TARGET} target here; add it with `rustup target add {TARGET}`")
        } else {
            format!("Rust is not installed; get it at rustup.rs, then `rustup target add {TARGET}`")
        };
        let installer =
            ["micromamba", "mamba", "conda"].into_iter().find(|name| is_installed(name));
        let Some((installer, cache)) = installer.zip(cache) else { bail!(problem) };

        let offer = format!("fetch conda-forge's Rust (about 2 GB) into {}", cache.display());
        let question =
            Confirm::new().with_prompt(format!("{problem}.\nOr shall {installer} {offer}?"));
        let is_wanted = may_fetch || (terminal::is_interactive() && question.interact()?);
        ensure!(is_wanted, "{problem}, or pass --yes to have {installer} {offer}");
        say(format_args!("Fetching conda-forge's Rust into {}", cache.display()));
        let mut create = Command::new(installer);
        create.args(["create", "-q", "-y", "--override-channels", "-c", "conda-forge", "-p"]);
        let status = create.arg(&cache).args(CONDA_PACKAGES).stdout(io::stderr()).status()?;
        ensure!(status.success(), "{installer} failed ({status}), and {problem}");
        Ok(Self(Some(cache)))
    }

    pub fn command(&self, program: &str, folder: &Path) -> Result<Command> {
        let mut command = Command::new(program);
        command.current_dir(folder);
        if let Some(prefix) = &self.0 {
            let path = env::var_os("PATH").unwrap_or_default();
            let folders = [prefix.join("bin")].into_iter().chain(env::split_paths(&path));
            command.env("PATH", env::join_paths(folders).context("cannot add to the PATH")?);
        }
        Ok(command)
    }

    fn has_target(&self, folder: &Path) -> bool {
        let ask = |mut rustc: Command| {
            rustc.args(["--print", "target-libdir", "--target", TARGET]).output().ok()
        };
        let answer = self.command("rustc", folder).ok().and_then(ask);
        answer.is_some_and(|answer| {
            Path::new(String::from_utf8_lossy(&answer.stdout).trim_end()).is_dir()
        })
    }
}

fn is_installed(program: &str) -> bool {
    let mut version = Command::new(program);
    version.arg("--version").stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok()
}
