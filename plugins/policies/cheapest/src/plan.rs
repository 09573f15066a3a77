//! Finds the cheapest way to assign some of a job's slots to existing and new rentals.

use std::{collections::BTreeMap, rc::Rc};

use schedhost_sdk::{
    Needs,
    acquisition::{
        Allowance, Job, Lot, MINUTE, MarketId, Marketplace, Order, Rental, RentalId, Stage, hours,
    },
};

/// A job does not avoid a rental over traffic that costs less than this plus a quarter of the rent.
const MINOR_TRAFFIC_DOLLARS: f64 = 0.25;
/// The paid time that a new machine is assumed to need before it can work.
const START_UP: u64 = 10 * MINUTE;

/// What a plan minimizes. A later objective is tried when a limit rules out the earlier plans.
#[derive(Clone, Copy)]
enum Objective {
    Cost,
    Price,
    Machines,
}

#[derive(Default)]
pub struct Plan {
    pub reused: Vec<(RentalId, u32)>,
    pub orders: Vec<Order>,
    /// The slots for which nothing is on offer.
    pub unassigned: Vec<u32>,
}

impl Plan {
    pub fn price(&self) -> f64 {
        self.orders.iter().map(Order::price).sum()
    }

    /// Places the orders and assigns the reused rentals. Returns false if the budget forbids it.
    pub fn apply(self, market: &mut Marketplace, job: &Job) -> bool {
        if !market.rent(job.id, self.orders) {
            return false;
        }
        for (rental, slot) in self.reused {
            market.assign(rental, job.id, vec![slot]);
        }
        true
    }
}

pub struct Planner<'a> {
    pub market: &'a Marketplace,
    pub job: &'a Job,
    /// How long the job's machines are expected to work.
    pub work: u64,
    pub offer_lists: BTreeMap<MarketId, Rc<[Lot]>>,
    /// Whether existing rentals may be used.
    pub reuses: bool,
}

