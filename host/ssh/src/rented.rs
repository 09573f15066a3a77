//! The SSH settings for a rented machine. It is reached with schedhost's own key and none of the
//! user's settings. Its host key is tied to the rental rather than to an address, because providers
//! reuse addresses and change them.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder},
    io::{self, Write},
    net::{TcpStream, ToSocketAddrs},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use russh::keys::{Algorithm, PrivateKey, PublicKey, key::safe_rng, ssh_key::LineEnding};
use schedhost_core::Route;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::{
    Error,
    destination::Destination,
    hop::{Hop, SILENCE_SECONDS, UnknownHostPolicy},
    target::option,
};

/// The name of the machine in its known_hosts file, whatever its address is.
const ALIAS: &str = "rental";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rented {
    /// The machine's addresses, in the order in which they are tried.
    pub routes: Vec<Route>,
    /// The path of the private key. See [`ensure_key`].
    pub key: PathBuf,
    /// The known_hosts file that only this rental uses.
    pub known_hosts: PathBuf,
    /// The host keys that the provider reported, as `TYPE BASE64`. If there are none, the key of
    /// the first server that accepts the login is pinned.
    pub host_keys: Vec<String>,
}

impl Rented {
    /// Returns the options, `--` and destination that make OpenSSH's `ssh` reach the same machine.
    /// The first reachable route is chosen, so this may block for some seconds.
    pub fn ssh_args(&self) -> Result<Vec<OsString>, Error> {
        self.pin_provider_keys()?;
        let (last, earlier) = self.routes.split_last().ok_or_else(no_route)?;
        let route = earlier.iter().find(|route| is_reachable(route)).unwrap_or(last);
        let checking = if self.known_hosts.exists() { "yes" } else { "accept-new" };
        let fixed = [
            "-F/dev/null",
            "-oBatchMode=yes",
            "-oIdentitiesOnly=yes",
            "-oIdentityAgent=none",
            "-oGlobalKnownHostsFile=/dev/null",
            "-oCheckHostIP=no",
            "-oUpdateHostKeys=no",
        ];
        let specific = [
            format!("-oHostKeyAlias={ALIAS}"),
            format!("-oStrictHostKeyChecking={checking}"),
            option("IdentityFile", &[&self.key]),
            option("UserKnownHostsFile", &[&self.known_hosts]),
        ];
        let args =
            fixed.map(String::from).into_iter().chain(specific).chain(destination(route)?.args());
        Ok(args.map(OsString::from).collect())
    }

    pub(crate) fn hop(&self, route: &Route) -> Result<Hop, Error> {
        let Destination { host, .. } = destination(route)?;
        Ok(Hop {
            alias: host.clone(),
            user: route.user.clone(),
            host,
            port: route.port,
            jumps: Vec::new(),
            proxy_command: None,
            connect_timeout: CONNECT_TIMEOUT,
            silence_timeout: Duration::from_secs(SILENCE_SECONDS.into()),
            host_key_alias: Some(ALIAS.into()),
            known_hosts: vec![self.known_hosts.clone()],
            global_known_hosts: Vec::new(),
            hash_known_hosts: false,
            unknown_hosts: UnknownHostPolicy::Pin,
            methods: vec!["publickey"],
            keys: vec![self.key.clone()],
            certificates: Vec::new(),
            identities_only: true,
            agent: None,
        })
    }

    /// Replaces the known_hosts file with the provider's host keys, if it reported any.
    pub(crate) fn pin_provider_keys(&self) -> Result<(), Error> {
        let folder = folder_of(&self.known_hosts);
        create_folder(folder).map_err(write_error(folder))?;
        if self.host_keys.is_empty() {
            return Ok(());
        }
        let line = |text: &String| {
            let key = PublicKey::from_openssh(text.trim()).ok()?;
            let bare = PublicKey::from(key.key_data().clone()).to_openssh().ok()?;
            Some(format!("{ALIAS} {bare}\n"))
        };
        let lines: String = self.host_keys.iter().filter_map(line).collect();
        if lines.is_empty() {
            return Err(Error::permanent("none of the host keys that its provider gave is valid"));
        }
        if fs::read_to_string(&self.known_hosts).is_ok_and(|old| old == lines) {
            return Ok(());
        }
        let file = &self.known_hosts;
        write_temp_file(file, &lines)
            .and_then(|new| Ok(new.persist(file)?))
            .map(drop)
            .map_err(write_error(file))
    }
}

/// Creates an Ed25519 key at `path` if there is none, and returns its line for authorized_keys.
pub fn ensure_key(path: &Path) -> Result<String, Error> {
    if !path.exists() {
        create_key(path).map_err(write_error(path))?;
    }
    let public = || -> Result<_, Box<dyn std::error::Error>> {
        Ok(PrivateKey::from_openssh(fs::read(path)?)?.public_key().to_openssh()?)
    };
    public().map_err(|cause| {
        Error::permanent(format!(
            "cannot use the key {} ({cause}); remove it, and a new one is made",
            path.display()
        ))
    })
}

fn create_key(path: &Path) -> io::Result<()> {
    create_folder(folder_of(path))?;
    let mut key =
        PrivateKey::random(&mut safe_rng(), Algorithm::Ed25519).map_err(io::Error::other)?;
    key.set_comment("schedhost");
    let text = key.to_openssh(LineEnding::LF).map_err(io::Error::other)?;
    match write_temp_file(path, &text)?.persist_noclobber(path) {
        // If several processes create a key at once, the first key is kept.
        Err(persist_error) if persist_error.error.kind() != io::ErrorKind::AlreadyExists => {
            Err(persist_error.error)
        }
        _ => fs::File::open(folder_of(path))?.sync_all(),
    }
}

/// Writes `text` to a flushed temporary file beside `path`, which only its owner can read.
fn write_temp_file(path: &Path, text: &str) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(folder_of(path))?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

pub(crate) fn write_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::permanent(format!("cannot write {} ({cause})", path.display()))
}

pub(crate) fn no_route() -> Error {
    Error::transient("its provider has given no address yet")
}

/// Validates a route. It comes from a plugin, so it must not be able to inject an option of `ssh`.
fn destination(Route { user, host, port }: &Route) -> Result<Destination, Error> {
    let text = format!("{user}@[{host}]:{port}");
    text.parse()
        .map_err(|_| Error::permanent(format!("its provider gave the invalid address {text:?}")))
}

fn is_reachable(route: &Route) -> bool {
    let mut addresses = (route.host.as_str(), route.port).to_socket_addrs().into_iter().flatten();
    addresses.any(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT / 2).is_ok())
}
