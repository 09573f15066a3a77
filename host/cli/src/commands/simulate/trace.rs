//! Compares placement policies on a trace of jobs.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use schedhost_compat::{
    table,
    trace::{self, Entry},
};
use schedhost_core::{Timestamp, format_duration, one_line};
use schedhost_report::{Comparison, PolicyResults};
use schedhost_sandbox::{PlacementPlugin, Plugin};
use schedhost_sim::{Arrival, Cluster, Delays, Outcome, Statistics};
use serde_json::{Value, json};

use crate::{
    args::{
        plugins::PluginFlag,
        simulate::{Simulate, Trace},
    },
    output::{
        format, json, report,
        terminal::{print, warn},
    },
    output_file::{OutputFile, OutputKind},
};

const SKIPPED_SHOWN: usize = 5;
const PLOT_POINTS: usize = 240;
const COLUMNS: [&str; 10] = [
    "PLUGIN",
    "JOBS",
    "AVG JCT",
    "MEDIAN",
    "P95",
    "P99",
    "AVG WAIT",
    "MAKESPAN",
    "UTILISATION",
    "PREEMPTIONS",
];

pub fn compare(args: &Simulate, plugins: &[Plugin]) -> Result<()> {
    let Simulate { contenders, trace, .. } = args;
    let file = trace.file.as_deref().context("name the trace's CSV file")?;
    let cluster = trace.gpus.as_ref().or(trace.machines.as_ref());
    let cluster = cluster.context("say what to run it on, such as --gpus 64 or --machines 8x8")?;
    let output_file =
        |path| OutputFile::new(path, OutputKind::Report, &[("the trace", file)], args.force);
    let report_file = args.report.as_deref().map(output_file).transpose()?;
    let policies = contenders.0.iter().zip(plugins);
    let policies: Vec<_> = policies
        .map(|(contender, code)| PlacementPlugin::start(code, &contender.settings))
        .try_collect()?;

    let entries = read(file, trace)?;
    let (jobs, skipped): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|entry| entry.gpus <= cluster.gpus());
    warn_of_skipped(&skipped, file, cluster);
    ensure!(!jobs.is_empty(), "every job in {} needs more than {cluster}", file.display());
    let jobs = jobs.into_iter().map(arrival).collect_vec();

    let delays = Delays { resume: trace.preemption_cost, ..Delays::default() };
    let run = |(contender, policy)| {
        let outcome =
            schedhost_sim::replay(&jobs, cluster, policy, delays).map_err(|(at, error)| {
                anyhow!("{} into the trace, plugin {contender} {error}", format_duration(at))
            });
        outcome.map(|outcome| (contender, outcome))
    };
    let results: Vec<(&PluginFlag, Outcome)> =
        contenders.0.iter().zip(policies).map(run).try_collect()?;

    if args.format.json {
        let skipped = skipped
            .iter()
            .map(|job| json!({ "line": job.line, "name": job.name, "gpus": job.gpus }));
        let documents = results.iter().map(|(contender, outcome)| result(contender, outcome));
        json::print(&json!({
            "gpus": cluster.gpus(),
            "results": documents.collect::<Value>(),
            "skipped": skipped.collect::<Value>(),
        }))?;
    } else {
        print(format::table(
            COLUMNS,
            results.iter().map(|(contender, outcome)| row(contender, outcome)),
        ))?;
    }
    if let Some(report_file) = &report_file {
        let mut facts = vec![format!("{} jobs on {cluster}", jobs.len())];
        facts.push(match trace.preemption_cost {
            Duration::ZERO => "preemption is free".into(),
            cost => format!("a preemption costs {}", format_duration(cost)),
        });
        if !skipped.is_empty() {
            facts.push(format!("{} left out as too large", skipped.len()));
        }
        report::save(&page(file, facts, &results), report_file)?;
    }
    Ok(())
}

fn read(file: &Path, args: &Trace) -> Result<Vec<Entry>> {
    trace::read_in_unit(file, &args.columns, args.submit_unit).map_err(|error| match error {
        table::Error::NoColumn { .. } => anyhow!(
            "{error}. Say which is which, as in --column submit=NAME,duration=NAME,gpus=NAME"
        ),
        _ => error.into(),
    })
}

fn warn_of_skipped(skipped: &[Entry], file: &Path, cluster: &Cluster) {
    let file = file.display();
    let available = cluster.gpus();
    for Entry { line, name, gpus, .. } in skipped.iter().take(SKIPPED_SHOWN) {
        let job = name.as_ref().map_or("the job".into(), |n| format!("job {}", one_line(n, 80)));
        warn(format_args!(
            "{file}, line {line}: {job} needs {gpus} GPUs and the cluster has {available}, \
             so it is left out"
        ));
    }
    if skipped.len() > SKIPPED_SHOWN {
        warn(format_args!("{} jobs in all are too large, and left out", skipped.len()));
    }
}

fn arrival(Entry { line, name, submitted, duration, estimate, gpus, priority }: Entry) -> Arrival {
    let name = name.map_or_else(|| format!("line {line}"), |name| one_line(&name, 80));
    Arrival { name, at: Timestamp(0) + submitted, duration, estimate, gpus, priority }
}

fn result(contender: &PluginFlag, outcome: &Outcome) -> Value {
    let figures = outcome.figures();
    json!({
        "plugin": contender.name,
        "settings": contender.settings,
        "jobs": figures.jobs,
        "avg_jct_s": figures.avg_jct,
        "median_jct_s": figures.median_jct,
        "p95_jct_s": figures.p95_jct,
        "p99_jct_s": figures.p99_jct,
        "avg_wait_s": figures.avg_wait,
        "max_wait_s": figures.max_wait,
        "makespan_s": figures.makespan,
        "utilisation": figures.utilisation,
        "preemptions": figures.preemptions,
    })
}

fn row(contender: &PluginFlag, outcome: &Outcome) -> [String; COLUMNS.len()] {
    let figures @ Statistics { jobs, utilisation, preemptions, .. } = outcome.figures();
    let time = |seconds| format_duration(Duration::from_secs_f64(seconds));
    [
        contender.to_string(),
        jobs.to_string(),
        time(figures.avg_jct),
        time(figures.median_jct),
        time(figures.p95_jct),
        time(figures.p99_jct),
        time(figures.avg_wait),
        time(figures.makespan),
        format!("{:.1}%", utilisation * 100.0),
        preemptions.to_string(),
    ]
}

fn page(file: &Path, facts: Vec<String>, results: &[(&PluginFlag, Outcome)]) -> String {
    let span = results.iter().map(|(_, outcome)| outcome.makespan()).max().unwrap_or_default();
    let contestant = |(contender, outcome): &(&PluginFlag, Outcome)| {
        let figures = outcome.figures();
        let time = Duration::from_secs_f64;
        PolicyResults {
            name: contender.to_string(),
            average: time(figures.avg_jct),
            median: time(figures.median_jct),
            p95: time(figures.p95_jct),
            p99: time(figures.p99_jct),
            average_wait: time(figures.avg_wait),
            makespan: outcome.makespan(),
            utilisation: figures.utilisation,
            preemptions: figures.preemptions,
            completion_times: outcome.completion_times(),
            gpus_at_work: outcome.gpus_at_work(span, PLOT_POINTS),
            jobs_waiting: outcome.jobs_waiting(span, PLOT_POINTS),
        }
    };
    let title = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let policy_results = results.iter().map(contestant).collect();
    schedhost_report::comparison(&Comparison { title, facts, span, policy_results })
}
