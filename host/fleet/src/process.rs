//! Follows a detached process. Its folder on the machine holds its pid, logs and exit code.

use std::{fs::OpenOptions, io::Write, path::Path, sync::Arc, time::Duration};

use schedhost_protocol::{
    files::ReadFile,
    process::{MESSAGES_FILE, METRICS_FILE, ReadStatuses},
};
use schedhost_snapshot::DiskGuard;

use crate::{Error, Exchange, LogListener, Logs, Machine, Mask, Secrets, Status, Watch};

/// Marks where a copy leaves out the middle of a log. Up to `ENDING_BYTES` of the end follow.
///
/// A stored copy is recognised as cut by its length, so the length of this text must not change.
const CUT_NOTICE: &str =
    "\n[schedhost: this log passed the job's `max_log`; its machine keeps the entire log]\n";
const ENDING_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub struct Process {
    machine: Arc<Machine>,
    folder: String,
    mask: Mask,
    max_log: u64,
    listener: Option<LogListener>,
}

impl Process {
    /// The timeout for [`copy_remaining_logs`](Self::copy_remaining_logs) while descendants may still run.
    pub const FINAL_OUTPUT_TIMEOUT: Duration = Duration::from_millis(500);

    pub(crate) fn new(machine: Arc<Machine>, folder: String, max_log: u64) -> Self {
        Self { machine, folder, mask: Mask::default(), max_log, listener: None }
    }

    pub(crate) fn folder(&self) -> &str {
        &self.folder
    }

    /// Cuts the copies of the process's logs at `max_log` bytes.
    pub(crate) fn with_max_log(self, max_log: u64) -> Self {
        Self { max_log, ..self }
    }

    /// Masks `secrets` in the copies of the process's logs.
    pub fn masking(self, secrets: &Secrets) -> Self {
        Self { mask: Mask::of(secrets.values()), ..self }
    }

    /// Tells `listener` whenever a copy of the process's logs grows.
    pub fn notifying(self, listener: Option<LogListener>) -> Self {
        Self { listener, ..self }
    }

    pub fn watch(&self) -> Watch {
        self.machine.watch(&self.folder)
    }

    /// Returns whether the process has ever been started.
    pub async fn was_started(&self) -> Result<bool, Error> {
        let statuses = self.machine.link().call(ReadStatuses(vec![(&self.folder).into()])).await?;
        Ok(Status::all(statuses, 1)?[0].was_started())
    }

    pub fn exchange(&self) -> Exchange {
        Exchange::new(self.machine.clone(), format!("{}/exchange", self.folder))
    }

    /// Copies the logs until the process has ended.
    pub async fn follow(&self, logs: &Logs) -> Result<Status, Error> {
        let mut watch = self.watch();
        let mut status = watch.until(|_| true).await;
        loop {
            self.copy_logs(logs, &status).await?;
            if status.has_ended() {
                return Ok(status);
            }
            status = watch.until(|next| *next != status).await;
        }
    }

    /// Copies the rest of the logs of a process that has ended. Its final output may still be in a
    /// pipe, which a descendant may hold open for ever, so this waits no longer than `timeout`.
    pub async fn copy_remaining_logs(
        &self,
        logs: &Logs,
        timeout: Duration,
    ) -> Result<Status, Error> {
        let mut watch = self.watch();
        watch.until(|_| true).await;
        tokio::time::timeout(timeout, watch.until(|status| !status.alive)).await.ok();
        let status = watch.until(|_| true).await;
        self.copy_logs(logs, &status).await?;
        Ok(status)
    }

    /// Copies the logs as far as `status` has seen them.
    ///
    /// A copy's own length is the offset to read from, so no byte is lost or repeated, whether the
    /// connection or the host was interrupted.
    pub async fn copy_logs(&self, logs: &Logs, status: &Status) -> Result<(), Error> {
        for (name, copy, size) in
            [("stdout", &logs.stdout, status.stdout), ("stderr", &logs.stderr, status.stderr)]
        {
            let mut offset = copy.metadata().map_or(0, |copy| copy.len());
            while offset < size && offset <= self.max_log {
                let mut piece = self.read(name, offset, size).await?;
                let is_all = offset + piece.len() as u64 == size;
                self.mask.piece(&mut piece, is_all && !status.alive);
                if piece.is_empty() {
                    break;
                }
                if offset + piece.len() as u64 > self.max_log {
                    piece.splice((self.max_log - offset) as usize.., CUT_NOTICE.bytes());
                }
                offset += append(copy, &piece)?;
                self.announce(copy, offset);
            }
            if offset == self.max_log + CUT_NOTICE.len() as u64
                && !status.alive
                && size > self.max_log
            {
                offset += append(copy, &self.ending(name, size).await?)?;
                self.announce(copy, offset);
            }
        }
        Ok(())
    }

    fn announce(&self, copy: &Path, size: u64) {
        if let Some(listener) = &self.listener {
            listener(copy, size);
        }
    }

    /// Returns the last whole lines of a log whose copy was cut.
    async fn ending(&self, name: &str, size: u64) -> Result<Vec<u8>, Error> {
        let start = size.saturating_sub(ENDING_BYTES).max(self.max_log);
        let mut ending = self.read(name, start, size).await?;
        self.mask.piece(&mut ending, true);
        // The first line is dropped, because it may begin in the middle of a secret.
        let first = memchr::memchr2(b'\n', b'\r', &ending).map_or(ending.len(), |end| end + 1);
        Ok(ending.split_off(first))
    }

    /// Reads some of the bytes of `messages` from `offset` to `end`, and at least one.
    pub async fn read_messages(&self, offset: u64, end: u64) -> Result<Vec<u8>, Error> {
        self.read(MESSAGES_FILE, offset, end).await
    }

    /// Reads the metrics file in the same way. The process may also truncate that file.
    pub async fn read_metrics_file(&self, offset: u64, end: u64) -> Result<Vec<u8>, Error> {
        self.read(METRICS_FILE, offset, end).await
    }

    async fn read(&self, name: &str, offset: u64, end: u64) -> Result<Vec<u8>, Error> {
        let file = format!("{}/{name}", self.folder);
        let length = (end - offset).min(ReadFile::MAX_LENGTH);
        let read = self.machine.link().call(ReadFile { path: (&file).into(), offset, length });
        let mut piece = read.await?.unwrap_or_default().into_vec();
        piece.truncate(length as usize);
        if piece.is_empty() {
            return Err(Error::on_machine(format!("{file} was removed or truncated")));
        }
        Ok(piece)
    }
}

/// Appends to a log's copy. This is synchronous, so that cancelling leaves no write in flight.
fn append(copy: &Path, piece: &[u8]) -> Result<u64, Error> {
    let length = piece.len() as u64;
    DiskGuard::at(copy.parent().unwrap_or(copy)).take(length)?;
    let file = OpenOptions::new().create(true).append(true).open(copy);
    file.and_then(|mut file| file.write_all(piece)).map_err(Error::at(copy))?;
    Ok(length)
}
