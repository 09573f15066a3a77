//! What Google says of a VM, and what we remember of it.

use std::collections::BTreeMap;

use chrono::DateTime;
use schedhost_sdk::cloud::{Instance, LABEL_PREFIX, Route, Status, pack};
use serde::{Deserialize, Serialize};

use crate::{power::Scheduling, settings::Gce};

/// The key of the label that marks our VMs and disks. Its value, and their name, is the order's.
pub const LABEL_KEY: &str = "schedhost";

#[derive(Deserialize, Serialize)]
pub struct Handle {
    /// So that it does not seem gone when the credentials change.
    project: String,
    zone: String,
    pub name: String,
    /// The operation that makes it, until that is seen to end.
    pub insert: Option<String>,
    /// How often it has been asked for its host keys in vain.
    pub key_polls: u32,
}

impl Handle {
    pub fn new(project: &str, zone: &str, name: &str) -> Self {
        let [project, zone, name] = [project, zone, name].map(String::from);
        Self { project, zone, name, insert: None, key_polls: 0 }
    }

    pub fn zone_path(&self) -> String {
        format!("projects/{}/zones/{}", self.project, self.zone)
    }

    pub fn path(&self) -> String {
        format!("{}/instances/{}", self.zone_path(), self.name)
    }

    pub fn operation_path(&self, name: &str) -> String {
        format!("{}/operations/{name}", self.zone_path())
    }

    pub fn instance(&self, status: Status) -> Instance {
        Instance::new(format!("{}/{}", self.zone, self.name), pack(self), &self.name, status)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Vm {
    pub name: String,
    status: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    pub scheduling: Scheduling,
    #[serde(default)]
    network_interfaces: Vec<Interface>,
    last_stop_timestamp: Option<String>,
}

#[derive(Deserialize)]
struct Interface {
    #[serde(rename = "networkIP")]
    inside: Option<String>,
    #[serde(rename = "accessConfigs", default)]
    access: Vec<Access>,
}

#[derive(Deserialize)]
struct Access {
    #[serde(rename = "natIP")]
    outside: Option<String>,
}

impl Vm {
    /// Neither a name nor a label is enough: a copy of one of ours keeps the label.
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(LABEL_PREFIX) && self.labels.get(LABEL_KEY) == Some(&self.name)
    }

    pub fn status(&self) -> Status {
        match self.status.as_str() {
            "PENDING" | "PROVISIONING" | "STAGING" => Status::Starting,
            "RUNNING" => Status::Running,
            // A preemption shows so from the moment that the guest's processes are told to end.
            "PENDING_STOP" | "STOPPING" | "SUSPENDING" | "DEPROVISIONING" => Status::Stopped,
            _ if self.is_halted() => Status::Stopped,
            _ => Status::Unreachable,
        }
    }

    pub fn is_halted(&self) -> bool {
        matches!(self.status.as_str(), "TERMINATED" | "STOPPED" | "SUSPENDED")
    }

    /// Google tells no price.
    pub fn instance(&self, handle: &Handle, gce: &Gce) -> Instance {
        let (status, interface) = (self.status(), self.network_interfaces.first());
        let host = interface.and_then(Interface::way_in).filter(|_| status == Status::Running);
        let route = host.map(|host| Route { user: gce.user.0.clone(), host, port: gce.ssh_port });
        // Until it has halted, this is the time of an earlier stop.
        let stop = self.last_stop_timestamp.as_deref().filter(|_| self.is_halted());
        let stop = stop.and_then(|text| DateTime::parse_from_rfc3339(text).ok());
        Instance {
            routes: route.into_iter().collect(),
            address: interface.and_then(|interface| interface.inside.clone()),
            spot: Some(self.scheduling.is_spot()),
            stopped_at: stop.and_then(|time| time.timestamp_millis().try_into().ok()),
            ..handle.instance(status)
        }
    }
}

impl Interface {
    /// From outside, its private address would be some other machine's.
    fn way_in(&self) -> Option<String> {
        self.access.first().map_or(&self.inside, |access| &access.outside).clone()
    }
}
