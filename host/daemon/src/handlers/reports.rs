//! Renders the HTML report and the trace, and finds the output that explains a failure.

use std::sync::Arc;

use itertools::Itertools;
use schedhost_api::{
    ApiError,
    requests::{GetErrorOutput, GetHtmlReport, GetTrace},
};
use schedhost_core::{Event, Job, JobId, Rental, Round, State};
use schedhost_fleet::{Mask, Secrets};
use schedhost_report::History;
use schedhost_runtime::{StateFolder, curves, now};
use schedhost_store::Store;
use tokio::task::spawn_blocking;

use crate::{error::Result, records::Records, views::job::JobViews};

pub(crate) async fn error_output(
    records: Arc<Records>,
    GetErrorOutput { job, secrets }: GetErrorOutput,
) -> Result<Option<String>> {
    let read = move |store: &Store, state: &StateFolder| {
        Ok(find_error_output(&read_job(store, job)?, state, &secrets))
    };
    records.read(read).await
}

pub(crate) async fn html(
    records: Arc<Records>,
    GetHtmlReport { jobs, secrets }: GetHtmlReport,
) -> Result<String> {
    let render = move |stored: &[StoredHistory], state: &StateFolder| {
        let mut histories = stored.iter().map(StoredHistory::borrow).collect_vec();
        // Reading logs is slow, so it is done only for the jobs that the report shows in detail.
        let detailed = schedhost_report::detailed_jobs(&histories);
        let from_logs = detailed.into_iter().map(|&History { job, .. }| {
            (job.id, find_error_output(job, state, &secrets), curves(job, &state.job(job.id)))
        });
        let from_logs = from_logs.collect_vec();
        for history in &mut histories {
            if let Some((_, error, curves)) =
                from_logs.iter().find(|(id, ..)| *id == history.job.id)
            {
                history.error_output = error.as_deref();
                history.logged = Some(curves);
            }
        }
        schedhost_report::html(&histories, now())
    };
    read_and_render(records, jobs, render).await
}

pub(crate) async fn trace(
    records: Arc<Records>,
    GetTrace { jobs, width }: GetTrace,
) -> Result<String> {
    let render = move |stored: &[StoredHistory], _: &StateFolder| {
        let histories = stored.iter().map(StoredHistory::borrow).collect_vec();
        let gantt = schedhost_report::gantt(&histories, now(), width.into());
        format!("{gantt}\n{}", schedhost_report::summary(&histories, now()))
    };
    read_and_render(records, jobs, render).await
}

/// Reads the jobs' histories, and renders them once the state folder is free for other commands.
async fn read_and_render(
    records: Arc<Records>,
    jobs: Vec<JobId>,
    render: impl FnOnce(&[StoredHistory], &StateFolder) -> String + Send + 'static,
) -> Result<String> {
    let stored =
        records.read(move |store, state| StoredHistory::read_all(store, state, &jobs)).await?;
    let release_and_render = move || {
        records.release();
        render(&stored, records.state())
    };
    Ok(spawn_blocking(release_and_render).await?)
}

/// All that the store has about one job.
struct StoredHistory {
    job: Job,
    events: Vec<Event>,
    rounds: Vec<Round>,
    rentals: Vec<Rental>,
}

impl StoredHistory {
    fn read_all(store: &Store, state: &StateFolder, ids: &[JobId]) -> Result<Vec<Self>> {
        let mut views = JobViews::new(store, state);
        let read = |&id: &JobId| {
            Ok(Self {
                job: read_job(store, id)?,
                events: store.events(id)?.into_iter().map(|(_, event)| event).collect(),
                rounds: store.rounds(id)?,
                rentals: views.rentals_of(id)?,
            })
        };
        ids.iter().map(read).collect()
    }

    fn borrow(&self) -> History<'_> {
        let Self { job, events, rounds, rentals } = self;
        History { job, events, rounds, rentals, error_output: None, logged: None }
    }
}

fn read_job(store: &Store, id: JobId) -> Result<Job> {
    Ok(store.job(id)?.ok_or_else(|| ApiError::not_found(format!("there is no job {id}")))?)
}

/// Returns the end of the log of the first process to fail, or else of the last set-up command.
/// Returns `None` unless `known` has all of the job's secrets, so that they can be masked.
fn find_error_output(job: &Job, state: &StateFolder, known: &Secrets) -> Option<String> {
    if job.state() != State::Failed {
        return None;
    }
    let secret = |name: &String| Some((name.clone(), known.get(name)?.clone()));
    let secrets: Secrets = job.spec.secrets.iter().map(secret).collect::<Option<_>>()?;
    let code = job.ending.as_ref()?.exit_code?;
    let exits = job.latest_members().flat_map(|member| {
        let processes = member.processes.iter().enumerate();
        processes.filter_map(|(index, process)| Some((process.exit.as_ref()?, member.id, index)))
    });
    let failures = exits.filter(|(exit, ..)| exit.code == Some(code));
    let folder = state.job(job.id);
    let logs = match failures.min_by_key(|(exit, ..)| exit.at) {
        Some((_, member, index)) => folder.logs(member, index),
        None => job.latest_members().find_map(|member| folder.setup_logs(member.id).pop())?,
    };
    Some(Mask::of(secrets.values()).text(&logs.tail())).filter(|tail| !tail.is_empty())
}
