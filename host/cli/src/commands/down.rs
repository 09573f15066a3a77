//! Releases rented machines for `down`, and waits for their release at the end of a run.

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use itertools::Itertools;
use schedhost_api::{
    Selection, SessionCredentials,
    requests::{AccountsView, GetAccounts, ListRentals, LiveRental, ReleaseRentals, Teardown},
    views::RentalView,
};
use schedhost_core::{JobId, RentalStage, dollars};
use schedhost_daemon::DaemonMode;
use tokio::time::{Instant, sleep};

use super::down_all::{LabelSearch, confirm};
use crate::{
    args::renting::Down,
    attachment::DaemonLocation,
    configuration,
    connection::Connection,
    output::terminal::{sanitize, say, warn},
    project::{Folder, Project},
    session::Session,
    signals::Signals,
};

const POLL: Duration = Duration::from_millis(50);
/// How long to wait for a provider that returns only errors.
const FAILING_PROVIDER_TIMEOUT: Duration = Duration::from_secs(15);
/// How long to wait for a provider that is merely slow.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn down(folder: &Folder, args: &Down) -> Result<ExitCode> {
    let is_clear = if args.all {
        down_all(folder, args).await?
    } else {
        let remedy =
            "cannot read what was rented; `schedhost down --all` finds machines by their labels";
        let recorded = release_recorded(folder, Some(&folder.0)).await;
        recorded.context(remedy)?.unwrap_or_else(|| {
            say("Nothing has been run here; --all finds your machines by their labels.");
            true
        })
    };
    Ok(if is_clear { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Releases all of the user's machines. Returns whether it is certain that nothing is left.
async fn down_all(folder: &Folder, args: &Down) -> Result<bool> {
    let mut search = LabelSearch::new(folder, args);
    // Nothing is cancelled or destroyed until the user has agreed to all of it.
    if !args.yes {
        let recorded = recorded_labels(folder).await.unwrap_or_default();
        match &mut search {
            Ok(search) => search.ask_first(recorded).await?,
            Err(_) => confirm(&recorded)?,
        }
    }
    let recorded = release_recorded(folder, None).await;
    if let Err(error) = &recorded {
        warn(format_args!("finding machines by their labels only, since {error:#}"));
    }
    Ok(search?.destroy().await? && !matches!(recorded, Ok(Some(false))))
}

/// Returns the labels of the machines that the state folder's projects rent now.
async fn recorded_labels(folder: &Folder) -> Result<Vec<String>> {
    let address = folder.address()?;
    if !address.is_in_use() {
        return Ok(Vec::new());
    }
    let list = Connection::new(&address).call(&ListRentals(Selection::default())).await?;
    let rentals = list.rentals.into_iter();
    let live = rentals.filter(|rental| rental.stage != RentalStage::Ended);
    Ok(live.map(|rental| rental.label).unique().collect())
}

/// Releases the rentals of one project, or of all that share the state folder. Returns whether all
/// of those are gone, or `None` if there is no state folder.
async fn release_recorded(folder: &Folder, owner: Option<&Path>) -> Result<Option<bool>> {
    let address = folder.address()?;
    if !address.is_in_use() {
        return Ok(None);
    }
    // The config may hold a fixed plugin or key, but a mistake in it must not block the release.
    let project = Project::load(folder);
    let configuration = match &project {
        Ok(project) => configuration::load_and_upload(project).await.ok(),
        Err(_) => None,
    };
    let credentials = project
        .map_or_else(|_| SessionCredentials::default(), |project| project.session_credentials());
    let session =
        Session::open(&address, DaemonLocation::Here(DaemonMode::Command), credentials).await?;
    let release = async |session: &mut Session| {
        if let Some(configuration) = &configuration {
            session.configure(configuration).await.ok();
        }
        let before = session.call(&GetAccounts {}).await?;
        let Teardown { cancelled, other_projects_rentals } =
            session.call(&ReleaseRentals { project: owner.map(Path::to_owned) }).await?;
        for id in cancelled {
            say(format_args!("Cancelling job {id}."));
        }
        let accounts =
            await_release(session, |rental| !other_projects_rentals.contains(&rental.id)).await?;
        for LiveRental { rental, .. } in &before.rentals {
            let is_gone = accounts.rentals.iter().all(|left| left.rental.id != rental.id);
            if let Some(id) = rental.provider_id.as_ref().filter(|_| is_gone) {
                say(sanitize(&format!("Destroyed {} ({id}) on {}.", rental.label, rental.cloud)));
            }
        }
        let mut is_clear = accounts.unlisted_clouds.is_empty();
        for LiveRental { rental, .. } in &accounts.rentals {
            if owner.is_none()
                || (rental.end.is_some() && !other_projects_rentals.contains(&rental.id))
            {
                is_clear = false;
            } else {
                let name = &rental.name;
                say(format_args!("{name} stays rented for another project; --all ends it too."));
            }
        }
        if accounts.rentals.is_empty() {
            say(format_args!("Nothing is rented. {} has been spent.", dollars(accounts.spent)));
        }
        for why in &accounts.unlisted_clouds {
            warn(sanitize(&format!("cannot check for machines that are not on record, on {why}")));
        }
        Ok(Some(is_clear))
    };
    session.close_after(release).await
}

/// Waits for these jobs' rentals to be released, and names those that stay rented, so that no
/// machine outlives the command unnoticed.
pub async fn await_release_for_jobs(session: &mut Session, jobs: &[JobId]) -> Result<()> {
    let served_jobs = |rental: &RentalView| rental.jobs.iter().any(|job| jobs.contains(job));
    let accounts = await_release(session, served_jobs).await?;
    let kept = accounts.rentals.iter().map(|live| &live.rental);
    let kept = kept.filter(|rental| served_jobs(rental) && rental.end.is_none());
    let serves_no_other_job =
        |rental: &&RentalView| rental.current_jobs.iter().all(|job| jobs.contains(job));
    for rental in kept.filter(serves_no_other_job) {
        let name = &rental.name;
        let price = dollars(rental.price_per_hour);
        say(format_args!("{name} stays rented at {price} an hour; `schedhost down` ends that."));
    }
    Ok(())
}

/// Waits until the provider confirms that the chosen rentals which are ending are gone. If no
/// confirmation comes, tells the user what to look for on the provider's own pages.
async fn await_release(
    session: &mut Session,
    is_chosen: impl Fn(&RentalView) -> bool,
) -> Result<AccountsView> {
    let mut signals = Signals::catch()?;
    let began = Instant::now();
    let mut last_without_error = began;
    let mut has_announced = false;
    loop {
        let accounts = session.call(&GetAccounts {}).await?;
        let ending = accounts
            .rentals
            .iter()
            .filter(|live| live.rental.end.is_some() && is_chosen(&live.rental));
        let ending = ending.collect_vec();
        if ending.is_empty() && !accounts.is_checking {
            return Ok(accounts);
        }
        if !ending.is_empty() && !has_announced {
            has_announced = true;
            let mut names = ending.iter().map(|live| &live.rental.name);
            say(format_args!("Releasing {}.", names.join(", ")));
        }
        if ending.iter().any(|live| live.last_error.is_none()) {
            last_without_error = Instant::now();
        }
        let is_interrupted = tokio::select! {
            _ = signals.next() => true,
            () = sleep(POLL) => false,
        };
        if is_interrupted
            || last_without_error.elapsed() > FAILING_PROVIDER_TIMEOUT
            || began.elapsed() > RELEASE_TIMEOUT
        {
            for live in ending {
                warn(describe_unconfirmed(live));
            }
            return Ok(accounts);
        }
    }
}

fn describe_unconfirmed(LiveRental { rental, last_error }: &LiveRental) -> String {
    let RentalView { name, cloud, label, .. } = rental;
    let id = rental.provider_id.as_ref().map(|id| format!(" and id {id}"));
    sanitize(&format!(
        "{name} may still cost {} an hour ({} so far){}. A scheduler in the background keeps \
         trying; by hand, destroy the machine on {cloud} with label {label}{}",
        dollars(rental.price_per_hour),
        dollars(rental.cost),
        last_error.as_ref().map(|why| format!(": {why}")).unwrap_or_default(),
        id.unwrap_or_default(),
    ))
}
