//! Moves files to and from a worker's exchange folder: see docs/contributing/worker-protocol.md.
//!
//! A file is uploaded once for each machine, into the folder `sent` of one worker, and every worker
//! gets a hard link to it. A machine that shares the host's files links to the host's own copy.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use schedhost_protocol::{
    files::{Apply, FileOperation, ReadFile},
    transfer::Source,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Error, GrowingFile, Machine, download,
    machine::deliveries::Delivery,
    upload::{Contents, Upload, UploadEntry},
};

const COMMANDS: &str = "orders";
/// A command that loads a model is shorter than this.
const MAX_COMMAND_BYTES: u64 = 128 << 10;

pub struct Exchange {
    machine: Arc<Machine>,
    folder: String,
    /// The latest delivery for this worker. Holding it keeps it going, and lets others find it.
    delivery: Mutex<Option<Arc<Delivery>>>,
    /// This ends the uploads into this folder when it is dropped, since the folder is removed next.
    uploads: DropGuard,
}

impl Exchange {
    pub(crate) fn new(machine: Arc<Machine>, folder: String) -> Self {
        Self {
            machine,
            folder,
            delivery: Mutex::default(),
            uploads: CancellationToken::new().drop_guard(),
        }
    }

    /// Returns whether the machine has the host's files, so that nothing crosses a link.
    pub fn shares_files(&self) -> bool {
        self.machine.capabilities().shares_files
    }

    /// Sends the worker a one-line command.
    pub async fn post(&self, command: &str) -> Result<(), Error> {
        self.apply_in_order(self.posting(command)).await
    }

    /// Returns the last command that was posted, by this daemon or an earlier one.
    pub async fn last_command(&self) -> Result<Option<Vec<u8>>, Error> {
        let link = self.machine.link();
        let path = self.file(COMMANDS);
        let size = link.sizes(vec![(&path).into()]).await?[0].unwrap_or(0);
        let offset = size.saturating_sub(MAX_COMMAND_BYTES);
        let tail = link.call(ReadFile { path: path.into(), offset, length: MAX_COMMAND_BYTES });
        let tail = tail.await?.unwrap_or_default();
        let lines = tail.strip_suffix(b"\n").map(|text| text.rsplit(|&byte| byte == b'\n'));
        Ok(lines.and_then(|mut lines| lines.next()).map(Vec::from))
    }

    /// Puts a file in the exchange folder as `name`, and then posts `command`, if there is one. The
    /// file must never be rewritten. Returns the bytes that were uploaded for this worker.
    pub async fn send(&self, path: &Path, name: &str, command: Option<&str>) -> Result<u64, Error> {
        let install = |from: &Path| {
            let link = FileOperation::Link { from: from.into(), to: self.file(name).into() };
            let posting = command.into_iter().flat_map(|command| self.posting(command));
            self.apply_in_order([link].into_iter().chain(posting).collect())
        };
        let source = fs::canonicalize(path).map_err(Error::at(path))?;
        if self.shares_files() {
            return install(&source).await.map(|()| 0);
        }
        let complete = async |delivery: Arc<Delivery>| {
            delivery.wait().await?;
            install(delivery.path.as_ref()).await?;
            let came_here = delivery.path.starts_with(&self.sent_folder());
            Ok(if came_here { fs::metadata(&source).map_err(Error::at(path))?.len() } else { 0 })
        };
        let own = self.deliver_file(&source)?;
        let shared = self.join(&own);
        let was_begun_earlier = !Arc::ptr_eq(&own, &shared);
        match complete(shared).await {
            // The worker that was sent the file may have gone, and its folder with it.
            Err(_) if was_begun_earlier => complete(own).await,
            outcome => outcome,
        }
    }

