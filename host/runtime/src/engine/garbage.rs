//! Deletes the snapshots and plugin copies that no job can need again.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use schedhost_core::State;
use schedhost_snapshot::BlobStore;
use schedhost_store::{Filter, Store, settings::LAST_GARBAGE_COLLECTION};

use crate::{
    now,
    tasks::{Panic, TaskGroup, spawn_thread},
};

const PERIOD: Duration = Duration::from_secs(86400);
/// The snapshots of this many of the latest jobs are kept too, because the mirrors on machines are
/// updated from them.
const RECENT_JOBS: usize = 100;

#[derive(Clone)]
pub(super) struct GarbageCollector {
    store: Store,
    blob_store: BlobStore,
    tasks: TaskGroup,
}

impl GarbageCollector {
    pub fn new(store: Store, blob_store: BlobStore, tasks: TaskGroup) -> Self {
        Self { store, blob_store, tasks }
    }

    /// Starts a collection, unless one has ended within the last day. The daemon's exit does not
    /// wait for it, and the next daemon repeats one that was cut short.
    pub fn start_if_due(&self, plugin_blobs: BTreeSet<String>) {
        let collector = self.clone();
        let work = async move {
            if let Err(error) = collector.collect_if_due(plugin_blobs).await {
                tracing::warn!("dropping old snapshots failed: {error:#}");
            }
        };
        self.tasks.spawn(work, Panic::log);
    }

    async fn collect_if_due(&self, mut needed: BTreeSet<String>) -> Result<()> {
        let last = self.store.setting(LAST_GARBAGE_COLLECTION)?;
        if last.is_some_and(|last| now().since(last) < PERIOD) {
            return Ok(());
        }
        let collector = self.clone();
        let outcome = async {
            needed.extend(self.tasks.run_blocking(move || collector.needed_by_jobs()).await??);
            let blob_store = self.blob_store.clone();
            Ok(spawn_thread("garbage", move || blob_store.retain(&needed))?.await??)
        };
        let outcome: Result<()> = outcome.await;
        let store = self.store.clone();
        self.tasks
            .run_blocking(move || store.put_setting(LAST_GARBAGE_COLLECTION, &now()))
            .await??;
        outcome
    }

    fn needed_by_jobs(&self) -> Result<BTreeSet<String>> {
        // The jobs are listed by one search, so that a job which changes its state is not missed.
        let resumable = vec![State::Queued, State::Running, State::Failed, State::Cancelled];
        let resumable =
            self.store.find(&Filter { states: Some(resumable), ..Filter::default() })?;
        let mut needed = BTreeSet::new();
        for job in self.store.find(&Filter::default())?.take(RECENT_JOBS).chain(resumable) {
            ensure!(!self.tasks.is_cancelled(), "the scheduler is shutting down");
            let spec = job?.spec;
            needed.insert(spec.snapshot.clone());
            needed.extend(spec.data_versions.values().cloned());
            needed.extend(spec.launchers.iter().filter_map(|launcher| launcher.blob.clone()));
        }
        Ok(needed)
    }
}
