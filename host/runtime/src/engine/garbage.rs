//! Deletes the snapshots and plugin copies that no job can need again.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use schedhost_core::State;
use schedhost_snapshot::BlobStore;
use schedhost_store::{Filter, Store, settings::LAST_GARBAGE_COLLECTION};

use super::Engine;
use crate::now;

const PERIOD: Duration = Duration::from_secs(86400);
/// The snapshots of this many of the latest jobs are kept too, because the mirrors on machines are
/// updated from them.
const RECENT_JOBS: usize = 100;

impl Engine {
    /// Starts a garbage collection in the background, unless one has started within the last day.
    pub(super) fn collect_garbage(&self) -> Result<()> {
        let store = self.services.store.clone();
        let blob_store = self.services.blob_store.clone();
        if store.setting(LAST_GARBAGE_COLLECTION)?.is_some_and(|last| now().since(last) < PERIOD) {
            return Ok(());
        }
        store.put_setting(LAST_GARBAGE_COLLECTION, &now())?;
        let clouds = self.clouds.specs().values().map(|spec| &spec.plugin);
        let plugins =
            clouds.chain([&self.placement_policy.plugin, &self.acquisition_policy.plugin]);
        let plugins = plugins.filter_map(|plugin| plugin.blob.clone()).collect();
        self.services.file_work.spawn_blocking(move || {
            if let Err(error) = collect(&store, &blob_store, plugins) {
                tracing::warn!("dropping old snapshots failed: {error:#}");
            }
        });
        Ok(())
    }
}

fn collect(store: &Store, blob_store: &BlobStore, mut needed: BTreeSet<String>) -> Result<()> {
    // The jobs are listed by one search, so that a job which changes its state is not missed.
    let resumable = vec![State::Queued, State::Running, State::Failed, State::Cancelled];
    let resumable = store.find(&Filter { states: Some(resumable), ..Filter::default() })?;
    for job in store.find(&Filter::default())?.take(RECENT_JOBS).chain(resumable) {
        let spec = job?.spec;
        needed.insert(spec.snapshot.clone());
        needed.extend(spec.data_versions.values().cloned());
        needed.extend(spec.launchers.iter().filter_map(|launcher| launcher.blob.clone()));
    }
    Ok(blob_store.retain(&needed)?)
}
