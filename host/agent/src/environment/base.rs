//! Builds the environment from which commands start.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use schedhost_protocol::{Failure, command::BaseEnvironment};
use serde::{Deserialize, Serialize};

use crate::{
    failure::{Context, Result},
    mode::Mode,
};

/// A cloud adapter's boot script saves the image's variables in this file. It is read anew for each
/// command, because the first login may come before it is written.
const ENVIRONMENT_FILE: &str = ".schedhost-environment";
/// The user's file is shell text, so only a shell can read it. `command` survives an error in it.
const LOAD_FILE: &str = r#"command . "$0" </dev/null >/dev/null 2>&1; exec "$@""#;
/// WSL keeps nvidia-smi here, and leaves the folder off the PATH of an SSH session.
const WSL_FOLDER: &str = "/usr/lib/wsl/lib";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Environment(pub BTreeMap<OsString, OsString>);

impl Environment {
    pub fn of_this_process() -> Self {
        Self(env::vars_os().collect())
    }

    /// Returns the login's variables with the machine's environment file applied.
    pub fn of_machine() -> Self {
        Self::load(&BaseEnvironment::default())
    }

    /// Builds an environment. As much of a broken environment file counts as a shell can read.
    pub fn load(BaseEnvironment { inherited, variables }: &BaseEnvironment) -> Self {
        let mut environment = Self::default();
        match inherited {
            Some(inherited) => environment.extend(inherited.iter()),
            None => environment = Self::of_this_process(),
        }
        if let Some(with_file) = environment_file().and_then(|file| environment.after(&file)) {
            environment = with_file;
        }
        if Path::new(WSL_FOLDER).is_dir() {
            environment.append_to_list("PATH", WSL_FOLDER);
        }
        environment.extend(variables);
        environment
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name).map(|value| value.to_string_lossy().into_owned())
    }

    /// Returns `PATH`, or what a shell would search without it.
    pub fn path(&self) -> &OsStr {
        self.get("PATH").unwrap_or(DEFAULT_PATH.as_ref())
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn remove(&mut self, name: &str) -> Option<OsString> {
        self.0.remove(OsStr::new(name))
    }

    pub fn extend<'a>(&mut self, variables: impl IntoIterator<Item = (&'a String, &'a String)>) {
        self.0.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    }

    /// Adds a folder to the end of a variable such as `PATH`.
    pub fn append_to_list(&mut self, name: &str, folder: impl AsRef<OsStr>) {
        let mut list = if name == "PATH" { Some(self.path().into()) } else { self.remove(name) }
            .unwrap_or_default();
        if !list.is_empty() {
            list.push(":");
        }
        list.push(folder);
        self.set(name, list);
    }

    /// Returns the variables that a shell has after it has read `file`.
    fn after(&self, file: &Path) -> Option<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", LOAD_FILE]).arg(file).args(Mode::PrintEnvironment.argv());
        let output = shell.env_clear().envs(&self.0).stdin(Stdio::null()).output().ok()?;
        let variable = |entry: &[u8]| {
            let (name, value) = entry.split_at(memchr::memchr(b'=', entry)?);
            Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
        };
        let variables = output.stdout.split(|&byte| byte == 0).filter_map(variable);
        Some(Self(variables.collect())).filter(|it| output.status.success() && !it.0.is_empty())
    }
}

/// Fails if the machine's environment file has a syntax error, so that no job runs with half of it.
pub fn check_environment_file() -> Result {
    let Some(file) = environment_file() else { return Ok(()) };
    let output = Command::new("/bin/sh").arg("-n").arg(&file).output().cannot("run", "/bin/sh")?;
    if output.status.success() {
        return Ok(());
    }
    let problem = String::from_utf8_lossy(&output.stderr);
    Err(Failure::new(format!("{}; correct that file, or remove it", problem.trim())))
}

/// Prints this process's variables, each ended by a NUL.
pub fn print() -> Result {
    let entry = |(name, value): (OsString, OsString)| {
        [name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat()
    };
    let text: Vec<u8> = env::vars_os().flat_map(entry).collect();
    let mut stdout = io::stdout();
    stdout.write_all(&text).and_then(|()| stdout.flush()).cannot("write to", "stdout")
}

pub fn home() -> PathBuf {
    env::var_os("HOME").map_or_else(|| "/".into(), PathBuf::from)
}

/// Makes a user's path absolute. It may begin with `~`, and is otherwise relative to the home folder.
pub fn expand_home(path: &str) -> PathBuf {
    home().join(Path::new(path).strip_prefix("~").unwrap_or(path.as_ref()))
}

fn environment_file() -> Option<PathBuf> {
    Some(home().join(ENVIRONMENT_FILE)).filter(|file| file.is_file())
}
