//! The command line.

pub mod renting;
pub mod replay;
pub mod simulate;

use std::{num::NonZero, path::PathBuf};

use clap::{Args, Parser, Subcommand};
use schedhost_core::Signal;
use schedhost_runtime::protocol::{Scope, Selection};

use crate::config::values::{
    Amount, Compress, Forwarded, Gpus, Memory, Metric, Outer, Period, ProjectPath, Variable,
};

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
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Run a project's jobs, a job module or one command
    Run(Box<Run>),
    /// List jobs
    Ps(Ps),
    /// Say where a job runs, why it waits or why it ended
    Show {
        #[command(flatten)]
        jobs: Jobs,
        #[command(flatten)]
        format: Format,
    },
    /// Print a job's output
    Logs(Logs),
    /// Wait for jobs to end, and exit as the first that failed did
    Wait {
        #[command(flatten)]
        jobs: Jobs,
        #[command(flatten)]
        format: Format,
    },
    /// Cancel jobs, or send them a signal
    Kill(Kill),
    /// Reattach to jobs, and run again those that failed or were cancelled
    Resume {
        #[command(flatten)]
        jobs: Jobs,
        #[command(flatten)]
        view: View,
    },
    /// Write jobs' HTML report
    Report {
        #[command(flatten)]
        jobs: Jobs,
        /// The file to write
        #[arg(short, long, alias = "report", default_value = "report.html", value_name = "FILE")]
        output: PathBuf,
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
    /// Give back this project's rented machines, and cancel the jobs that would rent again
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
    /// Write, build, examine and swap plugins
    #[command(subcommand)]
    Plugin(crate::commands::plugin::args::Command),
    /// Check the config, plugins, credentials and machines, and rent nothing
    Doctor {
        #[command(flatten)]
        format: Format,
    },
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
    },
}

#[derive(Args, Clone, Copy, Default)]
pub struct Format {
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Jobs {
    /// Ids or names. A name means its latest run and any that have not ended
    #[arg(value_name = "JOB")]
    pub names: Vec<String>,
    /// Only jobs with this tag; with several, all must match
    #[arg(long = "tag", value_name = "TAG")]
    pub tags: Vec<String>,
}

impl Jobs {
    pub fn within(&self, scope: Scope) -> Selection {
        Selection { names: self.names.clone(), tags: self.tags.clone(), scope }
    }
}

/// How to attend to jobs once they are queued.
#[derive(Args, Default)]
pub struct View {
    /// Return once the jobs are queued, and leave a scheduler running for them
    #[arg(short, long, conflicts_with_all = ["trace", "report"])]
    pub detach: bool,
    /// Do not print the jobs' own output
    #[arg(short, long)]
    pub quiet: bool,
    /// Print events as they happen, then a Gantt chart and a summary
    #[arg(long)]
    pub trace: bool,
    /// Write an HTML report, also if the run fails
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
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
    /// Run only this job of the project
    #[arg(long = "job", value_name = "NAME")]
    pub jobs: Vec<String>,
    /// A policy, a launcher or a cloud to rent on: a .wasm file, or a built-in's name
    #[arg(long = "plugin", value_name = "PLUGIN")]
    pub plugins: Vec<String>,
    /// A setting for the last --launcher, or else the last --plugin
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = setting)]
    pub settings: Vec<(String, serde_json::Value)>,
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

/// Each outranks the key of the same name in schedhost.toml.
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
    /// The least GPU memory [default with --script: 8, if the fleet has such a GPU]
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
    /// torch-env, torchrun, mpi or a .wasm file; several are applied in order
    #[arg(long = "launcher", value_name = "LAUNCHER")]
    pub launchers: Vec<String>,
    /// Set a variable
    #[arg(short, long, value_name = "K=V", value_parser = assignment)]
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
    /// Stop an attempt that has run for so long, such as 12h
    #[arg(long, value_name = "TIME", alias = "timeout")]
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
    /// Bring this file or folder home
    #[arg(long = "output", value_name = "PATH")]
    pub outputs: Vec<ProjectPath>,
    /// Bring this file or folder home as it changes, and restore it when the job starts again
    #[arg(long, value_name = "PATH")]
    pub checkpoint: Option<ProjectPath>,
    /// Read this metric from its log, such as loss or accuracy:PERCENTAGE
    #[arg(long = "metric", value_name = "NAME[:FORMAT]")]
    pub metrics: Vec<Metric>,
    /// Forward a port of the first member to this machine
    #[arg(long = "port", value_name = "[LOCAL:]PORT")]
    pub ports: Vec<Forwarded>,
    /// Use the environment that this command activates, and install nothing
    #[arg(long, value_name = "COMMAND", conflicts_with = "environment")]
    pub activate: Option<String>,
    /// The package list to install, or `none`
    #[arg(long, value_name = "FILE")]
    pub environment: Option<ProjectPath>,
    /// Rounds of local SGD [default with --script: 10]
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub rounds: Option<NonZero<u32>>,
    /// Steps in each round [default: 100, or no limit with --round-time]
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub local_steps: Option<NonZero<u64>>,
    /// Give each worker as many steps as it can do in this time
    #[arg(long, value_name = "TIME", help_heading = "Local SGD")]
    pub round_time: Option<Period>,
    /// Start with so few workers, and add the rest as there is room [default: all]
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub min_nodes: Option<NonZero<u16>>,
    /// Once so many workers have delivered, wait only --round-grace for the rest
    #[arg(long, value_name = "N", help_heading = "Local SGD")]
    pub quorum: Option<NonZero<u16>>,
    /// [default: a quarter of the time that the quorum took, and at least 1s]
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
    /// Go on training while a round's weights travel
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
    pub rent: renting::RentFlags,
}

#[derive(Args)]
pub struct Ps {
    #[command(flatten)]
    pub jobs: Jobs,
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
    pub jobs: Jobs,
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
    pub jobs: Jobs,
    /// TERM, INT, QUIT and KILL cancel the job; HUP, USR1, USR2, STOP and CONT are only passed on
    #[arg(short, long, default_value = "TERM")]
    pub signal: Signal,
    /// With no job named, kill all of them without asking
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
    /// A placement or acquisition policy: a .wasm file, or a built-in's name
    #[arg(long = "plugin", value_name = "PLUGIN")]
    pub plugins: Vec<String>,
    /// Look after this state folder until no job is left. Stdin gives what must not be stored.
    #[arg(long, hide = true)]
    pub background: Option<PathBuf>,
}

fn assignment(text: &str) -> Result<(Variable, String), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.parse()?, value.to_owned()))
}

/// A value is JSON if it reads as that, and otherwise text.
pub fn setting(text: &str) -> Result<(String, serde_json::Value), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}
