//! Requests and replies over one long-lived `sh`. `sh/library.sh` is the other end.

use std::{io, time::Duration};

use memchr::memmem;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf},
    time::timeout,
};

use crate::{
    Error,
    error::{TryError, tame},
    quote::sh,
    transport::Duplex,
};

const LIBRARY: &str = concat!(
    include_str!("../sh/library.sh"),
    include_str!("../sh/folders.sh"),
    include_str!("../sh/transfer.sh")
);
const CHUNK: usize = 256 << 10;
/// The most that a login script may print, or a failing command complain.
const MAX_CHATTER: u64 = 1 << 20;
/// How programs, and our own scripts, tell of a full disk.
const FULL_DISK: [&str; 3] = ["No space left", "uota exceeded", "disk full"];

/// After an `Err`, or a call that was dropped half-way, it is out of step and must be dropped.
pub(crate) struct Shell {
    input: WriteHalf<Box<dyn Duplex>>,
    replies: Replies,
}

/// A script's own verdict, as against the shell's.
pub(crate) type Verdict = Result<(), Error>;

/// Where a script's output goes, and how much of it is believed.
pub(crate) struct Sink<'a> {
    pub writer: &'a mut (dyn AsyncWrite + Send + Unpin),
    pub limit: u64,
}

impl Shell {
    pub async fn start(stream: Box<dyn Duplex>, patience: Duration) -> Result<Self, TryError> {
        let (output, mut input) = tokio::io::split(stream);
        let boundary = format!("%{:032x}%", fastrand::u128(..));
        let greeting = format!("{LIBRARY}\n{}", sh!("printf %s {}\n", boundary));
        let mut replies = Replies { output, boundary, pending: Vec::new(), received: 0 };
        let started = async {
            send(&mut input, greeting.as_bytes(), patience).await?;
            replies.skip(patience).await
        };
        started.await.map_err(|(TryError::Link(_) | TryError::Failed(_))| {
            TryError::link("logged in, but got no working `sh`; check that `ssh HOST sh` gives one")
        })?;
        Ok(Self { input, replies })
    }

    /// `patience` is how long it may go without progress.
    pub async fn run(
        &mut self,
        script: &str,
        sink: Sink<'_>,
        patience: Duration,
    ) -> Result<Verdict, TryError> {
        self.command("request", script, patience).await?;
        self.replies.copy(sink, patience).await?;
        self.replies.verdict(patience).await
    }

    /// The bytes of all its replies so far.
    pub fn received(&self) -> u64 {
        self.replies.received
    }

    /// Runs a script that reads all of `payload`, and no more. If it fails, the shell ends.
    pub async fn feed(
        &mut self,
        script: &str,
        mut payload: impl AsyncRead + Unpin,
        length: u64,
        patience: Duration,
    ) -> Result<(), TryError> {
        self.command("receive", script, patience).await?;
        // Until it has read the command, `sh` might buffer part of the payload along with it.
        self.replies.skip(patience).await?;
        let feed = async {
            let mut chunk = vec![0; CHUNK.min(length as usize)];
            for offset in (0..length).step_by(CHUNK) {
                let chunk = &mut chunk[..CHUNK.min((length - offset) as usize)];
                let read = payload.read_exact(chunk).await;
                read.map_err(|error| {
                    Error::new(format!("a file changed or failed on the host: {error}"))
                })?;
                if send(&mut self.input, chunk, patience).await.is_err() {
                    // The reply may still say why.
                    break;
                }
            }
            tokio::time::sleep(patience).await;
            Err(stalled(patience))
        };
        let reply = async {
            self.replies.skip(Duration::MAX).await?;
            Ok(self.replies.verdict(patience).await??)
        };
        tokio::select! {
            outcome = reply => outcome,
            outcome = feed => outcome,
        }
    }

