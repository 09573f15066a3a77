//! One pass over the jobs, which rents for required slots in job order, then for optional slots,
//! and then releases the rentals that are no longer needed.

use std::collections::BTreeSet;

use schedhost_sdk::{
    JobId, Timestamp,
    acquisition::{
        Allowance, Job, MINUTE, MarketId, Marketplace, RentalId, SECOND, Turn, brief, dollars,
    },
};

use crate::{
    plan::{Plan, Planner},
    settings::Cheapest,
};

const DEFAULT_MAX_MACHINES: u32 = 8;
/// How long a search may keep later jobs waiting, and idle rentals held.
const SEARCH_TIME: u64 = 30 * SECOND;

pub struct Pass<'a> {
    settings: &'a Cheapest,
    /// Why later jobs must wait, if an earlier job may not be overtaken.
    blocker: Option<Blocker>,
    /// Idle rentals that a gang will take once it has found its other machines.
    reserved_rentals: BTreeSet<RentalId>,
    /// The jobs whose required slots need nothing more in this pass.
    served: BTreeSet<JobId>,
}

#[derive(Clone, Copy)]
enum Blocker {
    /// An earlier job waits for fresh offers.
    Search,
    /// This job waits for the budget or for `max_machines`.
    Limit(JobId),
}

impl<'a> Pass<'a> {
    pub fn new(settings: &'a Cheapest) -> Self {
        Self { settings, blocker: None, reserved_rentals: BTreeSet::new(), served: BTreeSet::new() }
    }

    pub fn run(mut self, market: &mut Marketplace) {
        market.serve(|market, job| {
            let turn = self.assign_required(market, job);
            if turn == Turn::Served {
                self.served.insert(job.id);
            }
            turn
        });
        market.serve(|market, job| self.assign_optional(market, job));
        self.release_idle(market);
        self.release_incomplete_gangs(market);
    }

    fn assign_required(&mut self, market: &mut Marketplace, job: &Job) -> Turn {
        let mut slots = market.shortfall(job.id);
        slots.retain(|&slot| job.requires(slot));
        if slots.is_empty() {
            return Turn::Served;
        }
        if let Some(reason) = market.rest_if_stuck(job, self.settings.patience.0) {
            return Turn::Wait(reason);
        }
        // A running job is never held back, because the jobs ahead may be waiting for it to end.
        match self.blocker.filter(|_| job.started.is_none()) {
            Some(Blocker::Limit(first)) => {
                return Turn::Wait(format!("waits behind job {first}, which needs machines first"));
            }
            Some(Blocker::Search) => return Turn::Pass,
            None => {}
        }
        let allowance = self.allowance(market, job);
        let may_search = |pass: &Self, market: &mut Marketplace| {
            // A job is given up only on fresh offers.
            !pass.is_blocked(market, job, &slots, allowance)
                || pass.infeasible_reason(market, job, &market.least_shortfall(job)).is_some()
        };
        let plan = match self.plan(market, job, &slots, allowance, may_search) {
            Ok(plan) => plan,
            Err(since) => return self.await_offers(market, job, since),
        };
        if let Some(&slot) = plan.unassigned.first() {
            return Turn::Wait(no_offers_reason(job, slot, plan.unassigned.len(), slots.len()));
        }
        if allowance.covers(&plan.orders) {
            plan.apply(market, job);
            return Turn::Served;
        }
        if let Some(reason) = self.infeasible_reason(market, job, &market.least_shortfall(job)) {
            market.give_up(job.id, reason);
            return Turn::Served;
        }
        // A job that can only be waiting for owned machines does not hold back later jobs.
        if job.machines.is_empty() || self.infeasible_reason(market, job, &slots).is_none() {
            self.blocker.get_or_insert(Blocker::Limit(job.id));
        }
        Turn::Wait(self.over_limit_reason(market, job, &plan))
    }

