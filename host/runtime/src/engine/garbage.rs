//! Dropping the snapshots and plugin copies that no job can need again.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use schedhost_core::{State, Timestamp};
use schedhost_snapshot::Vault;
use schedhost_store::Store;

use super::Engine;
use crate::now;

const SETTING: &str = "collected";
const PERIOD: Duration = Duration::from_secs(86400);
/// The snapshots of so many of the latest jobs stay too, as machines' mirrors are updated from
/// them.
const RECENT: usize = 100;

impl Engine {
    /// Does nothing if it has run within a day.
    pub(super) fn collect_garbage(&self) -> Result<()> {
        let (store, vault) = (self.services.store.clone(), self.services.vault.clone());
        if store.setting::<Timestamp>(SETTING)?.is_some_and(|last| now().since(last) < PERIOD) {
            return Ok(());
        }
        store.put_setting(SETTING, &now())?;
        let clouds = self.clouds.specs().values().map(|spec| &spec.plugin);
        let plugins = clouds.chain([&self.policy.plugin, &self.buyer.plugin]);
        let plugins = plugins.filter_map(|plugin| plugin.blob.clone()).collect();
        self.services.file_work.spawn_blocking(move || {
            if let Err(error) = collect(&store, &vault, plugins) {
                tracing::warn!("dropping old snapshots failed: {error:#}");
            }
        });
        Ok(())
    }
}

fn collect(store: &Store, vault: &Vault, mut needed: BTreeSet<String>) -> Result<()> {
    for (age, job) in store.jobs().rev().enumerate() {
        let job = job?;
        if age < RECENT || job.state() != State::Succeeded {
            needed.insert(job.spec.snapshot.clone());
            needed.extend(job.spec.data_versions.values().cloned());
            needed.extend(job.spec.launchers.iter().filter_map(|launcher| launcher.blob.clone()));
        }
    }
    Ok(vault.retain(&needed)?)
}
