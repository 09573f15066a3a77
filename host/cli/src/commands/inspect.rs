//! The read-only commands: `ps`, `show`, `logs`, `rentals` and `report`.

use std::{io::Write, process::ExitCode};

use anyhow::{Result, ensure};
use itertools::Itertools;
use schedhost_api::{Scope, Selection, requests::Detail, views::JobView};
use schedhost_daemon::Address;

use super::control::reattach;
use crate::{
    args::{Format, JobSelector, Logs, Ps, renting::Rentals},
    follow::Follower,
    output::{
        json,
        logs::{LogOptions, LogPrinter},
        rentals, report,
        terminal::{Stdout, print, say},
        text,
    },
    output_file::OutputFile,
    project::Folder,
    reading,
    session::Session,
    signals,
};

pub async fn ps(folder: &Folder, Ps { jobs, all, sort, format }: Ps) -> Result<()> {
    let address = folder.address()?;
    let scope = match sort {
        _ if all => Scope::All,
        Some(_) => Scope::Current,
        None => Scope::Unended,
    };
    let detail = if format.json { Detail::Rounds } else { Detail::Summary };
    let mut jobs = reading::read(&address, &folder.select(&jobs, scope), detail).await?;
    if let Some(ranking) = &sort {
        ranking.sort(&mut jobs)?;
    }
    if format.json {
        json::print(&json::jobs(&jobs))?;
    } else if !jobs.is_empty() {
        print(text::ranked_jobs_table(&jobs, sort.as_ref().map(|ranking| &*ranking.metric)))?;
    } else if !address.is_in_use() {
        say("No job has been run here; -C names another project.");
    } else if all {
        say("No jobs.");
    } else {
        say("No job is queued or running; --all lists those that have ended.");
    }
    Ok(())
}

pub async fn show(folder: &Folder, jobs: &JobSelector, format: Format) -> Result<()> {
    let selection = folder.select(jobs, Scope::Current);
    let jobs = read_some(&folder.address()?, &selection, Detail::RoundsAndNotes).await?;
    if format.json {
        return Ok(json::print(&json::jobs_with_notes(&jobs))?);
    }
    Ok(print(jobs.iter().map(text::details).join("\n\n"))?)
}

pub async fn rentals(folder: &Folder, args: &Rentals) -> Result<()> {
    let selection = folder.select(&args.jobs, Scope::All);
    let rented = reading::rentals(&folder.address()?, &selection).await?;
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

pub async fn report(folder: &Folder, jobs: &JobSelector, output: &OutputFile) -> Result<()> {
    let address = folder.address()?;
    let jobs = read_some(&address, &folder.select(jobs, Scope::Current), Detail::Summary).await?;
    report::write_html(&address, &jobs, output).await
}

/// Lists the selected jobs, and fails if there are none.
async fn read_some(
    address: &Address,
    selection: &Selection,
    detail: Detail,
) -> Result<Vec<JobView>> {
    reading::require_jobs(address, reading::read(address, selection, detail).await?)
}

pub async fn logs(folder: &Folder, args: &Logs) -> Result<ExitCode> {
    let address = folder.address()?;
    let selection = folder.select(&args.jobs, Scope::Current);
    let jobs = if args.follow {
        reading::require_jobs(&address, reading::peek(&address, &selection).await?)?
    } else {
        read_some(&address, &selection, Detail::Summary).await?
    };
    let follows = args.follow && !jobs.iter().all(JobView::has_ended);
    if !follows {
        check_rank_and_attempt(args, &jobs)?;
    }
    let options = LogOptions {
        rank: args.rank,
        attempt: args.attempt,
        first_attempts: jobs.iter().map(|job| (job.id, job.attempts.len())).collect(),
        // A job that never started a process has only its set-up output to show.
        setup: args.setup || (!follows && ranks(&jobs).is_empty()),
        tail: args.tail,
        shows_job_ids: jobs.len() > 1,
        stderr_only: false,
    };
    let mut printer = LogPrinter::new(&address, options);
    let interruption = if follows {
        let selection = Selection::of(jobs.iter().map(|job| job.id));
        let (session, jobs) = reattach(folder, &selection).await?;
        let mut follower = Follower::read_only()?;
        let follow = async |session: &mut Session| {
            printer.print_existing(&jobs).await?;
            follower.follow(session, jobs, &mut printer).await
        };
        session.close_after(follow).await?.signal
    } else {
        printer.print_existing(&jobs).await?;
        None
    };
    printer.finish();
    Ok(signals::exit_status(interruption))
}

fn check_rank_and_attempt(args: &Logs, jobs: &[JobView]) -> Result<()> {
    let ranks = ranks(jobs);
    if let Some(rank) = args.rank.filter(|_| !ranks.is_empty()) {
        ensure!(
            ranks.contains(&rank),
            "there is no rank {rank}; the ranks are {}",
            ranks.iter().join(", ")
        );
    }
    if let Some(attempt) = args.attempt {
        let count = jobs.iter().map(|job| job.attempts.len()).max().unwrap_or(0);
        ensure!(
            (1..=count).contains(&attempt),
            "there is no attempt {attempt}; there have been {count}"
        );
    }
    Ok(())
}

fn ranks(jobs: &[JobView]) -> Vec<u32> {
    let processes = jobs.iter().flat_map(|job| &job.members).flat_map(|member| &member.processes);
    processes.map(|process| process.rank).sorted().dedup().collect()
}
