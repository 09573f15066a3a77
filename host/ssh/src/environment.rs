//! The user's side: home folder, agent and `ssh` itself.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use nix::unistd::{User, getuid};

/// What is taken from the process. Tests share one process, so they make their own.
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
    /// The account's home, which is the one that OpenSSH goes by.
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

    /// Whether `$HOME` is not where OpenSSH would look.
    pub(crate) fn is_relocated(&self) -> bool {
        self.home != self.account_home
    }

    /// The options that make `ssh` read the configuration in `$HOME`.
    pub(crate) fn config_args(&self) -> Vec<OsString> {
        let config = Some(self.config()).filter(|config| config.exists());
        let args = ["-F".into(), config.unwrap_or_else(|| "/dev/null".into()).into()];
        if self.is_relocated() { args.into() } else { Vec::new() }
    }

    /// An `ssh` command that prints the settings for `args` and connects nowhere.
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

    /// Moves a path into `$HOME` if `ssh -G` made it from `~`.
    pub(crate) fn relocate(&self, path: &str) -> PathBuf {
        let meant_as_is = || {
            Path::new(path).starts_with(&self.home)
                || fs::read_to_string(self.config()).is_ok_and(|config| config.contains(path))
        };
        match Path::new(path).strip_prefix(&self.account_home) {
            Ok(rest) if !meant_as_is() => self.home.join(rest),
            _ => self.expand(path),
        }
    }

    fn config(&self) -> PathBuf {
        self.home.join(".ssh/config")
    }
}
