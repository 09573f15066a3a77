//! Files to and from a worker's exchange folder: see docs/worker-protocol.md.
//!
//! On this machine a file is linked, if it can be, so that its bytes do not move at all.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use tokio::net::unix::pipe;

use crate::{Access, Error, Process, quote::sh, session::Lane};

impl Process {
    /// Puts a file there, whole or not at all.
    pub async fn put(&self, path: &Path, name: &str) -> Result<(), Error> {
        self.machine.upload(path, &self.exchanged(name)).await
    }

    /// Gives the worker an order, after the file that it needs. That file must never be rewritten.
    pub async fn post(&self, order: &str, file: Option<(&Path, &str)>) -> Result<(), Error> {
        if self.is_here() && self.post_here(order, file).is_ok() {
            return Ok(());
        }
        let script = sh!("post {}/exchange {}", self.folder, order);
        let Some((path, name)) = file else {
            return self.machine.run(Lane::Quick, &script).await.map(drop);
        };
        let length = path.metadata().map_err(Error::at(path))?.len();
        self.machine.feed_file(&(script + &sh!(" {} {}", name, length)), path, 0, length).await
    }

    /// Fetches a file of at most `limit` bytes.
    pub async fn get(&self, name: &str, path: &Path, limit: u64) -> Result<(), Error> {
        self.machine.download(&sh!("LC_ALL=C cat {}", self.exchanged(name)), path, limit).await
    }

    /// The same, for a file that is needed only until the worker's next order.
    pub async fn borrow(&self, name: &str, path: &Path, limit: u64) -> Result<(), Error> {
        if self.is_here() {
            fs::remove_file(path).ok();
            // What was linked is looked at afterwards, since the worker can swap its own name.
            let linked = fs::hard_link(self.exchanged(name), path).and(path.symlink_metadata());
            if linked.is_ok_and(|file| file.is_file() && file.len() <= limit) {
                return Ok(());
            }
            fs::remove_file(path).ok();
        }
        self.get(name, path, limit).await
    }

    /// Synchronous, so that an order that is cancelled cannot land after the next.
    fn post_here(&self, order: &str, file: Option<(&Path, &str)>) -> io::Result<()> {
        if let Some((path, name)) = file {
            self.replace_here(name, |draft| fs::hard_link(path, draft))?;
        }
        self.replace_here("order.json", |draft| {
            File::create_new(draft)?.write_all(order.as_bytes())
        })?;
        let wake = pipe::OpenOptions::new().open_sender(self.exchanged("wake"));
        // Only a hint.
        _ = wake.and_then(|wake| File::from(wake.into_nonblocking_fd()?).write_all(b"\n"));
        Ok(())
    }

    fn replace_here(&self, name: &str, make: impl Fn(&str) -> io::Result<()>) -> io::Result<()> {
        let draft = self.exchanged(".draft");
        fs::remove_file(&draft).ok();
        make(&draft).and_then(|()| fs::rename(&draft, self.exchanged(name)))
    }

    fn is_here(&self) -> bool {
        self.machine.spec().access == Access::Local
    }

    fn exchanged(&self, name: &str) -> String {
        format!("{}/exchange/{name}", self.folder)
    }
}
