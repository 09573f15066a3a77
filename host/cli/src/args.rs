//! Defines the command line: the subcommands, and the arguments of the simpler ones.

pub mod arena;
pub mod plugins;
pub mod renting;
pub mod replay;
mod run;
mod shared;
pub mod simulate;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use plugins::PluginFlags;
pub use run::Run;
use schedhost_core::Signal;
pub use shared::{Format, JobSelector, WatchOptions};

/// Runs ML training jobs on this machine, over SSH and on rented GPUs.
#[derive(Parser)]
#[command(
    name = "schedhost",
    version,
    after_help = "Start with `schedhost init digits && schedhost run digits`."
)]
pub struct Cli {
    /// The project's folder [default: the nearest, from here upwards]
    #[arg(short = 'C', long, global = true, value_name = "DIR")]
    pub project: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write an example project that runs as it is
    Init {
        /// [default: this folder]
        dir: Option<PathBuf>,
    },
    /// Run a project's jobs, a job module or one command
    Run(Box<Run>),
    /// List jobs
    Ps(Ps),
    /// Say where a job runs, why it waits or why it ended
    Show {
        #[command(flatten)]
        jobs: JobSelector,
        #[command(flatten)]
        format: Format,
    },
    /// Print a job's output
    Logs(Logs),
    /// Wait for jobs to end, and exit as the first that failed did
    Wait {
        #[command(flatten)]
        jobs: JobSelector,
        #[command(flatten)]
        format: Format,
    },
    /// Cancel jobs, or send them a signal
    Kill(Kill),
    /// Reattach to jobs, and run again those that failed or were cancelled, from their old files
    Resume {
        #[command(flatten)]
        jobs: JobSelector,
        #[command(flatten)]
        options: WatchOptions,
    },
    /// Write jobs' HTML report
    Report {
        #[command(flatten)]
        jobs: JobSelector,
        /// The file to write
        #[arg(short, long, default_value = "report.html", value_name = "FILE")]
        output: PathBuf,
        /// Replace the file even if it is not an earlier report
        #[arg(long)]
        force: bool,
    },
    /// Keep a scheduler running
    Serve(Serve),
    /// Stop the scheduler, and leave its jobs running
    Stop,
    /// List the machines, with what they have and what is free
    Machines {
        #[command(flatten)]
        format: Format,
    },
    /// List what can be rented, cheapest first
    Offers(Box<renting::Offers>),
    /// List what has been rented, with its timings and cost
    Rentals(renting::Rentals),
    /// Release this project's rented machines, and cancel the jobs that would rent again
    Down(renting::Down),
    /// Put the project, its packages and its data on machines ahead of a run
    Prepare {
        /// [default: all]
        machines: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Log in to a machine, or run a command there
    Ssh {
        machine: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Compare policies on a trace of jobs or of a spot market, on a virtual clock
    Simulate(Box<simulate::Simulate>),
    /// Submit a TGS trace's jobs at their times, in containers, and record their throughput
    Replay(Box<replay::Replay>),
    /// Run a job through Arena, as Kubeflow Pipelines' launcher for it does
    Arena(Box<arena::Arena>),
    /// Write, build, examine and swap plugins
    #[command(subcommand)]
    Plugin(crate::commands::plugin::args::Command),
    /// Check the config, plugins, credentials and machines; with --rent, try a real rental
    Doctor(renting::Doctor),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
    /// Average safetensors checkpoints
    Average {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The file to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// One for each file [default: equal]
        #[arg(long, value_delimiter = ',', value_name = "W,W", allow_hyphen_values = true)]
        weights: Vec<f64>,
        /// Replace the file even if it is not an earlier average, or is an input
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub fn is_traced(&self) -> bool {
        match self {
            Self::Run(run) => run.watch.trace,
            Self::Resume { options, .. } => options.trace,
            _ => false,
        }
    }
}

#[derive(Args)]
pub struct Ps {
    #[command(flatten)]
    pub jobs: JobSelector,
    /// Include the jobs that have ended
    #[arg(short, long)]
    pub all: bool,
    /// Rank the latest run's jobs by a metric: `loss` is lowest first, `-accuracy` highest first
    #[arg(long, value_name = "[-]METRIC", allow_hyphen_values = true)]
    pub sort: Option<crate::ranking::Ranking>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    pub jobs: JobSelector,
    /// Keep printing until the job ends
    #[arg(short, long)]
    pub follow: bool,
    /// Only this process, with its bytes unchanged
    #[arg(long, value_name = "N")]
    pub rank: Option<u32>,
    /// [default: the latest]
    #[arg(long, value_name = "N")]
    pub attempt: Option<usize>,
    /// Begin with the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    pub tail: Option<usize>,
    /// The output of installing packages, fetching data and `setup`
    #[arg(long)]
    pub setup: bool,
}

#[derive(Args)]
pub struct Kill {
    #[command(flatten)]
    pub jobs: JobSelector,
    /// TERM, INT, QUIT and KILL cancel the job; HUP, USR1, USR2, STOP and CONT are only passed on
    #[arg(short, long, default_value = "TERM")]
    pub signal: Signal,
    /// With no job or tag named, kill all of them without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Serve {
    /// The project's folder
    #[arg(value_name = "PROJECT")]
    pub folder: Option<PathBuf>,
    #[command(flatten)]
    pub plugins: PluginFlags,
    /// Serve this state folder until no job is left. Secrets are read from stdin.
    #[arg(long, hide = true)]
    pub background: Option<PathBuf>,
}
