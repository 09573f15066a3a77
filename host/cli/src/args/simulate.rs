//! The arguments of `simulate`.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use schedhost_compat::trace::{Mapping, Unit};
use schedhost_sim::{Cluster, market::MAX_INSTANCES};
use schedhost_spec::config::values::Period;

use super::{
    Format,
    plugins::{PLUGIN, PluginFlags},
};

const PLUGIN_HELP: &str =
    "A policy: a .wasm file, or the name of a built-in one. Repeat the flag to compare several";

#[derive(Args)]
#[command(mut_arg(PLUGIN, |flag| flag.required(true).help(PLUGIN_HELP)))]
pub struct Simulate {
    #[command(flatten)]
    pub contenders: PluginFlags,
    /// Write an HTML report with plots
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Replace the report's file even if it is not an earlier report
    #[arg(long, requires = "report")]
    pub force: bool,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub trace: Trace,
    #[command(flatten)]
    pub market: Market,
}

#[derive(Args)]
#[command(next_help_heading = "A trace of jobs")]
pub struct Trace {
    /// A CSV file with a row for each job: its time of submission, duration and GPUs
    #[arg(value_name = "TRACE.csv")]
    pub file: Option<PathBuf>,
    /// Simulate one pool of this many GPUs, with no boundaries between machines
    #[arg(long, value_name = "N", value_parser = pool, conflicts_with = "machines")]
    pub gpus: Option<Cluster>,
    /// Simulate machines: 8x4 is eight with four GPUs each, and 8x4,2x8 adds two with eight
    #[arg(long, value_name = "COUNTxGPUS")]
    pub machines: Option<Cluster>,
    /// How long a preempted job holds its GPUs before it works again, such as 30s
    #[arg(long, value_name = "TIME", value_parser = delay, default_value = "0")]
    pub preemption_cost: Duration,
    /// Read a field from this column. The fields are submit, duration, gpus, name, priority and
    /// estimate
    #[arg(long = "column", value_name = "FIELD=COLUMN", value_delimiter = ',')]
    pub columns: Vec<Mapping>,
    /// The unit of numeric submission times: seconds, or days as in a spreadsheet
    #[arg(long, value_name = "UNIT")]
    pub submit_unit: Option<Unit>,
}

#[derive(Args)]
#[command(next_help_heading = "A recorded spot market, for acquisition policies")]
#[group(
    requires_all = ["availability", "work", "deadline", "changeover", "spot_price", "on_demand_price"],
    conflicts_with_all = ["Trace", "report"]
)]
pub struct Market {
    /// A JSON file that says how many spot machines were available in each tick
    #[arg(long, value_name = "TRACE.json")]
    pub availability: Option<PathBuf>,
    /// How long the job must run, such as 48h
    #[arg(long, value_name = "TIME", value_parser = length)]
    pub work: Option<Duration>,
    /// How soon after its submission the job must have ended; rounded down to whole ticks
    #[arg(long, value_name = "TIME", value_parser = length)]
    pub deadline: Option<Duration>,
    /// The paid time that each move to new machines takes, such as 720s
    #[arg(long, value_name = "TIME", value_parser = delay)]
    pub changeover: Option<Duration>,
    /// The price of an hour of one spot instance
    #[arg(long, value_name = "DOLLARS", value_parser = price, allow_negative_numbers = true)]
    pub spot_price: Option<f64>,
    /// The price of an hour of one on-demand instance
    #[arg(long, value_name = "DOLLARS", value_parser = price, allow_negative_numbers = true)]
    pub on_demand_price: Option<f64>,
    /// The tick of the trace at which the job is submitted [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub start_tick: Option<usize>,
    /// The number of machines that the job needs at once [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_INSTANCES)))]
    pub instances: Option<u32>,
}

fn pool(text: &str) -> Result<Cluster, String> {
    Cluster::pool(text.parse().map_err(|_| "write a whole number of GPUs")?)
}

fn delay(text: &str) -> Result<Duration, String> {
    let Period(delay) = text.parse()?;
    let delay = Some(delay).filter(|&delay| delay <= Duration::from_hours(24 * 365));
    delay.ok_or_else(|| "write a time of at most a year, such as 30s or 2m".into())
}

fn length(text: &str) -> Result<Duration, String> {
    let length = Some(delay(text)?).filter(|&length| length >= Duration::from_secs(1));
    length.ok_or_else(|| "write a time of at least a second, such as 48h".into())
}

fn price(text: &str) -> Result<f64, String> {
    let price =
        text.trim_start_matches('$').parse().ok().filter(|price| (0.0..1e6).contains(price));
    price.ok_or_else(|| "write dollars an hour, from 0 to under a million, such as 3.06".into())
}
