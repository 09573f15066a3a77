//! Defines the command line: the subcommands, and the arguments of the simpler ones.

pub mod arena;
pub mod plugins;
#[cfg(test)]
mod reference;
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
    /// The project's folder [default: the nearest project, from the current folder upwards]
    #[arg(short = 'C', long, global = true, value_name = "DIR")]
    pub project: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create an example project that is ready to run
    Init {
        /// The folder to create it in; no file there is overwritten [default: the current folder]
        dir: Option<PathBuf>,
    },
    /// Run a project's jobs, a job module or one command
    Run(Box<Run>),
    /// List the queued and running jobs
    Ps(Ps),
    /// Show where a job runs, and why it is waiting or why it ended
    Show {
        #[command(flatten)]
        jobs: JobSelector,
        #[command(flatten)]
        format: Format,
    },
    /// Print a job's output
    Logs(Logs),
    /// Wait for jobs to end, and exit with the status of the first one that failed
    Wait {
        #[command(flatten)]
        jobs: JobSelector,
        #[command(flatten)]
        format: Format,
    },
    /// Cancel jobs, or send them a signal
    Kill(Kill),
    /// Follow jobs again, and rerun any that failed or were cancelled, with the files as submitted
    Resume {
        #[command(flatten)]
        jobs: JobSelector,
        /// Go on with a local-SGD job, even one that succeeded, until it has this many rounds in all
        #[arg(long, value_name = "N")]
        rounds: Option<std::num::NonZero<u32>>,
        #[command(flatten)]
        options: WatchOptions,
    },
    /// Write an HTML report about jobs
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
    /// Run a scheduler in the foreground, and keep it running when there are no jobs
    Serve(Serve),
    /// Stop the scheduler, and leave its jobs running
    Stop,
    /// List the machines, with their total and free CPUs, memory and GPUs
    Machines {
        #[command(flatten)]
        format: Format,
    },
    /// List the machines that can be rented, cheapest first
    Offers(Box<renting::Offers>),
    /// List the machines that have been rented, with their timings and costs
    Rentals(renting::Rentals),
    /// Release this project's rented machines, and cancel the jobs that would rent again
    Down(renting::Down),
    /// Put the project, its packages and its data on machines ahead of a run
    Prepare {
        /// The names of the machines [default: all]
        machines: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Log in to a machine, or run a command there
    Ssh {
        /// The name of an owned or rented machine
        machine: String,
        /// The command to run [default: a login shell]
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
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    /// Average safetensors checkpoints
    Average {
        /// The checkpoints, which must hold the same tensors
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The file to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// The weight of each file in the average [default: equal]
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
    /// Print only the process of this rank, with no prefix on its lines
    #[arg(long, value_name = "N")]
    pub rank: Option<u32>,
    /// Print the output of this attempt [default: the latest]
    #[arg(long, value_name = "N")]
    pub attempt: Option<usize>,
    /// Begin with the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    pub tail: Option<usize>,
    /// Print the output of installing packages, fetching data and `setup`
    #[arg(long)]
    pub setup: bool,
}

#[derive(Args)]
pub struct Kill {
    #[command(flatten)]
    pub jobs: JobSelector,
    /// The signal. TERM, INT, QUIT and KILL cancel the job; HUP, USR1, USR2, STOP and CONT do not
    #[arg(short, long, default_value = "TERM")]
    pub signal: Signal,
    /// If no job or tag is named, kill all the project's jobs without asking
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