impl Planner<'_> {
    /// Returns the cheapest complete plan within `allowance`, or else the plan that comes nearest.
    pub fn best(&self, slots: &[u32], allowance: Allowance) -> Plan {
        let score = |plan: &Plan| {
            let cost: f64 = plan.orders.iter().map(|order| self.cost(&order.lot)).sum();
            let is_over = !allowance.covers(&plan.orders);
            let excess = plan.orders.len().saturating_sub(allowance.machines as usize);
            (plan.unassigned.len(), is_over, excess, if is_over { plan.price() } else { cost })
        };
        let mut best = Plan { unassigned: slots.to_vec(), ..Plan::default() };
        for objective in [Objective::Cost, Objective::Price, Objective::Machines] {
            for cloud in self.clouds() {
                let plan = self.plan(slots, cloud, objective);
                if score(&plan) < score(&best) {
                    best = plan;
                }
            }
            if !best.unassigned.is_empty() || allowance.covers(&best.orders) {
                break;
            }
        }
        best
    }

    /// Returns the clouds to try one at a time. `None` stands for any mix of clouds.
    fn clouds(&self) -> Vec<Option<&str>> {
        if !self.job.needs_peers() {
            return vec![None];
        }
        if let Some(rental) = self.market.rentals_of(self.job.id).find(|_| self.reuses) {
            return vec![Some(&rental.lot.cloud)];
        }
        let offered = self.offer_lists.values().flat_map(|lots| lots.iter());
        let lots = offered.chain(self.market.rentals().map(|rental| &rental.lot));
        let mut clouds: Vec<_> = lots.map(|lot| Some(lot.cloud.as_str())).collect();
        clouds.sort_unstable();
        clouds.dedup();
        clouds
    }

    fn plan(&self, slots: &[u32], cloud: Option<&str>, objective: Objective) -> Plan {
        let is_in_cloud = |lot: &Lot| cloud.is_none_or(|cloud| cloud == lot.cloud);
        let rentals = self.market.rentals().filter(|r| self.reuses && is_in_cloud(&r.lot));
        let mut rentals: Vec<_> = rentals.filter(|r| self.lasts_long_enough(r)).cloned().collect();
        // Busy rentals are filled first, so that idle ones can be released.
        rentals.sort_by(|a, b| {
            let key = |r: &Rental| (r.stage != Stage::Ready, r.is_idle());
            let cost = |r: &Rental| r.whole_cost(self.job, self.work);
            key(a).cmp(&key(b)).then(cost(a).total_cmp(&cost(b)))
        });

        let mut plan = Plan::default();
        // The role with the fewest offers chooses first, so that no other role takes its only one.
        let mut parts: Vec<_> = self.job.parts().collect();
        parts.sort_by_key(|(_, market, _)| self.offer_lists.get(market).map(|lots| lots.len()));
        for (role, market, range) in parts {
            let mut open = Vec::new();
            for &slot in slots.iter().filter(|slot| range.contains(slot)) {
                match self.reuse(&mut rentals, market, &role.needs, &plan) {
                    Some(rental) => plan.reused.push((rental, slot)),
                    None => open.push(slot),
                }
            }
            let lots = self.offer_lists.get(&market).into_iter().flat_map(|lots| lots.iter());
            self.order(
                &mut plan,
                &open,
                &role.needs,
                lots.filter(|lot| is_in_cloud(lot)),
                objective,
            );
        }
        plan
    }

    fn reuse(
        &self,
        rentals: &mut [Rental],
        market: MarketId,
        needs: &Needs,
        plan: &Plan,
    ) -> Option<RentalId> {
        // Members of a gang share a machine only if it has GPUs for several of them.
        let has_gang_member = |rental: &Rental| {
            rental.houses(self.job.id) || plan.reused.iter().any(|&(id, _)| id == rental.id)
        };
        let rental = rentals.iter_mut().find(|rental| {
            rental.takes(market, needs)
                && (capacity(&rental.lot, needs) > 1 || !has_gang_member(rental))
                && !self.has_costly_traffic(rental, market)
        })?;
        rental.room.admit(needs).then_some(rental.id)
    }

    /// Returns whether the job's traffic costs so much on a rental that a new machine is cheaper.
    /// The rental may have been chosen for a job with little traffic.
    fn has_costly_traffic(&self, rental: &Rental, market: MarketId) -> bool {
        let traffic = rental.lot.traffic_cost(self.job);
        if traffic <= MINOR_TRAFFIC_DOLLARS + rental.price * hours(self.work) / 4.0 {
            return false;
        }
        // The rental is skipped until there are offers to compare with, which leads to a search.
        let Some(lots) = self.market.last_lots(market) else { return true };
        let cost = if rental.is_idle() { rental.whole_cost(self.job, self.work) } else { traffic };
        let most_per_hour = self.market.budget().now.per_hour + rental.price;
        lots.iter().any(|lot| {
            lot.offer.price <= most_per_hour
                && lot.traffic_cost(self.job) < traffic
                && self.cost(lot) + lot.offer.price * hours(START_UP) < cost
        })
    }

    /// Returns whether a rental has enough time left, or a new one would last little longer.
    fn lasts_long_enough(&self, rental: &Rental) -> bool {
        let Some(expiry) = rental.expiry else { return true };
        let left = expiry.saturating_sub(self.market.now());
        let life = expiry.saturating_sub(rental.ordered);
        let upload = rental.lot.upload_time(self.job.upload_bytes);
        left > match self.job.progress.estimate {
            Some(_) => (self.work + self.work / 4 + 5 * MINUTE)
                .saturating_add(upload)
                .min(life - life / 10),
            None => life / 2,
        }
    }

    /// Adds orders for `slots` to the plan. It repeatedly takes the lot that is best per slot,
    /// unless one larger lot does better than the last few together.
    fn order<'a>(
        &self,
        plan: &mut Plan,
        mut slots: &[u32],
        needs: &Needs,
        lots: impl Iterator<Item = &'a Lot>,
        objective: Objective,
    ) {
        let is_free = |lot: &&Lot| !plan.orders.iter().any(|order| order.lot.excludes(lot));
        let weigh = |lot| Candidate {
            lot,
            capacity: capacity(lot, needs),
            weight: self.weight(lot, objective),
        };
        let mut candidates: Vec<_> = lots.filter(is_free).map(weigh).collect();
        let mut taken = Vec::new();
        let mut spent = 0.0;
        let mut best: Option<(f64, usize, Candidate)> = None;
        let mut left = slots.len();
        while left > 0 {
            let whole = candidates.iter().filter(|candidate| candidate.capacity >= left);
            if let Some(&last) = whole.min_by(|a, b| a.weight.total_cmp(&b.weight))
                && best.is_none_or(|(least, ..)| spent + last.weight <= least + 1e-9)
            {
                best = Some((spent + last.weight, taken.len(), last));
            }
            let weight_per_slot =
                |candidate: &Candidate| candidate.weight / candidate.capacity.min(left) as f64;
            let cheaper = |a: &&Candidate, b: &&Candidate| {
                weight_per_slot(a).total_cmp(&weight_per_slot(b)).then(a.capacity.cmp(&b.capacity))
            };
            let Some(&next) = candidates.iter().min_by(cheaper) else { break };
            candidates.retain(|candidate| !next.lot.excludes(candidate.lot));
            spent += next.weight;
            left = left.saturating_sub(next.capacity);
            taken.push(next);
        }
        if let Some((_, before, last)) = best {
            taken.truncate(before);
            taken.push(last);
        }
        for candidate in taken {
            let (these, rest) = slots.split_at(candidate.capacity.min(slots.len()));
            plan.orders.push(Order::new(candidate.lot, these));
            slots = rest;
        }
        plan.unassigned.extend(slots);
    }

    fn weight(&self, lot: &Lot, objective: Objective) -> f64 {
        match objective {
            Objective::Cost => self.cost(lot),
            Objective::Price => lot.offer.price,
            // A large constant makes the number of machines count for more than their prices.
            Objective::Machines => 1e4 + lot.offer.price,
        }
    }

    /// Returns a lot's total cost, with a heavy penalty if the lot ends before the work is done.
    fn cost(&self, lot: &Lot) -> f64 {
        let ends_too_soon = lot.offer.lasts.is_some_and(|lasts| lasts < self.work);
        lot.whole_cost(self.job, self.work) * if ends_too_soon { 100.0 } else { 1.0 }
    }
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    lot: &'a Lot,
    capacity: usize,
    weight: f64,
}

/// Returns how many members of a gang fit on a lot, which is one unless it has GPUs for more.
fn capacity(lot: &Lot, needs: &Needs) -> usize {
    let offer = &lot.offer;
    let by_gpus = offer.gpus.checked_div(needs.gpus).unwrap_or(1);
    let by_cpus = offer.cpus.checked_div(needs.cpus).unwrap_or(u32::MAX);
    let by_memory = offer.memory_mib.checked_div(needs.memory_mib).unwrap_or(u64::MAX);
    by_memory.min(by_gpus.min(by_cpus).into()).max(1) as usize
}
