//! Lists, signals and resumes jobs.

use std::sync::Arc;

use itertools::Itertools;
use schedhost_api::{
    ApiError, Scope,
    requests::{JobPage, ListJobs, ResumeJobs, SignalJobs},
};
use schedhost_core::{Job, State};
use schedhost_runtime::StateFolder;
use schedhost_store::{Filter, Store};

use crate::{
    error::Result,
    records::Records,
    scheduler::RunningScheduler,
    selection::select,
    views::{job::JobViews, usage},
};

pub(crate) async fn list(scheduler: Arc<RunningScheduler>, request: ListJobs) -> Result<JobPage> {
    let mut page = read_page(&scheduler.records, request).await?;
    let unended = page.jobs.iter_mut().filter(|job| !job.has_ended()).collect_vec();
    if !unended.is_empty() {
        let ids = unended.iter().map(|job| job.id).collect();
        for (job, reason) in unended.into_iter().zip(scheduler.engine.why_waiting(ids).await?) {
            job.reason = reason;
        }
    }
    if page.jobs.iter().any(|job| job.activity.is_some()) {
        let sampled = scheduler.engine.usage().await?;
        usage::add_to_jobs(&mut page.jobs, sampled.into_values().flatten());
    }
    Ok(page)
}

pub(crate) async fn list_offline(records: Arc<Records>, request: ListJobs) -> Result<JobPage> {
    // This makes a plain `ps` fast in a project where nothing runs.
    let selection = &request.selection;
    if selection.names.is_empty()
        && selection.scope == Scope::Unended
        && records.have_all_ended()?
    {
        return Ok(JobPage::default());
    }
    let mut page = read_page(&records, request).await?;
    page.is_stale = page.jobs.iter().any(|job| !job.has_ended());
    for job in &mut page.jobs {
        if job.state == State::Queued && job.activity.is_none() {
            job.reason = Some("waits for a scheduler".into());
        }
    }
    Ok(page)
}

async fn read_page(records: &Records, request: ListJobs) -> Result<JobPage> {
    let ListJobs { selection, detail, limit, cursor } = request;
    let limit = limit.unwrap_or(ListJobs::MAX_LIMIT);
    if !(1..=ListJobs::MAX_LIMIT).contains(&limit) {
        let message = format!("`limit` must be from 1 to {}", ListJobs::MAX_LIMIT);
        return Err(ApiError::invalid(message).into());
    }
    let read = move |store: &Store, state: &StateFolder| {
        let page = select(store, &selection, cursor, limit)?;
        let mut views = JobViews::new(store, state);
        let jobs = page.jobs.iter().map(|job| views.view(job, detail)).try_collect()?;
        Ok(JobPage { jobs, next: page.next, is_stale: false })
    };
    records.read(read).await
}

pub(crate) async fn signal(
    scheduler: Arc<RunningScheduler>,
    SignalJobs { jobs, signal, reason }: SignalJobs,
) -> Result<()> {
    Ok(scheduler.engine.signal(jobs, signal, reason).await?)
}

pub(crate) async fn resume(
    scheduler: Arc<RunningScheduler>,
    ResumeJobs { jobs, rounds, credentials }: ResumeJobs,
) -> Result<()> {
    if let Some(rounds) = rounds {
        let ids = jobs.clone();
        let check = move |store: &Store, state: &StateFolder| {
            let unended =
                Filter { states: Some(vec![State::Queued, State::Running]), ..Filter::default() };
            let unended: Vec<Job> = store.find(&unended)?.try_collect()?;
            for job in ids.into_iter().filter_map(|id| store.job(id).transpose()) {
                let job = job?;
                if let Some(why) = why_not_extended(&job, rounds, &unended, state) {
                    let message = format!("job {} cannot go on to round {rounds}: {why}", job.id);
                    return Err(ApiError::invalid(message).into());
                }
            }
            Ok(())
        };
        scheduler.records.read(check).await?;
    }
    Ok(scheduler.engine.resume(jobs, rounds, credentials).await?)
}

fn why_not_extended(
    job: &Job,
    rounds: u32,
    unended: &[Job],
    state: &StateFolder,
) -> Option<String> {
    let committed = job.training.committed;
    let model = state.job(job.id).model(job).filter(|_| job.state() == State::Succeeded);
    if job.spec.local_sgd.is_none() {
        Some("it is not a local-SGD job; leave out `--rounds`".into())
    } else if !job.state().has_ended() {
        Some("it has not ended; wait for it, or kill it first".into())
    } else if rounds <= committed {
        Some(format!("it has completed {committed} already; `--rounds` is the new total"))
    } else if let Some(later) = unended.iter().find(|other| other.after.contains(&job.id)) {
        Some(format!("job {} still needs its results; wait for that job, or kill it", later.id))
    } else {
        let missing = model.filter(|model| !model.exists());
        missing.map(|model| format!("its model is gone; put it back at {}", model.display()))
    }
}