    fn assign_optional(&mut self, market: &mut Marketplace, job: &Job) -> Turn {
        if self.blocker.is_some() || !self.served.contains(&job.id) {
            return Turn::Pass;
        }
        let mut slots = market.shortfall(job.id);
        while !slots.is_empty() {
            let allowance = self.allowance(market, job);
            // One more member is worth a search, so the first slot of each role is tried alone.
            let may_search = |pass: &Self, market: &mut Marketplace| {
                let mut firsts =
                    job.parts().filter_map(|(.., own)| slots.iter().find(|s| own.contains(s)));
                firsts.any(|&slot| !pass.is_blocked(market, job, &[slot], allowance))
            };
            let Ok(plan) = self.plan(market, job, &slots, allowance, may_search) else { break };
            let Plan { reused, mut orders, .. } = plan;
            let wanted = orders.len();
            while !allowance.covers(&orders) {
                orders.pop();
            }
            let is_complete = orders.len() == wanted;
            let assigned = reused.len() + orders.iter().map(|o| o.slots.len()).sum::<usize>();
            Plan { reused, orders, unassigned: Vec::new() }.apply(market, job);
            if is_complete {
                break;
            }
            slots = if assigned == 0 {
                // Fewer slots may fit on a smaller machine, which the budget does allow.
                slots[..slots.len() / 2].to_vec()
            } else {
                market.shortfall(job.id)
            };
        }
        Turn::Served
    }

    /// Returns the best plan, or the time since which the job has been waiting for offers.
    fn plan(
        &mut self,
        market: &mut Marketplace,
        job: &Job,
        slots: &[u32],
        allowance: Allowance,
        may_search: impl Fn(&Self, &mut Marketplace) -> bool,
    ) -> Result<Plan, Timestamp> {
        let without_renting = self.planner(market, job, Vec::new()).best(slots, allowance);
        if without_renting.unassigned.is_empty() {
            return Ok(without_renting);
        }
        let markets = job.markets_of(&without_renting.unassigned);
        if !may_search(self, market) {
            return Ok(self.planner(market, job, markets).best(slots, allowance));
        }
        let refresh = self.settings.refresh.0.max(SECOND);
        // One decision may reserve the whole budget, so the search covers optional slots too.
        // Their offers are awaited only for `SEARCH_TIME`.
        market.refresh(job, &job.vacant, refresh);
        let is_awaited = |&(id, since): &(MarketId, Timestamp)| {
            markets.contains(&id) || market.now() < since + SEARCH_TIME
        };
        let searches = job.markets_of(&job.vacant).into_iter();
        let searches = searches.filter_map(|id| Some((id, market.searching_since(id)?)));
        let since = searches.filter(is_awaited).map(|(_, since)| since).max();
        let Some(since) = since else {
            return Ok(self.planner(market, job, markets).best(slots, allowance));
        };
        if market.now() < since + SEARCH_TIME {
            self.reserved_rentals.extend(without_renting.reused.iter().map(|&(rental, _)| rental));
            market.wake_at(since + SEARCH_TIME);
        }
        Err(since)
    }

    /// Returns whether only a limit prevents renting machines for these slots.
    fn is_blocked(
        &self,
        market: &mut Marketplace,
        job: &Job,
        slots: &[u32],
        allowance: Allowance,
    ) -> bool {
        let plan = self.planner(market, job, job.markets_of(slots)).best(slots, allowance);
        let orders = plan.unassigned.is_empty().then_some(plan.orders.as_slice());
        market.is_blocked_by_limits(job, slots, orders, allowance)
    }

