//! A rented machine: our own key, none of the user's settings, and a host key that belongs to the
//! rental, since providers reuse addresses and change them.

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
    hop::{Hop, NewHosts, SILENCE_SECONDS},
    target::option,
};

/// What the machine is filed under in its known_hosts file, wherever it is.
const ALIAS: &str = "rental";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rented {
    /// Tried in order.
    pub routes: Vec<Route>,
    /// See [`ensure_key`].
    pub key: PathBuf,
    /// This rental's own file.
    pub known_hosts: PathBuf,
    /// The provider's word, as `TYPE BASE64`. With none, the first server to let us in is pinned.
    pub host_keys: Vec<String>,
}

impl Rented {
    /// The options, `--` and destination that make OpenSSH's own `ssh` reach the same machine.
    /// Of several routes it takes the first that answers, so it may block for some seconds.
    pub fn ssh_args(&self) -> Result<Vec<OsString>, Error> {
        self.pin_given_keys()?;
        let (last, earlier) = self.routes.split_last().ok_or_else(no_route)?;
        let route = earlier.iter().find(|route| answers(route)).unwrap_or(last);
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
        let own = [
            format!("-oHostKeyAlias={ALIAS}"),
            format!("-oStrictHostKeyChecking={checking}"),
            option("IdentityFile", &[&self.key]),
            option("UserKnownHostsFile", &[&self.known_hosts]),
        ];
        let args = fixed.map(String::from).into_iter().chain(own).chain(destination(route)?.args());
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
            silence: Duration::from_secs(SILENCE_SECONDS.into()),
            host_key_alias: Some(ALIAS.into()),
            known_hosts: vec![self.known_hosts.clone()],
            global_known_hosts: Vec::new(),
            hash_known_hosts: false,
            new_hosts: NewHosts::Pin,
            methods: vec!["publickey"],
            keys: vec![self.key.clone()],
            certificates: Vec::new(),
            identities_only: true,
            agent: None,
        })
    }

    /// Makes the provider's keys the only ones on file, if it gave any.
    pub(crate) fn pin_given_keys(&self) -> Result<(), Error> {
        let folder = folder_of(&self.known_hosts);
        create_folder(folder).map_err(unwritable(folder))?;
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
        draft(file, &lines)
            .and_then(|new| Ok(new.persist(file)?))
            .map(drop)
            .map_err(unwritable(file))
    }
}

/// Makes an Ed25519 key at `path` if there is none, and gives its line for authorized_keys.
pub fn ensure_key(path: &Path) -> Result<String, Error> {
    if !path.exists() {
        create_key(path).map_err(unwritable(path))?;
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
    match draft(path, &text)?.persist_noclobber(path) {
        // Of several who make one at once, the first wins.
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => fs::File::open(folder_of(path))?.sync_all(),
    }
}

/// A flushed file beside `path` that only its owner can read.
fn draft(path: &Path, text: &str) -> io::Result<NamedTempFile> {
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

pub(crate) fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::permanent(format!("cannot write {} ({cause})", path.display()))
}

pub(crate) fn no_route() -> Error {
    Error::transient("its provider has given no address yet")
}

/// A route is a plugin's word, and must not become an option of `ssh`.
fn destination(Route { user, host, port }: &Route) -> Result<Destination, Error> {
    let text = format!("{user}@[{host}]:{port}");
    text.parse()
        .map_err(|_| Error::permanent(format!("its provider gave the bad address {text:?}")))
}

fn answers(route: &Route) -> bool {
    let mut addresses = (route.host.as_str(), route.port).to_socket_addrs().into_iter().flatten();
    addresses.any(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT / 2).is_ok())
}
