//! Uploads a batch of jobs, gets the user's consent to what it rents, and queues it.

use std::process::ExitCode;

use anyhow::Result;
use schedhost_api::{
    Configuration,
    requests::{Batch, SubmitJobs, Submitted},
    views::JobView,
};
use schedhost_core::JobSpec;
use schedhost_runtime::current_environment;

use super::{
    approval::{Prompts, approve},
    watch::JobWatcher,
};
use crate::{
    args::WatchOptions,
    drafting::DraftedJobs,
    login::{WaitFor, connect_machines},
    output::terminal::{self, warn},
    plugin_lookup::PluginLookup,
    session::Session,
    upload::upload_for,
};

/// Queues the jobs, and follows them as `options` says.
pub async fn submit(
    lookup: &PluginLookup<'_>,
    configuration: &Configuration,
    jobs: DraftedJobs,
    options: &WatchOptions,
    prompts: Prompts,
) -> Result<ExitCode> {
    let (watcher, session, jobs) = queue(lookup, configuration, jobs, options, prompts).await?;
    watcher.follow_own(session, jobs).await
}

/// Queues the jobs. This is the first half of [`submit`].
pub async fn queue<'a>(
    lookup: &PluginLookup<'_>,
    configuration: &Configuration,
    jobs: DraftedJobs,
    options: &'a WatchOptions,
    prompts: Prompts,
) -> Result<(JobWatcher<'a>, Session, Vec<JobView>)> {
    let may_rent = jobs.specs().any(JobSpec::may_rent);
    let uploads = upload_for(lookup, jobs.specs()).await?;
    let batch = lookup.project.batch(jobs.requests, uploads);
    let mut session = JobWatcher::session(lookup.project, options).await?;
    let queue = async {
        session.configure(configuration).await?;
        let mut request = submit_request(batch);
        if may_rent {
            approve(&mut session, &mut request, prompts).await?;
        }
        if prompts == Prompts::Allowed && terminal::is_interactive() {
            connect_machines(&mut session, WaitFor::AnyMachine).await?;
        }
        let watcher = JobWatcher::begin(options)?;
        Ok((watcher, send(&mut session, &request).await?))
    };
    match queue.await {
        Ok((watcher, jobs)) => Ok((watcher, session, jobs)),
        Err(error) => session.close().await.and(Err(error)),
    }
}

/// Returns the request for a batch, with this terminal's environment and with no consent to rent.
pub fn submit_request(batch: Batch) -> SubmitJobs {
    SubmitJobs { batch, environment: Some(current_environment().into()), ..SubmitJobs::default() }
}

/// Sends the request, and returns the new jobs in the order of their ids.
pub async fn send(session: &mut Session, request: &SubmitJobs) -> Result<Vec<JobView>> {
    let Submitted { jobs: ids, warnings } = session.call(request).await?;
    warnings.into_iter().for_each(warn);
    session.offer_environment(ids.clone());
    session.jobs(ids).await
}
