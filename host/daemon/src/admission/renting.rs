//! Checks a job and fills in the facts that renting needs, before anything is rented for it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::JobSpec;
use schedhost_runtime::{Adapter, Plugins};
use schedhost_spec::draft::Draft;

use super::example::{ExampleMachine, example_plan};

/// What the clouds' adapters say about themselves.
#[derive(Default)]
pub struct CloudFacts {
    /// For each cloud, whether its machines can reach each other.
    peers: BTreeMap<String, bool>,
    /// The variables from which any of the clouds takes its key.
    credential_variables: BTreeSet<String>,
}

impl CloudFacts {
    pub fn add(&mut self, cloud: &str, adapter: &Adapter) {
        self.peers.insert(cloud.to_owned(), adapter.peers());
        self.credential_variables.extend(adapter.credential_variables());
    }
}

/// Fails if a job table cannot run on its clouds, or would send a cloud's key there. Otherwise
/// completes its specs, and may return a warning. `own_machines` names the project's machines.
pub fn prepare_renting(
    draft: &mut Draft,
    own_machines: &[String],
    clouds: &CloudFacts,
    plugins: &Plugins,
) -> Result<Option<String>> {
    let name = &draft.name;
    let Some(first) = draft.specs.first() else { return Ok(None) };
    if !first.may_rent() {
        let warning = || format!("job {name} rents nothing, so its image is not used; see --cloud");
        return Ok(has_unused_image(first).then(warning));
    }
    let mut wanted = first.roles.iter().flat_map(|role| &role.requirements.clouds);
    if let Some(unknown) = wanted.find(|cloud| !clouds.peers.contains_key(*cloud)) {
        bail!("there is no cloud {unknown}");
    }
    if let Some(key) = first.secrets.iter().find(|name| clouds.credential_variables.contains(*name))
    {
        bail!(
            "job {name} has {key} among its secrets, and a cloud's key never goes to a rented machine"
        );
    }

    let largest = draft.specs.iter().max_by_key(|spec| spec.slot_count()).unwrap_or(first);
    let machines = own_machines.iter().map(ExampleMachine::named).collect_vec();
    let needs_peers =
        largest.slot_count() > 1 && example_plan(largest, &machines, plugins)?.needs_peers;
    let has_peers = |cloud: &String| clouds.peers.get(cloud) == Some(&true);
    let cloud_lists = first.roles.iter().map(|role| &role.requirements.clouds);
    let cloud_lists = cloud_lists.filter(|list| !list.is_empty()).collect_vec();
    if needs_peers
        && let Some(without_network) = cloud_lists.iter().find(|list| !list.iter().any(has_peers))
    {
        bail!(
            "the members of job {name} must reach each other, and machines on {} cannot: there is no \
             network between them. Use one node with several GPUs, local SGD (`rounds`), or \
             another cloud",
            without_network.join(" or ")
        );
    }
    // Rented machines and a lab's are seldom on one network, so `on` must say if they are.
    let rents_all = cloud_lists.len() == first.roles.len()
        && first.on.is_empty()
        && (needs_peers || own_machines.is_empty());
    for spec in &mut draft.specs {
        spec.needs_peers = needs_peers;
        spec.rents_all = rents_all;
        if needs_peers {
            for role in &mut spec.roles {
                role.requirements.clouds.retain(has_peers);
            }
        }
    }
    Ok(None)
}

/// Returns whether a job that rents nothing names an image that none of its launchers was given.
fn has_unused_image(spec: &JobSpec) -> bool {
    let is_given = |image: &String| {
        spec.launchers
            .iter()
            .any(|launcher| launcher.settings.get("image").is_some_and(|given| given == image))
    };
    let mut images = spec.roles.iter().flat_map(|role| &role.requirements.image);
    spec.on.is_empty() && !images.all(is_given)
}
