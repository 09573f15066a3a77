//! Sends requests to one long-lived `sh` and reads the replies. `sh/library.sh` is the other end.

use std::{io, time::Duration};

use memchr::memmem;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf},
    time::timeout,
};

use crate::{
    Error, ErrorKind,
    error::{TryError, sanitize},
    quote::sh,
    transport::Duplex,
};

const LIBRARY: &str = concat!(
    include_str!("../sh/library.sh"),
    include_str!("../sh/folders.sh"),
    include_str!("../sh/transfer.sh")
);
const CHUNK_BYTES: usize = 256 << 10;
/// The limit on what a login script prints, and on a failing command's error output.
const MAX_MESSAGE_BYTES: u64 = 1 << 20;
/// Phrases with which programs, and our own scripts, report a full disk.
const FULL_DISK: [&str; 3] = ["No space left", "uota exceeded", "disk full"];

/// A running `sh`. After an `Err` or a cancelled call, requests and replies are out of step, so the
/// shell must be dropped.
pub(crate) struct Shell {
    input: WriteHalf<Box<dyn Duplex>>,
    replies: Replies,
}

/// The result of a script. The shell stays usable even if the script failed.
pub(crate) type ScriptResult = Result<(), Error>;

/// The destination of a script's output, and the most bytes that it accepts.
pub(crate) struct Sink<'a> {
    pub writer: &'a mut (dyn AsyncWrite + Send + Unpin),
    pub limit: u64,
}

impl Shell {
    pub async fn start(stream: Box<dyn Duplex>, stall_timeout: Duration) -> Result<Self, TryError> {
        let (output, mut input) = tokio::io::split(stream);
        let boundary = format!("%{:032x}%", fastrand::u128(..));
        let greeting = format!("{LIBRARY}\n{}", sh!("printf %s {}\n", boundary));
        let mut replies = Replies { output, boundary, pending: Vec::new(), received: 0 };
        let started = async {
            send(&mut input, greeting.as_bytes(), stall_timeout).await?;
            replies.skip(stall_timeout).await
        };
        started.await.map_err(|(TryError::Link(_) | TryError::Failed(_))| {
            TryError::link("logged in, but got no working `sh`; check that `ssh HOST sh` gives one")
        })?;
        Ok(Self { input, replies })
    }

    /// Runs a script and copies its output to `sink`. Fails after `stall_timeout` without progress.
    pub async fn run(
        &mut self,
        script: &str,
        sink: Sink<'_>,
        stall_timeout: Duration,
    ) -> Result<ScriptResult, TryError> {
        self.command("request", script, stall_timeout).await?;
        self.replies.copy(sink, stall_timeout).await?;
        self.replies.read_result(stall_timeout).await
    }

    /// Returns the total bytes of all replies so far.
    pub fn received(&self) -> u64 {
        self.replies.received
    }

    /// Runs a script that reads all of `payload`, and no more. If the script fails, the shell ends.
    pub async fn feed(
        &mut self,
        script: &str,
        mut payload: impl AsyncRead + Unpin,
        length: u64,
        stall_timeout: Duration,
    ) -> Result<(), TryError> {
        self.command("receive", script, stall_timeout).await?;
        // Until it has read the command, `sh` might buffer part of the payload along with it.
        self.replies.skip(stall_timeout).await?;
        let feed = async {
            let mut chunk = vec![0; CHUNK_BYTES.min(length as usize)];
            for offset in (0..length).step_by(CHUNK_BYTES) {
                let chunk = &mut chunk[..CHUNK_BYTES.min((length - offset) as usize)];
                let read = payload.read_exact(chunk).await;
                read.map_err(|error| {
                    Error::on_host(format!("a file changed or failed on the host: {error}"))
                })?;
                if send(&mut self.input, chunk, stall_timeout).await.is_err() {
                    // The reply may still say why the write failed.
                    break;
                }
            }
            tokio::time::sleep(stall_timeout).await;
            Err(stalled(stall_timeout))
        };
        let reply = async {
            self.replies.skip(Duration::MAX).await?;
            Ok(self.replies.read_result(stall_timeout).await??)
        };
        tokio::select! {
            outcome = reply => outcome,
            outcome = feed => outcome,
        }
    }

