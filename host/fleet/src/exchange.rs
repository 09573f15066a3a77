//! Moves files to and from a worker's exchange folder: see docs/contributing/worker-protocol.md.
//!
//! If the machine shares the host's files, a hard link is tried first, so that no bytes are copied.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use schedhost_protocol::{
    files::{Apply, FileOperation},
    transfer::Source,
};
use tokio::sync::Mutex;

use crate::{
    Error, Machine, download,
    upload::{Contents, Upload, UploadEntry},
};

/// A file is written under this name, and then renamed.
const DRAFT: &str = "draft.safetensors";

pub struct Exchange {
    machine: Arc<Machine>,
    folder: String,
    /// The last attachment's name and source, if that attachment is known to have arrived.
    delivered: Mutex<Option<(&'static str, PathBuf)>>,
}

/// A file that a worker command needs.
pub struct Attachment<'a> {
    /// The file on the host, which must never be rewritten.
    pub path: &'a Path,
    pub name: &'static str,
    /// Whether the worker has finished with every other file that it was sent.
    pub is_awaited: bool,
}

impl Exchange {
    pub(crate) fn new(machine: Arc<Machine>, folder: String) -> Self {
        Self { machine, folder, delivered: Mutex::default() }
    }

    /// Uploads a file to the exchange folder atomically.
    pub async fn put(&self, path: &Path, name: &str) -> Result<(), Error> {
        self.upload(path, name, false, Vec::new()).await
    }

    /// Sends the worker a one-line command, after uploading the command's attachment.
    pub async fn post(
        &self,
        command: &str,
        attachment: Option<Attachment<'_>>,
    ) -> Result<(), Error> {
        // The first newline ends a command that a full disk has torn.
        let text = format!("\n{command}\n");
        let post = vec![
            FileOperation::Append { path: self.file("orders").into(), text },
            FileOperation::Wake(self.file("wake").into()),
        ];
        let Some(Attachment { path, name, is_awaited }) = attachment else {
            return self.apply_in_order(post).await;
        };
        if self.shares_files() {
            let link = [
                FileOperation::Remove(self.file(DRAFT).into()),
                FileOperation::HardLink { from: path.into(), to: self.file(DRAFT).into() },
                self.rename(DRAFT, name),
            ];
            if self.apply_in_order([&link[..], &post].concat()).await.is_ok() {
                return Ok(());
            }
        }
        let mut delivered = self.delivered.lock().await;
        let is_next = delivered.take().is_some_and(|last| last.0 == name && last.1 != path);
        self.upload(path, name, is_next && is_awaited && !self.shares_files(), post).await?;
        *delivered = Some((name, path.to_owned()));
        Ok(())
    }

    /// Fetches a file of at most `limit` bytes.
    pub async fn get(&self, name: &str, path: &Path, limit: u64) -> Result<(), Error> {
        let source = Source::File(self.file(name).into());
        download::to_file(self.machine.link(), &source, path, limit).await.map(drop)
    }

    /// Works like [`get`](Self::get), for a file that is needed only until the next worker command.
    pub async fn borrow(&self, name: &str, path: &Path, limit: u64) -> Result<(), Error> {
        if self.shares_files() {
            fs::remove_file(path).ok();
            // The check is on the new link, since the worker can replace the file at its own path.
            let linked = fs::hard_link(self.file(name), path).and(path.symlink_metadata());
            if linked.is_ok_and(|file| file.is_file() && file.len() <= limit) {
                return Ok(());
            }
            fs::remove_file(path).ok();
        }
        self.get(name, path, limit).await
    }

    /// Uploads a file, and then carries out `after`. With `reuses_blocks`, the file that it replaces
    /// is written over, which is far quicker than taking new blocks.
    async fn upload(
        &self,
        path: &Path,
        name: &str,
        reuses_blocks: bool,
        after: Vec<FileOperation>,
    ) -> Result<(), Error> {
        let remove_draft = FileOperation::Remove(self.file(DRAFT).into());
        let source = fs::canonicalize(path).map_err(Error::at(path))?;
        let upload = Upload {
            folder: self.folder.clone(),
            journal: self.journal(),
            entries: vec![UploadEntry::new(DRAFT, Contents::of(&source)?)],
            before: vec![remove_draft],
            before_first_try: Vec::from_iter(reuses_blocks.then(|| self.rename(name, DRAFT)))
                .into(),
            after: [self.rename(DRAFT, name)].into_iter().chain(after).collect(),
            overwrites: true,
            on_progress: None,
        };
        upload.send(self.machine.link()).await
    }

    /// Takes the journal's lock, so that a cancelled command cannot arrive after the next one.
    async fn apply_in_order(&self, operations: Vec<FileOperation>) -> Result<(), Error> {
        let request = Apply { lock: Some(self.journal().into()), ..Apply::all(operations) };
        self.machine.link().call(request).await.map(drop)
    }

    fn rename(&self, from: &str, to: &str) -> FileOperation {
        FileOperation::Rename { from: self.file(from).into(), to: self.file(to).into() }
    }

    fn shares_files(&self) -> bool {
        self.machine.capabilities().shares_files
    }

    fn journal(&self) -> String {
        self.file("../upload")
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }
}
