//! Commands that act on jobs, and so need a scheduler: `wait`, `resume` and `kill`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use dialoguer::Confirm;
use itertools::Itertools;
use schedhost_api::{
    Scope, Selection, SessionCredentials,
    requests::{AddCredentials, ResumeJobs, SetBudget, SignalJobs},
    views::JobView,
};
use schedhost_core::{JobId, Signal, Stage};
use schedhost_daemon::DaemonMode;

use super::watch::{JobWatcher, with_final_costs};
use crate::{
    args::{Format, JobSelector, Kill, WatchOptions},
    attachment::DaemonLocation,
    configuration,
    follow::{Followed, Follower},
    login::{WaitFor, connect_machines},
    output::{
        json,
        progress::Progress,
        terminal::{self, say, warn},
        text,
    },
    project::{Folder, Project},
    reading,
    session::Session,
    signals,
};

pub async fn wait(folder: &Folder, jobs: &JobSelector, format: Format) -> Result<ExitCode> {
    let options = WatchOptions { format, ..WatchOptions::default() };
    let (mut session, jobs) = reattach(folder, &folder.select(jobs, Scope::Current)).await?;
    // A mistake in the config file must not keep anybody from their running jobs.
    if let Err(error) = apply_budget(folder, &mut session).await {
        warn(format_args!("the budget stays as it was: {error:#}"));
    }
    JobWatcher::begin(&options)?.observe(session, jobs).await
}

/// Sends the config's budget, since a rental that runs out of money tells the user to raise it and
/// then to wait. A budget with no total is not sent, because it could remove the only limit of
/// jobs that another project has submitted.
async fn apply_budget(folder: &Folder, session: &mut Session) -> Result<()> {
    let project = Project::load(folder)?;
    if let Some(budget) = configuration::budget(&project)?.filter(|budget| budget.total.is_some()) {
        session.call(&SetBudget { project: project.folder, budget }).await?;
    }
    Ok(())
}

pub async fn resume(
    folder: &Folder,
    jobs: &JobSelector,
    rounds: Option<u32>,
    options: &WatchOptions,
) -> Result<ExitCode> {
    let project = Project::load(folder)?;
    let ids = selected_ids(folder, &folder.select_own(jobs, Scope::Current)).await?;
    // The config is sent again, as a job may have failed on a machine setting that is now fixed.
    let configuration = configuration::load_and_upload(&project).await?;
    let mut session = JobWatcher::session(&project, options).await?;
    let queue = async {
        session.configure(&configuration).await?;
        if terminal::is_interactive() {
            connect_machines(&mut session, WaitFor::AnyMachine).await?;
        }
        let credentials = session.offer_environment(ids.clone());
        let watcher = JobWatcher::begin(options)?;
        session.call(&ResumeJobs { jobs: ids.clone(), rounds, credentials }).await?;
        Ok((watcher, session.jobs(ids).await?))
    };
    match queue.await {
        Ok((watcher, jobs)) => watcher.follow_own(session, jobs).await,
        Err(error) => session.close().await.and(Err(error)),
    }
}

pub async fn kill(folder: &Folder, Kill { jobs, signal, yes, format }: &Kill) -> Result<ExitCode> {
    let selection = folder.select_own(jobs, Scope::Unended);
    let mut selected = reading::peek(&folder.address()?, &selection).await?;
    let (ended, unended): (Vec<_>, Vec<_>) = selected.iter().partition(|job| job.has_ended());
    for job in ended {
        say(text::ending(job));
    }
    let ids = unended.iter().map(|job| job.id).collect_vec();
    let mut interruption = None;
    if ids.is_empty() {
        say("There is nothing to kill.");
    } else {
        if jobs.names.is_empty() && jobs.tags.is_empty() && !yes {
            confirm(&selected)?;
        }
        let (session, jobs) = reattach(folder, &Selection::of(ids)).await?;
        let cancelled =
            session.close_after(async |session| send(session, jobs, *signal).await).await?;
        if let Some(followed) = cancelled {
            selected = followed.jobs;
            interruption = followed.signal;
        }
    }
    if format.json {
        json::print(&json::jobs(&selected))?;
    }
    Ok(signals::exit_status(interruption))
}

/// Sends the signal to the jobs. If the signal cancels them, follows them until they end.
async fn send(
    session: &mut Session,
    jobs: Vec<JobView>,
    signal: Signal,
) -> Result<Option<Followed>> {
    let mut follower = Follower::read_only()?;
    let reason = format!("killed with signal {signal}");
    let ids = jobs.iter().map(|job| job.id).collect();
    session.call(&SignalJobs { jobs: ids, signal, reason }).await?;
    if signal.cancels() {
        let followed = follower.follow(session, jobs, &mut Progress::new(None, false)).await?;
        return with_final_costs(session, followed).await.map(Some);
    }
    for job in &jobs {
        let runs = job.latest_members().any(|member| member.stage == Stage::Running);
        let outcome = if runs { "was sent" } else { "has no process yet, and missed" };
        say(format_args!("{} {outcome} {signal}", text::label(job)));
    }
    Ok(None)
}

fn confirm(jobs: &[JobView]) -> Result<()> {
    let count = jobs.len();
    ensure!(
        terminal::is_interactive(),
        "this would kill all {count} jobs; name some, or add --yes"
    );
    say(text::jobs_table(jobs));
    ensure!(
        Confirm::new().with_prompt("Kill all of these?").default(false).interact()?,
        "nothing was killed"
    );
    Ok(())
}

/// Opens a session for existing jobs, and sends the scheduler this terminal's credentials for them.
pub async fn reattach(folder: &Folder, selection: &Selection) -> Result<(Session, Vec<JobView>)> {
    let ids = selected_ids(folder, selection).await?;
    // A mistake in the config file must not keep anybody from their running jobs.
    let credentials = Project::load(folder)
        .map_or_else(|_| SessionCredentials::default(), |project| project.session_credentials());
    let location = DaemonLocation::Here(DaemonMode::Command);
    let mut session = Session::open(&folder.address()?, location, credentials).await?;
    let jobs = session.jobs(ids.iter().copied()).await?;
    let credentials = session.offer_environment(ids);
    session.call(&AddCredentials(credentials)).await?;
    if terminal::is_interactive() && !jobs.iter().all(JobView::has_ended) {
        connect_machines(&mut session, WaitFor::AnyMachine).await?;
    }
    Ok((session, jobs))
}

async fn selected_ids(folder: &Folder, selection: &Selection) -> Result<Vec<JobId>> {
    let address = folder.address()?;
    let jobs = reading::require_jobs(&address, reading::peek(&address, selection).await?)?;
    Ok(jobs.iter().map(|job| job.id).collect())
}