    /// Runs a script that takes the shell over, and calls `on_output` whenever the script prints.
    pub async fn listen(
        mut self,
        script: &str,
        stall_timeout: Duration,
        on_output: impl Fn(),
    ) -> TryError {
        if let Err(error) =
            send(&mut self.input, format!("{{ {script}\n}}\n").as_bytes(), stall_timeout).await
        {
            return error;
        }
        loop {
            match self.replies.output.read(&mut [0; 512]).await {
                Ok(0) => return closed(),
                Ok(_) => on_output(),
                Err(error) => return TryError::link(error),
            }
        }
    }

    async fn command(
        &mut self,
        function: &str,
        script: &str,
        stall_timeout: Duration,
    ) -> Result<(), TryError> {
        // The braces turn a command that a lost connection cuts short into a syntax error.
        let line = sh!("{{ {} {} {}; }}\n", function, self.replies.boundary, script);
        send(&mut self.input, line.as_bytes(), stall_timeout).await
    }
}

struct Replies {
    output: ReadHalf<Box<dyn Duplex>>,
    boundary: String,
    pending: Vec<u8>,
    received: u64,
}

impl Replies {
    /// Copies output up to the next boundary. No part of a boundary is ever written to the sink.
    async fn copy(
        &mut self,
        Sink { writer, limit }: Sink<'_>,
        stall_timeout: Duration,
    ) -> Result<(), TryError> {
        let on_host =
            |error: io::Error| Error::on_host(format!("cannot write on the host: {error}"));
        let mut left = limit;
        let too_much = || {
            Error::invalid_reply(format!("it sent more than the {limit} bytes that were expected"))
        };
        loop {
            let found = memmem::find(&self.pending, self.boundary.as_bytes());
            let output_bytes =
                found.unwrap_or(self.pending.len().saturating_sub(self.boundary.len()));
            left = left.checked_sub(output_bytes as u64).ok_or_else(too_much)?;
            self.received += output_bytes as u64;
            writer.write_all(&self.pending[..output_bytes]).await.map_err(on_host)?;
            if found.is_some() {
                self.pending.drain(..output_bytes + self.boundary.len());
                return Ok(writer.flush().await.map_err(on_host)?);
            }
            self.pending.drain(..output_bytes);
            // The buffer follows the size of the reads, so only a shell that moves files grows it.
            self.pending.reserve((output_bytes * 2).clamp(4096, CHUNK_BYTES));
            let read = timeout(stall_timeout, self.output.read_buf(&mut self.pending)).await;
            if read.map_err(|_| stalled(stall_timeout))?.map_err(TryError::link)? == 0 {
                return Err(closed());
            }
        }
    }

    async fn skip(&mut self, stall_timeout: Duration) -> Result<(), TryError> {
        self.copy(Sink { writer: &mut tokio::io::sink(), limit: MAX_MESSAGE_BYTES }, stall_timeout)
            .await
    }

    async fn read_result(&mut self, stall_timeout: Duration) -> Result<ScriptResult, TryError> {
        let mut reply = Vec::new();
        self.copy(Sink { writer: &mut reply, limit: MAX_MESSAGE_BYTES }, stall_timeout).await?;
        let reply = sanitize(&reply);
        Ok(match reply.split_once(' ').unwrap_or((&reply, "")) {
            ("0", _) => Ok(()),
            (status, "") => Err(Error::on_machine(format!("a command ended with status {status}"))),
            (_, message) if FULL_DISK.iter().any(|words| message.contains(words)) => {
                Err(Error::new(
                    ErrorKind::MachineDiskFull,
                    format!(
                        "{message}; the machine's disk is full; make room there, \
                     or give it another `workdir` or a rental more `disk`"
                    ),
                ))
            }
            (_, message) => Err(Error::on_machine(message)),
        })
    }
}

async fn send(
    input: &mut WriteHalf<Box<dyn Duplex>>,
    bytes: &[u8],
    stall_timeout: Duration,
) -> Result<(), TryError> {
    let write = async {
        input.write_all(bytes).await?;
        input.flush().await
    };
    timeout(stall_timeout, write).await.map_err(|_| stalled(stall_timeout))?.map_err(TryError::link)
}

fn stalled(stall_timeout: Duration) -> TryError {
    TryError::link(format!(
        "timed out: no progress for {}",
        schedhost_core::format_duration(stall_timeout)
    ))
}

fn closed() -> TryError {
    TryError::link("the connection was closed")
}
