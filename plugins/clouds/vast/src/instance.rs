//! What vast.ai says of an instance, and what we remember of it.

use schedhost_sdk::cloud::{Fault, Instance, Route, Status, pack};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Deserialize, Serialize)]
pub struct Handle {
    pub id: u64,
    label: String,
    pub phase: Phase,
    pub has_key: bool,
}

/// The same words mean different things before and after an instance first runs.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// It has been looked for so many times, and never found.
    Unseen(u32),
    Booting,
    Booted,
}

impl Handle {
    pub fn ordered(id: u64, label: &str) -> Self {
        Self { id, label: label.into(), phase: Phase::Unseen(0), has_key: false }
    }

    /// When in doubt it has run, and so may hold results.
    pub fn listed(row: &Row) -> Self {
        let is_booting = matches!(word(&row.actual_status), "" | "created" | "loading");
        let phase = if is_booting { Phase::Booting } else { Phase::Booted };
        Self { phase, ..Self::ordered(row.id, row.label()) }
    }

    pub fn instance(&self, status: Status) -> Instance {
        Instance::new(self.id.to_string(), pack(self), &self.label, status)
    }
}

#[derive(Deserialize)]
pub struct Row {
    pub id: u64,
    label: Option<String>,
    /// Of the container.
    actual_status: Option<String>,
    intended_status: Option<String>,
    /// Of the hardware, as is `next_state`.
    cur_state: Option<String>,
    next_state: Option<String>,
    status_msg: Option<String>,
    is_bid: Option<bool>,
    dph_total: Option<f64>,
    image_runtype: Option<String>,
    public_ipaddr: Option<String>,
    ssh_host: Option<String>,
    #[serde(default)]
    ssh_port: Value,
    /// Its shape is not the same in all of the vendor's documents.
    #[serde(default)]
    ports: Value,
}

impl Row {
    pub fn label(&self) -> &str {
        word(&self.label)
    }

    pub fn instance(&self, handle: Handle, user: &str) -> Instance {
        let status = self.status(handle.phase);
        let is_running = status == Status::Running;
        Instance {
            routes: if is_running { self.routes(user) } else { Vec::new() },
            // While it is stopped, the figure may be the disk's alone.
            price: self.dph_total.filter(|price| *price > 0.0 && status != Status::Stopped),
            spot: self.is_bid,
            ..handle.instance(status)
        }
    }

    pub fn status(&self, phase: Phase) -> Status {
        let (actual, intended) = (word(&self.actual_status), word(&self.intended_status));
        let hardware = (word(&self.cur_state), word(&self.next_state));
        // There is no word for being outbid, and the container's may lag behind.
        if intended == "stopped" || hardware == ("stopped", "stopped") {
            return Status::Stopped;
        }
        match actual {
            "running" => Status::Running,
            "" | "created" | "loading" => self.fatal().map_or(Status::Starting, Status::Failed),
            "stopped" if intended == "running" => Status::Starting,
            "stopped" => Status::Stopped,
            "exited" | "unknown" | "offline" if phase != Phase::Booted => {
                Status::Failed(Fault::Unavailable(self.excuse(&format!("it is `{actual}`"))))
            }
            // It has been started again, and waits for its hardware.
            "exited" if hardware == ("stopped", "running") => Status::Starting,
            // Its GPUs may be billed still, so it must not pass for stopped.
            _ => Status::Unreachable,
        }
    }

    fn fatal(&self) -> Option<Fault> {
        let says = |words| word(&self.status_msg).contains(words);
        if says("manifest unknown") || says("pull access denied") {
            return Some(Fault::Invalid(self.excuse("its image cannot be fetched")));
        }
        let is_broken = says("OCI runtime create failed");
        is_broken.then(|| Fault::Unavailable(self.excuse("its container cannot be made")))
    }

    fn excuse(&self, cause: &str) -> String {
        match word(&self.status_msg) {
            "" => format!("it did not start: {cause}"),
            message => format!("it did not start: {cause}; vast.ai says: {message}"),
        }
    }

    /// Directly, and then through vast.ai's slower proxy.
    fn routes(&self, user: &str) -> Vec<Route> {
        let direct = port(&self.ports["22/tcp"][0]["HostPort"]);
        let offset = word(&self.image_runtype).contains("jupyter").into();
        let proxy = port(&self.ssh_port).and_then(|port| port.checked_add(offset));
        [(word(&self.public_ipaddr), direct), (word(&self.ssh_host), proxy)]
            .into_iter()
            .filter(|(host, _)| !host.is_empty())
            .filter_map(|(host, port)| {
                Some(Route { user: user.into(), host: host.into(), port: port? })
            })
            .collect()
    }
}

/// Strings may be null, or have trailing whitespace.
fn word(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default().trim()
}

fn port(value: &Value) -> Option<u16> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    u16::try_from(number as i64).ok().filter(|port| *port > 0)
}
