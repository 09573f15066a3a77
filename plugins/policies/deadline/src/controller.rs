//! Steers one job to its deadline: chooses when to decide, and moves it to the chosen machines.

use schedhost_sdk::{
    Timestamp,
    acquisition::{Allowance, HOUR, Job, Marketplace, dollars},
};

use crate::{
    gang::Gang,
    history::History,
    mode_chooser::{ModeChooser, Situation},
    quotes::Quotes,
    rule::Mode,
    settings::Settings,
    timings::{Timings, work_left},
};

/// The running time by which offers are compared for a job that has no estimate.
const ASSUMED_WORK: u64 = HOUR;

#[derive(Default)]
pub struct JobController {
    settings: Settings,
    mode_chooser: ModeChooser,
    history: History,
    timings: Timings,
    /// The time of the offers on which the last decision was based.
    last_offers_at: Option<Timestamp>,
    /// The mode that was last chosen.
    goal: Mode,
    /// Whether machines have been released for the move that is under way.
    has_released: bool,
    /// Set while a spot order is pending. The value says whether the job left on-demand for it.
    pending_spot_order: Option<bool>,
}

impl JobController {
    pub fn new(settings: Settings) -> Self {
        Self { settings, mode_chooser: ModeChooser::new(settings), ..Self::default() }
    }

    pub fn step(&mut self, market: &mut Marketplace, job: &Job) {
        self.timings.observe(job);
        let mut gang = Gang::of(market, job);
        // An on-demand gang stays on demand while a lost machine is replaced.
        if self.goal == Mode::OnDemand && market.rentals_of(job.id).any(|r| !r.lot.offer.spot) {
            gang.mode = Mode::OnDemand;
        }
        self.record_spot_outcome(market.now(), &gang);
        if gang.all.is_empty() {
            return;
        }
        let work = work_left(job, market.now()).unwrap_or(ASSUMED_WORK);
        let needs_offers = needs_offers(market, job, &gang, work);
        if !needs_offers {
            market.wake_at(market.now() + self.settings.tick());
        } else if !self.poll_offers(market, job, &gang) {
            return;
        }
        let quotes = Quotes::new(market, job, &gang.all, work);
        if needs_offers || !self.history.has_begun() {
            self.history.observe(market.now(), gang.mode == Mode::Spot || quotes.spot.is_some());
        }

        let situation = Situation {
            job,
            gang: &gang,
            quotes: &quotes,
            history: &self.history,
            timings: &self.timings,
        };
        let goal = self.mode_chooser.choose(market, situation);
        self.move_to(market, job, &gang, goal);
        self.renew(market, job);
    }

    /// Records what became of the job's spot machines, which offers alone may not show.
    fn record_spot_outcome(&mut self, now: Timestamp, gang: &Gang) {
        if self.goal != Mode::Spot || self.has_released {
            return;
        }
        let is_lost = gang.mode == Mode::Idle;
        if let Some(left_on_demand) = self.pending_spot_order.filter(|_| is_lost || gang.is_ready) {
            self.pending_spot_order = None;
            self.history.record_order(!is_lost, left_on_demand);
        }
        if is_lost {
            self.history.observe(now, false);
            self.goal = Mode::Idle;
        }
    }

    /// Refreshes the offers, and returns whether to decide now. A job that has its machines decides
    /// once for each new set of offers. A search that hangs delays the decision by one tick only.
    fn poll_offers(&mut self, market: &mut Marketplace, job: &Job, gang: &Gang) -> bool {
        let markets = job.markets_of(&gang.all);
        if !market.refresh(job, &gang.all, self.settings.tick()) {
            let since = markets.iter().filter_map(|&id| market.searching_since(id)).min();
            let overdue = since.unwrap_or(0) + self.settings.tick();
            market.wake_at(overdue);
            return market.now() >= overdue;
        }
        let offers_at = markets.iter().filter_map(|&id| market.stocked_at(id)).max();
        let previous = std::mem::replace(&mut self.last_offers_at, offers_at);
        previous != offers_at || !gang.missing.is_empty()
    }

    /// Moves the job towards `goal`. A move takes two calls, because a slot must be vacant before
    /// anything is rented for it.
    fn move_to(&mut self, market: &mut Marketplace, job: &Job, gang: &Gang, goal: Mode) {
        let now = market.now();
        let spot_slots: Vec<_> = gang.all.iter().filter(|&&slot| job.allows_spot(slot)).collect();
        let rentals = market.rentals_of(job.id).filter(|rental| {
            let has_choice = rental.tenants.iter().any(|tenant| spot_slots.contains(&&tenant.slot));
            goal == Mode::Idle || (has_choice && rental.lot.offer.spot != (goal == Mode::Spot))
        });
        let unwanted: Vec<_> = rentals.map(|rental| rental.id).collect();
        if goal == Mode::Spot && gang.mode != Mode::Spot {
            self.pending_spot_order.get_or_insert(gang.mode == Mode::OnDemand);
        } else if goal != Mode::Spot {
            self.pending_spot_order = None;
        }
        self.goal = goal;
        if !unwanted.is_empty() {
            for rental in unwanted {
                market.release(rental);
            }
            self.timings.begin_move(now);
            self.has_released = goal != Mode::Idle;
            return;
        }
        let continues_move = self.has_released;
        // The slots of released machines are not vacant until their members have stopped.
        self.has_released &= goal != Mode::Idle && gang.missing.is_empty();
        if gang.missing.is_empty() || goal == Mode::Idle {
            return;
        }
        let left = work_left(job, now).unwrap_or(ASSUMED_WORK);
        let quotes = Quotes::new(market, job, &gang.missing, left);
        let Some(orders) = quotes.of(goal) else {
            return market.explain(job.id, "waits for offers that meet its needs");
        };
        let count = orders.len();
        let price = dollars(quotes.price(goal).unwrap_or_default());
        let Allowance { per_hour, machines } = market.budget().at_best;
        if market.rent(job.id, orders.to_vec()) {
            return if continues_move {
                self.timings.continue_move(now)
            } else {
                self.timings.begin_move(now)
            };
        }
        // Nothing was ordered, so there is nothing to learn from having no machine.
        self.goal = Mode::Idle;
        self.has_released = continues_move;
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

    /// Moves a job that saves checkpoints off rentals that expire soon, since expiry would fail it.
    fn renew(&mut self, market: &mut Marketplace, job: &Job) {
        let now = market.now();
        let notice = 3 * self.settings.tick();
        let ends = now + work_left(job, now).unwrap_or(u64::MAX / 2);
        let is_due = market.rentals_of(job.id).any(|rental| {
            rental.expiry.is_some_and(|expiry| {
                // A very short lease was cut by the budget, so the next one would be no longer.
                let is_long = expiry > rental.ordered + 10 * notice;
                is_long && expiry <= now + notice && expiry < ends + notice
            })
        });
        if is_due && job.saves_work() {
            market.release_where(|rental| rental.houses(job.id));
            self.timings.begin_move(now);
            self.has_released = true;
        }
    }
}

/// Returns whether new offers could change the job's next step. Providers rate-limit searches.
fn needs_offers(market: &mut Marketplace, job: &Job, gang: &Gang, work: u64) -> bool {
    if gang.missing.is_empty() {
        let has_deadline_and_estimate =
            job.progress.deadline.is_some() && job.progress.estimate.is_some();
        return has_deadline_and_estimate && gang.all.iter().any(|&slot| job.allows_spot(slot));
    }
    let quotes = Quotes::new(market, job, &gang.missing, work);
    !market.is_blocked_by_limits(job, &gang.missing, quotes.lowest_priced(), market.budget().now)
}
