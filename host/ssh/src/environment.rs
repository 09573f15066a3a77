//! The user's local SSH setup: the home folder, the agent and the `ssh` program.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use nix::unistd::{User, getuid};

/// The settings that come from the process's environment. Tests share one process, so each builds
/// its own value.
#[derive(Clone, Debug)]
pub struct Environment {
    /// `$HOME`.
    pub home: PathBuf,
    /// `$SSH_AUTH_SOCK`.
    pub agent: Option<PathBuf>,
    /// OpenSSH's client.
    pub ssh: PathBuf,
    /// The account's name.
    pub user: String,
    /// The home folder in the account database, which OpenSSH uses instead of `$HOME`.
    pub account_home: PathBuf,
}

impl Environment {
    /// Reads this process's environment.
    pub fn current() -> Self {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let account = User::from_uid(getuid()).ok().flatten().map(|user| (user.name, user.dir));
        let (user, account_home) = account.unwrap_or_default();
        let home = path("HOME").unwrap_or_else(|| account_home.clone());
        Self { home, agent: path("SSH_AUTH_SOCK"), ssh: "ssh".into(), user, account_home }
    }

    /// Returns whether `$HOME` differs from the home folder that OpenSSH would use.
    pub(crate) fn is_relocated(&self) -> bool {
        self.home != self.account_home
    }

    /// Returns the options that make `ssh` read the configuration in `$HOME`.
    pub(crate) fn config_args(&self) -> Vec<OsString> {
        let config = Some(self.config()).filter(|config| config.exists());
        let args = ["-F".into(), config.unwrap_or_else(|| "/dev/null".into()).into()];
        if self.is_relocated() { args.into() } else { Vec::new() }
    }

    /// Returns an `ssh` command that prints the settings for `args` without connecting.
    pub(crate) fn query(&self, args: &[String]) -> Command {
        let mut command = Command::new(&self.ssh);
        command.args(["-G", "-T"]).args(self.config_args()).args(args);
        command.env("HOME", &self.home).stdin(Stdio::null());
        command
    }

    /// Expands a leading `~`.
    pub(crate) fn expand(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| self.home.join(rest))
    }

    /// Rebases a path onto `$HOME` if `ssh -G` produced it by expanding `~`.
    pub(crate) fn relocate(&self, path: &str) -> PathBuf {
        let is_literal = || {
            Path::new(path).starts_with(&self.home)
                || fs::read_to_string(self.config()).is_ok_and(|config| config.contains(path))
        };
        match Path::new(path).strip_prefix(&self.account_home) {
            Ok(rest) if !is_literal() => self.home.join(rest),
            _ => self.expand(path),
        }
    }

    fn config(&self) -> PathBuf {
        self.home.join(".ssh/config")
    }
}
