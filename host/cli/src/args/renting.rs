//! The flags and commands that concern rented machines.

use std::path::PathBuf;

use clap::Args;
use schedhost_runtime::LabelPrefix;

use super::{Format, Jobs};
use crate::config::values::{Amount, Dollars, Gpus, Memory};

/// Each overrides the key of the same name in schedhost.toml.
#[derive(Args, Default)]
#[command(next_help_heading = "Renting")]
pub struct RentFlags {
    /// Rent here: vast, gce, compose or one of the project's [clouds]; may be repeated
    #[arg(long = "cloud", value_name = "NAME")]
    pub clouds: Vec<String>,
    /// Short for --cloud compose: run in Docker containers on this machine
    #[arg(long)]
    pub compose: bool,
    /// Take machines that the provider may take back, if they are cheaper
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub spot: Option<bool>,
    /// The most to pay for an hour of one machine
    #[arg(long, value_name = "DOLLARS")]
    pub max_price: Option<Dollars>,
    /// The disk to rent with each machine
    #[arg(long, value_name = "GB")]
    pub disk: Option<Memory>,
    /// The image that rented machines start from; without a cloud, that of `--launcher docker`
    #[arg(long, visible_alias = "docker-image")]
    pub image: Option<String>,
    /// The minimum CUDA version that a machine's driver must run, such as 12.4
    #[arg(long, value_name = "VERSION")]
    pub cuda: Option<Amount>,
    /// The size of the model, from which the traffic of rounds, checkpoints and outputs is estimated
    #[arg(long, value_name = "SIZE")]
    pub model_size: Option<Memory>,
}

#[derive(Args)]
pub struct Offers {
    /// Only offers that suit this job of the project
    #[arg(long, value_name = "NAME")]
    pub job: Option<String>,
    /// The minimum number of GPUs
    #[arg(long, value_name = "N")]
    pub gpus: Option<Gpus>,
    /// The GPU model, such as "RTX 4090"
    #[arg(long, value_name = "MODEL")]
    pub gpu: Option<String>,
    /// The minimum GPU memory
    #[arg(long, value_name = "GB")]
    pub vram: Option<Memory>,
    /// The minimum number of CPUs
    #[arg(long, value_name = "N")]
    pub cpus: Option<Amount>,
    /// The minimum main memory
    #[arg(long, value_name = "GB")]
    pub memory: Option<Memory>,
    /// How many to list, cheapest first [default: 20; all with --json]
    #[arg(short = 'n', long, value_name = "N")]
    pub limit: Option<usize>,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub rent: RentFlags,
}

#[derive(Args)]
pub struct Doctor {
    /// Rent this cloud's cheapest GPU machine for a few minutes, and check its whole lifecycle
    #[arg(long, value_name = "CLOUD")]
    pub rent: Option<String>,
    /// Rent it without asking
    #[arg(short, long, requires = "rent")]
    pub yes: bool,
    /// Where to write the recording [default: doctor-CLOUD.recording.json]
    #[arg(long, value_name = "FILE", requires = "rent")]
    pub record: Option<PathBuf>,
    /// Replace that file even if it is not a recording
    #[arg(long, requires = "rent")]
    pub force: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Rentals {
    #[command(flatten)]
    pub jobs: Jobs,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Down {
    /// Also destroy what any other project of yours has rented, found by its label alone
    #[arg(long)]
    pub all: bool,
    /// Search this cloud too
    #[arg(long = "cloud", value_name = "NAME", requires = "all")]
    pub clouds: Vec<String>,
    /// Whose machines: the word after `schedhost-` in their labels [default: yours]
    #[arg(long, value_name = "ID", requires = "all")]
    pub owner: Option<LabelPrefix>,
    /// Ask no questions
    #[arg(short, long)]
    pub yes: bool,
}
