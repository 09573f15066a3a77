//! Checks a job and fills in the facts that renting needs, before anything is rented for it.

use std::{fs, path::Path};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{DataSource, JobSpec};
use schedhost_fleet::Packages;
use schedhost_spec::draft::Draft;

use super::dry_run;
use crate::{clouds::Clouds, output::terminal::warn, plugin_lookup::PluginLookup};

pub fn prepare(draft: &mut Draft, lookup: &PluginLookup, clouds: &Clouds) -> Result<()> {
    let name = &draft.name;
    let Some(first) = draft.specs.first() else { return Ok(()) };
    if !first.may_rent() {
        let is_container_image = |image: &String| {
            let mut used =
                first.launchers.iter().filter_map(|launcher| launcher.settings.get("image"));
            used.any(|used| used == image)
        };
        let mut images = first.roles.iter().flat_map(|role| &role.requirements.image);
        if first.on.is_empty() && !images.all(is_container_image) {
            warn(format_args!("job {name} rents nothing, so its image is not used; see --cloud"));
        }
        return Ok(());
    }
    let mut keys = clouds.adapters().flat_map(|adapter| adapter.credential_variables());
    if let Some(key) = keys.find(|key| first.secrets.contains(key)) {
        bail!(
            "job {name} has {key} among its secrets, and a cloud's key never goes to a rented machine"
        );
    }
    let largest = draft.specs.iter().max_by_key(|spec| spec.slot_count()).unwrap_or(first);
    let needs_peers = first.needs_peers
        || (largest.slot_count() > 1 && dry_run::example_plan(largest, lookup)?.needs_peers);
    let has_peers = |cloud: &String| clouds.0.get(cloud).is_some_and(|(spec, _)| spec.rules.peers);
    let cloud_lists = || {
        first.roles.iter().map(|role| &role.requirements.clouds).filter(|clouds| !clouds.is_empty())
    };
    if needs_peers
        && let Some(without_network) = cloud_lists().find(|clouds| !clouds.iter().any(has_peers))
    {
        bail!(
            "the members of job {name} must reach each other, and machines on {} cannot: there is no \
             network between them. Use one node with several GPUs, local SGD (`rounds`), or \
             another cloud",
            without_network.iter().join(" or ")
        );
    }
    // Rented machines and a lab's are seldom on one network, so `on` must say if they are.
    let rents_all = cloud_lists().count() == first.roles.len()
        && first.on.is_empty()
        && (needs_peers || lookup.project.machines.is_empty());
    let upload_bytes = data_bytes(first);
    let installs_packages = installs_packages(first);
    for spec in &mut draft.specs {
        spec.needs_peers = needs_peers;
        spec.rents_all = rents_all;
        spec.upload_bytes = upload_bytes;
        spec.installs_packages = installs_packages;
        for role in spec.roles.iter_mut().filter(|_| needs_peers) {
            role.requirements.clouds.retain(has_peers);
        }
    }
    Ok(())
}

/// Estimates the size of a job's data sets. One that cannot be read is left for the upload to
/// report.
pub(super) fn data_bytes(spec: &JobSpec) -> u64 {
    let paths = spec.data.values().filter_map(|source| match source {
        DataSource::Path(path) => Some(path),
        _ => None,
    });
    paths.flat_map(|path| schedhost_snapshot::list(path)).map(|listing| listing.bytes()).sum()
}

/// Returns whether the job installs packages. This is only for an estimate, so a package list that
/// cannot be read is left for the job to report.
pub(super) fn installs_packages(spec: &JobSpec) -> bool {
    let read = |path: &Path| Ok(fs::read(spec.project.join(path)).ok());
    matches!(Packages::choose(&spec.environment, None, &read), Ok(Packages::Install(_)))
}
