//! One job's way to its deadline: when to decide, and getting it onto the machines decided on.

mod goal;

use schedhost_sdk::{
    Timestamp,
    acquisition::{Allowance, Job, MINUTE, Marketplace, SECOND, dollars},
};

use crate::{
    Terms,
    gang::Gang,
    history::History,
    pace::{Pace, work_left},
    quotes::Quotes,
    rule::Mode,
};

#[derive(Default)]
pub struct Pursuit {
    terms: Terms,
    history: History,
    pace: Pace,
    /// The time of the offers on which it last decided.
    looked: Option<Timestamp>,
    /// What it last chose.
    goal: Mode,
    /// Whether it has given machines back for the move that is under way.
    has_let_go: bool,
    /// While an order for spot has yet to give machines, whether on-demand was given up for it.
    gamble: Option<bool>,
    /// Dollars an hour for the gang, when spot was last on offer.
    spot_price: Option<f64>,
    /// Whether the money that is left is kept for spot machines.
    is_frugal: bool,
}

impl Pursuit {
    pub fn new(terms: Terms) -> Self {
        Self { terms, ..Self::default() }
    }

    pub fn step(&mut self, market: &mut Marketplace, job: &Job) {
        self.pace.observe(job);
        let mut gang = Gang::of(market, job);
        // Machines that are on demand stay so while a lost one is replaced.
        if self.goal == Mode::OnDemand && market.rentals_of(job.id).any(|r| !r.lot.offer.spot) {
            gang.mode = Mode::OnDemand;
        }
        self.take_stock(market.now(), &gang);
        if gang.all.is_empty() {
            return;
        }
        let left = work_left(job, market.now());
        let work = left.unwrap_or(60 * MINUTE);
        let needs_offers = needs_offers(market, job, &gang, work);
        if !needs_offers {
            market.wake_at(market.now() + self.tick());
        } else if !self.is_time_to_decide(market, job, &gang) {
            return;
        }
        let quotes = Quotes::new(market, job, &gang.all, work);
        self.spot_price = quotes.price(Mode::Spot).or(self.spot_price);
        if needs_offers || !self.history.has_begun() {
            self.history.observe(market.now(), gang.mode == Mode::Spot || quotes.spot.is_some());
        }

        let goal = match (job.progress.deadline, left) {
            (Some(deadline), Some(left)) => self.race(market, job, &gang, &quotes, deadline, left),
            _ => goal::without_terms(market, job, &gang, &quotes),
        };
        self.pursue(market, job, &gang, goal);
        self.renew(market, job);
    }

    fn tick(&self) -> u64 {
        self.terms.tick.map_or(MINUTE, |tick| tick.0.max(SECOND))
    }

    /// Learns from what became of its spot machines, which offers alone may not show.
    fn take_stock(&mut self, now: Timestamp, gang: &Gang) {
        if self.goal != Mode::Spot || self.has_let_go {
            return;
        }
        let is_lost = gang.mode == Mode::Idle;
        if let Some(left_on_demand) = self.gamble.take_if(|_| is_lost || gang.is_ready) {
            self.history.ordered(!is_lost, left_on_demand);
        }
        if is_lost {
            self.history.observe(now, false);
            self.goal = Mode::Idle;
        }
    }

    /// A job that has its machines decides once for each look at the market. A search that hangs
    /// does not hold it up.
    fn is_time_to_decide(&mut self, market: &mut Marketplace, job: &Job, gang: &Gang) -> bool {
        let markets = job.markets_of(&gang.all);
        if !market.refresh(job, &gang.all, self.tick()) {
            let since = markets.iter().filter_map(|&id| market.searching_since(id)).min();
            let overdue = since.unwrap_or(0) + self.tick();
            market.wake_at(overdue);
            return market.now() >= overdue;
        }
        let look = markets.iter().filter_map(|&id| market.stocked_at(id)).max();
        std::mem::replace(&mut self.looked, look) != look || !gang.missing.is_empty()
    }

