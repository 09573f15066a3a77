//! Polls one VM, or lists all of ours.

use std::collections::{BTreeMap, BTreeSet};

use schedhost_sdk::cloud::{Fault, Instance, Listing, Status};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api,
    instance::{Handle, LABEL_KEY, Vm},
    settings::Gce,
};

/// The accepted host key algorithms. SSH clients prefer the first.
const ALGORITHMS: [&str; 5] =
    ["ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521", "ssh-rsa"];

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

impl Gce {
    pub fn poll_vm(&self, mut handle: Handle) -> Result<Instance, Fault> {
        let Some(outcome) = self.insert_outcome(&handle)? else {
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
        let Some(vm) = self.vm(&handle)? else { return Ok(handle.instance(Status::Gone)) };
        if vm.status() != Status::Running {
            return Ok(vm.instance(&handle, self));
        }

        // The guest publishes its keys one by one, some time after it boots, or never.
        let host_keys = self.host_keys(&handle).unwrap_or_default();
        let has_best = host_keys.iter().any(|key| key.starts_with(ALGORITHMS[0]));
        if !has_best && handle.key_polls < self.host_key_polls {
            handle.key_polls += 1;
            let instance = vm.instance(&handle, self);
            return Ok(Instance { status: Status::Starting, routes: Vec::new(), ..instance });
        }
        handle.key_polls = u32::MAX;
        Ok(Instance { host_keys, ..vm.instance(&handle, self) })
    }

    pub fn vm(&self, handle: &Handle) -> Result<Option<Vm>, Fault> {
        api::send(self.request("GET", &handle.path()))?.read_if_found(&handle.name)
    }

    /// Returns the VM's host keys. The guest wrote them and is not trusted, so each key is cut down
    /// to a known algorithm and one word.
    fn host_keys(&self, handle: &Handle) -> Result<Vec<String>, Fault> {
        let request = self.request("GET", &format!("{}/getGuestAttributes", handle.path()));
        let attributes: Value = api::send(request.query("queryPath", "hostkeys/"))?.read()?;
        let items = attributes["queryValue"]["items"].as_array().into_iter().flatten();
        let keys = items.filter_map(|item| {
            let algorithm = item["key"].as_str().filter(|name| ALGORITHMS.contains(name))?;
            Some(format!("{algorithm} {}", item["value"].as_str()?.split_whitespace().next()?))
        });
        Ok(keys.collect())
    }

    /// Lists our VMs in all zones, because the setting `zones` may have changed.
    pub fn list_vms(&self) -> Result<Listing, Fault> {
        let project = self.project()?;
        let request = self.request("GET", &format!("projects/{project}/aggregated/instances"));
        let mut instances = Vec::new();
        let mut gaps = BTreeSet::new();
        for page in api::pages::<Page>(request.query("filter", format!("labels.{LABEL_KEY}:*")))? {
            gaps.extend(page.unreachables.iter().map(|place| last_segment(place).to_owned()));
            for (place, scope) in &page.items {
                let zone = last_segment(place);
                if scope.warning.as_ref().is_some_and(|it| it["code"] != "NO_RESULTS_ON_PAGE") {
                    gaps.insert(zone.into());
                }
                let ours = scope.instances.iter().filter(|vm| vm.is_ours());
                let instance = |vm: &Vm| vm.instance(&Handle::new(&project, zone, &vm.name), self);
                instances.extend(ours.map(instance));
            }
        }
        Ok(Listing { instances, gaps: gaps.into_iter().collect() })
    }
}

fn last_segment(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, last)| last)
}
