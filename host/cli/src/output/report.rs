//! Asks the daemon for the HTML report, the trace and a failure's output, and shows them.

use std::{env, path::Path};

use anyhow::Result;
use schedhost_api::{
    requests::{GetErrorOutput, GetHtmlReport, GetTrace},
    views::JobView,
};
use schedhost_core::JobId;
use schedhost_daemon::Address;
use schedhost_fleet::Secrets;

use super::terminal::{self, say};
use crate::{
    connection::Connection,
    output_file::{OutputFile, OutputKind},
};

/// Returns the end of the log that most likely explains why a job failed.
pub async fn error_output(address: &Address, job: &JobView) -> Result<Option<String>> {
    let request = GetErrorOutput { job: job.id, secrets: secrets(std::slice::from_ref(job)) };
    Connection::new(address).call(&request).await
}

pub async fn write_html(address: &Address, jobs: &[JobView], file: &OutputFile) -> Result<()> {
    let request = GetHtmlReport { jobs: ids(jobs), secrets: secrets(jobs) };
    save(&Connection::new(address).call(&request).await?, file)
}

pub fn save(html: &str, file: &OutputFile) -> Result<()> {
    file.write(html.as_bytes())?;
    say(format_args!("Report: {}", file.path().display()));
    Ok(())
}

/// Checks that a report may be written at `path`.
pub fn file(path: &Path, force: bool) -> Result<OutputFile> {
    OutputFile::new(path, OutputKind::Report, &[], force)
}

pub async fn print_trace(address: &Address, jobs: &[JobView]) -> Result<()> {
    let width = terminal::width().try_into().unwrap_or(u16::MAX);
    let trace = Connection::new(address).call(&GetTrace { jobs: ids(jobs), width }).await?;
    say(format_args!("\n{trace}"));
    Ok(())
}

fn ids(jobs: &[JobView]) -> Vec<JobId> {
    jobs.iter().map(|job| job.id).collect()
}

/// Returns those of the jobs' secrets that this terminal has, so that the daemon can mask them.
fn secrets(jobs: &[JobView]) -> Secrets {
    let names = jobs.iter().flat_map(|job| &job.secrets);
    names.filter_map(|name| Some((name.clone(), env::var(name).ok()?))).collect()
}
