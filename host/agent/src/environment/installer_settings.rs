//! Reads the machine's Python version and the settings of its package installers.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use schedhost_protocol::command::{InstallerSettings, ReadInstallerSettings};

use super::{
    base::{self, Environment},
    programs,
};
use crate::{failure::Result, files::basic::read_text};

const PREFIXES: [&str; 5] = ["PIP_", "UV_", "POETRY_", "PDM_", "CONDA_CHANNEL"];
const NAMES: [&str; 2] = ["CONDARC", "SSL_CERT_FILE"];
/// Paths to caches and active environments do not change what gets installed.
const IGNORED_SUFFIXES: [&str; 3] = ["CACHE_DIR", "ACTIVE", "RECURSION_DEPTH"];

pub fn read(
    ReadInstallerSettings { base, folder }: ReadInstallerSettings,
) -> Result<InstallerSettings> {
    let environment = Environment::load(&base);
    let folder = Path::new(&folder);
    let named = |variable| environment.get(variable).map(|path| folder.join(path));
    let home = named("HOME").unwrap_or_else(base::home);
    let config = named("XDG_CONFIG_HOME").filter(|path| path.is_dir() && path != folder);
    let config = config.unwrap_or_else(|| home.join(".config"));
    let join = |files: &[Option<PathBuf>]| files.iter().flatten().map(|it| read_text(it)).collect();

    let python = programs::on_path("python3".as_ref(), &environment, folder);
    let variables = environment.0.iter().map(|(name, value)| {
        (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
    });
    let pip_files = pip_files(&home, &config, named("PIP_CONFIG_FILE"));
    Ok(InstallerSettings {
        python_version: python.iter().map(|it| version(it, &environment, folder)).collect(),
        python_path: python.unwrap_or_default().to_string_lossy().into(),
        variables: variables.filter(|(name, _)| is_for_installer(name)).collect(),
        uv_config: join(&[
            Some("/etc/uv/uv.toml".into()),
            Some(config.join("uv/uv.toml")),
            named("UV_CONFIG_FILE"),
        ]),
        conda_config: join(&[
            Some("/etc/conda/.condarc".into()),
            Some(home.join(".condarc")),
            Some(home.join(".mambarc")),
            named("CONDARC"),
        ]),
        pip_configs: pip_files.iter().filter(|it| it.is_file()).map(|it| read_text(it)).collect(),
    })
}

fn version(python: &Path, environment: &Environment, folder: &Path) -> String {
    let mut command = Command::new(python);
    command.arg("-V").env_clear().envs(&environment.0).env("PWD", folder).current_dir(folder);
    let printed = command.stdin(Stdio::null()).output().map(|it| [it.stdout, it.stderr].concat());
    String::from_utf8_lossy(&printed.unwrap_or_default()).into()
}

fn is_for_installer(name: &str) -> bool {
    (PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || NAMES.contains(&name))
        && !IGNORED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Returns the files that pip reads, from the weakest to the strongest.
fn pip_files(home: &Path, config: &Path, named: Option<PathBuf>) -> Vec<PathBuf> {
    const ON_MACOS: &str = "Library/Application Support/pip/pip.conf";
    if named.as_deref() == Some("/dev/null".as_ref()) {
        return Vec::new();
    }
    let mut files = vec!["/etc/xdg/pip/pip.conf".into(), "/etc/pip.conf".into()];
    files.push(Path::new("/").join(ON_MACOS));
    match named.filter(|file| file.is_file()) {
        Some(file) => files.push(file),
        None => {
            files.extend([home.join(".pip/pip.conf"), config.join("pip/pip.conf")]);
            files.push(home.join(ON_MACOS));
        }
    }
    files
}
