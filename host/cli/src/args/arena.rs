//! The command line of Kubeflow Pipelines' Arena launcher.

use std::{convert::Infallible, num::NonZero, path::PathBuf};

use clap::{ArgAction, Args, ValueEnum};
use schedhost_compat::arena::{DEFAULT_TENSORBOARD_IMAGE, is_true};
use schedhost_spec::config::values::{Metric, parse_setting};

use super::Format;

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Arena {
    /// `job` runs one pod, and `mpijob` runs an MPI launcher and its workers
    #[arg(value_name = "KIND")]
    pub kind: ArenaJobKind,
    /// The job's command; a single argument is run by sh
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<String>,
    /// The job's name; on the cluster, a suffix is added to it
    #[arg(long)]
    pub name: String,
    /// The container image
    #[arg(long)]
    pub image: String,
    /// The number of workers of an mpijob
    #[arg(long, default_value = "2", value_name = "N")]
    pub workers: NonZero<u16>,
    /// GPUs for each worker
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub gpus: u32,
    /// CPUs for each worker, such as 2 or 500m; 0 sets no limit
    #[arg(long, default_value = "0", value_name = "AMOUNT")]
    pub cpu: String,
    /// Memory for each worker, such as 2Gi; 0 sets no limit
    #[arg(long, default_value = "0", value_name = "AMOUNT")]
    pub memory: String,
    /// Whether an mpijob uses RDMA
    #[arg(long, default_value = "False", action = ArgAction::Set, value_parser = parse_bool)]
    pub rdma: bool,
    /// Whether to start TensorBoard: yes, true, t or 1
    #[arg(long, default_value = "False", action = ArgAction::Set, value_parser = parse_bool)]
    pub tensorboard: bool,
    /// TensorBoard's image; with the default, Arena chooses
    #[arg(long, default_value = DEFAULT_TENSORBOARD_IMAGE, value_name = "IMAGE")]
    pub tensorboard_image: String,
    /// The folder in the pod that TensorBoard reads
    #[arg(long, default_value = "", hide_default_value = true, value_name = "PATH")]
    pub log_dir: String,
    /// Mount a persistent volume claim
    #[arg(long, value_name = "CLAIM:PATH")]
    pub data: Vec<String>,
    /// Set an environment variable
    #[arg(long, value_name = "K=V")]
    pub env: Vec<String>,
    /// Clone this git repository under `code` in the working folder
    #[arg(long, default_value = "", hide_default_value = true, value_name = "URL")]
    pub sync_source: String,
    /// The value for WORKFLOW_NAME and workflow-name.txt
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME")]
    pub workflow_name: String,
    /// The value for STEP_NAME and step-name.txt
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME")]
    pub step_name: String,
    /// Read this value from the log, for mlpipeline-metrics.json
    #[arg(long = "metric", value_name = "NAME[:FORMAT]")]
    pub metrics: Vec<Metric>,
    /// Delete the job once it has run for this long
    #[arg(long, default_value_t = 200.0, value_name = "HOURS")]
    pub timeout_hours: f64,
    /// Delete the job if it has not started after this long
    #[arg(long, default_value_t = 360.0, value_name = "MINUTES")]
    pub pending_timeout_minutes: f64,
    /// Ignored; accepted because the original launcher has it
    #[arg(long, value_name = "PATH")]
    pub output_dir: Option<String>,
    /// Ignored; accepted because the original launcher has it
    #[arg(long, value_name = "DATA")]
    pub output_data: Option<String>,

    /// Where to write the output files
    #[arg(long, default_value = "/", value_name = "DIR", help_heading = EXTENSIONS_HEADING)]
    pub results_dir: PathBuf,
    /// Replace files there even if an earlier step did not write them
    #[arg(long, help_heading = EXTENSIONS_HEADING)]
    pub force: bool,
    /// The machine that has `arena` [default: the project's only one, or this one]
    #[arg(long, value_name = "MACHINE", help_heading = EXTENSIONS_HEADING)]
    pub on: Option<String>,
    /// A further setting of the `arena` launcher, such as namespace=team
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_setting)]
    #[arg(help_heading = EXTENSIONS_HEADING)]
    pub settings: Vec<(String, serde_json::Value)>,
    /// Show the commands, and run none
    #[arg(long, help_heading = EXTENSIONS_HEADING)]
    pub dry_run: bool,
    #[command(flatten, next_help_heading = EXTENSIONS_HEADING)]
    pub format: Format,
}

const EXTENSIONS_HEADING: &str = "Flags that the original launcher lacks";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ArenaJobKind {
    /// One pod, as a tfjob
    Job,
    /// An MPI launcher and its workers
    Mpijob,
}

fn parse_bool(text: &str) -> Result<bool, Infallible> {
    Ok(is_true(text))
}
