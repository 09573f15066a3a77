//! An instance as vast.ai reports it, and the handle that the adapter keeps for it.

use schedhost_sdk::cloud::{Fault, Instance, Route, Status, pack};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// These phrases in `status_msg` mean that the image would fail on any machine.
const MISSING_IMAGE: [&str; 3] =
    ["manifest unknown", "pull access denied", "invalid reference format"];
/// These phrases mean that the start has failed on this machine, even if the status never changes.
const BROKEN_HOST: [&str; 6] = [
    "error response from daemon",
    "failed to pull image",
    "no space left on device",
    "oci runtime create failed",
    "unauthorized",
    "unexpected eof",
];
const MAX_PROGRESS_CHARS: usize = 100;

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

/// How far an instance has got. A status means different things before and after the first run.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// This many polls have looked for the instance, and none has found it.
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

    /// Makes a handle from a listed row. If in doubt, the instance counts as booted, because it may
    /// hold results.
    pub fn listed(row: &Row) -> Self {
        let is_booting = matches!(trimmed(&row.actual_status), "" | "created" | "loading");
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
    /// The status of the container.
    actual_status: Option<String>,
    intended_status: Option<String>,
    /// The state of the hardware, which `next_state` describes too.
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
    /// The port mappings. They stay untyped, because the vendor's documents differ on their shape.
    #[serde(default)]
    ports: Value,
}

impl Row {
    pub fn label(&self) -> &str {
        trimmed(&self.label)
    }

    pub fn instance(&self, handle: Handle, user: &str) -> Instance {
        let status = self.status(handle.phase);
        let is_running = status == Status::Running;
        Instance {
            routes: if is_running { self.routes(user) } else { Vec::new() },
            // While the instance is stopped, the price may cover only the disk.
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
        let hardware = (trimmed(&self.cur_state), trimmed(&self.next_state));
        match trimmed(&self.actual_status) {
            "running" => Status::Running,
            "" | "created" | "loading" | "stopped" => Status::Starting,
            // The instance has been started again, and waits for its hardware.
            "exited" if hardware == ("stopped", "running") => Status::Starting,
            // The GPUs may still be billed, so the instance must not count as stopped.
            _ => Status::Unreachable,
        }
    }

    /// Returns why an instance that has never run will not, if that is known.
    fn start_failure(&self) -> Option<Fault> {
        let message = trimmed(&self.status_msg).to_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        // An outbid instance stops too, and keeps its last message.
        let has_reason_to_stop =
            self.is_bid != Some(true) && !message.is_empty() && !message.starts_with("success");
        let cause = match trimmed(&self.actual_status) {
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

    /// Returns whether the instance is stopped or stopping. Several fields count, because no status
    /// means "outbid" and the container's status may lag behind.
    fn is_stopping(&self) -> bool {
        let intended = trimmed(&self.intended_status);
        intended == "stopped"
            || (trimmed(&self.cur_state), trimmed(&self.next_state)) == ("stopped", "stopped")
            || (trimmed(&self.actual_status) == "stopped" && intended != "running")
    }

    fn explain(&self, cause: &str) -> String {
        match trimmed(&self.status_msg) {
            "" => format!("it did not start: {cause}"),
            message => format!("it did not start: {cause}; vast.ai says: {message}"),
        }
    }

    /// Returns a progress label while the image loads. Any `loading` status counts as progress,
    /// because a healthy machine may repeat one message for ten minutes.
    fn loading_label(&self) -> Option<(String, String)> {
        let last_line = trimmed(&self.status_msg).lines().last().unwrap_or("pulling the image");
        let progress = last_line.chars().filter(|c| !c.is_control()).take(MAX_PROGRESS_CHARS);
        (trimmed(&self.actual_status) == "loading").then(|| ("loading".into(), progress.collect()))
    }

    /// Returns the SSH routes: the direct one first, and then vast.ai's slower proxy.
    fn routes(&self, user: &str) -> Vec<Route> {
        let direct = port(&self.ports["22/tcp"][0]["HostPort"]);
        let offset = trimmed(&self.image_runtype).contains("jupyter").into();
        let proxy = port(&self.ssh_port).and_then(|port| port.checked_add(offset));
        [(trimmed(&self.public_ipaddr), direct), (trimmed(&self.ssh_host), proxy)]
            .into_iter()
            .filter(|(host, _)| !host.is_empty())
            .filter_map(|(host, port)| {
                Some(Route { user: user.into(), host: host.into(), port: port? })
            })
            .collect()
    }
}

/// Returns a field's trimmed text, because strings may be null or have trailing whitespace.
fn trimmed(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default().trim()
}

fn port(value: &Value) -> Option<u16> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    u16::try_from(number as i64).ok().filter(|port| *port > 0)
}
