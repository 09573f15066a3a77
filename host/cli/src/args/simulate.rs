//! The arguments of `simulate`.

use std::{fmt, path::PathBuf, time::Duration};

use clap::{ArgMatches, Args, FromArgMatches};
use schedhost_compat::trace::Mapping;
use schedhost_sim::Cluster;
use serde_json::{Map, Value};

use super::{Format, setting};

#[derive(Args)]
pub struct Simulate {
    #[command(flatten)]
    pub contenders: Contenders,
    /// Write an HTML report with plots
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub trace: Trace,
}

#[derive(Args)]
#[command(next_help_heading = "A trace of jobs")]
pub struct Trace {
    /// A row for each job, with its time of submission, duration and GPUs
    #[arg(value_name = "TRACE.csv")]
    pub file: Option<PathBuf>,
    /// Run it on one flat pool of this many GPUs
    #[arg(long, value_name = "N", value_parser = pool, conflicts_with = "machines")]
    pub gpus: Option<Cluster>,
    /// Run it on machines: 8x4 is eight with four GPUs each, and 8x4,2x8 adds two with eight
    #[arg(long, value_name = "COUNTxGPUS")]
    pub machines: Option<Cluster>,
    /// How long a preempted job holds its GPUs before it works again, such as 30s
    #[arg(long, value_name = "TIME", value_parser = delay, default_value = "0")]
    pub preemption_cost: Duration,
    /// The column that has a field: submit, duration, gpus, name, priority or estimate
    #[arg(long = "column", alias = "columns", value_name = "FIELD=COLUMN", value_delimiter = ',')]
    pub columns: Vec<Mapping>,
}

/// The policies to compare, in the order given.
pub struct Contenders(pub Vec<Contender>);

pub struct Contender {
    pub plugin: String,
    pub settings: Map<String, Value>,
}

/// With its settings, which tell two runs of one plugin apart.
impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.plugin)?;
        self.settings.iter().try_for_each(|(key, value)| write!(f, " {key}={value}"))
    }
}

#[derive(Args)]
struct ContenderFlags {
    /// A policy: a .wasm file, or a built-in's name. Repeat it to compare several
    #[arg(long = "plugin", value_name = "PLUGIN", required = true)]
    plugins: Vec<String>,
    /// A setting for the --plugin before it
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = setting)]
    settings: Vec<(String, Value)>,
}

// By hand, since the derived parser forgets the order of different flags.
impl FromArgMatches for Contenders {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let ContenderFlags { plugins, settings } = ContenderFlags::from_arg_matches(matches)?;
        let positions = |id| matches.indices_of(id).into_iter().flatten();
        let contender = |plugin| Contender { plugin, settings: Map::new() };
        let mut contenders: Vec<_> = plugins.into_iter().map(contender).collect();
        for ((key, value), position) in settings.into_iter().zip(positions("settings")) {
            let earlier = positions("plugins").filter(|&plugin| plugin < position).count();
            if let Some(owner) = contenders.get_mut(earlier.saturating_sub(1)) {
                owner.settings.insert(key, value);
            }
        }
        Ok(Self(contenders))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

impl Args for Contenders {
    fn augment_args(command: clap::Command) -> clap::Command {
        ContenderFlags::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        ContenderFlags::augment_args_for_update(command)
    }
}

fn pool(text: &str) -> Result<Cluster, String> {
    Cluster::pool(text.parse().map_err(|_| "write a whole number of GPUs")?)
}

/// A bare number is in seconds.
fn delay(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let delay = seconds.or_else(|| humantime::parse_duration(text).ok());
    let delay = delay.filter(|&delay| delay <= Duration::from_hours(24 * 365));
    delay.ok_or_else(|| "write a time of at most a year, such as 30s or 2m".into())
}