    fn planner<'b>(
        &self,
        market: &'b Marketplace,
        job: &'b Job,
        markets: Vec<MarketId>,
    ) -> Planner<'b> {
        let offer_lists = markets.into_iter().filter_map(|id| Some((id, market.last_lots(id)?)));
        let work = job.work_left(market.now()).unwrap_or(self.settings.horizon.0);
        Planner {
            market,
            job,
            work: work.max(MINUTE),
            offer_lists: offer_lists.collect(),
            reuses: true,
        }
    }

    fn await_offers(&mut self, market: &Marketplace, job: &Job, since: Timestamp) -> Turn {
        let waited = market.now().saturating_sub(since);
        if waited >= SEARCH_TIME {
            let waited = brief(waited - waited % SEARCH_TIME);
            return Turn::Wait(format!("waits for offers; its clouds have sent none for {waited}"));
        }
        // The job keeps its place in the order during a refresh. It does not during a first search,
        // because the markets' searches would then wait for each other.
        if job.markets.iter().all(|&id| market.last_lots(id).is_none()) {
            return Turn::Wait("waits for offers from its clouds".into());
        }
        self.blocker.get_or_insert(Blocker::Search);
        Turn::Pass
    }

    fn max_machines(&self, market: &Marketplace, job: &Job) -> u32 {
        let has_budget_limit = market.budget().at_best.machines != u32::MAX;
        let default =
            if has_budget_limit { u32::MAX } else { DEFAULT_MAX_MACHINES.max(job.size()) };
        self.settings.max_machines.unwrap_or(default)
    }

    fn allowance(&self, market: &Marketplace, job: &Job) -> Allowance {
        let now = market.budget().now;
        let remaining =
            self.max_machines(market, job).saturating_sub(market.rentals().count() as u32);
        Allowance { machines: now.machines.min(remaining), ..now }
    }

    /// Returns why a queued job could not fill these slots even if nothing else were rented.
    fn infeasible_reason(&self, market: &Marketplace, job: &Job, slots: &[u32]) -> Option<String> {
        let at_best = market.budget().at_best;
        let max = self.max_machines(market, job);
        let allowance = Allowance { machines: at_best.machines.min(max), ..at_best };
        let mut planner = self.planner(market, job, job.markets_of(slots));
        planner.reuses = false;
        // Rented machines are missing from the offers, but would return to them once released.
        for (id, lots) in &mut planner.offer_lists {
            let rented = market.rentals().chain(market.leaving());
            let rented = rented.filter(|r| r.markets.contains(id)).map(|rental| &rental.lot);
            *lots = lots.iter().chain(rented).cloned().collect();
        }
        let plan = planner.best(slots, allowance);
        if job.started.is_some() || !plan.unassigned.is_empty() || allowance.covers(&plan.orders) {
            return None;
        }
        let count = plan.orders.len();
        let price = dollars(plan.price());
        let needs = format!("needs {} at {price} an hour", machines(count));
        Some(if count > at_best.machines as usize {
            format!("{needs}, and the budget allows {}; raise `machines`", at_best.machines)
        } else if count > max as usize {
            format!("{needs}, and the policy's `max_machines` is {max}; raise that setting")
        } else {
            let most = dollars(at_best.per_hour);
            format!("{needs}, and the budget allows {most} an hour; raise `per_hour` or `total`")
        })
    }

    fn over_limit_reason(&self, market: &Marketplace, job: &Job, plan: &Plan) -> String {
        let count = plan.orders.len();
        let max = self.max_machines(market, job);
        let wanted = machines(count);
        let rented = market.rentals().count();
        let Allowance { per_hour, machines } = market.budget().now;
        if rented + count > max as usize {
            format!("waits for {wanted}: {rented} rented already, and `max_machines` is {max}")
        } else if count > machines as usize {
            format!("waits for {wanted}: the budget allows {machines} more")
        } else {
            let price = dollars(plan.price());
            let left = dollars(per_hour);
            format!("waits for {wanted} at {price} an hour: the budget allows {left} an hour more")
        }
    }

    fn release_idle(&self, market: &mut Marketplace) {
        let is_budget_needed = match self.blocker {
            // The jobs that wait behind the search may be able to use the idle rentals.
            Some(Blocker::Search) => return,
            blocker => blocker.is_some(),
        };
        let idle =
            market.rentals().filter(|r| r.is_idle() && !self.reserved_rentals.contains(&r.id));
        let due: Vec<_> =
            idle.map(|r| (r.id, r.idle_since.unwrap_or(0) + self.settings.idle.0)).collect();
        for (rental, due) in due {
            if is_budget_needed || due <= market.now() {
                market.release(rental);
            } else {
                market.wake_at(due);
            }
        }
    }

    /// Releases the rentals of incomplete gangs, for the sake of the first job that a limit blocks.
    fn release_incomplete_gangs(&self, market: &mut Marketplace) {
        let Some(Blocker::Limit(first)) = self.blocker else { return };
        let lacks = |job: &Job| job.vacant.iter().any(|&slot| job.requires(slot));
        let is_in_the_way = |id: &JobId| {
            *id != first
                && !self.served.contains(id)
                && market.job(*id).is_some_and(|job| job.started.is_none() && lacks(&job))
        };
        let tenants = market.rentals().flat_map(|rental| &rental.tenants);
        let gangs: BTreeSet<_> = tenants.map(|tenant| tenant.job).filter(is_in_the_way).collect();
        market.release_where(|rental| rental.tenants.iter().all(|t| gangs.contains(&t.job)));
    }
}

fn machines(count: usize) -> String {
    format!("{count} machine{}", if count == 1 { "" } else { "s" })
}

fn no_offers_reason(job: &Job, slot: u32, missing: usize, wanted: usize) -> String {
    let role = job.part(slot).filter(|_| job.roles.len() > 1);
    let role = role.map(|(role, ..)| format!(" (role {})", role.name)).unwrap_or_default();
    let cloud = if job.needs_peers() && wanted > 1 { " in one cloud" } else { "" };
    format!(
        "waits for offers that meet its needs{role}: there is room{cloud} for {} of {wanted} \
         members; see `schedhost offers`",
        wanted - missing
    )
}
