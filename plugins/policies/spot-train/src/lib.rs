//! An acquisition policy after spotTrain, which rents by each slot's lists of GPU models and zones.

mod preferences;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use schedhost_sdk::{
    JobId,
    acquisition::{Allowance, Buyer, HOUR, Job, MINUTE, Marketplace, Order, Rental, Turn, dollars},
};

use crate::{preferences::Preferences, settings::SpotTrain};

/// How old a market's offers may be.
const REFRESH: u64 = MINUTE / 2;
const DEFAULT_PATIENCE: u64 = 10 * MINUTE;

/// One pass over the jobs, which rents for their required slots.
struct Pass {
    gang_timeout: u64,
    /// The jobs whose required slots need nothing more.
    assigned: BTreeSet<JobId>,
    /// The first job that waits for the budget, which no queued job may overtake.
    first_blocked: Option<JobId>,
}

impl Buyer for SpotTrain {
    fn acquire(&mut self, market: &mut Marketplace) {
        // No machine passes from one job to the next, so each run's measurements are its own.
        market.release_where(Rental::is_idle);
        let gang_timeout = self.patience.map_or(DEFAULT_PATIENCE, |span| span.0);
        let mut pass = Pass { gang_timeout, assigned: BTreeSet::new(), first_blocked: None };
        market.serve(|market, job| {
            let preferences = match Preferences::of_slots(job, self) {
                Ok(preferences) => preferences,
                Err(problem) if job.started.is_some() => return Turn::Wait(problem),
                Err(problem) => {
                    market.give_up(job.id, problem);
                    return Turn::Served;
                }
            };
            pass.assign_required(market, job, &preferences)
        });
        market.serve(|market, job| match Preferences::of_slots(job, self) {
            Ok(preferences) if pass.first_blocked.is_none() && pass.assigned.contains(&job.id) => {
                assign_optional(market, job, &preferences);
                Turn::Served
            }
            _ => Turn::Pass,
        });
    }
}

impl Pass {
    fn assign_required(
        &mut self,
        market: &mut Marketplace,
        job: &Job,
        preferences: &[Preferences],
    ) -> Turn {
        let shortfall = market.shortfall(job.id);
        let slots: Vec<_> = shortfall.iter().copied().filter(|&slot| job.requires(slot)).collect();
        if slots.is_empty() {
            self.assigned.insert(job.id);
            return Turn::Served;
        }
        if let Some(reason) = market.rest_if_stuck(job, self.gang_timeout) {
            return Turn::Wait(reason);
        }
        if let Some(first) = self.first_blocked.filter(|_| job.started.is_none()) {
            market.release_where(|rental| rental.houses(job.id));
            return Turn::Wait(format!("waits behind job {first}, which needs machines first"));
        }
        let now = market.budget().now;
        let at_best = market.budget().at_best;
        let choose = |market: &Marketplace| {
            let best = choose_best(market, job, &slots, preferences, f64::INFINITY)?;
            if at_best.covers(&best) && (job.started.is_none() || now.covers(&best)) {
                return Ok(best);
            }
            Ok(choose_lowest_price(market, job, &slots, preferences).unwrap_or(best))
        };
        let is_infeasible = |orders: &[Order]| {
            !at_best.covers(orders) && job.started.is_none() && job.machines.is_empty()
        };
        // A job is given up only on fresh offers.
        let known = choose(market).ok();
        let is_blocked = !known.as_deref().is_some_and(is_infeasible)
            && market.is_blocked_by_limits(job, &slots, known.as_deref(), now);
        // The search covers optional slots too, since one decision may reserve the whole budget.
        if !is_blocked && !market.refresh(job, &shortfall, REFRESH) {
            let is_first_search = job.markets.iter().all(|&id| market.last_lots(id).is_none());
            return if is_first_search {
                Turn::Wait("waits for offers".into())
            } else {
                Turn::Pass
            };
        }
        let orders = match choose(market) {
            Ok(orders) => orders,
            Err(slot) => return Turn::Wait(no_offers_reason(job, slot, preferences)),
        };
        if now.covers(&orders) {
            market.rent(job.id, orders);
            self.assigned.insert(job.id);
            return Turn::Served;
        }
        if at_best.covers(&orders) {
            self.first_blocked.get_or_insert(job.id);
        } else if is_infeasible(&orders) {
            let reason =
                format!("needs {}; raise it in [budget]", describe_excess(&orders, at_best));
            market.give_up(job.id, reason);
            return Turn::Served;
        }
        Turn::Wait(format!("waits for {} more", describe_excess(&orders, now)))
    }
}

/// Rents for each optional slot the best machine that is on offer and that the budget allows.
fn assign_optional(market: &mut Marketplace, job: &Job, preferences: &[Preferences]) {
    let slots = market.shortfall(job.id);
    let is_blocked = slots.iter().all(|&slot| {
        let cheapest = choose_lowest_price(market, job, &[slot], preferences).ok();
        market.is_blocked_by_limits(job, &[slot], cheapest.as_deref(), market.budget().now)
    });
    if is_blocked || !market.refresh(job, &slots, REFRESH) {
        return;
    }
    for slot in slots {
        let per_hour = market.budget().now.per_hour;
        if let Ok(orders) = choose_best(market, job, &[slot], preferences, per_hour) {
            market.rent(job.id, orders);
        }
    }
}

/// Chooses by the slots' lists and then by the whole cost, among lots of up to `per_hour`.
fn choose_best(
    market: &Marketplace,
    job: &Job,
    slots: &[u32],
    preferences: &[Preferences],
    per_hour: f64,
) -> Result<Vec<Order>, u32> {
    let work = job.work_left(market.now()).unwrap_or(HOUR).max(MINUTE);
    market.choose(job, slots, |slot, lot| {
        let rank = preferences.get(slot as usize)?.rank(lot)?;
        (lot.offer.price <= per_hour + 1e-12).then(|| (rank, lot.whole_cost(job, work)))
    })
}

/// Chooses the lowest hourly price that the slots' lists allow, to stay within the budget.
fn choose_lowest_price(
    market: &Marketplace,
    job: &Job,
    slots: &[u32],
    preferences: &[Preferences],
) -> Result<Vec<Order>, u32> {
    market.choose(job, slots, |slot, lot| {
        preferences.get(slot as usize)?.rank(lot).map(|_| lot.offer.price)
    })
}

fn no_offers_reason(job: &Job, slot: u32, preferences: &[Preferences]) -> String {
    let wanted = preferences.get(slot as usize).map(Preferences::describe).unwrap_or_default();
    let member = job.part(slot).map(|(role, _, own)| format!("{} {}", role.name, slot - own.start));
    format!("waits for {wanted} for {}, and none is in stock", member.unwrap_or_default())
}

fn describe_excess(orders: &[Order], allowance: Allowance) -> String {
    let count = orders.len();
    let price = dollars(orders.iter().map(Order::price).sum());
    let allowed = if count > allowance.machines as usize {
        allowance.machines.to_string()
    } else {
        format!("{} an hour", dollars(allowance.per_hour))
    };
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} machine{plural} at {price} an hour, and the budget allows {allowed}")
}

schedhost_sdk::export_acquisition!(SpotTrain);
