//! The config file as a whole, and its `[machines.NAME]` tables.

use std::{collections::BTreeMap, path::PathBuf};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    compound::Policy,
    keys::Job,
    renting::{Budget, Cloud},
    values::{Amount, Memory, Period, Variable},
};

pub const FILE: &str = "schedhost.toml";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub placement: Policy,
    pub acquisition: Policy,
    pub budget: Option<Budget>,
    pub clouds: BTreeMap<String, Cloud>,
    pub machines: IndexMap<String, Machine>,
    pub jobs: IndexMap<String, Job>,
    /// The keys that all jobs of a replayed trace share.
    pub replay: Job,
}

#[derive(Default, Deserialize, JsonSchema)]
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
    #[schemars(with = "Option<serde_json::Value>")]
    pub ignore_gpu_processes: Option<toml::Value>,
    pub activate: Option<String>,
    pub keep: Option<u32>,
    pub lost_after: Option<Period>,
}
