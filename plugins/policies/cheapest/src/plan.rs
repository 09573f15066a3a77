//! The cheapest way to house some of a job's slots.

use std::{collections::BTreeMap, rc::Rc};

use schedhost_sdk::{
    Needs,
    acquisition::{
        Allowance, Job, Lot, MINUTE, MarketId, Marketplace, Order, Rental, RentalId, Stage, hours,
    },
};

/// Traffic that costs less than this, plus a quarter of the time's cost, is no reason to move.
const MINOR_TRAFFIC_DOLLARS: f64 = 0.25;
/// The paid time that a new machine is taken to need before it works.
const START_UP: u64 = 10 * MINUTE;

/// What a plan makes least. The later aims are for when a limit rules the first one's plan out.
#[derive(Clone, Copy)]
enum Aim {
    Cost,
    Price,
    Machines,
}

#[derive(Default)]
pub struct Plan {
    pub reused: Vec<(RentalId, u32)>,
    pub orders: Vec<Order>,
    /// The slots for which nothing is on offer.
    pub unhoused: Vec<u32>,
}

impl Plan {
    pub fn price(&self) -> f64 {
        self.orders.iter().map(Order::price).sum()
    }

    /// False if the budget does not allow it.
    pub fn carry_out(self, market: &mut Marketplace, job: &Job) -> bool {
        let rented = market.rent(job.id, self.orders);
        for (rental, slot) in self.reused.into_iter().filter(|_| rented) {
            market.assign(rental, job.id, vec![slot]);
        }
        rented
    }
}

pub struct Planner<'a> {
    pub market: &'a Marketplace,
    pub job: &'a Job,
    /// How long its machines are expected to work.
    pub work: u64,
    pub stocks: BTreeMap<MarketId, Rc<[Lot]>>,
    pub reuses: bool,
}

