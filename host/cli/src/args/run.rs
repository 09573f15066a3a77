//! The arguments of `run`.

use std::path::PathBuf;

use clap::Args;
use schedhost_spec::config::{GeneralFlags, Job, LocalSgdFlags};

use super::{
    WatchOptions,
    plugins::{self, PluginFlags},
    renting::RentFlags,
};

const PLUGIN_HELP: &str =
    "Use this policy, launcher or cloud adapter: a .wasm file, or the name of a built-in one";

#[derive(Args)]
#[command(arg = plugins::launcher_flag(), mut_arg(plugins::PLUGIN, |flag| flag.help(PLUGIN_HELP)))]
pub struct Run {
    /// The project's folder
    #[arg(value_name = "PROJECT")]
    pub folder: Option<PathBuf>,
    /// Words that were meant to come after `--`.
    #[arg(hide = true)]
    pub stray: Vec<String>,
    /// Run this command instead of the project's jobs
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
    #[arg(long, conflicts_with_all = ["on", "cloud", "compose"])]
    pub mock: bool,
    /// Show the files that would be sent and the commands that would run; contact no machine
    #[arg(long)]
    pub dry_run: bool,
    /// Ask no questions, and agree to the cost of any rented machines
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub watch: WatchOptions,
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
    #[command(flatten)]
    pub general: GeneralFlags,
    #[command(flatten)]
    pub local_sgd: LocalSgdFlags,
    #[command(flatten)]
    pub rent: RentFlags,
}

impl JobFlags {
    pub fn apply_to(&self, job: &mut Job) {
        job.apply_general_flags(&self.general);
        job.apply_local_sgd_flags(&self.local_sgd);
        self.rent.apply_to(job);
    }
}
