//! `replay`: submitting a TGS trace at its times, and recording its jobs' throughput.

mod arrivals;
mod audience;
mod output;
mod results;

use std::{collections::BTreeMap, path::Path, process::ExitCode};

use anyhow::{Context, Result};
use arrivals::Arrival;
use audience::Audience;
use itertools::Itertools;
use results::Results;
use schedhost_compat::tgs::Class;
use schedhost_core::{JobId, PlannedProcess, Signal, State, Submission, Timestamp};
use schedhost_runtime::{DaemonMode, now, protocol::JobStatus};
use serde_json::Map;

use super::{attend::exit_status, dry_run};
use crate::{
    args::replay::Replay,
    follow::{Follower, Observer},
    output::{
        report,
        terminal::{say, warn},
    },
    output_file::{Kind, OutputFile},
    plugin_lookup::Lookup,
    project::{Folder, Project},
    reading::Entry,
    session::{Hosting, Session},
    signals::Signals,
};

pub async fn replay(args: &Replay, project: Option<&Path>) -> Result<ExitCode> {
    let project = Project::load(&Folder::locate(project)?)?;
    let lookup = Lookup::new(&project)?;
    let configuration = lookup.configuration(Some((&args.plugin, Map::new())))?;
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
    let claim = |path| OutputFile::new(path, Kind::Report, &taken, args.force);
    let report_file = args.report.as_deref().map(claim).transpose()?;
    let unwritable = || format!("cannot write the rows for {}", results.path().display());

    let hosting = Hosting::Here(DaemonMode::Command);
    let mut session = Session::open(&project.state, hosting, project.memory()).await?;
    let played = async {
        session.configure(&configuration).await?;
        // Connecting must not count as the first job's waiting.
        session.meet_machines(false).await?;
        let began = now();
        let mut stage = Stage {
            session: &mut session,
            follower: Follower { signals: Signals::catch()?, owns_jobs: true, since: began },
            audience: Audience::new(began, results.begin()?),
            entries: BTreeMap::new(),
        };
        let signal = stage.play(&arrivals, began).await?;
        let rows = stage.audience.leave().with_context(unwritable)?;
        anyhow::Ok((stage.entries.into_values().collect_vec(), rows, signal))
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
struct Stage<'a> {
    session: &'a mut Session,
    follower: Follower,
    audience: Audience<'a>,
    entries: BTreeMap<JobId, Entry>,
}

impl<'a> Stage<'a> {
    /// Gives the signal that cut it short, after which no more jobs are submitted.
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
        let ids = self.session.ask(async |client| client.submit(submissions.clone()).await).await?;
        for (&id, Arrival { task, .. }) in ids.iter().zip(arrivals) {
            self.audience.watch(id, task);
        }
        let jobs = self.session.statuses(ids).await?;
        self.session.offer_environment(&jobs);
        // One that no machine could hold may have ended already, and will not be followed.
        jobs.iter().for_each(|status| self.audience.job(&status.job));
        self.entries.extend(jobs.into_iter().map(|status| (status.job.id, status.into())));
        Ok(())
    }

    /// Follows the jobs until a time or, with none, to their end.
    async fn follow(&mut self, until: Option<Timestamp>) -> Result<Option<Signal>> {
        self.audience.until = until;
        let is_open = |entry: &&Entry| entry.job.ending.is_none();
        if !self.audience.is_deserted() && self.entries.values().any(|entry| is_open(&entry)) {
            let status = |entry: &Entry| JobStatus {
                job: entry.job.clone(),
                waiting: None,
                rentals: Vec::new(),
            };
            let open = self.entries.values().filter(is_open).map(status).collect();
            let followed = self.follower.follow(self.session, open, &mut self.audience).await?;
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
