//! Shows the user the plan and asks for consent, before anything is rented.

use anyhow::{Result, bail, ensure};
use dialoguer::Confirm;
use itertools::Itertools;
use schedhost_core::{JobSpec, Rental};
use schedhost_runtime::protocol::Configuration;
use schedhost_spec::draft::Draft;

use super::plan::Plan;
use crate::{
    output::terminal::{self, sanitize, say, warn},
    session::Session,
};

/// How many of a sweep's first jobs are quoted, to show what it rents at once.
const QUOTED_JOBS: usize = 64;
/// When an agreed offer is gone, its replacement may cost this many times as much.
const MAX_PRICE_FACTOR: f64 = 1.5;

/// Fails if the jobs could rent nothing, or if the user declines. With `may_ask` false, the user is
/// taken to agree.
pub async fn approve(
    session: &mut Session,
    configuration: &Configuration,
    drafts: &mut [Draft],
    may_ask: bool,
) -> Result<()> {
    if !drafts.iter().flat_map(|draft| &draft.specs).any(JobSpec::may_rent) {
        return Ok(());
    }
    let mut plan = get_plan(session, drafts).await?;
    for (cloud, why) in &plan.quote.busy_clouds {
        warn(format_args!(
            "{cloud} cannot be searched for now, so jobs may wait: {}",
            sanitize(why)
        ));
    }
    if plan.quote.rentals.is_empty()
        && plan.quote.busy_clouds.is_empty()
        && let Some(free) = fall_back_to_cpus(session, drafts).await?
    {
        say("No GPU is on offer, so it runs on CPUs.");
        plan = free;
    }
    for (spec, obstacle) in plan.specs.iter().zip(&plan.quote.obstacles) {
        if let Some(why) = obstacle.as_ref().filter(|_| spec.rents_all && spec.max_wait.is_none()) {
            bail!("nothing was rented for job {}: {}", spec.name, sanitize(why));
        }
    }
    // Only a budget's `total` limits what is spent, so no other limit counts as consent.
    let must_ask = may_ask && plan.quote.budget.total.is_none();
    if plan.is_free() {
        // The user was not asked, so a paid machine must not replace a free one.
        if must_ask {
            let specs = drafts.iter_mut().flat_map(|draft| &mut draft.specs);
            for role in specs.flat_map(|spec| &mut spec.roles) {
                role.requirements.max_price = Some(0.0);
            }
        }
        return Ok(());
    }
    say(plan.describe(configuration));
    plan.check_leases(configuration)?.into_iter().for_each(warn);
    let has_unused_gpus = |rental: &Rental| {
        rental.cloud_offer.offer.gpus > 0
            && plan.role_of(rental).is_some_and(|role| role.needs.gpus == 0)
    };
    if plan.quote.rentals.iter().any(has_unused_gpus) {
        warn("a job that asks for no GPU sees none, even of those that it pays for; see --gpus");
    }
    if !must_ask {
        return Ok(());
    }
    ensure!(
        terminal::is_interactive(),
        "nothing was rented; add --yes to agree to this, or set `total` in schedhost.toml's [budget]"
    );
    let question = if plan.quote.rentals.is_empty() {
        "Rent when they are needed, at any price up to `max_price`?".into()
    } else {
        format!("Rent these, or in their place others at up to {MAX_PRICE_FACTOR} times the price?")
    };
    ensure!(Confirm::new().with_prompt(question).default(false).interact()?, "nothing was rented");
    cap_prices(drafts, &plan);
    Ok(())
}

/// Caps the price of each role that was in the plan, and has no cap of its own, at what the user
/// agreed to.
fn cap_prices(drafts: &mut [Draft], plan: &Plan) {
    let rentals = plan.quote.rentals.iter();
    let planned = rentals.filter_map(|rental| Some((plan.role_of(rental)?, rental.price)));
    let planned = planned.collect_vec();
    for role in drafts.iter_mut().flat_map(|draft| &mut draft.specs).flat_map(|s| &mut s.roles) {
        let alike = planned.iter().filter(|(other, _)| {
            other.needs == role.needs && other.requirements == role.requirements
        });
        let cap = alike.map(|(_, price)| price * MAX_PRICE_FACTOR).reduce(f64::max);
        role.requirements.max_price = role.requirements.max_price.or(cap);
    }
}

async fn get_plan(session: &mut Session, drafts: &[Draft]) -> Result<Plan> {
    let at_once = |draft: &Draft| draft.max_parallel.map_or(QUOTED_JOBS, |cap| cap as usize);
    let specs =
        drafts.iter().flat_map(|draft| draft.specs.iter().take(at_once(draft).min(QUOTED_JOBS)));
    let specs = specs.filter(|spec| spec.may_rent()).cloned().collect_vec();
    let quote = session.request(async |client| client.quote(specs.clone()).await).await?;
    Ok(Plan { specs, quote })
}

/// Plans again without the optional GPUs. If that plan is free, updates the drafts and returns it.
async fn fall_back_to_cpus(session: &mut Session, drafts: &mut [Draft]) -> Result<Option<Plan>> {
    let mut cpu_drafts = drafts.to_vec();
    let specs =
        cpu_drafts.iter_mut().flat_map(|draft| &mut draft.specs).filter(|spec| spec.may_rent());
    let optional = specs.flat_map(|spec| &mut spec.roles).filter(|role| role.needs.gpus_optional);
    let mut has_optional_gpus = false;
    for role in optional {
        role.needs.gpus = 0;
        has_optional_gpus = true;
    }
    if !has_optional_gpus {
        return Ok(None);
    }
    let plan = get_plan(session, &cpu_drafts).await?;
    if !plan.is_free() {
        return Ok(None);
    }
    drafts.clone_from_slice(&cpu_drafts);
    Ok(Some(plan))
}
