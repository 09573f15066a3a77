//! `doctor --rent` rents one machine for a few minutes, and checks every step of its lifecycle.

mod connection;
mod context;
mod findings;
mod plan;
mod steps;

use std::{path::PathBuf, process::ExitCode, sync::Arc, time::Instant};

use anyhow::Result;
use schedhost_core::{LABEL_PREFIX, Needs, Query, RentalRequirements, WHOLE, format_duration};
use schedhost_runtime::{Adapter, LabelPrefix, RenterIdentity, current_environment, now};
use schedhost_sim::conformance::{
    Subject,
    clouds::{Live, TestRental},
};
use schedhost_snapshot::BlobStore;

use self::{
    context::Context,
    findings::{Findings, Step},
    plan::{Plan, RemainingBudget},
    steps::Steps,
};
use crate::{
    args::renting::Doctor,
    clouds::Clouds,
    configuration,
    output::terminal::say,
    output_file::{OutputFile, OutputKind},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    signals::{Interruption, exit_status},
};

pub async fn rent(folder: &Folder, cloud: &str, args: &Doctor) -> Result<ExitCode> {
    let scratch = tempfile::tempdir()?;
    let mut project = Project::load(folder)?;
    let records = project.address.clone();
    project.address = records.scratch_copy(scratch.path().join("state"))?;
    let lookup = PluginLookup::new(&project)?;
    let remaining_budget =
        RemainingBudget::read(configuration::budget(lookup.project)?.unwrap_or_default(), &records)
            .await?;
    let mut clouds = Clouds::default();
    clouds.add_named(&lookup, cloud)?;
    let (spec, _) = &clouds.0[cloud];

    // The path is checked first, so that a bad one costs no machine.
    let default_path = || PathBuf::from(format!("doctor-{cloud}.recording.json"));
    let path = args.record.clone().unwrap_or_else(default_path);
    let output = OutputFile::new(&path, OutputKind::Recording, &[], args.force)?;

    // `down --all` finds the label by its owner, and no scheduler mistakes it for one of its own.
    let tag = format!("{:08x}", fastrand::u32(..));
    let name = format!("{LABEL_PREFIX}{}-doctor-{tag}", LabelPrefix::current()?);
    let context = Context {
        cloud,
        rules: spec.rules,
        prefix: format!("{name}-"),
        scratch: scratch.path(),
        blob_store: BlobStore::open(&scratch.path().join("snapshots"))?,
        interruption: Interruption::default(),
    };
    let public_key = schedhost_ssh::ensure_key(&context.key_file())?;
    let renter = RenterIdentity {
        project: name,
        scratch: scratch.path().into(),
        public_key: public_key.clone(),
    };
    let adapter = Adapter::open(&lookup.plugins, spec, renter, Arc::new(current_environment()))?;
    let live = Live {
        cloud_io: adapter.cloud_io(),
        wrong_key_io: None,
        tag,
        now: now(),
        watchdog: schedhost_fleet::checkup_watchdog,
        timeout: spec.rules.boot,
        interrupted: context.interruption.flag(),
    };
    let subject = Subject {
        plugin: lookup.plugins.load(&spec.plugin)?,
        settings: spec.plugin.settings.clone(),
        params: Default::default(),
        command: Vec::new(),
        seed: 0,
        cases: 0,
    };
    let needs = Needs { cpus: WHOLE, gpus: 1, gpu_share: WHOLE, ..Needs::default() };
    let query = Query::new(&needs, &RentalRequirements::default(), &spec.rules);
    let mut rental = TestRental::new(&subject, live, context.prefix.clone(), query, public_key);

    let mut findings = Findings::new(args.format, context.interruption.flag());
    tokio::task::block_in_place(|| {
        check(&context, &mut rental, &remaining_budget, args.yes, &mut findings)
    })?;
    let recording = rental.into_recording(findings.lines());
    let written = output.write(recording.write()?.as_bytes());
    let has_failed = findings.finish();
    written?;
    say(format_args!(
        "Wrote {}, without keys or account details. Read it before you attach it to a bug report.",
        path.display()
    ));
    Ok(match context.interruption.signal() {
        None if has_failed => ExitCode::FAILURE,
        signal => exit_status(signal),
    })
}

/// Rents, tests and releases one machine. An error means that nothing was ordered, because the
/// user or the budget did not allow it.
fn check(
    context: &Context,
    rental: &mut TestRental,
    remaining_budget: &RemainingBudget,
    is_agreed: bool,
    findings: &mut Findings,
) -> Result<()> {
    let offers = match rental.search() {
        Ok(offers) => offers,
        Err(why) => {
            let remedy = format!("`schedhost offers --cloud {}` tries the search", context.cloud);
            findings.fail(Step::Offers, why, &remedy);
            findings.skip_until(None, "nothing was rented");
            return Ok(());
        }
    };
    let plan = Plan::new(offers, &context.rules, remaining_budget)?;
    plan.confirm(context.cloud, is_agreed)?;
    context.interruption.watch("stopping, and destroying the machine")?;
    findings.pass(Step::Offers, plan.summary());

    let began = Instant::now();
    Steps::run(context, &plan, rental, findings);
    let reason = if context.interruption.is_set() {
        "the check was interrupted"
    } else {
        "an earlier step failed"
    };
    findings.skip_until(Some(Step::Destruction), reason);
    release(context, rental, began, findings);
    Ok(())
}

fn release(context: &Context, rental: &mut TestRental, began: Instant, findings: &mut Findings) {
    if !rental.has_ordered() {
        return findings.skip(Step::Destruction, "nothing was ordered");
    }
    let Context { cloud, prefix, .. } = context;
    match rental.release(context.rules.settle) {
        Ok(gaps) if gaps.is_empty() => {
            let after = format_duration(began.elapsed());
            let text = format!("no machine is left at the provider, {after} after the order");
            findings.pass(Step::Destruction, text);
        }
        Ok(gaps) => {
            let text = format!("the provider confirms it, but could not list {}", gaps.join(", "));
            findings.warn(Step::Destruction, text);
        }
        Err(why) => {
            let remedy = format!(
                "a machine labelled {prefix}* may still cost money, so run \
                     `schedhost down --all --cloud {cloud}` or remove it on the provider's pages"
            );
            findings.fail(Step::Destruction, why, &remedy);
        }
    }
}
