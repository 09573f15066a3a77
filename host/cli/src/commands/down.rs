//! Giving machines back: `down`, and the wait at the end of a run.

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use itertools::Itertools;
use schedhost_core::{Accounts, JobId, Rental, RentalStage, dollars};
use schedhost_runtime::{
    DaemonMode, now,
    protocol::{Selection, SessionCredentials, Teardown},
};
use tokio::time::{Instant, sleep};

use super::down_all::{LabelSearch, confirm};
use crate::{
    args::renting::Down,
    output::terminal::{inert, say, warn},
    plugin_lookup::Lookup,
    project::{Folder, Project},
    reading,
    session::{Hosting, Session},
    signals::Signals,
};

const POLL: Duration = Duration::from_millis(50);
/// How long to wait for a provider that only gives errors, and for one that is merely slow.
const TROUBLE_PATIENCE: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn down(folder: &Folder, args: &Down) -> Result<ExitCode> {
    let is_clear = if args.all {
        down_all(folder, args).await?
    } else {
        let remedy = "cannot read what was rented; `schedhost down --all` goes by labels alone";
        let recorded = release_recorded(folder, Some(&folder.0)).await;
        recorded.context(remedy)?.unwrap_or_else(|| {
            say("Nothing has been run here; --all finds your machines by their labels.");
            true
        })
    };
    Ok(if is_clear { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Says whether it is certain that nothing is left.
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
        warn(format_args!("going by labels alone, since {error:#}"));
    }
    Ok(search?.destroy().await? && !matches!(recorded, Ok(Some(false))))
}

/// Returns the labels of the machines that the state folder's projects rent now.
async fn recorded_labels(folder: &Folder) -> Result<Vec<String>> {
    let entries = reading::peek(&folder.state()?, &Selection::default()).await?;
    let rentals = entries.into_iter().flat_map(|entry| entry.rentals);
    let live = rentals.filter(|rental| rental.stage != RentalStage::Ended);
    Ok(live.map(|rental| rental.label).unique().collect())
}

/// Gives back the rentals of one project, or of all that share the state folder. Says whether all
/// of those are gone, if there is a state folder.
async fn release_recorded(folder: &Folder, owner: Option<&Path>) -> Result<Option<bool>> {
    let state = folder.state()?;
    if !state.is_in_use() {
        return Ok(None);
    }
    // A mended plugin or key is worth having, but a mistake in the config must not be in the way.
    let project = Project::load(folder);
    let configuration =
        project.as_ref().ok().and_then(|p| Lookup::new(p).ok()?.configuration(None).ok());
    let memory = project.map_or_else(|_| SessionCredentials::default(), |project| project.memory());
    let session = Session::open(&state, Hosting::Here(DaemonMode::Command), memory).await?;
    let release = async |session: &mut Session| {
        if let Some(configuration) = &configuration {
            session.configure(configuration).await.ok();
        }
        let before = session.ask(async |client| client.accounts().await).await?;
        let Teardown { cancelled, spared } =
            session.ask(async |client| client.down(owner.map(Path::to_owned)).await).await?;
        for id in cancelled {
            say(format_args!("Cancelling job {id}."));
        }
        let accounts = see_off(session, |rental| !spared.contains(&rental.id)).await?;
        for (rental, _) in &before.rentals {
            let is_gone = accounts.rentals.iter().all(|(left, _)| left.id != rental.id);
            if let Some(instance) = rental.instance.as_ref().filter(|_| is_gone) {
                let (label, cloud) = (&rental.label, &rental.cloud_offer.cloud);
                say(inert(&format!("Destroyed {label} ({}) on {cloud}.", instance.id)));
            }
        }
        let mut is_clear = accounts.unlisted.is_empty();
        for (rental, _) in &accounts.rentals {
            if owner.is_none() || (rental.end.is_some() && !spared.contains(&rental.id)) {
                is_clear = false;
            } else {
                let name = rental.machine();
                say(format_args!("{name} stays rented for another project; --all ends it too."));
            }
        }
        if accounts.rentals.is_empty() {
            say(format_args!("Nothing is rented. {} has been spent.", dollars(accounts.spent)));
        }
        for why in &accounts.unlisted {
            warn(inert(&format!("cannot check for machines that are not on record, on {why}")));
        }
        Ok(Some(is_clear))
    };
    session.close_after(release).await
}

/// For the end of a command that these jobs' machines should not outlive unnoticed.
pub async fn see_off_jobs(session: &mut Session, jobs: &[JobId]) -> Result<()> {
    let was_theirs = |rental: &Rental| {
        rental.assignments.iter().any(|assignment| jobs.contains(&assignment.job))
    };
    let accounts = see_off(session, was_theirs).await?;
    let kept = accounts.rentals.iter().map(|(rental, _)| rental);
    let kept = kept.filter(|r| was_theirs(r) && r.end.is_none());
    for rental in
        kept.filter(|r| r.current_assignments().all(|assignment| jobs.contains(&assignment.job)))
    {
        let (name, price) = (rental.machine(), dollars(rental.price));
        say(format_args!("{name} stays rented at {price} an hour; `schedhost down` ends that."));
    }
    Ok(())
}

/// Waits until the provider confirms that those of the chosen rentals which are leaving are gone.
/// If it will not, says what to look for on its own pages.
async fn see_off(session: &mut Session, is_chosen: impl Fn(&Rental) -> bool) -> Result<Accounts> {
    let (mut signals, began) = (Signals::catch()?, Instant::now());
    let (mut hopeful, mut has_said) = (began, false);
    loop {
        let accounts = session.ask(async |client| client.accounts().await).await?;
        let leaving = accounts.rentals.iter().filter(|(r, _)| r.end.is_some() && is_chosen(r));
        let leaving = leaving.collect_vec();
        if leaving.is_empty() && !accounts.is_checking {
            return Ok(accounts);
        }
        if !leaving.is_empty() && !std::mem::replace(&mut has_said, true) {
            let mut names = leaving.iter().map(|(rental, _)| rental.machine());
            say(format_args!("Giving back {}.", names.join(", ")));
        }
        if leaving.iter().any(|(_, trouble)| trouble.is_none()) {
            hopeful = Instant::now();
        }
        let is_interrupted = tokio::select! {
            _ = signals.next() => true,
            () = sleep(POLL) => false,
        };
        if is_interrupted || hopeful.elapsed() > TROUBLE_PATIENCE || began.elapsed() > PATIENCE {
            leaving.iter().for_each(|(rental, trouble)| warn(unconfirmed(rental, trouble)));
            return Ok(accounts);
        }
    }
}

fn unconfirmed(rental: &Rental, trouble: &Option<String>) -> String {
    let (name, cloud, label) = (rental.machine(), &rental.cloud_offer.cloud, &rental.label);
    let id = rental.instance.as_ref().map(|instance| format!(" and id {}", instance.id));
    inert(&format!(
        "{name} may still cost {} an hour ({} so far){}. A scheduler in the background keeps \
         trying; by hand, destroy the machine on {cloud} with label {label}{}",
        dollars(rental.price),
        dollars(rental.cost(now())),
        trouble.as_ref().map(|why| format!(": {why}")).unwrap_or_default(),
        id.unwrap_or_default(),
    ))
}
