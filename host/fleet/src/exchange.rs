//! Moves files to and from a worker's exchange folder: see docs/contributing/worker-protocol.md.
//!
//! If the machine shares the host's files, a hard link is tried first, so that no bytes are copied.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::{net::unix::pipe, sync::Mutex};

use crate::{Error, Machine, quote::sh, session::Lane};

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
        self.machine.link().upload(path, &self.file(name)).await
    }

    /// Sends the worker a one-line command, after uploading the command's attachment.
    pub async fn post(
        &self,
        command: &str,
        attachment: Option<Attachment<'_>>,
    ) -> Result<(), Error> {
        if self.shares_files() {
            let posted = self.post_directly(command, attachment.as_ref());
            if posted.is_ok() {
                return Ok(());
            }
        }
        let post = &sh!("append_command {} {}", self.folder, command);
        let Some(Attachment { path, name, is_awaited }) = attachment else {
            return self.machine.link().run(Lane::Quick, post).await.map(drop);
        };
        // An interrupted transfer may still be writing, so its file is never overwritten in place.
        let mut delivered = self.delivered.lock().await;
        let is_next = delivered.take().is_some_and(|last| last.0 == name && last.1 != path);
        let is_reusable = AtomicBool::new(is_next && is_awaited && !self.shares_files());
        let length = path.metadata().map_err(Error::at(path))?.len();
        let script = || {
            let function =
                if is_reusable.swap(false, Ordering::Relaxed) { "overwrite" } else { "save" };
            sh!("{} {} {}; ", function, self.file(name), length) + post
        };
        self.machine.link().feed_file(&script, path, 0, length).await?;
        *delivered = Some((name, path.to_owned()));
        Ok(())
    }

    /// Fetches a file of at most `limit` bytes.
    pub async fn get(&self, name: &str, path: &Path, limit: u64) -> Result<(), Error> {
        self.machine
            .link()
            .download(&sh!("LC_ALL=C exec cat {}", self.file(name)), path, limit)
            .await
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

    /// Posts by writing the worker's files without a shell. This is synchronous, so that a
    /// cancelled command cannot arrive after the next one.
    fn post_directly(&self, command: &str, attachment: Option<&Attachment>) -> io::Result<()> {
        if let Some(Attachment { path, name, .. }) = attachment {
            let draft = self.file(".draft");
            fs::remove_file(&draft).ok();
            fs::hard_link(path, &draft)?;
            fs::rename(&draft, self.file(name))?;
        }
        let mut commands = File::options().create(true).append(true).open(self.file("orders"))?;
        commands.write_all(format!("\n{command}\n").as_bytes())?;
        let wake = pipe::OpenOptions::new().open_sender(self.file("wake"));
        // The wake FIFO is only a hint, so a failed write does not matter.
        _ = wake.and_then(|wake| File::from(wake.into_nonblocking_fd()?).write_all(b"\n"));
        Ok(())
    }

    fn shares_files(&self) -> bool {
        self.machine.capabilities().shares_files
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }
}
