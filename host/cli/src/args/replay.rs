//! The arguments of `replay`.

use std::path::PathBuf;

use clap::Args;

use super::Format;

#[derive(Args)]
pub struct Replay {
    /// A CSV file with a row for each job: submit_time, model_name, batch_size, iterations,
    /// gpu_requests, priority
    #[arg(value_name = "TRACE.csv")]
    pub trace: PathBuf,
    /// Where to write the throughputs [default: results/TRACE_results.csv]
    #[arg(short = 'o', long, alias = "log_path", value_name = "FILE")]
    pub results: Option<PathBuf>,
    /// Submit the jobs this many times as fast
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = speed)]
    pub speed: f64,
    /// The image for every job, whatever the trace says
    #[arg(long)]
    pub image: Option<String>,
    /// Mount a folder of the machine in every container
    #[arg(long = "mount", value_name = "SOURCE:TARGET[:ro]")]
    pub mounts: Vec<String>,
    /// A TGS checkout on the machines: it becomes /cluster, and its CUDA library is mounted
    #[arg(long, value_name = "DIR")]
    pub tgs: Option<PathBuf>,
    /// The placement policy
    #[arg(long, value_name = "PLUGIN", default_value = "policies/tgs.wasm")]
    pub plugin: String,
    /// Show each job's time and command, and run nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Write an HTML report
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Replace the results' and the report's files even if schedhost did not write them
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub format: Format,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    let speed = text.parse().ok().filter(|speed| (0.001..=1e9).contains(speed));
    speed.ok_or("write a number from 0.001 to 1e9, such as 10")
}
