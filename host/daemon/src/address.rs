//! A state folder as a client sees it: a place where a daemon can be reached or started.

use std::{
    fs::{self, File},
    os::unix::net,
    path::{Path, PathBuf},
};

use anyhow::Result;
use schedhost_api::{Client, ClientError, Peer};
use schedhost_runtime::StateFolder;
use tokio::net::UnixStream;

/// The path of a state folder. It gives no access to the records and files there.
#[derive(Clone, Debug)]
pub struct Address(pub(crate) StateFolder);

impl Address {
    pub fn new(state_folder: PathBuf) -> Self {
        Self(StateFolder::new(state_folder))
    }

    /// Returns the address of the state folder that a project has by default.
    pub fn of_project(project: &Path) -> Self {
        Self(StateFolder::of_project(project))
    }

    /// Creates an empty state folder at `path`, for checking this state folder's machines.
    pub fn scratch_copy(&self, path: PathBuf) -> Result<Self> {
        self.0.scratch_copy(path).map(Self)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Returns whether a daemon may ever have run here.
    pub fn is_in_use(&self) -> bool {
        self.0.is_in_use()
    }

    /// Returns whether a process holds the state folder's lock, as a running daemon does.
    pub fn is_locked(&self) -> Result<bool> {
        Ok(self.is_in_use() && self.0.try_lock()?.is_none())
    }

    /// Connects to the daemon. Fails with [`ClientError::Closed`] if none is listening.
    pub async fn connect(&self) -> Result<Client, ClientError> {
        let connect = |path: &Path| {
            let stream = net::UnixStream::connect(path)?;
            stream.set_nonblocking(true)?;
            UnixStream::from_std(stream)
        };
        let stream = self.0.with_socket(connect).map_err(|_| ClientError::Closed)?;
        let pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
        Client::new(stream, Peer { state_folder: self.path().to_owned(), pid }).await
    }

    /// Returns the folder in which cloud adapters keep the files that their programs read.
    pub fn adapter_files(&self) -> PathBuf {
        self.0.rentals()
    }

    /// Opens the file to which a daemon with no terminal writes its log.
    pub fn open_log(&self) -> Result<File> {
        self.0.open_scheduler_log()
    }

    /// Returns the last line of that log, which says why a daemon did not start.
    pub fn last_log_line(&self) -> String {
        let log = fs::read_to_string(self.0.scheduler_log()).unwrap_or_default();
        log.lines().last().unwrap_or_default().to_owned()
    }
}
