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
    /// The policy that [decides](#placement) which job starts when, and on which of your own
    /// machines. The default is `policies/fifo.wasm`.
    pub placement: Policy,
    /// The policy that [decides](#acquisition) what to rent, and when to release it. The default is
    /// `policies/cheapest.wasm`.
    pub acquisition: Policy,
    /// The [limits](#budget) on what may be rented.
    pub budget: Option<Budget>,
    /// The [clouds](#clouds) to rent from, by name.
    pub clouds: BTreeMap<String, Cloud>,
    /// The [machines](#machines) that you own, by name. If there are none, jobs run on this
    /// computer.
    pub machines: IndexMap<String, Machine>,
    /// The project's [jobs](#jobs), by name.
    pub jobs: IndexMap<String, Job>,
    /// The job keys that all jobs of a [replayed trace](#replay) share.
    pub replay: Job,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Machine {
    /// Whether the machine is this computer.
    pub local: bool,
    /// How to reach the machine over [SSH](ssh.md): `[user@]host[:port]`, or an alias from
    /// `~/.ssh/config`.
    pub ssh: Option<String>,
    /// The private key to log in with. By default schedhost uses the keys that `ssh` would. Only
    /// for `ssh` machines.
    pub key: Option<PathBuf>,
    /// The file of known host keys. By default schedhost uses the files that `ssh` would. Only for
    /// `ssh` machines.
    pub known_hosts: Option<PathBuf>,
    /// The name of the environment variable that holds the login password. Only for `ssh` machines.
    pub password_env: Option<Variable>,
    /// The address at which the other machines of a [distributed job](../concepts/distributed.md)
    /// reach this one. By default schedhost detects it.
    pub address: Option<String>,
    /// The folder on the machine in which schedhost keeps its files.
    #[schemars(extend("default" = "~/.schedhost"))]
    pub workdir: Option<String>,
    /// How many CPUs jobs may claim. By default they may claim all that schedhost detects.
    pub cpus: Option<Amount>,
    /// How much main memory jobs may claim. By default they may claim all that schedhost detects.
    pub memory: Option<Memory>,
    /// How many GPUs jobs may use. By default they may use all that schedhost detects.
    pub gpus: Option<u8>,
    /// Which GPUs jobs may use, by index, such as `[2, 3]`. If `gpus` is given too, it must be
    /// their number.
    pub devices: Option<Vec<u32>>,
    /// Which of other people's processes [do not make a GPU busy](../concepts/resources.md#gpus): a
    /// list of program names, a size of GPU memory, or `true` for all. By default only a desktop's
    /// own programs are ignored.
    #[schemars(with = "Option<serde_json::Value>")]
    pub ignore_gpu_processes: Option<toml::Value>,
    /// A shell command that activates an existing [environment](../concepts/environments.md) on the
    /// machine. schedhost then installs no packages there.
    pub activate: Option<String>,
    /// The path on the machine of an [agent](../concepts/agent.md#other-platforms) that you have
    /// built there. Only a platform for which schedhost has none needs this.
    pub agent: Option<String>,
    /// How many folders of ended members stay on the machine.
    #[schemars(extend("default" = 20))]
    pub keep: Option<u32>,
    /// How long the machine may be unreachable before schedhost [treats its members as
    /// lost](../concepts/scheduler.md#recovery).
    #[schemars(extend("default" = "10m"))]
    pub lost_after: Option<Period>,
}
