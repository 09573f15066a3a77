//! Commands that act on jobs, and so need a scheduler: `wait`, `resume` and `kill`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use dialoguer::Confirm;
use itertools::Itertools;
use schedhost_core::{JobId, Signal, Stage};
use schedhost_runtime::{
    DaemonMode,
    protocol::{JobStatus, Scope, Selection, SessionCredentials},
};

use super::watch::{JobWatcher, with_final_costs};
use crate::{
    args::{Format, Jobs, Kill, View},
    configuration,
    follow::{Followed, Follower},
    output::{
        json,
        progress::Progress,
        terminal::{self, say},
        text,
    },
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    reading::{self, JobView},
    session::{DaemonLocation, Session},
    signals,
};

pub async fn wait(folder: &Folder, jobs: &Jobs, format: Format) -> Result<ExitCode> {
    let view = View { format, ..View::default() };
    let (session, jobs) = reattach(folder, &folder.select(jobs, Scope::Current)).await?;
    JobWatcher::begin(&view)?.observe(session, jobs).await
}

pub async fn resume(folder: &Folder, jobs: &Jobs, view: &View) -> Result<ExitCode> {
    let project = Project::load(folder)?;
    let ids = selected_ids(folder, &folder.select_own(jobs, Scope::Current)).await?;
    // The config is sent again, as a job may have failed on a machine setting that is now fixed.
    let configuration = configuration::load(&PluginLookup::new(&project)?, None)?;
    let mut session = JobWatcher::session(&project, view).await?;
    let queue = async {
        session.configure(&configuration).await?;
        if terminal::is_interactive() {
            session.connect_machines(false).await?;
        }
        let jobs = session.statuses(ids.iter().copied()).await?;
        let credentials = session.offer_environment(&jobs);
        let watcher = JobWatcher::begin(view)?;
        session
            .request(async |client| client.resume(ids.clone(), credentials.clone()).await)
            .await?;
        Ok((watcher, session.statuses(ids.iter().copied()).await?))
    };
    match queue.await {
        Ok((watcher, jobs)) => watcher.follow_own(session, jobs).await,
        Err(error) => session.close().await.and(Err(error)),
    }
}

pub async fn kill(folder: &Folder, Kill { jobs, signal, yes, format }: &Kill) -> Result<ExitCode> {
    let state = folder.state()?;
    let mut entries = reading::peek(&state, &folder.select_own(jobs, Scope::Unended)).await?;
    let (ended, unended): (Vec<_>, Vec<_>) =
        entries.iter().map(|entry| &entry.job).partition(|job| job.ending.is_some());
    ended.into_iter().for_each(|job| say(text::ending(job)));
    let ids = unended.iter().map(|job| job.id).collect_vec();
    let mut interruption = None;
    if ids.is_empty() {
        say("There is nothing to kill.");
    } else {
        if jobs.names.is_empty() && jobs.tags.is_empty() && !yes {
            confirm(&entries)?;
        }
        let (session, jobs) = reattach(folder, &Selection::of(ids)).await?;
        let cancelled =
            session.close_after(async |session| send(session, jobs, *signal).await).await?;
        if let Some(followed) = cancelled {
            entries = followed.entries;
            interruption = followed.signal;
        }
    }
    if format.json {
        json::print(&json::jobs(&entries, &state, false))?;
    }
    Ok(signals::exit_status(interruption))
}

/// Sends the signal to the jobs. If the signal cancels them, follows them until they end.
async fn send(
    session: &mut Session,
    jobs: Vec<JobStatus>,
    signal: Signal,
) -> Result<Option<Followed>> {
    let mut follower = Follower::read_only()?;
    let reason = format!("killed with signal {signal}");
    let ids = jobs.iter().map(|status| status.job.id).collect_vec();
    session.request(async |client| client.signal(ids.clone(), signal, &reason).await).await?;
    if signal.cancels() {
        let followed = follower.follow(session, jobs, &mut Progress::new(None, false)).await?;
        return with_final_costs(session, followed).await.map(Some);
    }
    for JobStatus { job, .. } in &jobs {
        let runs = job.latest_members().any(|member| member.stage == Stage::Running);
        let outcome = if runs { "was sent" } else { "has no process yet, and missed" };
        say(format_args!("{} {outcome} {signal}", text::label(job)));
    }
    Ok(None)
}

fn confirm(entries: &[JobView]) -> Result<()> {
    let count = entries.len();
    ensure!(
        terminal::is_interactive(),
        "this would kill all {count} jobs; name some, or add --yes"
    );
    say(text::jobs_table(entries));
    ensure!(
        Confirm::new().with_prompt("Kill all of these?").default(false).interact()?,
        "nothing was killed"
    );
    Ok(())
}

/// Opens a session for existing jobs, and sends the scheduler this terminal's credentials for them.
pub async fn reattach(folder: &Folder, selection: &Selection) -> Result<(Session, Vec<JobStatus>)> {
    let ids = selected_ids(folder, selection).await?;
    // A mistake in the config file must not keep anybody from their running jobs.
    let credentials = Project::load(folder)
        .map_or_else(|_| SessionCredentials::default(), |project| project.session_credentials());
    let mut session =
        Session::open(&folder.state()?, DaemonLocation::Here(DaemonMode::Command), credentials)
            .await?;
    let jobs = session.statuses(ids.iter().copied()).await?;
    let credentials = session.offer_environment(&jobs);
    session.request(async |client| client.add_credentials(credentials.clone()).await).await?;
    if terminal::is_interactive() && jobs.iter().any(|status| status.job.ending.is_none()) {
        session.connect_machines(false).await?;
    }
    Ok((session, jobs))
}

async fn selected_ids(folder: &Folder, selection: &Selection) -> Result<Vec<JobId>> {
    let state = folder.state()?;
    let entries = reading::require_jobs(&state, reading::peek(&state, selection).await?)?;
    Ok(entries.iter().map(|entry| entry.job.id).collect())
}
