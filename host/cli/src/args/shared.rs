//! The arguments that several commands share.

use std::path::PathBuf;

use clap::Args;

#[derive(Args, Clone, Copy, Default)]
pub struct Format {
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct JobSelector {
    /// Job ids or names. A sweep's name selects all its jobs
    #[arg(value_name = "JOB")]
    pub names: Vec<String>,
    /// Select only jobs that have this tag; with several, a job must have all
    #[arg(long = "tag", value_name = "TAG")]
    pub tags: Vec<String>,
    /// Also match the jobs of other projects that share the state folder
    #[arg(long)]
    pub all_projects: bool,
}

/// What to do once jobs are queued.
#[derive(Args, Default)]
pub struct WatchOptions {
    /// Return once the jobs are queued, and leave a scheduler running for them
    #[arg(short, long, conflicts_with_all = ["trace", "report"])]
    pub detach: bool,
    /// Do not print the jobs' own output
    #[arg(short, long)]
    pub quiet: bool,
    /// Print events as they happen, then a Gantt chart and a summary
    #[arg(long)]
    pub trace: bool,
    /// Write an HTML report, even if the run fails
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Overwrite the --report file even if it is not a schedhost report
    #[arg(long, requires = "report")]
    pub force: bool,
    #[command(flatten)]
    pub format: Format,
}
