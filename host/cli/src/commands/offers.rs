//! `offers` lists the clouds' offers in one table. It rents nothing, and needs no scheduler.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use itertools::Itertools;
use schedhost_core::{
    CloudCall, CloudOffer, CloudReply, JobSpec, Offer, Query, RentalRequirements, format_duration,
};
use schedhost_spec::config::{Command, GeneralFlags, Job, suggestion};

use crate::{
    args::renting::Offers,
    clouds::{Clouds, builtin_clouds},
    drafting::{KeyOrigin, draft_job},
    output::{
        json, rentals,
        terminal::{print, sanitize, say, warn},
    },
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
};
use schedhost_core::DataSource;
use schedhost_fleet::Packages;
use std::{fs, path::Path};

const DEFAULT_LIMIT: usize = 20;
/// How long a job with no `estimate` is taken to run.
const ASSUMED_RUN: Duration = Duration::from_hours(1);

pub async fn offers(folder: &Folder, args: Offers) -> Result<()> {
    let project = Project::load(folder)?;
    let lookup = PluginLookup::new(&project)?;
    let jobs = &project.config.jobs;
    let Offers { job: name, gpus, gpu, vram, cpus, memory, limit, format, rent } = args;
    let mut job = match &name {
        Some(name) => jobs.get(name).cloned().with_context(|| {
            format!("there is no job {name}; {}", suggestion(name, jobs.keys().map(String::as_str)))
        })?,
        None => {
            Job { command: Some(Command::Shell("true".into())), spot: Some(true), ..Job::default() }
        }
    };
    job.apply_general_flags(&GeneralFlags {
        gpus,
        gpu,
        vram,
        cpus,
        memory,
        ..GeneralFlags::default()
    });
    rent.apply_to(&mut job);
    if job.clouds().next().is_none() {
        let used = jobs.values().flat_map(Job::clouds);
        job.cloud.0 = project.config.clouds.keys().chain(used).unique().cloned().collect();
    }
    let names = job.clouds().unique().cloned().collect_vec();
    ensure!(
        !names.is_empty(),
        "name a cloud with --cloud ({}), or add a [clouds.NAME] table to schedhost.toml",
        builtin_clouds().join(", ")
    );
    let clouds = Clouds::open(&lookup, &names)?;
    let origin = if name.is_some() { KeyOrigin::ConfigFile } else { KeyOrigin::CommandLine };
    let draft = draft_job(&lookup, name.as_deref().unwrap_or("offers"), &job, origin)?;
    let mut spec = draft.specs.into_iter().next().context("the sweep has no jobs")?;
    spec.upload_bytes = data_bytes(&spec);
    spec.installs_packages = installs_packages(&spec);
    let traffic = spec.traffic();
    let roles = spec.roles.iter();
    let searches =
        roles.flat_map(|role| role.requirements.clouds.iter().map(move |cloud| (role, cloud)));
    let searches = searches.filter_map(|(role, cloud)| {
        let (spec, adapter) = clouds.0.get(cloud)?;
        let requirements =
            RentalRequirements { clouds: vec![cloud.clone()], ..role.requirements.clone() };
        let query = Query::new(&role.needs, &requirements, &spec.rules).with_traffic(traffic);
        Some(async move { (cloud, adapter.call(CloudCall::Offers(query.clone())).await, query) })
    });

    let mut cloud_offers = Vec::new();
    let mut faults = Vec::new();
    let mut has_answer = false;
    for (cloud, answer, query) in join_all(searches).await {
        match answer {
            Ok(CloudReply::Offers(offers)) => {
                let count = cloud_offers.len();
                let suitable = offers.iter().filter(|offer| query.objection(offer).is_none());
                cloud_offers.extend(
                    suitable.map(|offer| CloudOffer { cloud: cloud.clone(), offer: offer.clone() }),
                );
                if cloud_offers.len() == count {
                    say(sanitize(&format!("{cloud}: {}", query.explain(&offers))));
                }
                has_answer = true;
            }
            other => faults.extend(other.err().map(|fault| sanitize(&format!("{cloud}: {fault}")))),
        }
    }
    if !has_answer {
        bail!("{}", faults.join("; "));
    }
    faults.into_iter().for_each(warn);
    let work = spec.estimate.unwrap_or(ASSUMED_RUN);
    let cost = |offer: &Offer| whole_cost(offer, &spec, work);
    cloud_offers.sort_by(|a, b| {
        cost(&a.offer).total_cmp(&cost(&b.offer)).then(a.offer.id.cmp(&b.offer.id))
    });
    cloud_offers.dedup();
    let all = cloud_offers.len();
    cloud_offers.truncate(limit.unwrap_or(if format.json { all } else { DEFAULT_LIMIT }));
    if format.json {
        json::print(&rentals::offers_json(&cloud_offers, cost))?;
    } else if !cloud_offers.is_empty() {
        print(rentals::offers_table(&cloud_offers, cost))?;
        let work = format_duration(work);
        say(format_args!("EST. TOTAL is for {work} on one machine, with its image and traffic."));
    }
    if cloud_offers.len() < all {
        say(format_args!(
            "These are the cheapest {} of {all}; --limit shows more.",
            cloud_offers.len()
        ));
    }
    Ok(())
}

/// Returns the cost in dollars of running the job on one such machine, as the built-in policies
/// count it.
fn whole_cost(offer: &Offer, spec: &JobSpec, work: Duration) -> f64 {
    let megabits = spec.upload_bytes as f64 * 8.0 / 1e6;
    let upload = offer.bandwidth.filter(|&rate| rate > 0.0).map_or(0.0, |rate| megabits / rate);
    let seconds = (upload + work.as_secs_f64()).max(offer.minimum.as_secs_f64());
    offer.price * seconds / 3600.0 + offer.traffic_cost(spec.traffic())
}

/// Estimates the size of a job's data sets. One that cannot be read counts as empty.
fn data_bytes(spec: &JobSpec) -> u64 {
    let paths = spec.data.values().filter_map(|source| match source {
        DataSource::Path(path) => Some(path),
        _ => None,
    });
    paths.flat_map(|path| schedhost_snapshot::list(path)).map(|listing| listing.bytes()).sum()
}

/// Returns whether the job installs packages, judging by the project's files as they are now.
fn installs_packages(spec: &JobSpec) -> bool {
    let read = |path: &Path| Ok(fs::read(spec.project.join(path)).ok());
    matches!(Packages::choose(&spec.environment, None, &read), Ok(Packages::Install(_)))
}
