//! Checks that schedhost installs from a git URL and from a wheel, and runs without its sources.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::tools::{self, cargo};

/// Installs schedhost both ways and runs the example with each. Both are dev builds, which find
/// their dependencies already built in the target folder.
pub fn check() -> Result<()> {
    let scratch = TempDir::with_prefix("schedhost-install-")?;
    let target = tools::target_folder()?;
    let [by_cargo, wheels, by_pip] =
        ["cargo", "wheels", "pip"].map(|name| scratch.path().join(name));
    let origin = repository()?;

    let mut maturin = Command::new(tools::venv("maturin", &["maturin"])?.join("bin/maturin"));
    tools::without_own_package(&mut maturin).args(["build", "--quiet", "--out"]).arg(&wheels);
    tools::run(maturin.env("CARGO_TARGET_DIR", &target).current_dir(&origin))?;

    // Cargo assumes that a git source is unchanged, so it installs what the wheel's build has just
    // made from the same commit. If cargo ran first, it would install whatever was last built here.
    let mut install = cargo("install --quiet --debug --locked schedhost --git");
    install.arg(format!("file://{}", origin.path().display())).arg("--root").arg(&by_cargo);
    let installed = tools::run(install.env("CARGO_TARGET_DIR", &target).current_dir(&scratch));
    remove_clones(origin.path())?;
    installed?;
    origin.close()?;

    let wheel = fs::read_dir(wheels)?.next().context("maturin made no wheel")??.path();
    tools::run(Command::new("python3").args(["-m", "venv"]).arg(&by_pip))?;
    tools::run(Command::new(by_pip.join("bin/pip")).args(["install", "--quiet"]).arg(wheel))?;
    let import = ["-I", "-c", "from schedhost import rounds"];
    tools::run(Command::new(by_pip.join("bin/python")).args(import))?;
    [by_cargo, by_pip].iter().try_for_each(|prefix| first_run(prefix, scratch.path()))
}

/// Commits the current working tree to a temporary repository, and returns that repository.
fn repository() -> Result<TempDir> {
    let origin = TempDir::with_prefix("schedhost-origin-")?;
    let git = |arguments: &str, tree: &Path| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.org"]);
        git.arg("--git-dir").arg(origin.path().join(".git")).arg("--work-tree").arg(tree);
        tools::run(git.args(arguments.split(' ')).current_dir(tree))
    };
    git("init --quiet", origin.path())?;
    git("add --all", &tools::root())?;
    git("commit --quiet --no-gpg-sign --no-verify --message=snapshot", origin.path())?;
    git("reset --quiet --hard", origin.path())?;
    Ok(origin)
}

/// Removes the clone and the checkout that cargo keeps, each named after the repository.
fn remove_clones(origin: &Path) -> Result<()> {
    let name = origin.file_name().unwrap_or_default();
    let git = tools::cargo_home()?.join("git");
    let kept = ["db", "checkouts"].into_iter().flat_map(|kind| fs::read_dir(git.join(kind)));
    for entry in kept.flatten() {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(name.as_encoded_bytes()) {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}

/// Trains the example with the schedhost under `prefix`. Both installations share one `home`, so
/// that the example's packages are installed only once.
fn first_run(prefix: &Path, home: &Path) -> Result<()> {
    let folder = prefix.join("project");
    fs::create_dir(&folder)?;
    let schedhost = |arguments: &str| {
        let mut schedhost = Command::new(prefix.join("bin/schedhost"));
        schedhost.args(arguments.split(' ')).current_dir(&folder);
        schedhost.env("HOME", home).env_remove("SCHEDHOST_STATE_DIR");
        schedhost
    };
    tools::run(&mut schedhost("init"))?;
    tools::run(&mut schedhost("run --plugin policies/fifo.wasm --quiet"))?;
    let shown: serde_json::Value =
        serde_json::from_slice(&schedhost("show --json").output()?.stdout)?;
    let accuracy = &shown["jobs"][0]["metrics"]["accuracy"];
    ensure!(accuracy.as_f64() >= Some(0.95), "the installed example's accuracy is {accuracy}");
    Ok(())
}
