//! `plugin build` has cargo make a core module, and then wraps that as a component.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use wit_component::ComponentEncoder;

use super::toolchain::{TARGET, Toolchain};
use crate::{
    output::terminal::{print, say},
    output_file::{OutputFile, OutputKind},
};

#[derive(Deserialize)]
struct Manifest {
    package: Package,
}

#[derive(Deserialize)]
struct Package {
    name: String,
}

/// One of cargo's `compiler-artifact` messages.
#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    filenames: Vec<PathBuf>,
}

pub fn build(folder: &Path, may_fetch: bool, force: bool) -> Result<()> {
    let manifest = folder.join("Cargo.toml");
    let name = package_name(&manifest).with_context(|| {
        format!(
            "{} is not a Rust plugin's folder (`schedhost plugin new` makes one)",
            folder.display()
        )
    })?;
    let file = folder.join(format!("{name}.wasm"));
    let file = file.strip_prefix(".").unwrap_or(&file);
    let output = OutputFile::new(file, OutputKind::Plugin, &[], force)?;
    let module = compile(&Toolchain::find(folder, may_fetch)?, folder, &manifest)?;
    let component = ComponentEncoder::default()
        .validate(true)
        .module(&module)
        .and_then(|encoder| encoder.encode())
        .context("cannot convert the module to a component")?;
    let plugin = schedhost_runtime::sandbox()?.load(&name, &component)?;

    output.write(&component)?;
    let size = ByteSize(component.len() as u64).display().si();
    say(format_args!("Built the {} {name} ({size}).", plugin.kind()));
    Ok(print(file.display())?)
}

fn package_name(manifest: &Path) -> Result<String> {
    let text = fs::read_to_string(manifest).context("cannot read its Cargo.toml")?;
    Ok(toml::from_str::<Manifest>(&text)?.package.name)
}

fn compile(toolchain: &Toolchain, folder: &Path, manifest: &Path) -> Result<Vec<u8>> {
    let mut cargo = toolchain.command("cargo", folder)?;
    cargo.args(["build", "--lib", "--release", "--target", TARGET]);
    cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "cargo could not build the plugin");

    let manifest = fs::canonicalize(manifest)?;
    let module = (output.stdout.split(|&byte| byte == b'\n'))
        .filter_map(|line| serde_json::from_slice::<Artifact>(line).ok())
        .filter(|made| fs::canonicalize(&made.manifest_path).is_ok_and(|path| path == manifest))
        .flat_map(|made| made.filenames)
        .find(|file| file.extension().is_some_and(|extension| extension == "wasm"))
        .context(
            "cargo made no .wasm file; put crate-type = [\"cdylib\"] under [lib] in Cargo.toml",
        )?;
    fs::read(&module).with_context(|| format!("cannot read {}", module.display()))
}
