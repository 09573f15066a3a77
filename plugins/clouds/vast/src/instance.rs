//! What vast.ai says of an instance, and what we remember of it.

use schedhost_sdk::cloud::{Fault, Instance, Route, Status, pack};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// These phrases in `status_msg` mean that the image would fail on any machine.
const MISSING_IMAGE: [&str; 3] =
    ["manifest unknown", "pull access denied", "invalid reference format"];
/// These are final on this machine, although its status may never change.
const BROKEN_HOST: [&str; 6] = [
    "error response from daemon",
    "failed to pull image",
    "no space left on device",
    "oci runtime create failed",
    "unauthorized",
    "unexpected eof",
];
const LONGEST_PROGRESS: usize = 100;

#[derive(Deserialize, Serialize)]
pub struct Handle {
    pub id: u64,
    label: String,
    pub phase: Phase,
    pub has_key: bool,
    /// How many polls have found it running since the key was last attached.
    #[serde(default)]
    pub polls_since_attach: u32,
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
        Self {
            id,
            label: label.into(),
            phase: Phase::Unseen(0),
            has_key: false,
            polls_since_attach: 0,
        }
    }

    /// When in doubt it has run, and so may hold results.
    pub fn listed(row: &Row) -> Self {
        let is_booting = matches!(word(&row.actual_status), "" | "created" | "loading");
        let phase = if is_booting && !row.is_stopping() { Phase::Booting } else { Phase::Booted };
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
            labels: self
                .loading_label()
                .filter(|_| status == Status::Starting)
                .into_iter()
                .collect(),
            ..handle.instance(status)
        }
    }

    pub fn status(&self, phase: Phase) -> Status {
        if let Some(fault) = self.start_failure().filter(|_| phase != Phase::Booted) {
            return Status::Failed(fault);
        }
        if self.is_stopping() {
            return Status::Stopped;
        }
        let hardware = (word(&self.cur_state), word(&self.next_state));
        match word(&self.actual_status) {
            "running" => Status::Running,
            "" | "created" | "loading" | "stopped" => Status::Starting,
            // It has been started again, and waits for its hardware.
            "exited" if hardware == ("stopped", "running") => Status::Starting,
            // Its GPUs may be billed still, so it must not pass for stopped.
            _ => Status::Unreachable,
        }
    }

    /// Returns why an instance that has never run will not, if that is known.
    fn start_failure(&self) -> Option<Fault> {
        let message = word(&self.status_msg).to_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        // An outbid instance stops too, and keeps its last message.
        let has_reason_to_stop =
            self.is_bid != Some(true) && !message.is_empty() && !message.starts_with("success");
        let cause = match word(&self.actual_status) {
            "running" => return None,
            _ if says(&MISSING_IMAGE) => {
                return Some(Fault::Invalid(self.explain("its image cannot be fetched")));
            }
            _ if says(&BROKEN_HOST) => "its machine failed to load or start the image".into(),
            _ if self.is_stopping() => has_reason_to_stop.then(|| "it stopped".to_owned())?,
            actual @ ("error" | "exited" | "unknown" | "offline") => format!("it is `{actual}`"),
            _ => return None,
        };
        Some(Fault::Unavailable(self.explain(&cause)))
    }

    /// There is no word for being outbid, and the container's status may lag behind.
    fn is_stopping(&self) -> bool {
        let intended = word(&self.intended_status);
        intended == "stopped"
            || (word(&self.cur_state), word(&self.next_state)) == ("stopped", "stopped")
            || (word(&self.actual_status) == "stopped" && intended != "running")
    }

    fn explain(&self, cause: &str) -> String {
        match word(&self.status_msg) {
            "" => format!("it did not start: {cause}"),
            message => format!("it did not start: {cause}; vast.ai says: {message}"),
        }
    }

    /// A healthy machine may repeat one message for ten minutes, so any `loading` counts.
    fn loading_label(&self) -> Option<(String, String)> {
        let last_line = word(&self.status_msg).lines().last().unwrap_or("pulling the image");
        let progress = last_line.chars().filter(|c| !c.is_control()).take(LONGEST_PROGRESS);
        (word(&self.actual_status) == "loading").then(|| ("loading".into(), progress.collect()))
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
