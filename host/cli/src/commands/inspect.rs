//! The read-only commands: `ps`, `show`, `logs`, `rentals` and `report`.

use std::{io::Write, process::ExitCode};

use anyhow::{Result, ensure};
use itertools::Itertools;
use schedhost_core::Job;
use schedhost_runtime::{
    StateFolder,
    protocol::{Scope, Selection},
};

use super::control::reattach;
use crate::{
    args::{Format, Jobs, Logs, Ps, renting::Rentals},
    follow::{Follower, Observer},
    output::{
        json,
        logs::{LogOptions, LogPrinter},
        rentals, report,
        terminal::{Stdout, print, say},
        text,
    },
    output_file::OutputFile,
    project::Folder,
    reading::{self, JobView},
    session::Session,
    signals,
};

pub async fn ps(folder: &Folder, Ps { jobs, all, sort, format }: Ps) -> Result<()> {
    let state = folder.state()?;
    let scope = match sort {
        _ if all => Scope::All,
        Some(_) => Scope::Current,
        None => Scope::Unended,
    };
    let wants_rounds: fn(&Job) -> bool =
        if format.json { |job| job.spec.local_sgd.is_some() } else { |_| false };
    let mut entries = reading::read(&state, &folder.select(&jobs, scope), wants_rounds).await?;
    if let Some(ranking) = &sort {
        ranking.sort(&mut entries)?;
    }
    if format.json {
        json::print(&json::jobs(&entries, &state, false))?;
    } else if !entries.is_empty() {
        print(text::ranked_jobs_table(&entries, sort.as_ref().map(|ranking| &*ranking.metric)))?;
    } else if !state.is_in_use() {
        say("No job has been run here; -C names another project.");
    } else if all {
        say("No jobs.");
    } else {
        say("No job is queued or running; --all lists those that have ended.");
    }
    Ok(())
}

pub async fn show(folder: &Folder, jobs: &Jobs, format: Format) -> Result<()> {
    let state = folder.state()?;
    let entries = with_histories(&state, &folder.select(jobs, Scope::Current)).await?;
    if format.json {
        return Ok(json::print(&json::jobs(&entries, &state, true))?);
    }
    Ok(print(entries.iter().map(|entry| text::details(entry, &state)).join("\n\n"))?)
}

pub async fn rentals(folder: &Folder, args: &Rentals) -> Result<()> {
    let rented = reading::rentals(&folder.state()?, &folder.select(&args.jobs, Scope::All)).await?;
    if args.format.json {
        json::print(&serde_json::json!({ "rentals": rentals::rentals_json(&rented) }))?;
    } else if args.csv {
        Stdout.write_all(&rentals::rentals_csv(&rented)?)?;
    } else if rented.is_empty() {
        say("Nothing has been rented.");
    } else {
        print(rentals::rentals_table(&rented))?;
    }
    Ok(())
}

pub async fn report(folder: &Folder, jobs: &Jobs, output: &OutputFile) -> Result<()> {
    let state = folder.state()?;
    let entries = with_histories(&state, &folder.select(jobs, Scope::Current)).await?;
    report::write_html(&entries, &state, output)
}

async fn with_histories(state: &StateFolder, selection: &Selection) -> Result<Vec<JobView>> {
    reading::require_jobs(state, reading::read(state, selection, |_| true).await?)
}

pub async fn logs(folder: &Folder, args: &Logs) -> Result<ExitCode> {
    let state = folder.state()?;
    let selection = folder.select(&args.jobs, Scope::Current);
    let entries = if args.follow {
        reading::peek(&state, &selection).await?
    } else {
        reading::read(&state, &selection, |_| false).await?
    };
    let entries = reading::require_jobs(&state, entries)?;
    let jobs = || entries.iter().map(|JobView { job, .. }| job);
    let follows = args.follow && jobs().any(|job| job.ending.is_none());
    let ranks = jobs().flat_map(|job| &job.members).flat_map(|member| &member.processes);
    let ranks = ranks.map(|process| process.plan.rank).sorted().dedup().collect_vec();
    if let Some(rank) = args.rank.filter(|_| !follows && !ranks.is_empty()) {
        ensure!(
            ranks.contains(&rank),
            "there is no rank {rank}; the ranks are {}",
            ranks.iter().join(", ")
        );
    }
    if let Some(attempt) = args.attempt.filter(|_| !follows) {
        let count = jobs().map(|job| job.attempts.len()).max().unwrap_or(0);
        ensure!(
            (1..=count).contains(&attempt),
            "there is no attempt {attempt}; there have been {count}"
        );
    }
    let options = LogOptions {
        rank: args.rank,
        attempt: args.attempt,
        first_attempts: jobs().map(|job| (job.id, job.attempts.len())).collect(),
        // A job that never started a process has only its set-up output to show.
        setup: args.setup || (!follows && ranks.is_empty()),
        tail: args.tail,
        shows_job_ids: entries.len() > 1,
        stderr_only: false,
    };
    let mut printer = LogPrinter::new(&state, options);
    let interruption = if follows {
        let (session, jobs) = reattach(folder, &Selection::of(jobs().map(|job| job.id))).await?;
        let mut follower = Follower::read_only()?;
        let follow =
            async |session: &mut Session| follower.follow(session, jobs, &mut printer).await;
        session.close_after(follow).await?.signal
    } else {
        jobs().for_each(|job| printer.update(job));
        None
    };
    printer.print_new_output(true);
    Ok(signals::exit_status(interruption))
}

impl Observer for LogPrinter {
    fn job(&mut self, job: &Job) {
        self.update(job);
    }

    fn tick(&mut self) {
        self.print_new_output(false);
    }

    fn should_stop(&self) -> bool {
        self.is_pipe_closed
    }
}
