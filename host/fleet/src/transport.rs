//! Reaches a machine locally or over SSH.
//!
//! No other module tells the two apart. Both provide a byte stream to `sh`, and [`Capabilities`]
//! says what else a caller may rely on.

use std::{net::Ipv4Addr, process::Stdio};

use schedhost_ssh::{Answers, Connection, Rented, Target};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    process::Command,
};

use crate::error::TryError;

/// The way to a machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Local,
    Ssh(Target),
    Rented(Rented),
}

/// The credentials for logging in, apart from key files and the agent. They are never stored.
#[derive(Clone, Default)]
pub struct Login {
    pub password: Option<String>,
    pub answers: Answers,
}

/// What a transport offers besides a shell and tunnels. It is known without a connection.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    /// Whether a path names the same file on the host and on the machine.
    pub shares_files: bool,
    /// Whether a port on the machine's loopback interface is also on the host's.
    pub shares_ports: bool,
    /// Whether the agent starts with the scheduler's own environment, and not with a login's.
    pub shares_environment: bool,
}

impl Access {
    pub(crate) fn capabilities(&self) -> Capabilities {
        let is_local = matches!(self, Self::Local);
        Capabilities {
            shares_files: is_local,
            shares_ports: is_local,
            shares_environment: is_local,
        }
    }

    pub(crate) fn is_rented(&self) -> bool {
        matches!(self, Self::Rented(_))
    }

    /// Returns the destination as `ssh` takes it, or `None` for the local machine.
    pub(crate) fn destination(&self) -> Option<&str> {
        match self {
            Self::Local => None,
            Self::Ssh(target) => Some(&target.destination),
            Self::Rented(rented) => Some(rented.routes.first().map_or("", |route| &route.host)),
        }
    }

    /// Returns whether both ways lead to one machine. A rental's address may change, so a rental
    /// is identified by the file that holds its host key.
    pub(crate) fn is_same_machine(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Rented(one), Self::Rented(other)) => one.known_hosts == other.known_hosts,
            _ => self.destination() == other.destination(),
        }
    }
}

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(crate) enum Transport {
    Local,
    Ssh(Box<Connection>),
}

impl Transport {
    pub async fn open(access: &Access, login: &Login) -> Result<Self, schedhost_ssh::Error> {
        let connection = match access {
            Access::Local => return Ok(Self::Local),
            Access::Ssh(target) => {
                Connection::open(target, login.password.as_deref(), &login.answers).await?
            }
            Access::Rented(rented) => Connection::open_rented(rented).await?,
        };
        Ok(Self::Ssh(Box::new(connection)))
    }

    pub fn is_lost(&self) -> bool {
        matches!(self, Self::Ssh(ssh) if ssh.is_lost())
    }

    /// Starts a new `sh` and returns its stdin and stdout. It ends when the stream is dropped.
    pub async fn sh(&self) -> Result<Box<dyn Duplex>, TryError> {
        match self {
            // Every login shell, csh and fish included, understands this much.
            Self::Ssh(ssh) => Ok(Box::new(ssh.exec("exec sh").await.map_err(TryError::link)?)),
            Self::Local => {
                let mut sh = Command::new("sh");
                // The shell gets its own process group, so that Ctrl-C reaches only the host.
                sh.process_group(0)
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .stderr(Stdio::null());
                let child =
                    sh.spawn().map_err(|e| TryError::link(format!("cannot run sh: {e}")))?;
                let pipes =
                    child.stdout.zip(child.stdin).ok_or_else(|| TryError::link("no pipes"))?;
                Ok(Box::new(tokio::io::join(pipes.0, pipes.1)))
            }
        }
    }

    /// Connects to a port on the machine's loopback interface.
    pub async fn tunnel(&self, port: u16) -> Result<Box<dyn Duplex>, String> {
        match self {
            Self::Ssh(ssh) => Ok(Box::new(ssh.tunnel(port).await.map_err(|e| e.to_string())?)),
            Self::Local => {
                let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await;
                Ok(Box::new(stream.map_err(|error| error.to_string())?))
            }
        }
    }
}
