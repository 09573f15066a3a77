//! The flags and commands that concern rented machines.

use std::path::PathBuf;

use clap::Args;
use schedhost_runtime::LabelPrefix;
use schedhost_spec::config::{
    Job, RentalFlags,
    values::{Amount, Gpus, Memory},
};

use super::{Format, JobSelector};

const COMPOSE: &str = "compose";

/// The flags of the keys about renting, and a shorthand for one of them.
#[derive(Args, Default)]
#[command(next_help_heading = "Renting")]
pub struct RentFlags {
    #[command(flatten)]
    keys: RentalFlags,
    /// Short for --cloud compose: run in Docker containers on this machine
    #[arg(long)]
    pub compose: bool,
}

impl RentFlags {
    pub fn apply_to(&self, job: &mut Job) {
        let mut flags = self.keys.clone();
        if self.compose {
            flags.cloud.push(COMPOSE.into());
        }
        job.apply_rental_flags(&flags);
    }
}

#[derive(Args)]
pub struct Offers {
    /// List only the offers that suit this job of the project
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
    /// How many offers to list [default: 20, or all with --json]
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
    /// Rent the machine without asking
    #[arg(short, long, requires = "rent")]
    pub yes: bool,
    /// Where to write the recording of the provider's replies [default:
    /// doctor-CLOUD.recording.json]
    #[arg(long, value_name = "FILE", requires = "rent")]
    pub record: Option<PathBuf>,
    /// Replace the recording's file even if it is not an earlier recording
    #[arg(long, requires = "rent")]
    pub force: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Rentals {
    #[command(flatten)]
    pub jobs: JobSelector,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Down {
    /// Also destroy your other projects' machines on this project's clouds, found by their labels
    #[arg(long)]
    pub all: bool,
    /// Search this cloud too
    #[arg(long = "cloud", value_name = "NAME", requires = "all")]
    pub clouds: Vec<String>,
    /// The owner id, which follows `schedhost-` in the labels of the machines [default: yours]
    #[arg(long, value_name = "ID", requires = "all")]
    pub owner: Option<LabelPrefix>,
    /// Ask no questions
    #[arg(short, long)]
    pub yes: bool,
}
