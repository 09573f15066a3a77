//! Polls one VM, or lists all of ours.

use std::collections::{BTreeMap, BTreeSet};

use schedhost_sdk::cloud::{Fault, Instance, Listing, Status};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api,
    instance::{Handle, LABEL_KEY, Vm},
    settings::Gce,
    vm_client::{HOST_KEY_ALGORITHMS, VmClient},
};

#[derive(Deserialize)]
struct Page {
    /// The VMs of each zone, under the key `zones/NAME`.
    #[serde(default)]
    items: BTreeMap<String, Scope>,
    #[serde(default)]
    unreachables: Vec<String>,
}

#[derive(Deserialize)]
struct Scope {
    #[serde(default)]
    instances: Vec<Vm>,
    warning: Option<Value>,
}

pub fn poll_vm(settings: &Gce, mut handle: Handle) -> Result<Instance, Fault> {
    let Some(outcome) = VmClient::new(settings.api(), &handle).insert_outcome()? else {
        return Ok(handle.instance(Status::Starting));
    };
    // A failed insert is reported once. Later polls ask about the VM, so they can find it gone.
    handle.insert = None;
    if let Err(fault) = outcome {
        let fault = match fault {
            Fault::Busy(message) => Fault::Unavailable(message),
            fault => fault,
        };
        return Ok(handle.instance(Status::Failed(fault)));
    }
    let client = VmClient::new(settings.api(), &handle);
    let Some(vm) = client.get()? else { return Ok(handle.instance(Status::Gone)) };
    if vm.status() != Status::Running {
        return Ok(vm.instance(&handle, settings));
    }

    // The guest publishes its keys one by one, some time after it boots, or never.
    let host_keys = client.host_keys().unwrap_or_default();
    let has_preferred_key = host_keys.iter().any(|key| key.starts_with(HOST_KEY_ALGORITHMS[0]));
    if !has_preferred_key && handle.key_polls < settings.host_key_polls {
        handle.key_polls += 1;
        let instance = vm.instance(&handle, settings);
        return Ok(Instance { status: Status::Starting, routes: Vec::new(), ..instance });
    }
    handle.key_polls = u32::MAX;
    Ok(Instance { host_keys, ..vm.instance(&handle, settings) })
}

/// Lists our VMs in all zones, because the setting `zones` may have changed.
pub fn list_vms(settings: &Gce) -> Result<Listing, Fault> {
    let project = settings.project()?;
    let request =
        settings.api().request("GET", &format!("projects/{project}/aggregated/instances"));
    let mut instances = Vec::new();
    let mut gaps = BTreeSet::new();
    for page in api::pages::<Page>(request.query("filter", format!("labels.{LABEL_KEY}:*")))? {
        gaps.extend(page.unreachables.iter().map(|place| last_segment(place).to_owned()));
        for (place, scope) in &page.items {
            let zone = last_segment(place);
            if scope.warning.as_ref().is_some_and(|warning| warning["code"] != "NO_RESULTS_ON_PAGE")
            {
                gaps.insert(zone.into());
            }
            let ours = scope.instances.iter().filter(|vm| vm.is_ours());
            let instance = |vm: &Vm| vm.instance(&Handle::new(&project, zone, &vm.name), settings);
            instances.extend(ours.map(instance));
        }
    }
    Ok(Listing { instances, gaps: gaps.into_iter().collect() })
}

fn last_segment(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, last)| last)
}
