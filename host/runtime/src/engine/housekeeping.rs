//! Starts the upkeep of the state folder, which runs away from the engine's thread: backups,
//! archiving and garbage collection.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use schedhost_snapshot::BlobStore;
use schedhost_store::Store;
use tokio::task::JoinHandle;

use super::garbage::GarbageCollector;
use crate::{
    StateFolder,
    tasks::{DaemonTasks, Panic},
};

/// How often a daemon checks whether a garbage collection is due.
const GARBAGE_CHECK_PERIOD: Duration = Duration::from_secs(3600);

pub(super) struct Housekeeping {
    store: Store,
    state: StateFolder,
    tasks: DaemonTasks,
    garbage_collector: GarbageCollector,
    last_garbage_check: Option<Instant>,
    archiving: Option<JoinHandle<()>>,
    /// This is held during a backup, so that no two copy the same file at once.
    backup_lock: Arc<Mutex<()>>,
}

impl Housekeeping {
    pub fn new(
        store: Store,
        state: StateFolder,
        blob_store: BlobStore,
        tasks: DaemonTasks,
    ) -> Self {
        Self {
            garbage_collector: GarbageCollector::new(
                store.clone(),
                blob_store,
                tasks.repeatable.clone(),
            ),
            store,
            state,
            tasks,
            last_garbage_check: None,
            archiving: None,
            backup_lock: Arc::default(),
        }
    }

    /// Backs up the files that are needed to log in to rented machines and to destroy them.
    pub fn back_up_files(&self, plugin_blobs: BTreeSet<String>) {
        let state = self.state.clone();
        let lock = self.backup_lock.clone();
        let back_up = move || {
            let _guard = lock.lock();
            state.back_up_files(plugin_blobs.iter().map(String::as_str));
        };
        self.tasks.file_work.spawn_blocking(back_up, Panic::log_if_any);
    }

    /// `plugin_blobs` returns the copies of the plugins that are in use, which are not garbage.
    pub fn start_due_work(&mut self, plugin_blobs: impl FnOnce() -> BTreeSet<String>) {
        if self.last_garbage_check.is_none_or(|last| last.elapsed() > GARBAGE_CHECK_PERIOD) {
            self.last_garbage_check = Some(Instant::now());
            self.garbage_collector.start_if_due(plugin_blobs());
        }
        let is_archiving = self.archiving.as_ref().is_some_and(|task| !task.is_finished());
        if !is_archiving && self.store.is_archiving_due() {
            let store = self.store.clone();
            let archive = move || {
                if let Err(error) = store.archive_old_jobs() {
                    tracing::warn!("cannot archive old jobs, so they stay where they are: {error}");
                }
            };
            self.archiving = Some(self.tasks.file_work.spawn_blocking(archive, Panic::log_if_any));
        }
    }
}
