//! Before anything is rented: the user sees the plan, and agrees to it.

use anyhow::{Result, bail, ensure};
use dialoguer::Confirm;
use itertools::Itertools;
use schedhost_core::{JobSpec, Rental};
use schedhost_runtime::protocol::Configuration;

use super::plan::Plan;
use crate::{
    draft::Draft,
    output::terminal::{self, inert, say, warn},
    session::Session,
};

/// A sweep's first jobs show what it rents at once.
const QUOTED_JOBS: usize = 64;
/// How much dearer than the plan that a user agreed to a machine may be, when its offer is gone.
const LEEWAY: f64 = 1.5;

/// Fails if the jobs could rent nothing, or the user says no. With `may_ask` false, the answer is
/// yes.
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
        warn(format_args!("{cloud} cannot be searched for now, so jobs may wait: {}", inert(why)));
    }
    if plan.quote.rentals.is_empty()
        && plan.quote.busy_clouds.is_empty()
        && let Some(free) = without_gpus(session, drafts).await?
    {
        say("No GPU is on offer, so it runs on CPUs.");
        plan = free;
    }
    for (spec, obstacle) in plan.specs.iter().zip(&plan.quote.obstacles) {
        if let Some(why) = obstacle.as_ref().filter(|_| spec.rents_all && spec.max_wait.is_none()) {
            bail!("nothing was rented for job {}: {}", spec.name, inert(why));
        }
    }
    // Only a total limits what is spent, so no other limit stands for consent.
    let must_ask = may_ask && plan.quote.budget.total.is_none();
    if plan.is_free() {
        // Nothing that costs money may take the place of what was free.
        let specs = drafts.iter_mut().flat_map(|draft| &mut draft.specs).filter(|_| must_ask);
        specs
            .flat_map(|spec| &mut spec.roles)
            .for_each(|role| role.requirements.max_price = Some(0.0));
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
    let question = match plan.quote.rentals.is_empty() {
        true => "Rent when they are needed, at any price up to `max_price`?".into(),
        false => format!("Rent these, or in their place others at up to {LEEWAY} times the price?"),
    };
    ensure!(Confirm::new().with_prompt(question).default(false).interact()?, "nothing was rented");
    cap_prices(drafts, &plan);
    Ok(())
}

/// Holds the roles that were in the plan, and have no cap of their own, to what was agreed.
fn cap_prices(drafts: &mut [Draft], plan: &Plan) {
    let rentals = plan.quote.rentals.iter();
    let planned = rentals.filter_map(|rental| Some((plan.role_of(rental)?, rental.price)));
    let planned = planned.collect_vec();
    for role in drafts.iter_mut().flat_map(|draft| &mut draft.specs).flat_map(|s| &mut s.roles) {
        let alike = planned
            .iter()
            .filter(|(r, _)| r.needs == role.needs && r.requirements == role.requirements);
        let cap = alike.map(|(_, price)| price * LEEWAY).reduce(f64::max);
        role.requirements.max_price = role.requirements.max_price.or(cap);
    }
}

async fn get_plan(session: &mut Session, drafts: &[Draft]) -> Result<Plan> {
    let at_once = |draft: &Draft| draft.max_parallel.map_or(QUOTED_JOBS, |cap| cap as usize);
    let specs =
        drafts.iter().flat_map(|draft| draft.specs.iter().take(at_once(draft).min(QUOTED_JOBS)));
    let specs = specs.filter(|spec| spec.may_rent()).cloned().collect_vec();
    let quote = session.ask(async |client| client.quote(specs.clone()).await).await?;
    Ok(Plan { specs, quote })
}

/// Jobs that can do without GPUs do so, but only on machines that cost nothing.
async fn without_gpus(session: &mut Session, drafts: &mut [Draft]) -> Result<Option<Plan>> {
    let mut lesser = drafts.to_vec();
    let specs = lesser.iter_mut().flat_map(|draft| &mut draft.specs).filter(|spec| spec.may_rent());
    let optional = specs.flat_map(|spec| &mut spec.roles).filter(|role| role.needs.gpus_optional);
    if optional.map(|role| role.needs.gpus = 0).count() == 0 {
        return Ok(None);
    }
    let plan = get_plan(session, &lesser).await?;
    Ok(plan.is_free().then(|| {
        drafts.clone_from_slice(&lesser);
        plan
    }))
}
