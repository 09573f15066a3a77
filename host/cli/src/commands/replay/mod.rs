//! `replay` submits a TGS trace's jobs at their times, and records their throughput.

mod arrivals;
mod observer;
mod output;
mod results;

use std::{collections::BTreeMap, path::Path, process::ExitCode};

use anyhow::{Context, Result};
use arrivals::Arrival;
use itertools::Itertools;
use observer::ReplayObserver;
use results::Results;
use schedhost_api::{requests::Batch, views::JobView};
use schedhost_compat::tgs::Class;
use schedhost_core::{JobId, PlannedProcess, Signal, State, Timestamp};
use schedhost_daemon::{DaemonMode, admission::example_plan};
use schedhost_runtime::now;
use serde_json::Map;

use super::{submit, watch::exit_status};
use crate::{
    args::replay::Replay,
    attachment::DaemonLocation,
    configuration,
    follow::{Follower, Observer},
    login::{WaitFor, connect_machines},
    output::{
        report,
        terminal::{say, warn},
    },
    output_file::{OutputFile, OutputKind},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    session::Session,
    signals::Signals,
    upload::upload_for,
};

pub async fn replay(args: &Replay, project: Option<&Path>) -> Result<ExitCode> {
    let project = Project::load(&Folder::locate(project)?)?;
    let lookup = PluginLookup::new(&project)?;
    let configuration = configuration::load(&lookup, Some((&args.plugin, Map::new())))?;
    let arrivals = arrivals::read(args, &project, &lookup)?;
    let plan = |Arrival { task, spec, .. }: &Arrival| -> Result<Vec<PlannedProcess>> {
        let planned = example_plan(spec, &project.example_machines(), &lookup.plugins)
            .with_context(|| format!("{}, line {}", args.trace.display(), task.line))?;
        Ok(planned.processes)
    };
    let wants_library = |arrival: &&Arrival| matches!(arrival.task.class, Class::High | Class::Low);
    if arrivals.iter().find(wants_library).is_some_and(|arrival| !arrival.has_library()) {
        warn(
            "without TGS's CUDA library nothing protects `high` jobs from `low` ones; \
             --tgs names a checkout in which it is built",
        );
    }
    if args.dry_run {
        let plans: Vec<_> = arrivals.iter().map(plan).try_collect()?;
        output::preview(&arrivals, &plans, args.format)?;
        return Ok(ExitCode::SUCCESS);
    }
    // A name that the launchers refuse should not come to light hours into the replay.
    for arrival in arrivals.iter().unique_by(|arrival| (&arrival.task.model, &arrival.task.image)) {
        plan(arrival)?;
    }

    let uploads = upload_for(&lookup, arrivals.iter().map(|arrival| &arrival.spec)).await?;
    let results = Results::new(args)?;
    let taken = [("the trace", args.trace.as_path()), ("the results", results.path())];
    let output_file = |path| OutputFile::new(path, OutputKind::Report, &taken, args.force);
    let report_file = args.report.as_deref().map(output_file).transpose()?;
    let unwritable = || format!("cannot write the rows for {}", results.path().display());

    let location = DaemonLocation::Here(DaemonMode::Command);
    let mut session =
        Session::open(&project.address, location, project.session_credentials()).await?;
    let played = async {
        session.configure(&configuration).await?;
        // Connecting must not count as the first job's waiting.
        connect_machines(&mut session, WaitFor::AnyMachine).await?;
        let began = now();
        let mut replayer = Replayer {
            session: &mut session,
            empty_batch: project.batch(Vec::new(), uploads),
            follower: Follower { signals: Signals::catch()?, owns_jobs: true, since: began },
            observer: ReplayObserver::new(began, results.begin()?),
            jobs: BTreeMap::new(),
        };
        let signal = replayer.play(&arrivals, began).await?;
        let rows = replayer.observer.into_rows().with_context(unwritable)?;
        anyhow::Ok((replayer.jobs.into_values().collect_vec(), rows, signal))
    };
    let played = played.await;
    let closed = session.close().await;
    let (jobs, rows, signal) = played?;
    let has_succeeded = signal.is_none() && jobs.iter().all(|job| job.state == State::Succeeded);
    let path = results.finish(has_succeeded)?;

    if !jobs.iter().all(JobView::has_ended) {
        say("The submitted jobs go on; `schedhost wait` follows them, and `kill` cancels them.");
    }
    let reported = match &report_file {
        Some(file) => report::write_html(&project.address, &jobs, file).await,
        None => Ok(()),
    };
    output::results(&jobs, &rows, path, args.format).ok();
    closed.and(reported)?;
    Ok(exit_status(&jobs, signal))
}

/// A replay under way.
struct Replayer<'a> {
    session: &'a mut Session,
    /// What the batches of all arrivals have in common.
    empty_batch: Batch,
    follower: Follower,
    observer: ReplayObserver<'a>,
    jobs: BTreeMap<JobId, JobView>,
}

impl<'a> Replayer<'a> {
    /// Submits each job when it is due, and follows them all. Returns the signal that interrupted
    /// the replay, after which no more jobs are submitted.
    async fn play(&mut self, arrivals: &'a [Arrival], began: Timestamp) -> Result<Option<Signal>> {
        for together in arrivals.chunk_by(|one, next| one.due == next.due) {
            match self.follow(Some(began + together[0].due)).await? {
                None => self.submit(together).await?,
                // The jobs are being cancelled.
                Some(Signal::Int) => return self.follow(None).await.map(|_| Some(Signal::Int)),
                signal => return Ok(signal),
            }
        }
        self.follow(None).await
    }

    async fn submit(&mut self, arrivals: &'a [Arrival]) -> Result<()> {
        let requests = arrivals.iter().map(|arrival| arrival.request.clone()).collect();
        let request = submit::submit_request(Batch { jobs: requests, ..self.empty_batch.clone() });
        let jobs = submit::send(self.session, &request).await?;
        for (job, Arrival { task, .. }) in jobs.into_iter().zip(arrivals) {
            self.observer.watch(job.id, task);
            // A job that no machine could hold may have ended already, and will not be followed.
            self.observer.job(&job).await?;
            self.jobs.insert(job.id, job);
        }
        Ok(())
    }

    /// Follows the jobs until the given time or, with `None`, until they end.
    async fn follow(&mut self, until: Option<Timestamp>) -> Result<Option<Signal>> {
        self.observer.until = until;
        let open = self.jobs.values().filter(|job| !job.has_ended()).cloned().collect_vec();
        if !self.observer.should_stop() && !open.is_empty() {
            let followed = self.follower.follow(self.session, open, &mut self.observer).await?;
            self.follower.since = now();
            self.jobs.extend(followed.jobs.into_iter().map(|job| (job.id, job)));
            if followed.signal.is_some() {
                return Ok(followed.signal);
            }
        }
        let rest = until.map(|due| due.since(now())).unwrap_or_default();
        Ok(tokio::time::timeout(rest, self.follower.signals.next()).await.ok())
    }
}
