//! What a connection's bytes travel over.

use std::{env, io, net::Shutdown, process::Stdio, time::Duration};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use russh::ChannelOpenFailure;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader},
    net::TcpStream,
    process::{Child, ChildStderr, Command},
    sync::watch,
    time::timeout,
};

use crate::{Error, hop::Hop, link::Link};

/// Without it, russh makes two system calls for each packet.
const READ_AHEAD: usize = 128 << 10;

pub trait Bytes: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Bytes for T {}

/// Dropping it cuts the bytes off, which ends russh's task whatever that is waiting for.
pub enum Carrier {
    Socket(std::net::TcpStream),
    Command { child: Child, error_line: watch::Receiver<String> },
    Jump { _link: Box<Link> },
}

impl Carrier {
    /// Reaches the SSH port of `hop`, through `jump` if there is one.
    pub async fn open(hop: &Hop, jump: Option<Link>) -> Result<(Self, Box<dyn Bytes>), Error> {
        match (jump, &hop.proxy_command) {
            (Some(jump), _) => Self::jump(hop, jump).await,
            (None, Some(command)) => Self::command(command).map_err(|cause| {
                Error::permanent(format!("cannot start the ProxyCommand ({cause}); check $SHELL"))
            }),
            (None, None) => Self::socket(hop).await.map_err(|cause| russh::Error::IO(cause).into()),
        }
    }

    /// Adds what a `ProxyCommand` last said, which is likely the real cause.
    pub async fn explain(&mut self, error: Error) -> Error {
        let Self::Command { error_line, .. } = self else { return error };
        if !error.is_transient() {
            return error;
        }
        let _ = timeout(Duration::from_secs(1), error_line.wait_for(|_| false)).await;
        match error_line.borrow().trim() {
            "" => error,
            words => error.at(format!("the ProxyCommand said {words:?}")),
        }
    }

    async fn socket(hop: &Hop) -> io::Result<(Self, Box<dyn Bytes>)> {
        let socket = TcpStream::connect((hop.host.as_str(), hop.port)).await?.into_std()?;
        socket.set_nodelay(true)?;
        let carrier = Self::Socket(socket.try_clone()?);
        Ok((carrier, Box::new(BufReader::with_capacity(READ_AHEAD, TcpStream::from_std(socket)?))))
    }

    fn command(command: &str) -> io::Result<(Self, Box<dyn Bytes>)> {
        let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
        let mut child = Command::new(shell.unwrap_or_else(|| "/bin/sh".into()))
            .args(["-c", &format!("exec {command}")])
            // Out of reach of Ctrl-C, after which the connection is needed to cancel jobs.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let pipes = child.stdout.take().zip(child.stdin.take()).zip(child.stderr.take());
        let ((stdout, stdin), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let error_line = last_line(stderr);
        Ok((Self::Command { child, error_line }, Box::new(tokio::io::join(stdout, stdin))))
    }

    async fn jump(hop: &Hop, link: Link) -> Result<(Self, Box<dyn Bytes>), Error> {
        match link.forward(&hop.host, hop.port).await? {
            Ok(stream) => Ok((Self::Jump { _link: Box::new(link) }, Box::new(stream))),
            Err(ChannelOpenFailure::AdministrativelyProhibited) => Err(Error::permanent(
                "the jump host forbids forwarding there; \
                 see AllowTcpForwarding and PermitOpen in its sshd_config",
            )),
            Err(_) => Err(Error::network("the jump host cannot connect to it")),
        }
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        match self {
            Self::Socket(socket) => drop(socket.shutdown(Shutdown::Both)),
            // The child is never waited for before this, so its id cannot have been reused.
            Self::Command { child, .. } => {
                if let Some(id) = child.id() {
                    let _ = killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL);
                }
            }
            Self::Jump { .. } => {}
        }
    }
}

fn last_line(stderr: ChildStderr) -> watch::Receiver<String> {
    let (latest, last_line) = watch::channel(String::new());
    tokio::spawn(async move {
        let mut lines = BufReader::new(stderr).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            latest.send_replace(String::from_utf8_lossy(&line).into_owned());
        }
    });
    last_line
}