    /// Runs a script that takes the shell over, and calls `heard` whenever it prints.
    pub async fn listen(mut self, script: &str, patience: Duration, heard: impl Fn()) -> TryError {
        if let Err(setback) =
            send(&mut self.input, format!("{{ {script}\n}}\n").as_bytes(), patience).await
        {
            return setback;
        }
        loop {
            match self.replies.output.read(&mut [0; 512]).await {
                Ok(0) => return closed(),
                Ok(_) => heard(),
                Err(error) => return TryError::link(error),
            }
        }
    }

    async fn command(
        &mut self,
        function: &str,
        script: &str,
        patience: Duration,
    ) -> Result<(), TryError> {
        // In braces, so that a command cut short by a lost connection is a syntax error.
        let line = sh!("{{ {} {} {}; }}\n", function, self.replies.boundary, script);
        send(&mut self.input, line.as_bytes(), patience).await
    }
}

struct Replies {
    output: ReadHalf<Box<dyn Duplex>>,
    boundary: String,
    pending: Vec<u8>,
    received: u64,
}

impl Replies {
    /// Copies up to the next boundary. What it writes is always a true prefix of the output.
    async fn copy(
        &mut self,
        Sink { writer, limit }: Sink<'_>,
        patience: Duration,
    ) -> Result<(), TryError> {
        let on_host = |error: io::Error| Error::new(format!("cannot write on the host: {error}"));
        let (mut left, too_much) =
            (limit, || Error::new(format!("it sent more than the {limit} bytes that were due")));
        loop {
            let found = memmem::find(&self.pending, self.boundary.as_bytes());
            let certain = found.unwrap_or(self.pending.len().saturating_sub(self.boundary.len()));
            left = left.checked_sub(certain as u64).ok_or_else(too_much)?;
            self.received += certain as u64;
            writer.write_all(&self.pending[..certain]).await.map_err(on_host)?;
            if found.is_some() {
                self.pending.drain(..certain + self.boundary.len());
                return Ok(writer.flush().await.map_err(on_host)?);
            }
            self.pending.drain(..certain);
            // Grows only for a shell that moves files.
            self.pending.reserve((certain * 2).clamp(4096, CHUNK));
            let read = timeout(patience, self.output.read_buf(&mut self.pending)).await;
            if read.map_err(|_| stalled(patience))?.map_err(TryError::link)? == 0 {
                return Err(closed());
            }
        }
    }

    async fn skip(&mut self, patience: Duration) -> Result<(), TryError> {
        self.copy(Sink { writer: &mut tokio::io::sink(), limit: MAX_CHATTER }, patience).await
    }

    async fn verdict(&mut self, patience: Duration) -> Result<Verdict, TryError> {
        let mut reply = Vec::new();
        self.copy(Sink { writer: &mut reply, limit: MAX_CHATTER }, patience).await?;
        let reply = tame(&reply);
        Ok(match reply.split_once(' ').unwrap_or((&reply, "")) {
            ("0", _) => Ok(()),
            (status, "") => Err(Error::new(format!("a command ended with status {status}"))),
            (_, complaint) if FULL_DISK.iter().any(|words| complaint.contains(words)) => {
                Err(Error::new(format!(
                    "{complaint}; the machine's disk is full; make room there, \
                     or give it another `workdir` or a rental more `disk`"
                )))
            }
            (_, complaint) => Err(Error::new(complaint)),
        })
    }
}

async fn send(
    input: &mut WriteHalf<Box<dyn Duplex>>,
    bytes: &[u8],
    patience: Duration,
) -> Result<(), TryError> {
    let write = async {
        input.write_all(bytes).await?;
        input.flush().await
    };
    timeout(patience, write).await.map_err(|_| stalled(patience))?.map_err(TryError::link)
}

fn stalled(patience: Duration) -> TryError {
    TryError::link(format!("it made no progress for {}", schedhost_core::brief(patience)))
}

fn closed() -> TryError {
    TryError::link("the connection was closed")
}