impl Planner<'_> {
    /// The cheapest whole plan that is within `allowance`; failing that, the one that comes
    /// nearest.
    pub fn best(&self, slots: &[u32], allowance: Allowance) -> Plan {
        let score = |plan: &Plan| {
            let cost: f64 = plan.orders.iter().map(|order| self.cost(&order.lot)).sum();
            let is_over = !allowance.covers(&plan.orders);
            let excess = plan.orders.len().saturating_sub(allowance.machines as usize);
            (plan.unhoused.len(), is_over, excess, if is_over { plan.price() } else { cost })
        };
        let mut best = Plan { unhoused: slots.to_vec(), ..Plan::default() };
        for aim in [Aim::Cost, Aim::Price, Aim::Machines] {
            for cloud in self.clouds() {
                let plan = self.plan(slots, cloud, aim);
                if score(&plan) < score(&best) {
                    best = plan;
                }
            }
            if !best.unhoused.is_empty() || allowance.covers(&best.orders) {
                break;
            }
        }
        best
    }

    /// The clouds to try one at a time; `None` stands for any mix.
    fn clouds(&self) -> Vec<Option<&str>> {
        if !self.job.needs_peers() {
            return vec![None];
        }
        if let Some(rental) = self.market.rentals_of(self.job.id).find(|_| self.reuses) {
            return vec![Some(&rental.lot.cloud)];
        }
        let offered = self.stocks.values().flat_map(|lots| lots.iter());
        let lots = offered.chain(self.market.rentals().map(|rental| &rental.lot));
        let mut clouds: Vec<_> = lots.map(|lot| Some(lot.cloud.as_str())).collect();
        clouds.sort_unstable();
        clouds.dedup();
        clouds
    }

    fn plan(&self, slots: &[u32], cloud: Option<&str>, aim: Aim) -> Plan {
        let is_there = |lot: &Lot| cloud.is_none_or(|cloud| cloud == lot.cloud);
        let rentals = self.market.rentals().filter(|r| self.reuses && is_there(&r.lot));
        let mut rentals: Vec<_> = rentals.filter(|r| self.lasts(r)).cloned().collect();
        // Filling the busy ones first lets the idle ones go.
        rentals.sort_by(|a, b| {
            let key = |r: &Rental| (r.stage != Stage::Ready, r.is_idle());
            let cost = |r: &Rental| r.whole_cost(self.job, self.work);
            key(a).cmp(&key(b)).then(cost(a).total_cmp(&cost(b)))
        });

        let mut plan = Plan::default();
        // The most demanding role chooses first, lest another take the only lot that suits it.
        let mut parts: Vec<_> = self.job.parts().collect();
        parts.sort_by_key(|(_, market, _)| self.stocks.get(market).map(|lots| lots.len()));
        for (role, market, range) in parts {
            let mut open: Vec<_> = slots.iter().copied().filter(|s| range.contains(s)).collect();
            open.retain(|&slot| {
                let reused = self.reuse(&mut rentals, market, &role.needs, &plan);
                plan.reused.extend(reused.map(|rental| (rental, slot)));
                reused.is_none()
            });
            let lots = self.stocks.get(&market).into_iter().flat_map(|lots| lots.iter());
            self.order(&mut plan, &open, &role.needs, lots.filter(|lot| is_there(lot)), aim);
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
        // A gang's members share a machine only for the sake of its GPUs.
        let has_mate = |rental: &Rental| {
            rental.houses(self.job.id) || plan.reused.iter().any(|&(id, _)| id == rental.id)
        };
        let rental = rentals.iter_mut().find(|rental| {
            rental.takes(market, needs)
                && (seats(&rental.lot, needs) > 1 || !has_mate(rental))
                && !self.loses_on_traffic(rental, market)
        })?;
        rental.room.admit(needs).then_some(rental.id)
    }

    /// Whether the job's traffic costs so much on a rental that a new machine would be cheaper.
    /// The rental may have been chosen for a job that had little.
    fn loses_on_traffic(&self, rental: &Rental, market: MarketId) -> bool {
        let traffic = rental.lot.traffic_cost(self.job);
        if traffic <= MINOR_TRAFFIC_DOLLARS + rental.price * hours(self.work) / 4.0 {
            return false;
        }
        // Until there are offers to compare it with, it is passed over, which leads to a search.
        let Some(lots) = self.market.last_lots(market) else { return true };
        let cost = if rental.is_idle() { rental.whole_cost(self.job, self.work) } else { traffic };
        let most_per_hour = self.market.budget().now.per_hour + rental.price;
        lots.iter().any(|lot| {
            lot.offer.price <= most_per_hour
                && lot.traffic_cost(self.job) < traffic
                && self.cost(lot) + lot.offer.price * hours(START_UP) < cost
        })
    }

    /// Whether enough of a rental's life is left, or a new one would be little better.
    fn lasts(&self, rental: &Rental) -> bool {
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

    /// Takes the best lot for each slot, over and over, unless one larger lot does better than
    /// the last few together.
    fn order<'a>(
        &self,
        plan: &mut Plan,
        mut slots: &[u32],
        needs: &Needs,
        lots: impl Iterator<Item = &'a Lot>,
        aim: Aim,
    ) {
        let is_free = |lot: &&Lot| !plan.orders.iter().any(|order| order.lot.excludes(lot));
        let weigh = |lot| Choice { lot, seats: seats(lot, needs), weight: self.weight(lot, aim) };
        let mut choices: Vec<_> = lots.filter(is_free).map(weigh).collect();
        let (mut taken, mut spent) = (Vec::new(), 0.0);
        let mut best: Option<(f64, usize, Choice)> = None;
        let mut left = slots.len();
        while left > 0 {
            let whole = choices.iter().filter(|choice| choice.seats >= left);
            if let Some(&last) = whole.min_by(|a, b| a.weight.total_cmp(&b.weight))
                && best.is_none_or(|(least, ..)| spent + last.weight <= least + 1e-9)
            {
                best = Some((spent + last.weight, taken.len(), last));
            }
            let each = |choice: &Choice| choice.weight / choice.seats.min(left) as f64;
            let cheaper =
                |a: &&Choice, b: &&Choice| each(a).total_cmp(&each(b)).then(a.seats.cmp(&b.seats));
            let Some(&next) = choices.iter().min_by(cheaper) else { break };
            choices.retain(|choice| !next.lot.excludes(choice.lot));
            (spent, left) = (spent + next.weight, left.saturating_sub(next.seats));
            taken.push(next);
        }
        if let Some((_, before, last)) = best {
            taken.truncate(before);
            taken.push(last);
        }
        for choice in taken {
            let (these, rest) = slots.split_at(choice.seats.min(slots.len()));
            plan.orders.push(Order::new(choice.lot, these));
            slots = rest;
        }
        plan.unhoused.extend(slots);
    }

    fn weight(&self, lot: &Lot, aim: Aim) -> f64 {
        match aim {
            Aim::Cost => self.cost(lot),
            Aim::Price => lot.offer.price,
            Aim::Machines => 1e4 + lot.offer.price,
        }
    }

    /// A lot that will be gone before the work is done is a last resort.
    fn cost(&self, lot: &Lot) -> f64 {
        let is_brief = lot.offer.lasts.is_some_and(|lasts| lasts < self.work);
        lot.whole_cost(self.job, self.work) * if is_brief { 100.0 } else { 1.0 }
    }
}

#[derive(Clone, Copy)]
struct Choice<'a> {
    lot: &'a Lot,
    seats: usize,
    weight: f64,
}

/// How many of a gang's members a lot takes: one, unless it has GPUs for more.
fn seats(lot: &Lot, needs: &Needs) -> usize {
    let offer = &lot.offer;
    let by_gpus = offer.gpus.checked_div(needs.gpus).unwrap_or(1);
    let by_cpus = offer.cpus.checked_div(needs.cpus).unwrap_or(u32::MAX);
    let by_memory = offer.memory_mib.checked_div(needs.memory_mib).unwrap_or(u64::MAX);
    by_memory.min(by_gpus.min(by_cpus).into()).max(1) as usize
}
