//! Lists jobs and rentals for commands that start no scheduler.

use anyhow::{Result, bail};
use schedhost_api::{
    Selection,
    requests::{Detail, JobPage, ListRentals},
    views::{JobView, RentalView},
};
use schedhost_daemon::Address;

use crate::{connection::Connection, output::terminal::warn};

/// Lists jobs for display, oldest first, and warns if no scheduler is keeping them up to date.
pub async fn read(
    address: &Address,
    selection: &Selection,
    detail: Detail,
) -> Result<Vec<JobView>> {
    let list = list_jobs(address, selection, detail).await?;
    if list.is_stale {
        warn_of_stale_records();
    }
    Ok(list.jobs)
}

/// Lists jobs without that warning, for a command that will start a scheduler if there is none.
pub async fn peek(address: &Address, selection: &Selection) -> Result<Vec<JobView>> {
    Ok(list_jobs(address, selection, Detail::Summary).await?.jobs)
}

/// Returns every rental of the selected jobs, oldest first.
pub async fn rentals(address: &Address, selection: &Selection) -> Result<Vec<RentalView>> {
    if !may_have_jobs(address, selection)? {
        return Ok(Vec::new());
    }
    let list = Connection::new(address).call(&ListRentals(selection.clone())).await?;
    if list.is_stale {
        warn_of_stale_records();
    }
    Ok(list.rentals)
}

/// Fails if `jobs` is empty, for a command that has nothing to do without a job.
pub fn require_jobs(address: &Address, jobs: Vec<JobView>) -> Result<Vec<JobView>> {
    if !jobs.is_empty() {
        Ok(jobs)
    } else if address.is_in_use() {
        bail!("no job matches; `schedhost ps --all` lists them")
    } else {
        no_state(address)
    }
}

async fn list_jobs(address: &Address, selection: &Selection, detail: Detail) -> Result<JobPage> {
    if !may_have_jobs(address, selection)? {
        return Ok(JobPage::default());
    }
    let mut connection = Connection::new(address);
    connection.with_client(async |client| Ok(client.all_jobs(selection, detail).await?)).await
}

/// Returns whether there is a state folder to ask. If there is none, a job's name is an error.
fn may_have_jobs(address: &Address, selection: &Selection) -> Result<bool> {
    if address.is_in_use() {
        Ok(true)
    } else if selection.names.is_empty() {
        Ok(false)
    } else {
        no_state(address)
    }
}

fn warn_of_stale_records() {
    warn("no scheduler is running, so this is what was last known; `schedhost wait` reattaches");
}

fn no_state<T>(address: &Address) -> Result<T> {
    bail!(
        "no job has been run here, as there is no {}; -C names another project",
        address.path().display()
    )
}
