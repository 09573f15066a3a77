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

use super::attend::{Attendance, with_final_costs};
use crate::{
    args::{Format, Jobs, Kill, View},
    follow::{Followed, Follower},
    output::{
        json,
        progress::Progress,
        terminal::{self, say},
        text,
    },
    plugin_lookup::Lookup,
    project::{Folder, Project},
    reading::{self, Entry},
    session::{Hosting, Session},
    signals,
};

pub async fn wait(folder: &Folder, jobs: &Jobs, format: Format) -> Result<ExitCode> {
    let view = View { format, ..View::default() };
    let (session, jobs) = reattach(folder, &folder.select(jobs, Scope::Current)).await?;
    Attendance::begin(&view)?.observe(session, jobs).await
}

pub async fn resume(folder: &Folder, jobs: &Jobs, view: &View) -> Result<ExitCode> {
    let project = Project::load(folder)?;
    let ids = chosen(folder, &folder.select_own(jobs, Scope::Current)).await?;
    // A job may have failed for something in the machines' description that has been mended since.
    let configuration = Lookup::new(&project)?.configuration(None)?;
    let mut session = Attendance::session(&project, view).await?;
    let queue = async {
        session.configure(&configuration).await?;
        if terminal::is_interactive() {
            session.meet_machines(false).await?;
        }
        let jobs = session.statuses(ids.iter().copied()).await?;
        let (memory, attendance) = (session.offer_environment(&jobs), Attendance::begin(view)?);
        session.ask(async |client| client.resume(ids.clone(), memory.clone()).await).await?;
        Ok((attendance, session.statuses(ids.iter().copied()).await?))
    };
    match queue.await {
        Ok((attendance, jobs)) => attendance.own(session, jobs).await,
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
        let cancelled = session.close_after(async |it| send(it, jobs, *signal).await).await?;
        if let Some(followed) = cancelled {
            (entries, interruption) = (followed.entries, followed.signal);
        }
    }
    if format.json {
        json::print(&json::jobs(&entries, &state, false))?;
    }
    Ok(signals::exit_status(interruption))
}

/// If the signal cancels the jobs, follows them to their end.
async fn send(
    session: &mut Session,
    jobs: Vec<JobStatus>,
    signal: Signal,
) -> Result<Option<Followed>> {
    let (mut follower, reason) = (Follower::onlooker()?, format!("killed with signal {signal}"));
    let ids = jobs.iter().map(|status| status.job.id).collect_vec();
    session.ask(async |client| client.signal(ids.clone(), signal, &reason).await).await?;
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

fn confirm(entries: &[Entry]) -> Result<()> {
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

/// Opens a session for existing jobs, and gives the scheduler what this terminal knows for them.
pub async fn reattach(folder: &Folder, selection: &Selection) -> Result<(Session, Vec<JobStatus>)> {
    let ids = chosen(folder, selection).await?;
    // A mistake in the config file must not keep anybody from their running jobs.
    let memory = Project::load(folder)
        .map_or_else(|_| SessionCredentials::default(), |project| project.memory());
    let mut session =
        Session::open(&folder.state()?, Hosting::Here(DaemonMode::Command), memory).await?;
    let jobs = session.statuses(ids.iter().copied()).await?;
    let memory = session.offer_environment(&jobs);
    session.ask(async |client| client.remember(memory.clone()).await).await?;
    if terminal::is_interactive() && jobs.iter().any(|status| status.job.ending.is_none()) {
        session.meet_machines(false).await?;
    }
    Ok((session, jobs))
}

async fn chosen(folder: &Folder, selection: &Selection) -> Result<Vec<JobId>> {
    let state = folder.state()?;
    let entries = reading::some(&state, reading::peek(&state, selection).await?)?;
    Ok(entries.iter().map(|entry| entry.job.id).collect())
}
