//! Resolves a machine, as the user names it, into the hops that lead to it.

use std::{
    ffi::OsString,
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{process::Command, time::timeout};

use crate::{Environment, Error, destination::Destination, hop::Hop};

/// `Match exec` runs the user's own commands, which may hang.
const QUERY_TIMEOUT: Duration = Duration::from_secs(15);

/// The machine to connect to. Settings that are not given here come from ~/.ssh/config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// An alias, or `[user@]host[:port]` with an IPv6 address in brackets.
    pub destination: String,
    /// The private key to try first. It implies `IdentitiesOnly`.
    pub key: Option<PathBuf>,
    /// The file to use in place of `UserKnownHostsFile`.
    pub known_hosts: Option<PathBuf>,
}

impl Target {
    /// Returns the options, `--` and destination that make OpenSSH's `ssh` reach the same host.
    pub fn ssh_args(&self) -> Result<Vec<OsString>, Error> {
        self.ssh_args_in(&Environment::current())
    }

    #[doc(hidden)]
    pub fn ssh_args_in(&self, env: &Environment) -> Result<Vec<OsString>, Error> {
        let destination: Destination = self.destination.parse()?;
        let mut keys = Vec::from_iter(self.key.iter().map(|key| env.expand(key)));
        let mut known_hosts = Vec::from_iter(self.known_hosts.iter().map(|file| env.expand(file)));
        if env.is_relocated() {
            // The files are passed explicitly, because `ssh` would look for them in the account's
            // home.
            let mut hop = Hop::new(&destination, env.query(&destination.args()).output(), env)?;
            self.apply(&mut hop, env)?;
            keys = hop.keys.into_iter().filter(|key| key.exists()).collect();
            known_hosts = hop.known_hosts;
        }

        let mut options = Vec::from_iter(keys.chunks(1).map(|key| option("IdentityFile", key)));
        options.extend(self.key.is_some().then(|| "-oIdentitiesOnly=yes".to_owned()));
        options
            .extend((!known_hosts.is_empty()).then(|| option("UserKnownHostsFile", &known_hosts)));
        let rest = options.into_iter().chain(destination.args()).map(OsString::from);
        Ok(env.config_args().into_iter().chain(rest).collect())
    }

    /// Returns the jump hosts, in the order in which they are connected to, and the machine itself.
    pub(crate) async fn route(&self, env: &Environment) -> Result<(Vec<Hop>, Hop), Error> {
        let destination = self.destination.parse()?;
        let mut machine = resolve(&destination, env).await?;
        self.apply(&mut machine, env)?;

        // As in `ssh`, only the first jump host of a list is reached through its own `ProxyJump`.
        let mut jumps = Vec::new();
        let mut remaining = machine.jumps.clone();
        let mut seen = vec![destination];
        while let Some(jump) = remaining.pop() {
            let hop = resolve(&jump, env).await?;
            if remaining.is_empty() {
                // The length limit also ends a chain whose names keep growing, such as `ProxyJump
                // x%h`.
                if seen.contains(&jump) || seen.len() > 16 {
                    return Err(Error::permanent(format!(
                        "the jump hosts of {} form a loop through {host}; \
                         set `ProxyJump none` for {host} in ~/.ssh/config",
                        self.destination,
                        host = jump.host,
                    )));
                }
                remaining.clone_from(&hop.jumps);
                seen.push(jump);
            }
            jumps.insert(0, hop);
        }
        Ok((jumps, machine))
    }

    fn apply(&self, hop: &mut Hop, env: &Environment) -> Result<(), Error> {
        if let Some(key) = self.key.as_ref().map(|key| env.expand(key)) {
            File::open(&key).map_err(|cause| {
                let key = key.display();
                let cause = cause.kind();
                Error::permanent(format!(
                    "cannot read {key} ({cause}); correct the machine's `key`"
                ))
            })?;
            hop.keys.retain(|other| *other != key);
            hop.keys.insert(0, key);
            hop.identities_only = true;
        }
        if let Some(file) = &self.known_hosts {
            hop.known_hosts = vec![env.expand(file)];
        }
        Ok(())
    }
}

async fn resolve(destination: &Destination, env: &Environment) -> Result<Hop, Error> {
    let output = Command::from(env.query(&destination.args())).kill_on_drop(true).output();
    let output = timeout(QUERY_TIMEOUT, output)
        .await
        .map_err(|_| Error::network(format!("`ssh -G {}` does not finish", destination.host)))?;
    Hop::new(destination, output, env)
}

/// Returns an `-o` option whose paths are escaped against ssh_config's quoting and `%` tokens.
pub(crate) fn option(name: &str, paths: &[impl AsRef<Path>]) -> String {
    let quoted = paths.iter().map(|path| {
        let path = path.as_ref().to_string_lossy();
        format!("\"{}\"", path.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%"))
    });
    format!("-o{name}={}", Vec::from_iter(quoted).join(" "))
}
