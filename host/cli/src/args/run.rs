//! The arguments of `run`.

use std::{num::NonZero, path::PathBuf};

use clap::{Args, builder::NonEmptyStringValueParser};

use super::{
    View,
    plugins::{self, PluginFlags},
    renting::RentFlags,
    setting,
};
use crate::config::values::{
    Amount, Compress, Gpus, Memory, Metric, Outer, Period, PortForward, ProjectPath, Variable,
};

const PLUGIN_HELP: &str =
    "A policy, a launcher or a cloud to rent on: a .wasm file, or a built-in's name";

#[derive(Args)]
#[command(arg = plugins::launcher_flag(), mut_arg(plugins::PLUGIN, |flag| flag.help(PLUGIN_HELP)))]
pub struct Run {
    /// The project's folder
    #[arg(value_name = "PROJECT")]
    pub folder: Option<PathBuf>,
    /// Words that were meant to come after `--`.
    #[arg(hide = true)]
    pub stray: Vec<String>,
    /// Run this instead of the project's jobs
    #[arg(last = true, value_name = "COMMAND", conflicts_with_all = ["script", "jobs"])]
    pub command: Vec<String>,
    /// Run this job module by local SGD, instead of the project's jobs
    #[arg(long, value_name = "FILE", conflicts_with = "jobs")]
    pub script: Option<PathBuf>,
    /// Run only this job of the project; may be repeated
    #[arg(long = "job", value_name = "NAME")]
    pub jobs: Vec<String>,
    #[command(flatten)]
    pub plugins: PluginFlags,
    /// Run the workers on this machine, however few cores or GPUs it has
    #[arg(long, conflicts_with_all = ["on", "clouds", "compose"])]
    pub mock: bool,
    /// Show what would be sent and the commands, and contact no machine
    #[arg(long)]
    pub dry_run: bool,
    /// Ask no questions, and agree to what is to be rented
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub view: View,
    #[command(flatten)]
    pub job: JobFlags,
}

