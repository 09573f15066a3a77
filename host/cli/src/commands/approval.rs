//! Before anything is rented: the plan, its price, and the user's consent.

use anyhow::{Result, bail, ensure};
use dialoguer::Confirm;
use itertools::Itertools;
use schedhost_core::{Enforcer, JobSpec, Rental, Role, Stay, brief, dollars};
use schedhost_runtime::protocol::{Configuration, Quote};

use crate::{
    draft::Draft,
    output::{
        rentals,
        terminal::{self, inert, say, warn},
    },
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
    let (mut specs, mut quote) = get_quote(session, drafts).await?;
    for (cloud, why) in &quote.busy_clouds {
        warn(format_args!("{cloud} cannot be searched for now, so jobs may wait: {}", inert(why)));
    }
    if quote.rentals.is_empty()
        && quote.busy_clouds.is_empty()
        && let Some(free) = without_gpus(session, drafts).await?
    {
        say("No GPU is on offer, so it runs on CPUs.");
        (specs, quote) = free;
    }
    for (spec, obstacle) in specs.iter().zip(&quote.obstacles) {
        if let Some(why) = obstacle.as_ref().filter(|_| spec.rents_all && spec.max_wait.is_none()) {
            bail!("nothing was rented for job {}: {}", spec.name, inert(why));
        }
    }
    let must_ask = may_ask && configuration.budget.is_none();
    if is_free(&quote) {
        // Nothing that costs money may take the place of what was free.
        let specs = drafts.iter_mut().flat_map(|draft| &mut draft.specs).filter(|_| must_ask);
        specs.flat_map(|spec| &mut spec.roles).for_each(|role| role.wish.max_price = Some(0.0));
        return Ok(());
    }
    say(describe(&quote, configuration, specs.iter().any(|spec| !spec.rents_all)));
    let has_unused_gpus = |rental: &Rental| {
        let role = rental.stays.first().and_then(|stay| role_of(&specs, stay));
        rental.lot.offer.gpus > 0 && role.is_some_and(|role| role.needs.gpus == 0)
    };
    if quote.rentals.iter().any(has_unused_gpus) {
        warn("a job that asks for no GPU sees none, even of those that it pays for; see --gpus");
    }
    if !must_ask {
        return Ok(());
    }
    ensure!(
        terminal::is_interactive(),
        "nothing was rented; add --yes to agree to this, or a [budget] to schedhost.toml"
    );
    let question = match quote.rentals.is_empty() {
        true => "Rent when they are needed, at any price up to `max_price`?".into(),
        false => format!("Rent these, or in their place others at up to {LEEWAY} times the price?"),
    };
    ensure!(Confirm::new().with_prompt(question).default(false).interact()?, "nothing was rented");
    cap_prices(drafts, &specs, &quote);
    Ok(())
}

/// Holds the roles that were in the plan, and have no cap of their own, to what was agreed.
fn cap_prices(drafts: &mut [Draft], quoted: &[JobSpec], quote: &Quote) {
    let planned = (quote.rentals.iter())
        .filter_map(|rental| Some((role_of(quoted, rental.stays.first()?)?, rental.price)));
    let planned = planned.collect_vec();
    for role in drafts.iter_mut().flat_map(|draft| &mut draft.specs).flat_map(|s| &mut s.roles) {
        let alike = planned.iter().filter(|(r, _)| r.needs == role.needs && r.wish == role.wish);
        let cap = alike.map(|(_, price)| price * LEEWAY).reduce(f64::max);
        role.wish.max_price = role.wish.max_price.or(cap);
    }
}

/// In a quote, jobs are numbered from 1 in the order given.
fn role_of<'a>(quoted: &'a [JobSpec], stay: &Stay) -> Option<&'a Role> {
    quoted.get(stay.job.0 as usize - 1)?.role_of(stay.slot)
}

async fn get_quote(session: &mut Session, drafts: &[Draft]) -> Result<(Vec<JobSpec>, Quote)> {
    let at_once = |draft: &Draft| draft.max_parallel.map_or(QUOTED_JOBS, |cap| cap as usize);
    let specs =
        drafts.iter().flat_map(|draft| draft.specs.iter().take(at_once(draft).min(QUOTED_JOBS)));
    let specs = specs.filter(|spec| spec.may_rent()).cloned().collect_vec();
    let quote = session.ask(async |client| client.quote(specs.clone()).await).await?;
    Ok((specs, quote))
}

/// Jobs that can do without GPUs do so, but only on machines that cost nothing.
async fn without_gpus(
    session: &mut Session,
    drafts: &mut [Draft],
) -> Result<Option<(Vec<JobSpec>, Quote)>> {
    let mut lesser = drafts.to_vec();
    let specs = lesser.iter_mut().flat_map(|draft| &mut draft.specs).filter(|spec| spec.may_rent());
    let optional = specs.flat_map(|spec| &mut spec.roles).filter(|role| role.needs.gpus_optional);
    if optional.map(|role| role.needs.gpus = 0).count() == 0 {
        return Ok(None);
    }
    let (specs, quote) = get_quote(session, &lesser).await?;
    Ok(is_free(&quote).then(|| {
        drafts.clone_from_slice(&lesser);
        (specs, quote)
    }))
}

fn is_free(quote: &Quote) -> bool {
    quote.obstacles.iter().all(Option::is_none)
        && !quote.rentals.is_empty()
        && quote.rentals.iter().all(|rental| rental.price == 0.0)
}

fn describe(quote: &Quote, configuration: &Configuration, is_mixed: bool) -> String {
    let Quote { rentals, budget, spent, .. } = quote;
    let sum = |figure: fn(&Rental) -> f64| dollars(rentals.iter().map(figure).sum());
    let most =
        |rental: &Rental| rental.lease.map_or(0.0, |lease| rental.cost(lease.reserved_until));
    let mut lines = match rentals.as_slice() {
        [] => vec!["Nothing would be rented just now, but machines may be later.".into()],
        _ => vec![
            format!("The plan is to rent:\n{}", rentals::plan_table(rentals)),
            format!(
                "That is {} an hour, and at most {} up to the expiry, apart from traffic.",
                sum(|rental| rental.price),
                sum(most)
            ),
        ],
    };
    lines.extend(is_mixed.then(|| "Your own machines are used first, so it may be less.".into()));
    lines.extend(budget.total.map(|total| {
        format!("Of the budget of {}, {} has been spent.", dollars(total), dollars(*spent))
    }));
    lines.push("Keep this computer awake: rounds and replacements need it.".into());
    for (cloud, rentals) in &rentals.iter().chunk_by(|rental| &rental.lot.cloud) {
        let offers = rentals.map(|rental| &rental.lot.offer).collect_vec();
        let Some(spec) = configuration.clouds.get(cloud) else { continue };
        let disks = dollars(offers.iter().map(|offer| offer.stopped_price).sum::<f64>() * 24.0);
        lines.push(match offers.iter().any(|offer| offer.enforcer == Enforcer::Nobody) {
            true => format!("Nothing ends a machine of {cloud} while this computer is away."),
            false => format!(
                "On {cloud}, a machine with no work and no host for {} stops itself; stopped disks \
                 go on billing ({disks} a day) until `schedhost wait` or `schedhost down`.",
                brief(spec.rules.unattended)
            ),
        });
    }
    lines.into_iter().unique().join("\n")
}
