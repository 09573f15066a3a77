//! Files to and from a worker's exchange folder: see docs/worker-protocol.md.
//!
//! On this machine a file is linked, if it can be, so that its bytes do not move at all.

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

use crate::{Access, Error, Machine, Process, quote::sh, session::Lane};

pub struct Exchange {
    machine: Arc<Machine>,
    folder: String,
    /// The last parcel's name and source, if it is known to have arrived.
    delivered: Mutex<Option<(&'static str, PathBuf)>>,
}

/// A file that an order needs.
pub struct Attachment<'a> {
    /// It must never be rewritten.
    pub path: &'a Path,
    pub name: &'static str,
    /// Whether the worker has done with every other file that it was sent.
    pub is_awaited: bool,
}

impl Process {
    pub fn exchange(&self) -> Exchange {
        let folder = format!("{}/exchange", self.folder);
        Exchange { machine: self.machine.clone(), folder, delivered: Mutex::default() }
    }
}

impl Exchange {
    /// Puts a file there, whole or not at all.
    pub async fn put(&self, path: &Path, name: &str) -> Result<(), Error> {
        self.machine.upload(path, &self.file(name)).await
    }

    /// Gives the worker an order of one line, after its parcel.
    pub async fn post(&self, order: &str, parcel: Option<Attachment<'_>>) -> Result<(), Error> {
        if self.is_here() && self.post_here(order, parcel.as_ref()).is_ok() {
            return Ok(());
        }
        let post = &sh!("post {} {}", self.folder, order);
        let Some(Attachment { path, name, is_awaited }) = parcel else {
            return self.machine.run(Lane::Quick, post).await.map(drop);
        };
        // A transfer that was cut off may yet write, so the file that it had is not used again.
        let mut delivered = self.delivered.lock().await;
        let is_next = delivered.take().is_some_and(|last| last.0 == name && last.1 != path);
        let is_reusable = AtomicBool::new(is_next && is_awaited && !self.is_here());
        let length = path.metadata().map_err(Error::at(path))?.len();
        let script = || {
            let how = if is_reusable.swap(false, Ordering::Relaxed) { "overwrite" } else { "save" };
            sh!("{} {} {}; ", how, self.file(name), length) + post
        };
        self.machine.feed_file(&script, path, 0, length).await?;
        *delivered = Some((name, path.to_owned()));
        Ok(())
    }

    /// Fetches a file of at most `limit` bytes.
    pub async fn get(&self, name: &str, path: &Path, limit: u64) -> Result<(), Error> {
        self.machine.download(&sh!("LC_ALL=C exec cat {}", self.file(name)), path, limit).await
    }

    /// The same, for a file that is needed only until the worker's next order.
    pub async fn borrow(&self, name: &str, path: &Path, limit: u64) -> Result<(), Error> {
        if self.is_here() {
            fs::remove_file(path).ok();
            // What was linked is looked at afterwards, since the worker can swap its own name.
            let linked = fs::hard_link(self.file(name), path).and(path.symlink_metadata());
            if linked.is_ok_and(|file| file.is_file() && file.len() <= limit) {
                return Ok(());
            }
            fs::remove_file(path).ok();
        }
        self.get(name, path, limit).await
    }

    /// Synchronous, so that an order that is cancelled cannot land after the next.
    fn post_here(&self, order: &str, parcel: Option<&Attachment>) -> io::Result<()> {
        if let Some(Attachment { path, name, .. }) = parcel {
            let draft = self.file(".draft");
            fs::remove_file(&draft).ok();
            fs::hard_link(path, &draft)?;
            fs::rename(&draft, self.file(name))?;
        }
        let mut orders = File::options().create(true).append(true).open(self.file("orders"))?;
        orders.write_all(format!("\n{order}\n").as_bytes())?;
        let wake = pipe::OpenOptions::new().open_sender(self.file("wake"));
        // Only a hint.
        _ = wake.and_then(|wake| File::from(wake.into_nonblocking_fd()?).write_all(b"\n"));
        Ok(())
    }

    fn is_here(&self) -> bool {
        self.machine.spec().access == Access::Local
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }
}