/// Each overrides the key of the same name in schedhost.toml.
#[derive(Args, Default)]
#[command(next_help_heading = "Job")]
pub struct JobFlags {
    /// The name of a job made from --script or a command
    #[arg(long)]
    pub name: Option<String>,
    /// Members of the gang [default: 1; 2 with --script]
    #[arg(long, value_name = "N")]
    pub nodes: Option<NonZero<u16>>,
    /// GPUs for each member: a count, a share of one, or `auto` [default: 0]
    #[arg(long, value_name = "N")]
    pub gpus: Option<Gpus>,
    /// The GPU model, such as "RTX 4090"
    #[arg(long, value_name = "MODEL")]
    pub gpu: Option<String>,
    /// The minimum GPU memory [default with --script: 8, if the fleet has such a GPU]
    #[arg(long, value_name = "GB")]
    pub vram: Option<Memory>,
    /// CPUs for each member [default: 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<Amount>,
    /// Main memory for each member
    #[arg(long, value_name = "GB")]
    pub memory: Option<Memory>,
    /// Use only this machine; may be repeated
    #[arg(long, value_name = "MACHINE")]
    pub on: Vec<String>,
    /// An entry of its `params`, which every plugin is given
    #[arg(long = "param", value_name = "KEY=VALUE", value_parser = setting)]
    pub params: Vec<(String, serde_json::Value)>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub env: Vec<(Variable, String)>,
    /// Pass on this variable without storing it
    #[arg(long = "secret", value_name = "NAME")]
    pub secrets: Vec<Variable>,
    /// A tag to select it by
    #[arg(long = "tag", value_name = "TAG")]
    pub tags: Vec<String>,
    /// Higher starts sooner [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
    /// How often to try again after a failure [default: 0]
    #[arg(long, value_name = "N")]
    pub retries: Option<u32>,
    /// Fail if it has not started by then, such as 30m
    #[arg(long, value_name = "TIME")]
    pub max_wait: Option<Period>,
    /// Stop an attempt that has run for this long, such as 12h
    #[arg(long, value_name = "TIME")]
    pub max_run: Option<Period>,
    /// How long it needs to run, for policies that plan ahead, such as 2h
    #[arg(long, value_name = "TIME")]
    pub estimate: Option<Period>,
    /// When it should have ended, from now, for the `deadline` policy
    #[arg(long, value_name = "TIME")]
    pub deadline: Option<Period>,
    /// The time between a stop signal and KILL [default: 10s]
    #[arg(long, value_name = "TIME")]
    pub grace: Option<Period>,
    /// Start only once this job has succeeded
    #[arg(long, value_name = "JOB")]
    pub after: Vec<String>,
    /// Download this file or folder
    #[arg(long = "output", value_name = "PATH")]
    pub outputs: Vec<ProjectPath>,
    /// Download this file or folder as it changes, and restore it when the job starts again
    #[arg(long, value_name = "PATH")]
    pub checkpoint: Option<ProjectPath>,
    /// Read this metric from its log, such as loss or accuracy:PERCENTAGE
    #[arg(long = "metric", value_name = "NAME[:FORMAT]")]
    pub metrics: Vec<Metric>,
    /// Forward a port of the first member to this machine
    #[arg(long = "port", value_name = "[LOCAL:]PORT")]
    pub ports: Vec<PortForward>,
    /// Use the environment that this command activates, and install nothing
    #[arg(long, value_name = "COMMAND", conflicts_with = "environment")]
    pub activate: Option<String>,
    /// The package list to install, or `none`
    #[arg(long, value_name = "FILE")]
    pub environment: Option<ProjectPath>,
    /// A shell command to run once on each machine, before the job
    #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
    pub setup: Option<String>,
    /// Rounds of local SGD [default with --script: 10]
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub rounds: Option<NonZero<u32>>,
    /// Steps in each round [default: 100, or no limit with --round-time]
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub local_steps: Option<NonZero<u64>>,
    /// Give each worker as many steps as it can do in this time
    #[arg(long, value_name = "TIME", help_heading = "Local SGD")]
    pub round_time: Option<Period>,
    /// Start with this many workers, and add the rest as there is room [default: all]
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub min_nodes: Option<NonZero<u16>>,
    /// Once this many workers have delivered, wait only --round-grace for the rest
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub quorum: Option<NonZero<u16>>,
    /// The wait after the quorum [default: a quarter of the time that it took, and at least 1s]
    #[arg(long, value_name = "TIME", help_heading = "Local SGD")]
    pub round_grace: Option<Period>,
    /// How a round's mean becomes the next model [default: mean]
    #[arg(long, value_name = "RULE", help_heading = "Local SGD")]
    pub outer: Option<Outer>,
    /// The rate of the Nesterov step [default: 0.7]
    #[arg(long, value_name = "RATE", help_heading = "Local SGD")]
    pub outer_lr: Option<Amount>,
    /// Its momentum [default: 0.9]
    #[arg(long, value_name = "SHARE", help_heading = "Local SGD")]
    pub outer_momentum: Option<Amount>,
    /// Send each round's changes in this type, instead of whole weights [default: none]
    #[arg(long, value_name = "TYPE", help_heading = "Local SGD")]
    pub compress: Option<Compress>,
    /// Keep training while a round's weights are transferred
    #[arg(long, value_name = "BOOL", help_heading = "Local SGD")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub overlap: Option<bool>,
    /// A job module's learning rate [default: 0.01]
    #[arg(long, value_name = "RATE", help_heading = "Local SGD", allow_negative_numbers = true)]
    pub lr: Option<Amount>,
    /// A job module's batch size [default: 64]
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub batch_size: Option<NonZero<u32>>,
    #[command(flatten)]
    pub rent: RentFlags,
}

fn assignment(text: &str) -> Result<(Variable, String), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.parse()?, value.to_owned()))
}
