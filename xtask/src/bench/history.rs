//! Times commands with a long history of finished jobs, and compares them with a short history.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};

use super::{
    harness::{self, Harness},
    project::{Project, machine},
    row::{Figure, Row, Target},
};

const SHORT_HISTORY: usize = 1000;
const RUNS: usize = 21;

#[derive(clap::Parser)]
pub struct Options {
    /// How many finished jobs the long history has; a million take about 12 GB
    #[arg(long, default_value_t = 1_000_000)]
    jobs: usize,
}

pub fn run(harness: &mut Harness, options: &Options) -> Result<()> {
    let short = project_with(harness, SHORT_HISTORY)?;
    let long = project_with(harness, options.jobs)?;
    // The job named `first` is the oldest, so finding it takes the longest search.
    for command in ["ps", "show first", "logs first", "run --name last -- true"] {
        let [with_long, with_short] =
            harness::medians(RUNS, [&mut || time(&long, command), &mut || time(&short, command)])?;
        let work = format!("`{command}` with {} finished jobs", options.jobs);
        let against = ("1,000 finished jobs", Figure::Time(with_short));
        harness.record(Row::new(work, Figure::Time(with_long), against, Target::AtMost(2.0)));
    }
    Ok(())
}

fn project_with(harness: &mut Harness, jobs: usize) -> Result<Project> {
    let project = Project::new(&harness.binary()?, &machine("here", None, 2))?;
    harness::output(&mut project.command("run --name first -- echo hello")?)?;
    let database = project.folder().join(".schedhost/db");
    harness::output(harness.in_process("history")?.arg(database).arg(jobs.to_string()))?;
    harness::output(&mut project.command(&format!("show job-{jobs}"))?)?;
    let log = harness::output(&mut project.command("logs first")?)?;
    ensure!(log == "hello\n", "the first job's log is {log:?}");
    Ok(project)
}

/// Times a command. The `settled` marker is removed first, so that even `ps` opens the database.
fn time(project: &Project, command: &str) -> Result<Duration> {
    fs::remove_file(project.folder().join(".schedhost/db/settled"))?;
    harness::time(&mut project.command(command)?)
}
