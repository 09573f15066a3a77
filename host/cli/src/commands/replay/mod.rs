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
use schedhost_compat::tgs::Class;
use schedhost_core::{JobId, PlannedProcess, Signal, State, Submission, Timestamp};
use schedhost_runtime::{DaemonMode, now, protocol::JobStatus};
use serde_json::Map;

use super::{dry_run, watch::exit_status};
use crate::{
    args::replay::Replay,
    configuration,
    follow::{Follower, Observer},
    output::{
        report,
        terminal::{say, warn},
    },
    output_file::{OutputFile, OutputKind},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    reading::JobView,
    session::{DaemonLocation, Session},
    signals::Signals,
};

pub async fn replay(args: &Replay, project: Option<&Path>) -> Result<ExitCode> {
    let project = Project::load(&Folder::locate(project)?)?;
    let lookup = PluginLookup::new(&project)?;
    let configuration = configuration::load(&lookup, Some((&args.plugin, Map::new())))?;
    let mut arrivals = arrivals::read(args, &project, &lookup)?;
    let plan = |Arrival { task, spec, .. }: &Arrival| -> Result<Vec<PlannedProcess>> {
        let planned = dry_run::example_plan(spec, &lookup)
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

    super::submit::record_files(&project, arrivals.iter_mut().map(|arrival| &mut arrival.spec))?;
    let results = Results::new(args)?;
    let taken = [("the trace", args.trace.as_path()), ("the results", results.path())];
    let output_file = |path| OutputFile::new(path, OutputKind::Report, &taken, args.force);
    let report_file = args.report.as_deref().map(output_file).transpose()?;
    let unwritable = || format!("cannot write the rows for {}", results.path().display());

    let location = DaemonLocation::Here(DaemonMode::Command);
    let mut session =
        Session::open(&project.state, location, project.session_credentials()).await?;
    let played = async {
        session.configure(&configuration).await?;
        // Connecting must not count as the first job's waiting.
        session.connect_machines(false).await?;
        let began = now();
        let mut replayer = Replayer {
            session: &mut session,
            follower: Follower { signals: Signals::catch()?, owns_jobs: true, since: began },
            observer: ReplayObserver::new(began, results.begin()?),
            entries: BTreeMap::new(),
        };
        let signal = replayer.play(&arrivals, began).await?;
        let rows = replayer.observer.into_rows().with_context(unwritable)?;
        anyhow::Ok((replayer.entries.into_values().collect_vec(), rows, signal))
    };
    let played = played.await;
    let closed = session.close().await;
    let (entries, rows, signal) = played?;
    let has_succeeded =
        signal.is_none() && entries.iter().all(|entry| entry.job.state() == State::Succeeded);
    let path = results.finish(has_succeeded)?;

    if entries.iter().any(|entry| entry.job.ending.is_none()) {
        say("The submitted jobs go on; `schedhost wait` follows them, and `kill` cancels them.");
    }
    let reported = report_file.map(|file| report::write_html(&entries, &project.state, &file));
    output::results(&entries, &rows, path, &project.state, args.format).ok();
    closed.and(reported.transpose())?;
    Ok(exit_status(&entries, signal))
}

/// A replay under way.
struct Replayer<'a> {
    session: &'a mut Session,
    follower: Follower,
    observer: ReplayObserver<'a>,
    entries: BTreeMap<JobId, JobView>,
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
        let submission = |Arrival { spec, .. }: &Arrival| Submission {
            specs: vec![spec.clone()],
            max_parallel: None,
            after: Vec::new(),
        };
        let submissions = arrivals.iter().map(submission).collect_vec();
        let ids =
            self.session.request(async |client| client.submit(submissions.clone()).await).await?;
        for (&id, Arrival { task, .. }) in ids.iter().zip(arrivals) {
            self.observer.watch(id, task);
        }
        let jobs = self.session.statuses(ids).await?;
        self.session.offer_environment(&jobs);
        // A job that no machine could hold may have ended already, and will not be followed.
        jobs.iter().for_each(|status| self.observer.job(&status.job));
        self.entries.extend(jobs.into_iter().map(|status| (status.job.id, status.into())));
        Ok(())
    }

    /// Follows the jobs until the given time or, with `None`, until they end.
    async fn follow(&mut self, until: Option<Timestamp>) -> Result<Option<Signal>> {
        self.observer.until = until;
        let is_open = |entry: &&JobView| entry.job.ending.is_none();
        if !self.observer.should_stop() && self.entries.values().any(|entry| is_open(&entry)) {
            let status = |entry: &JobView| JobStatus {
                job: entry.job.clone(),
                waiting: None,
                rentals: Vec::new(),
            };
            let open = self.entries.values().filter(is_open).map(status).collect();
            let followed = self.follower.follow(self.session, open, &mut self.observer).await?;
            self.follower.since = now();
            self.entries.extend(followed.entries.into_iter().map(|entry| (entry.job.id, entry)));
            if followed.signal.is_some() {
                return Ok(followed.signal);
            }
        }
        let rest = until.map(|due| due.since(now())).unwrap_or_default();
        Ok(tokio::time::timeout(rest, self.follower.signals.next()).await.ok())
    }
}