    /// A slot must be vacant before anything is rented for it, so a move takes two calls.
    fn pursue(&mut self, market: &mut Marketplace, job: &Job, gang: &Gang, goal: Mode) {
        let now = market.now();
        let spot_slots: Vec<_> = gang.all.iter().filter(|&&slot| job.allows_spot(slot)).collect();
        let rentals = market.rentals_of(job.id).filter(|rental| {
            let has_choice = rental.tenants.iter().any(|tenant| spot_slots.contains(&&tenant.slot));
            goal == Mode::Idle || (has_choice && rental.lot.offer.spot != (goal == Mode::Spot))
        });
        let unwanted: Vec<_> = rentals.map(|rental| rental.id).collect();
        if goal == Mode::Spot && gang.mode != Mode::Spot {
            self.gamble.get_or_insert(gang.mode == Mode::OnDemand);
        } else if goal != Mode::Spot {
            self.gamble = None;
        }
        self.goal = goal;
        if !unwanted.is_empty() {
            unwanted.into_iter().for_each(|rental| market.release(rental));
            self.pace.begin_move(now, false);
            self.has_let_go = goal != Mode::Idle;
            return;
        }
        let carries_on = self.has_let_go;
        // Until its members have stopped, the slots that it let go of are not vacant.
        self.has_let_go &= goal != Mode::Idle && gang.missing.is_empty();
        if gang.missing.is_empty() || goal == Mode::Idle {
            return;
        }
        let left = work_left(job, now).unwrap_or(60 * MINUTE);
        let quotes = Quotes::new(market, job, &gang.missing, left);
        let Some(orders) = quotes.of(goal) else {
            return market.explain(job.id, "waits for offers that meet its needs");
        };
        let (count, price) = (orders.len(), dollars(quotes.price(goal).unwrap_or_default()));
        let Allowance { per_hour, machines } = market.budget().at_best;
        if market.rent(job.id, orders.to_vec()) {
            return self.pace.begin_move(now, carries_on);
        }
        // Nothing was ordered, so there is nothing to learn from having no machine.
        (self.goal, self.has_let_go) = (Mode::Idle, carries_on);
        let needs = format!("{count} of its machines, at {price} an hour");
        if count > machines as usize && job.started.is_none() && job.machines.is_empty() {
            market.give_up(job.id, format!("needs {needs}, and the budget allows {machines}"));
        } else if market.leaving().next().is_none() {
            let most = dollars(market.budget().now.per_hour.min(per_hour));
            let reason = format!("waits for the budget to allow {needs}; it allows {most} more");
            market.warn(job.id, "budget", reason.clone());
            market.explain(job.id, reason);
        }
    }

    /// A rental's expiry would fail the job, so one that can go on from a checkpoint moves first.
    fn renew(&mut self, market: &mut Marketplace, job: &Job) {
        let (now, notice) = (market.now(), 3 * self.tick());
        let ends = now + work_left(job, now).unwrap_or(u64::MAX / 2);
        let is_due = market.rentals_of(job.id).any(|rental| {
            rental.expiry.is_some_and(|expiry| {
                // A lease that is over so soon was cut by the budget, and the next is no longer.
                let is_long = expiry > rental.ordered + 10 * notice;
                is_long && expiry <= now + notice && expiry < ends + notice
            })
        });
        if is_due && job.saves_work() {
            market.release_where(|rental| rental.houses(job.id));
            self.pace.begin_move(now, false);
            self.has_let_go = true;
        }
    }
}

/// Whether new offers could change what the job does next. Providers ration searches.
fn needs_offers(market: &mut Marketplace, job: &Job, gang: &Gang, work: u64) -> bool {
    if gang.missing.is_empty() {
        let has_terms = job.progress.deadline.is_some() && job.progress.estimate.is_some();
        return has_terms && gang.all.iter().any(|&slot| job.allows_spot(slot));
    }
    let quotes = Quotes::new(market, job, &gang.missing, work);
    !market.is_blocked_by_limits(job, &gang.missing, quotes.lowest_priced(), market.budget().now)
}