    /// Uploads a file while it is being written, so that [`send`](Self::send) finds the work done.
    /// The worker must have finished with its file `name`, because that is written over, which is
    /// far quicker than taking new blocks.
    pub async fn send_ahead(&self, growing: GrowingFile, name: &str) -> Result<(), Error> {
        let file = growing.file.try_clone().map_err(Error::on_host)?;
        let draft = format!("{:016x}", fastrand::u64(..));
        let to = format!("{}{draft}", self.sent_folder()).into();
        let recycle = FileOperation::Recycle { from: self.file(name).into(), to };
        let delivery = self.deliver(file, &draft, Contents::Growing(growing.into()), vec![recycle]);
        self.join(&delivery.map_err(Error::on_host)?).wait().await
    }

    /// Fetches a file of at most `limit` bytes.
    pub async fn get(&self, name: &str, path: &Path, limit: u64) -> Result<(), Error> {
        let source = Source::File(self.file(name).into());
        download::to_file(self.machine.link(), &source, path, limit).await.map(drop)
    }

    /// Works like [`get`](Self::get), for a file that is needed only until the next worker command.
    /// `on_written` is given each range of the file as soon as that can be read.
    pub async fn borrow(
        &self,
        name: &str,
        path: &Path,
        limit: u64,
        on_written: &(dyn Fn(Range<u64>) + Sync),
    ) -> Result<(), Error> {
        if self.shares_files() {
            fs::remove_file(path).ok();
            // The check is on the new link, since the worker can replace the file at its own path.
            let linked = fs::hard_link(self.file(name), path).and(path.symlink_metadata());
            if let Some(file) = linked.ok().filter(|file| file.is_file() && file.len() <= limit) {
                on_written(0..file.len());
                return Ok(());
            }
            fs::remove_file(path).ok();
        }
        let source = Source::File(self.file(name).into());
        let link = self.machine.link();
        download::to_file_with_progress(link, &source, path, limit, on_written).await.map(drop)
    }

    fn join(&self, new: &Arc<Delivery>) -> Arc<Delivery> {
        let delivery = self.machine.deliveries().join(new);
        *self.delivery.lock() = Some(delivery.clone());
        delivery
    }

    /// The file keeps its name, so that a restarted daemon goes on with the same upload.
    fn deliver_file(&self, source: &Path) -> Result<Arc<Delivery>, Error> {
        let file = File::open(source).map_err(Error::at(source))?;
        let name = source.file_name().unwrap_or_default().to_string_lossy();
        self.deliver(file, &name, Contents::of(source)?, Vec::new()).map_err(Error::at(source))
    }

    /// Returns a delivery that starts when somebody waits for it.
    fn deliver(
        &self,
        file: File,
        name: &str,
        contents: Contents,
        before_first_try: Vec<FileOperation>,
    ) -> io::Result<Arc<Delivery>> {
        let folder = self.sent_folder();
        let path = format!("{folder}{name}");
        let upload = Upload {
            journal: self.journal(),
            entries: vec![UploadEntry::new(name, contents)],
            before: vec![FileOperation::Empty((&folder).into())],
            before_first_try: before_first_try.into(),
            overwrites: true,
            folder,
            ..Upload::default()
        };
        let machine = self.machine.clone();
        let cancellation = self.uploads.token().clone();
        Delivery::new(file, path, async move {
            let outcome = cancellation.run_until_cancelled(upload.send(machine.link())).await;
            outcome
                .unwrap_or_else(|| Err(Error::on_machine("the worker that it was for has ended")))
        })
    }

    fn posting(&self, command: &str) -> Vec<FileOperation> {
        // The first newline ends a command that a full disk has torn.
        let text = format!("\n{command}\n");
        vec![
            FileOperation::Append { path: self.file(COMMANDS).into(), text },
            FileOperation::Wake(self.file("wake").into()),
        ]
    }

    /// Takes the journal's lock, so that a cancelled command cannot arrive after the next one.
    async fn apply_in_order(&self, operations: Vec<FileOperation>) -> Result<(), Error> {
        let request = Apply { lock: Some(self.journal().into()), ..Apply::all(operations) };
        self.machine.link().call(request).await.map(drop)
    }

    fn sent_folder(&self) -> String {
        self.file("sent/")
    }

    fn journal(&self) -> String {
        self.file("../upload")
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }
}
