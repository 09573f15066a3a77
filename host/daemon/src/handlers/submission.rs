//! Quotes and queues batches of jobs.

use std::{collections::BTreeSet, sync::Arc};

use schedhost_api::{
    ApiError, ErrorCode, Projects, Scope, Selection,
    requests::{Batch, Quote, QuoteJobs, SubmitJobs, Submitted},
};
use schedhost_core::{Dependency, JobSpec, Submission};
use schedhost_runtime::current_environment;
use schedhost_spec::draft::Draft;
use schedhost_store::Store;
use tokio::task::spawn_blocking;

use crate::{
    admission::{Admitted, CloudFacts, admit, pricing},
    error::{Error, Result},
    scheduler::RunningScheduler,
    selection::select,
};

pub(crate) async fn quote(
    scheduler: Arc<RunningScheduler>,
    QuoteJobs(batch): QuoteJobs,
) -> Result<Quote> {
    let Admitted { drafts, .. } = validate(&scheduler, batch).await?;
    pricing::quote(&scheduler.engine, scheduler.records.state(), drafts).await
}

pub(crate) async fn submit(
    scheduler: Arc<RunningScheduler>,
    SubmitJobs { batch, environment, consent, without_optional_gpus }: SubmitJobs,
) -> Result<Submitted> {
    let projects = Projects::Only(batch.project.clone());
    let Admitted { mut drafts, warnings } = validate(&scheduler, batch).await?;
    if without_optional_gpus {
        pricing::drop_optional_gpus(&mut drafts);
    }
    if drafts.iter().flat_map(|draft| &draft.specs).any(JobSpec::may_rent) {
        match consent {
            Some(limit) => pricing::apply_limit(&mut drafts, &limit),
            None if pricing::needs_consent(scheduler.engine.accounts().await?.budget) => {
                let message = "nothing was rented; agree to a quote first, or set `total` in \
                               schedhost.toml's [budget]";
                return Err(ApiError::new(ErrorCode::ConsentRequired, message).into());
            }
            None => {}
        }
    }
    let submissions =
        scheduler.records.read(|store, _| with_dependencies(store, projects, drafts)).await?;
    let environment = environment.unwrap_or_else(|| current_environment().into());
    let jobs = scheduler.engine.submit(submissions, environment).await?;
    Ok(Submitted { jobs, warnings })
}

async fn validate(scheduler: &RunningScheduler, batch: Batch) -> Result<Admitted> {
    // A daemon that exits gives its requests only a moment. Until the jobs reach the engine, it can
    // still tell the client to ask the next daemon.
    tokio::select! {
        admitted = open_clouds_and_admit(scheduler, batch) => admitted,
        () = scheduler.engine.exited() => Err(ApiError::unavailable().into()),
    }
}

async fn open_clouds_and_admit(scheduler: &RunningScheduler, batch: Batch) -> Result<Admitted> {
    let mut clouds = CloudFacts::default();
    let renters = batch.jobs.iter().filter(|job| !job.mock && job.keys.clouds().next().is_some());
    let has_secrets = renters.clone().any(|job| !job.keys.secrets.0.is_empty());
    let wanted: BTreeSet<_> = renters.flat_map(|job| job.keys.clouds()).collect();
    if !wanted.is_empty() {
        // Every cloud is opened, because a job must not carry the key of any of them.
        for (name, adapter) in scheduler.engine.open_clouds().await? {
            match adapter {
                Ok(adapter) => clouds.add(&name, &adapter),
                Err(error) if has_secrets || wanted.contains(&name) => return Err(error.into()),
                Err(_) => {}
            }
        }
    }
    let plugins = scheduler.engine.plugins().clone();
    let state = scheduler.records.state().clone();
    let validate = move || {
        let blob_store = state.blob_store()?;
        Ok(admit(&batch, &plugins, &blob_store, &clouds).map_err(ApiError::invalid)?)
    };
    spawn_blocking(validate).await?
}

/// Turns drafts into submissions. A name in `after` means a job of this batch if there is one, and
/// otherwise an earlier job of the same project.
fn with_dependencies(
    store: &Store,
    projects: Projects,
    drafts: Vec<Draft>,
) -> Result<Vec<Submission>> {
    let mut selection = Selection { scope: Scope::Current, projects, ..Selection::default() };
    let mut submissions = Vec::new();
    let mut earlier = Vec::new();
    for Draft { name, specs, max_parallel, after: names } in drafts {
        let mut after = Vec::new();
        for other in names {
            if let Some(index) = earlier.iter().position(|name| *name == other) {
                after.push(Dependency::Earlier(index));
                continue;
            }
            let explain = |Error(error)| {
                let context =
                    format!("job {name} comes after {other}, which is not part of this run");
                ApiError::new(error.code, format!("{context}: {error}"))
            };
            selection.names = vec![other.clone()];
            let jobs = select(store, &selection, None, usize::MAX).map_err(explain)?.jobs;
            after.extend(jobs.iter().rev().map(|job| Dependency::Job(job.id)));
        }
        earlier.push(name);
        submissions.push(Submission { specs, max_parallel, after });
    }
    Ok(submissions)
}
