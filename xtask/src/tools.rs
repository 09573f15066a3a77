//! Runs commands, and installs the programs that the tasks need under the target folder.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub const WASM_TARGET: &str = "wasm32-unknown-unknown";

pub fn root() -> PathBuf {
    // Cargo sets this at run time too, which keeps a shared target folder right for each checkout.
    let xtask =
        env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).with_file_name("")
}

/// Returns cargo's target folder, wherever that is. This program is in its `debug` folder.
pub fn target_folder() -> Result<PathBuf> {
    let program = env::current_exe()?;
    Ok(program.ancestors().nth(2).context("xtask is outside a target folder")?.to_owned())
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}

/// Runs a command and prints its output afterwards, so that parallel commands' lines do not mix.
pub fn run_then_print(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    io::stdout().write_all(&[output.stderr, output.stdout].concat())?;
    ensure!(output.status.success(), "{command:?} failed ({})", output.status);
    Ok(())
}

pub fn cargo(arguments: &str) -> Command {
    let mut cargo = Command::new("cargo");
    without_own_package(&mut cargo).current_dir(root()).args(arguments.split(' '));
    cargo
}

/// Removes the variables in which cargo describes xtask itself, because a build script that
/// watches them would be run again.
pub fn without_own_package(command: &mut Command) -> &mut Command {
    let is_own = |name: &str| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.starts_with(prefix))
    };
    for (name, _) in env::vars_os().filter(|(name, _)| is_own(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    command
}

pub fn cargo_home() -> Result<PathBuf> {
    let named = env::var_os("CARGO_HOME").map(PathBuf::from);
    named.or_else(|| Some(env::home_dir()?.join(".cargo"))).context("no home folder")
}

pub fn exists(program: &str) -> bool {
    Command::new(program).arg("--version").stdout(Stdio::null()).status().is_ok()
}

/// Returns the folder of a tool. Calls `install` to fill the folder if it is new, if `recipe` has
/// changed, or if an earlier installation was interrupted.
fn ensure_installed(
    name: &str,
    recipe: &[&str],
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder = target_folder()?.join("tools").join(name);
    let stamp = folder.join(".recipe");
    let recipe = recipe.join("\n");
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&recipe) {
        eprintln!("Setting up {}", folder.display());
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        install(&folder)?;
        fs::write(stamp, recipe)?;
    }
    Ok(folder)
}

pub fn venv(name: &str, packages: &[&str]) -> Result<PathBuf> {
    ensure_installed(name, packages, |folder| {
        run(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
        pip_install(folder, packages)
    })
}

pub fn pip_install(environment: &Path, packages: &[&str]) -> Result<()> {
    run(Command::new(environment.join("bin/pip")).args(["install", "--quiet"]).args(packages))
}

/// Returns an environment from conda-forge, or `None` if this machine has no conda installer.
pub fn conda(name: &str, packages: &[&str]) -> Result<Option<PathBuf>> {
    let installer = ["micromamba", "mamba", "conda"].into_iter().find(|program| exists(program));
    let create = |installer| {
        ensure_installed(name, packages, |folder| {
            let options = ["create", "-q", "-y", "--override-channels", "-c", "conda-forge", "-p"];
            run(Command::new(installer).args(options).arg(folder).args(packages))
        })
    };
    installer.map(create).transpose()
}

/// Returns the folder of a Rust toolchain that builds for wasm. If there is none, installs one only
/// if it `is_wanted`.
pub fn wasm_toolchain(is_wanted: bool) -> Result<Option<PathBuf>> {
    let query_rustc = |arguments: &str| -> Result<PathBuf> {
        let stdout = Command::new("rustc").args(arguments.split(' ')).output()?.stdout;
        Ok(String::from_utf8(stdout)?.trim_end().into())
    };
    if !query_rustc(&format!("--print target-libdir --target {WASM_TARGET}"))?.is_dir() {
        if !is_wanted && !target_folder()?.join("tools/wasm/.recipe").exists() {
            return Ok(None);
        }
        // conda-forge is tried first, because it changes nothing outside the target folder.
        let packages = ["rust=1.96.0", "rust-std-wasm32-unknown-unknown=1.96.0"];
        if let Some(toolchain) = conda("wasm", &packages)? {
            return Ok(Some(toolchain));
        }
        ensure!(
            exists("rustup"),
            "this Rust has no {WASM_TARGET} target; install that, rustup or micromamba"
        );
        run(Command::new("rustup").args(["target", "add", WASM_TARGET]))?;
    }
    query_rustc("--print sysroot").map(Some)
}

/// Returns a cargo command whose toolchain builds for wasm.
pub fn wasm_cargo(arguments: &str) -> Result<Command> {
    let mut command = cargo(arguments);
    let path = env::var_os("PATH").unwrap_or_default();
    let toolchain = wasm_toolchain(true)?.map(|toolchain| toolchain.join("bin"));
    command.env("PATH", env::join_paths(toolchain.into_iter().chain(env::split_paths(&path)))?);
    Ok(command)
}
