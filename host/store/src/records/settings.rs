//! The records that a state folder has one of, such as its list of machines.
//!
//! The fields of machines and clouds are config keys, which `docs/reference/configuration.md` and
//! `docs/concepts/renting.md` explain.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use schedhost_core as domain;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Record, Timestamp, spec::PluginRef};

/// Tells this state folder's work from any other's, on machines and in clouds.
pub const INSTALLATION: Setting<String> = Setting::new::<String>("installation");
/// Every path that the state folder has had, with the present one last.
pub const LOCATIONS: Setting<Vec<PathBuf>> = Setting::new::<Vec<PathBuf>>("locations");
/// The machines that are not rented, by name.
pub const MACHINES: Setting<BTreeMap<String, Machine>> =
    Setting::new::<BTreeMap<String, Machine>>("machines");
pub const CLOUDS: Setting<CloudSettings> = Setting::new::<Clouds>("clouds");
pub const PLACEMENT_POLICY: Setting<domain::PluginRef> = Setting::new::<PluginRef>("placement");
pub const ACQUISITION_POLICY: Setting<domain::PluginRef> = Setting::new::<PluginRef>("acquisition");
/// When unused snapshots were last deleted.
pub const LAST_GARBAGE_COLLECTION: Setting<domain::Timestamp> =
    Setting::new::<Timestamp>("collected");

/// The name of a setting whose value is a `T`, and the way to store it.
pub struct Setting<T> {
    pub(crate) name: &'static str,
    pub(crate) to_json: fn(&T) -> serde_json::Result<Value>,
    pub(crate) from_json: fn(&Value) -> serde_json::Result<T>,
}

impl<T> Setting<T> {
    const fn new<R: Record<T>>(name: &'static str) -> Self {
        Self {
            name,
            to_json: |value| serde_json::to_value(R::from_value(value)),
            from_json: |json| R::deserialize(json).map(R::into_value),
        }
    }
}

/// The stored description of a machine. The store does not depend on the crate that connects to
/// machines, so the caller converts this record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub spec: MachineSpec,
    pub origin: MachineOrigin,
}

stored_as_is!(Machine);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MachineOrigin {
    /// The config of the project in this folder lists the machine.
    Project(PathBuf),
    /// The machine is the scheduler's own, in a fleet that has no other.
    Default,
    /// The machine is the scheduler's own, for `--mock` jobs.
    Mock,
    /// No config lists the machine any more, but a member is still on it.
    Retired,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineSpec {
    pub access: MachineAccess,
    pub workdir: String,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub devices: Option<Vec<u32>>,
    pub address: Option<String>,
    /// A shell command that activates the machine's Python environment.
    pub activate: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// How many folders of ended jobs stay on the machine.
    pub keep: u32,
    pub lost_after: Duration,
    #[serde(default)]
    pub ignored_gpu_processes: IgnoredGpuProcesses,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MachineAccess {
    Local,
    Ssh { destination: String, key: Option<PathBuf>, known_hosts: Option<PathBuf> },
}

/// Which of other people's processes do not make a GPU count as in use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IgnoredGpuProcesses {
    /// A desktop's own processes, such as a display server or a browser.
    #[default]
    Helpers,
    All,
    /// Those, and any process that uses fewer MiB of GPU memory than this.
    Below(u64),
    /// Those, and the programs with these file names.
    Named(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CloudSettings {
    pub clouds: BTreeMap<String, domain::CloudSpec>,
    /// The budget, and the project that set it. It is cleared only when that project drops it from
    /// its config.
    pub budget: Option<(PathBuf, domain::Budget)>,
}

record! {
    struct Clouds for CloudSettings {
        clouds: BTreeMap<String, CloudSpec>,
        budget: Option<(PathBuf, Budget)>,
    }
}

record! {
    struct CloudSpec for domain::CloudSpec {
        plugin: PluginRef,
        allow: Vec<String>,
        credential: Option<Credential>,
        folder: PathBuf,
        rules: CloudRules,
    }
}

record! {
    struct Credential for domain::access::Credential {
        sources: Vec<Source>,
        scheme: Scheme,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Source for domain::access::Source {
        Env(name: String),
        File(path: String),
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Scheme for domain::access::Scheme {
        Bearer,
        Basic,
        Header(name: String),
        GoogleOauth(scope: String),
    }
}

record! {
    struct Budget for domain::Budget {
        total: Option<f64>,
        per_hour: Option<f64>,
        machines: Option<u32>,
    }
}

record! {
    struct CloudRules for domain::CloudRules {
        poll: Duration,
        boot: Duration,
        settle: Duration,
        lost_after: Duration,
        unattended: Duration,
        expiry: Duration,
        #[serde(default)]
        jobs_may_outlast_expiry: bool,
        #[serde(default = "default_keep_disk")]
        keep_disk: Duration,
        min_reliability: f64,
        min_bandwidth: f64,
        peers: bool,
    }
}

fn default_keep_disk() -> Duration {
    domain::CloudRules::default().keep_disk
}
