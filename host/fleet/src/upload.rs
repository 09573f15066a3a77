//! Uploads files from the host's disk. After an interruption, it goes on where it was.

mod batches;
mod entry;

use std::{sync::Arc, time::Instant};

use batches::BatchReader;
pub use entry::GrowingFile;
pub(crate) use entry::{Contents, FileOrigin, UploadEntry};
use parking_lot::Mutex;
use schedhost_protocol::{
    AnyRequest, encode,
    files::FileOperation,
    transfer::{self, Journal, Position, ReadProgress},
};

use crate::{Error, error::TryError, link::Link, session::Session};

/// A smaller upload starts afresh, which saves it the round trip that asks how far it came.
const MIN_RESUMED_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Upload<'a> {
    /// The folder on the machine to which the entries' paths are relative.
    pub folder: String,
    /// The file that records the progress. Whatever removes the uploaded files must remove it too.
    pub journal: String,
    pub entries: Vec<UploadEntry>,
    /// These are carried out first, unless the upload goes on from an earlier one.
    pub before: Vec<FileOperation>,
    /// These follow `before`, but not if the upload is repeated, since it may have been completed.
    /// An upload that has any is taken to be new, so its first try does not ask how far it came.
    pub before_first_try: Mutex<Vec<FileOperation>>,
    pub after: Vec<FileOperation>,
    /// Whether existing files are written over, and not replaced.
    pub overwrites: bool,
    /// This is told the percentage at the start, and after each further tenth.
    pub on_progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

impl Upload<'_> {
    pub async fn send(mut self, link: &Link) -> Result<(), Error> {
        let entries = &std::mem::take(&mut self.entries).into();
        let upload = &self;
        link.retry_on_reconnect(|session| async move { upload.try_once(&session, entries).await })
            .await
    }

    /// Works like [`send`](Self::send), for a session that is not the link's current one yet.
    pub async fn send_once(mut self, session: &Session) -> Result<(), TryError> {
        let entries = std::mem::take(&mut self.entries).into();
        self.try_once(session, &entries).await
    }

    async fn try_once(
        &self,
        session: &Session,
        entries: &Arc<[UploadEntry]>,
    ) -> Result<(), TryError> {
        let journal = Journal { path: (&self.journal).into(), id: entry::identify(entries) };
        let total_bytes: u64 = entries.iter().map(UploadEntry::cost).sum();
        let mut start = Position::default();
        let first_try_operations = std::mem::take(&mut *self.before_first_try.lock());
        if total_bytes >= MIN_RESUMED_BYTES && first_try_operations.is_empty() {
            start = session.call(ReadProgress(journal.clone())).await?;
        }
        let mut reader = BatchReader::new(entries.clone(), start)?;
        let request = transfer::Upload {
            folder: (&self.folder).into(),
            journal,
            start,
            before: [self.before.clone(), first_try_operations].concat(),
            after: self.after.clone(),
            overwrites: self.overwrites,
        };
        let began = Instant::now();
        let call = session.open::<transfer::Upload>(encode(&AnyRequest::from(request))).await?;

        let bytes_before = reader.done_bytes();
        let mut reported = None;
        let mut previous = None;
        loop {
            let percent = reader.done_bytes() * 100 / total_bytes.max(1);
            if reported.replace(percent / 10) != Some(percent / 10) && percent < 100 {
                self.on_progress.inspect(|on_progress| on_progress(percent));
            }
            // The next batch is read while the previous one is being sent.
            let reading = tokio::task::spawn_blocking(move || (reader.next_batch(), reader));
            if let Some(batch) = previous.take()
                && !call.send(batch).await?
            {
                break;
            }
            let batch;
            (batch, reader) = reading.await.map_err(Error::on_host)?;
            previous = batch?;
            if previous.is_none() {
                break;
            }
        }
        call.reply::<transfer::Upload>().await?;
        session.record_transfer(total_bytes - bytes_before, began);
        Ok(())
    }
}
