//! Reaches a machine locally or over SSH. Both ways provide byte streams to `sh`, so no other
//! module has to tell them apart.

use std::{net::Ipv4Addr, process::Stdio};

use schedhost_ssh::Connection;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    process::Command,
};

use crate::{Access, Login, error::TryError};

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
