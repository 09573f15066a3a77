//! The tables and keys of `schedhost.toml`.

mod renting;
mod roles;
mod source;
pub mod values;

use std::{collections::BTreeMap, num::NonZero, path::PathBuf};

use indexmap::IndexMap;
pub use renting::Cloud;
pub use roles::Role;
use serde::Deserialize;
use serde_json::{Map, Value};
pub use source::{Source, suggestion};
use values::{
    Amount, Command, Dollars, Gpus, Many, Memory, Period, PortForward, ProjectPath, Text, Variable,
};

pub const FILE: &str = "schedhost.toml";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub placement: Policy,
    pub acquisition: Policy,
    pub budget: Option<renting::Budget>,
    pub clouds: BTreeMap<String, Cloud>,
    pub machines: IndexMap<String, Machine>,
    pub jobs: IndexMap<String, Job>,
    /// The keys that all jobs of a replayed trace share.
    pub replay: Job,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub plugin: Option<String>,
    pub settings: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Machine {
    pub local: bool,
    pub ssh: Option<String>,
    pub key: Option<PathBuf>,
    pub known_hosts: Option<PathBuf>,
    pub password_env: Option<Variable>,
    pub address: Option<String>,
    pub workdir: Option<String>,
    pub cpus: Option<Amount>,
    pub memory: Option<Memory>,
    pub gpus: Option<u8>,
    pub devices: Option<Vec<u32>>,
    pub ignore_gpu_processes: Option<toml::Value>,
    pub activate: Option<String>,
    pub keep: Option<u32>,
    pub lost_after: Option<Period>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Job {
    pub command: Option<Command>,
    pub script: Option<ProjectPath>,
    pub nodes: Option<roles::Nodes>,
    pub roles: IndexMap<String, Role>,
    pub on_loss: Option<roles::LossRule>,
    pub gpus: Option<Gpus>,
    pub gpu: Option<String>,
    pub vram: Option<Memory>,
    pub cpus: Option<Amount>,
    pub memory: Option<Memory>,
    pub on: Many<String>,
    pub cloud: Many<String>,
    pub spot: Option<bool>,
    pub max_price: Option<Dollars>,
    pub disk: Option<Memory>,
    pub image: Option<String>,
    pub cuda: Option<Amount>,
    pub model_size: Option<Memory>,
    pub deadline: Option<Period>,
    pub launcher: Many<Launcher>,
    pub params: Map<String, Value>,
    pub env: BTreeMap<Variable, Text>,
    pub secrets: Many<Variable>,
    pub tags: Many<String>,
    pub priority: Option<i32>,
    pub retries: Option<u32>,
    pub max_wait: Option<Period>,
    pub max_run: Option<Period>,
    pub estimate: Option<Period>,
    pub grace: Option<Period>,
    pub after: Many<String>,
    /// Whether `run` skips this job unless `--job` names it.
    pub manual: bool,
    pub matrix: IndexMap<String, Vec<toml::Value>>,
    pub max_parallel: Option<NonZero<u32>>,
    pub activate: Option<String>,
    pub environment: Option<ProjectPath>,
    pub setup: Option<Command>,
    pub setup_inputs: Many<ProjectPath>,
    pub data: BTreeMap<ProjectPath, Data>,
    /// An empty list is not the default: it turns downloading off.
    pub outputs: Option<Many<ProjectPath>>,
    pub max_log: Option<Memory>,
    pub max_download: Option<Memory>,
    pub checkpoint: Option<ProjectPath>,
    pub checkpoint_every: Option<Period>,
    pub resume_args: Many<Text>,
    pub ports: Many<PortForward>,
    pub metrics: Many<values::Metric>,
    pub rounds: Option<NonZero<u32>>,
    pub local_steps: Option<NonZero<u64>>,
    pub round_time: Option<Period>,
    pub min_nodes: Option<NonZero<u16>>,
    pub quorum: Option<NonZero<u16>>,
    pub round_grace: Option<Period>,
    pub outer: Option<values::Outer>,
    pub outer_lr: Option<Amount>,
    pub outer_momentum: Option<Amount>,
    pub compress: Option<values::Compress>,
    pub overlap: Option<bool>,
    pub lr: Option<Amount>,
    pub batch_size: Option<NonZero<u32>>,
    pub save_frozen: Option<bool>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Data {
    Path(PathBuf),
    Fetch(String),
    OnMachine(String),
}

/// A launcher, written as a name or as a table with `plugin` and `settings`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Launcher {
    pub plugin: String,
    pub settings: Map<String, Value>,
}

impl TryFrom<toml::Value> for Launcher {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let Policy { plugin, settings } = match value {
            toml::Value::String(name) => Policy { plugin: Some(name), ..Policy::default() },
            table => {
                table.try_into().map_err(|error: toml::de::Error| error.message().to_owned())?
            }
        };
        Ok(Self { plugin: plugin.ok_or("a launcher's table needs `plugin`")?, settings })
    }
}
