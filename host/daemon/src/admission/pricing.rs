//! Quotes what a batch would rent, and holds its jobs to the prices that the user agreed to.

use itertools::Itertools;
use schedhost_api::{
    ApiError,
    requests::{PriceCap, PriceLimit, Quote},
};
use schedhost_core::{Budget, Rental, Role};
use schedhost_runtime::{EngineHandle, StateFolder, now};
use schedhost_spec::draft::Draft;

use super::{plan::Plan, trial::run_trial};
use crate::{error::Result, views::rental};

/// How many of a sweep's first jobs are quoted, to show what it rents at once.
const QUOTED_JOBS: usize = 64;

/// Fails if a job that has only rented machines could rent nothing, or would outlast its lease.
pub(crate) async fn quote(
    engine: &EngineHandle,
    state: &StateFolder,
    mut drafts: Vec<Draft>,
) -> Result<Quote> {
    let mut plan = make_plan(engine, &drafts).await?;
    let mut without_optional_gpus = false;
    if plan.rentals.is_empty() && plan.busy_clouds.is_empty() && has_optional_gpus(&drafts) {
        drop_optional_gpus(&mut drafts);
        let on_cpus = make_plan(engine, &drafts).await?;
        if on_cpus.is_free() {
            plan = on_cpus;
            without_optional_gpus = true;
        }
    }
    plan.check_obstacles().map_err(ApiError::invalid)?;

    let mut quote = Quote {
        rentals: plan.rentals.iter().map(|planned| rental::view(planned, state, now())).collect(),
        notes: plan.notes(),
        warnings: plan.busy_cloud_warnings(),
        needs_consent: needs_consent(plan.budget),
        // The user is not asked about a free plan, so a paid machine must not replace a free one.
        price_limit: PriceLimit::Free,
        without_optional_gpus,
    };
    if !plan.is_free() {
        let caps = price_caps(&plan);
        if quote.needs_consent && !caps.is_empty() {
            quote.warnings.extend(uncapped_job_warning(&drafts, &caps));
        }
        quote.price_limit = PriceLimit::Caps(caps);
        quote.warnings.extend(plan.check_leases().map_err(ApiError::invalid)?);
        quote.warnings.extend(plan.unused_gpu_warning());
    }
    Ok(quote)
}

/// Returns whether a user must agree to renting. Only a budget's `total` limits what is spent, so no
/// other limit counts as consent.
pub(crate) fn needs_consent(budget: Budget) -> bool {
    budget.total.is_none()
}

pub(crate) fn apply_limit(drafts: &mut [Draft], limit: &PriceLimit) {
    for role in
        drafts.iter_mut().flat_map(|draft| &mut draft.specs).flat_map(|spec| &mut spec.roles)
    {
        role.requirements.max_price = match limit {
            PriceLimit::Free => Some(0.0),
            PriceLimit::Caps(caps) => capped_price(caps, role),
            PriceLimit::Any => role.requirements.max_price,
        };
    }
}

/// Makes the jobs that may rent do without the GPUs that they marked as optional.
pub(crate) fn drop_optional_gpus(drafts: &mut [Draft]) {
    let specs = drafts.iter_mut().flat_map(|draft| &mut draft.specs).filter(|spec| spec.may_rent());
    for role in specs.flat_map(|spec| &mut spec.roles).filter(|role| role.needs.gpus_optional) {
        role.needs.gpus = 0;
    }
}

fn has_optional_gpus(drafts: &[Draft]) -> bool {
    let specs = drafts.iter().flat_map(|draft| &draft.specs).filter(|spec| spec.may_rent());
    specs.flat_map(|spec| &spec.roles).any(|role| role.needs.gpus_optional)
}

async fn make_plan(engine: &EngineHandle, drafts: &[Draft]) -> Result<Plan> {
    let at_once = |draft: &Draft| {
        draft.max_parallel.map_or(QUOTED_JOBS, |most| QUOTED_JOBS.min(most as usize))
    };
    let specs = drafts.iter().flat_map(|draft| draft.specs.iter().take(at_once(draft)));
    let specs = specs.filter(|spec| spec.may_rent()).cloned().collect_vec();
    let inputs = engine.quote_inputs(&specs).await?;
    Ok(run_trial(specs, inputs, engine.plugins()).await?)
}

fn price_caps(plan: &Plan) -> Vec<PriceCap> {
    let cap = |rental: &Rental| {
        let Role { needs, requirements, .. } = plan.role_of(rental)?.clone();
        let dollars_per_hour = requirements.max_price.unwrap_or(rental.price * PriceCap::FACTOR);
        Some(PriceCap { needs, requirements, dollars_per_hour })
    };
    plan.rentals.iter().filter_map(cap).collect()
}

/// Warns of the jobs that rent only later, since the plan has no price from which to cap them.
fn uncapped_job_warning(drafts: &[Draft], caps: &[PriceCap]) -> Option<String> {
    let is_uncapped =
        |role: &Role| !role.requirements.clouds.is_empty() && capped_price(caps, role).is_none();
    let specs = drafts.iter().flat_map(|draft| &draft.specs);
    let mut uncapped = specs.filter(|spec| spec.roles.iter().any(is_uncapped));
    let name = &uncapped.next()?.name;
    let others = match uncapped.count() {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    Some(format!(
        "job {name}{others} may rent later at any price, because the plan has no machine for it; \
         set `max_price` to limit that"
    ))
}

/// Returns the most that the role may pay: its own `max_price`, or else the highest of its caps.
fn capped_price(caps: &[PriceCap], role: &Role) -> Option<f64> {
    let alike =
        caps.iter().filter(|cap| cap.needs == role.needs && cap.requirements == role.requirements);
    role.requirements.max_price.or(alike.map(|cap| cap.dollars_per_hour).reduce(f64::max))
}
