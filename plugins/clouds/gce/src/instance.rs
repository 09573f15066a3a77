//! A VM as Google reports it, and the handle that the adapter keeps for it.

use std::collections::BTreeMap;

use chrono::DateTime;
use schedhost_sdk::cloud::{Instance, LABEL_PREFIX, Status, pack};
use serde::{Deserialize, Serialize};

use crate::{scheduling::Scheduling, settings::Gce};

/// The key of the label that marks our VMs and disks. The order's label is both the value of this
/// label and their name.
pub const LABEL_KEY: &str = "schedhost";

#[derive(Deserialize, Serialize)]
pub struct Handle {
    /// The VM's project, kept so that the VM does not seem gone when the credentials change.
    project: String,
    zone: String,
    pub name: String,
    /// The operation that creates the VM, until a poll sees that it has ended.
    pub insert: Option<String>,
    /// How many polls have asked for the VM's host keys in vain.
    pub key_polls: u32,
}

impl Handle {
    pub fn new(project: &str, zone: &str, name: &str) -> Self {
        Self {
            project: project.into(),
            zone: zone.into(),
            name: name.into(),
            insert: None,
            key_polls: 0,
        }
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
    internal_ip: Option<String>,
    #[serde(rename = "accessConfigs", default)]
    access: Vec<Access>,
}

#[derive(Deserialize)]
struct Access {
    #[serde(rename = "natIP")]
    external_ip: Option<String>,
}

impl Vm {
    /// Returns whether we created this VM. Both name and label must match, since a copy of one of
    /// our VMs keeps the label.
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(LABEL_PREFIX) && self.labels.get(LABEL_KEY) == Some(&self.name)
    }

    pub fn status(&self) -> Status {
        match self.status.as_str() {
            "PENDING" | "PROVISIONING" | "STAGING" => Status::Starting,
            "RUNNING" => Status::Running,
            // A preempted VM has such a status as soon as its processes are told to end.
            "PENDING_STOP" | "STOPPING" | "SUSPENDING" | "DEPROVISIONING" => Status::Stopped,
            _ if self.is_halted() => Status::Stopped,
            _ => Status::Unreachable,
        }
    }

    pub fn is_halted(&self) -> bool {
        matches!(self.status.as_str(), "TERMINATED" | "STOPPED" | "SUSPENDED")
    }

    /// Converts the VM to an instance. The instance has no price, because Google reports none.
    pub fn instance(&self, handle: &Handle, settings: &Gce) -> Instance {
        let status = self.status();
        let interface = self.network_interfaces.first();
        let host = interface.and_then(Interface::ssh_address).filter(|_| status == Status::Running);
        let route = host.map(|host| settings.ssh_route(host));
        // Until the VM has halted, the timestamp belongs to an earlier stop.
        let stop = self.last_stop_timestamp.as_deref().filter(|_| self.is_halted());
        let stop = stop.and_then(|text| DateTime::parse_from_rfc3339(text).ok());
        Instance {
            routes: route.into_iter().collect(),
            address: interface.and_then(|interface| interface.internal_ip.clone()),
            spot: Some(self.scheduling.is_spot()),
            stopped_at: stop.and_then(|time| time.timestamp_millis().try_into().ok()),
            ..handle.instance(status)
        }
    }
}

impl Interface {
    /// Returns the address for SSH. A VM with external access never falls back on its private
    /// address, which from outside the network would belong to some other machine.
    fn ssh_address(&self) -> Option<String> {
        self.access.first().map_or(&self.internal_ip, |access| &access.external_ip).clone()
    }
}
