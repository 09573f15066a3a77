//! The transport under an SSH connection that has no jump host: a TCP socket or a `ProxyCommand`.

use std::{env, io, net::Shutdown, process::Stdio, time::Duration};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader},
    net::TcpStream,
    process::{Child, ChildStderr, Command},
    sync::watch,
    time::timeout,
};

use crate::{Error, hop::Hop};

/// The size of the read buffer. Without a buffer, russh makes two system calls for each packet.
const READ_BUFFER_BYTES: usize = 128 << 10;

pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

/// The owner of a connection's byte stream. Dropping it closes the stream, which ends russh's task
/// whatever that task is waiting for.
pub enum Transport {
    Socket(std::net::TcpStream),
    Command { child: Box<Child>, error_line: watch::Receiver<String> },
}

impl Transport {
    /// Reaches the SSH port of `hop`, through its `ProxyCommand` if it has one.
    pub async fn open(hop: &Hop) -> Result<(Self, Box<dyn ByteStream>), Error> {
        match &hop.proxy_command {
            Some(command) => Self::command(command).map_err(|cause| {
                Error::permanent(format!("cannot start the ProxyCommand ({cause}); check $SHELL"))
            }),
            None => Self::socket(hop).await.map_err(|cause| russh::Error::IO(cause).into()),
        }
    }

    /// Adds the last line of a `ProxyCommand`'s stderr to `error`, because that line is likely to
    /// state the real cause.
    pub async fn add_proxy_error(&mut self, error: Error) -> Error {
        let Self::Command { error_line, .. } = self else { return error };
        if !error.is_transient() {
            return error;
        }
        let _ = timeout(Duration::from_secs(1), error_line.wait_for(|_| false)).await;
        match error_line.borrow().trim() {
            "" => error,
            line => error.at(format!("the ProxyCommand said {line:?}")),
        }
    }

    async fn socket(hop: &Hop) -> io::Result<(Self, Box<dyn ByteStream>)> {
        let socket = TcpStream::connect((hop.host.as_str(), hop.port)).await?.into_std()?;
        socket.set_nodelay(true)?;
        let transport = Self::Socket(socket.try_clone()?);
        Ok((
            transport,
            Box::new(BufReader::with_capacity(READ_BUFFER_BYTES, TcpStream::from_std(socket)?)),
        ))
    }

    fn command(command: &str) -> io::Result<(Self, Box<dyn ByteStream>)> {
        let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
        let mut child = Command::new(shell.unwrap_or_else(|| "/bin/sh".into()))
            .args(["-c", &format!("exec {command}")])
            // A separate process group protects the command from Ctrl-C, after which the connection
            // is still needed to cancel jobs.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let pipes = child.stdout.take().zip(child.stdin.take()).zip(child.stderr.take());
        let ((stdout, stdin), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let error_line = last_line(stderr);
        let transport = Self::Command { child: Box::new(child), error_line };
        Ok((transport, Box::new(tokio::io::join(stdout, stdin))))
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        match self {
            Self::Socket(socket) => {
                let _ = socket.shutdown(Shutdown::Both);
            }
            // The child is never waited for before this, so its id cannot have been reused.
            Self::Command { child, .. } => {
                if let Some(id) = child.id() {
                    let _ = killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL);
                }
            }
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
