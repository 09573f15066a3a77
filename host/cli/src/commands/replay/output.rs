//! Prints a replay's preview and its results.

use std::{io, path::Path};

use itertools::Itertools;
use schedhost_api::views::JobView;
use schedhost_compat::tgs::Measurement;
use schedhost_core::{PlannedProcess, State, counted};
use schedhost_fleet::command_line;
use serde_json::{Value, json};

use super::Arrival;
use crate::{
    args::Format,
    output::{
        json,
        terminal::{print, sanitize, say, warn},
        text,
    },
};

/// Prints each job with its planned processes.
pub fn preview(
    arrivals: &[Arrival],
    plans: &[Vec<PlannedProcess>],
    format: Format,
) -> io::Result<()> {
    let jobs = arrivals.iter().zip(plans);
    if format.json {
        let job = |(Arrival { task, due, spec, .. }, plan): (&Arrival, &Vec<PlannedProcess>)| {
            let process =
                |p: &PlannedProcess| json!({ "rank": p.rank, "argv": p.argv, "env": p.env });
            json!({
                "job_id": task.id,
                "name": spec.name,
                "submit_time": due.as_secs_f64(),
                "model_name": task.model,
                "batch_size": task.batch_size,
                "iterations": task.iterations,
                "gpu_requests": task.gpus,
                "priority": task.class.name(),
                "processes": plan.iter().map(process).collect::<Value>(),
            })
        };
        return json::print(&json!({ "jobs": jobs.map(job).collect::<Value>() }));
    }
    for (Arrival { task, due, spec, .. }, plan) in jobs {
        let commands =
            plan.iter().map(|process| format!("\n  {}", command_line(&process.argv))).join("");
        let name = &spec.name;
        let time = due.as_secs_f64();
        let model = &task.model;
        let class = task.class;
        print(sanitize(&format!(
            "{name} at {time} s: {model}, {class}, {}{commands}",
            counted(task.gpus.into(), "GPU")
        )))?;
    }
    say("Nothing was run. Folders, devices and ports are examples: they are chosen \
         when a job starts.");
    Ok(())
}

pub fn results(
    jobs: &[JobView],
    rows: &[Measurement],
    file: &Path,
    format: Format,
) -> io::Result<()> {
    let succeeded = jobs.iter().filter(|job| job.state == State::Succeeded);
    let silent = succeeded.filter(|job| !job.metrics.contains_key("throughput")).collect_vec();
    if let Some(first) = silent.first() {
        let count = silent.len();
        let first = text::label(first);
        warn(format_args!(
            "jobs that reported no throughput have no row: {count}, such as {first}"
        ));
    }
    say(format_args!("The results are in {}.", file.display()));
    if !format.json {
        return print(text::jobs_table(jobs));
    }
    let mut document = json::jobs(jobs);
    document["results"] = json!(rows);
    document["results_file"] = file.to_string_lossy().into();
    json::print(&document)
}
