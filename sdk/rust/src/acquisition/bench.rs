//! A stand-in for the host, to test a policy with plain `cargo test`.
//!
//! ```
//! use schedhost_sdk::acquisition::{Buyer, MINUTE, Marketplace, Order, Turn, bench::*};
//!
//! #[derive(serde::Deserialize)]
//! struct First {}
//!
//! impl Buyer for First {
//!     fn acquire(&mut self, market: &mut Marketplace) {
//!         market.serve(|market, job| {
//!             let Some(lots) = market.fresh_lots(job.markets[0], MINUTE) else { return Turn::Pass };
//!             let orders = job.vacant.iter().map(|&slot| Order::new(&lots[0], [slot]));
//!             market.rent(job.id, orders.collect());
//!             Turn::Served
//!         });
//!     }
//! }
//!
//! let mut bench = Bench::<First>::new("{}").unwrap();
//! bench.lots = vec![lot("small", 1, 0.5)];
//! bench.submit(job(1, 2, 1));
//! assert_eq!(bench.run().housing(), ["small 1.0", "small 1.1"]);
//! ```

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Allowance, Assign, Budget, Buyer, Cause, Change, Decision, Job, Lot, MarketId, Marketplace,
    Order, Outcome, Rent, Rental, RentalId, Stage, Stock, Tenant,
};
use crate::{Enforcer, JobId, Machine, Needs, Offer, Progress, Role, Timestamp};

/// A policy with a simulated host, which panics at a decision that the real host would refuse.
/// Rentals become ready at the next `wait` and are released at once. Jobs start only when the test
/// says so. A market has every offer that its role allows and fits on.
pub struct Bench<B> {
    /// The acquisition policy under test.
    pub buyer: B,
    /// The cloud offers that a search finds.
    pub lots: Vec<Lot>,
    /// The budget's limits on all rentals together.
    pub limits: Allowance,
    /// The dollars that the policy is told are free. The bench spends none of them.
    pub dollars: f64,
    /// How long a new rental may be kept.
    pub lease: Option<u64>,
    /// The owned machines.
    pub machines: Vec<Machine>,
    /// The jobs, which may be changed between runs. The bench fills in their vacant slots.
    pub jobs: BTreeMap<JobId, Job>,
    /// Every decision so far.
    pub decisions: Vec<Decision>,
    now: Timestamp,
    wake: Option<Timestamp>,
    market: Marketplace,
    rentals: BTreeMap<RentalId, Rental>,
    pending_changes: Vec<Change>,
    last_sent: (BTreeMap<JobId, Job>, BTreeMap<RentalId, Rental>),
}

impl<B: Buyer> Bench<B> {
    /// Configures a policy with `settings`, a JSON object.
    pub fn new(settings: &str) -> Result<Self, String> {
        Ok(Self {
            buyer: crate::glue::parse_settings(settings)?,
            lots: Vec::new(),
            limits: Budget::default().now,
            dollars: f64::INFINITY,
            lease: None,
            machines: Vec::new(),
            jobs: BTreeMap::new(),
            decisions: Vec::new(),
            now: 0,
            wake: None,
            market: Marketplace::default(),
            rentals: BTreeMap::new(),
            pending_changes: Vec::new(),
            last_sent: Default::default(),
        })
    }

    /// Adds a job.
    pub fn submit(&mut self, job: Job) -> &mut Self {
        self.jobs.insert(job.id, job);
        self
    }

    /// Marks a job's processes as started now.
    pub fn start(&mut self, id: JobId) -> &mut Self {
        let job = self.jobs.get_mut(&id).expect("no such job");
        job.started = Some(self.now);
        job.progress.running_since = Some(self.now);
        self
    }

    /// Ends a job.
    pub fn finish(&mut self, id: JobId) -> &mut Self {
        self.jobs.remove(&id);
        for rental in self.rentals.values_mut() {
            rental.tenants.retain(|tenant| tenant.job != id);
        }
        self.pending_changes.push(Change::JobGone(id));
        self
    }

    /// Ends a rental. The offer of one that was unavailable is withdrawn.
    pub fn lose(&mut self, id: RentalId, cause: Cause) -> &mut Self {
        let rental = self.rentals.remove(&id).expect("no such rental");
        self.pending_changes.push(Change::RentalGone(Outcome { rental: id, cause }));
        if cause == Cause::Unavailable {
            self.lots.retain(|lot| *lot != rental.lot);
            rental.markets.iter().for_each(|&market| self.send_offers(market));
        }
        self
    }

    /// Calls the policy until it has nothing more to do.
    pub fn run(&mut self) -> &mut Self {
        for _ in 0..1000 {
            let changes = self.changes();
            let budget = Budget {
                dollars: self.dollars,
                now: self.remaining_allowance(),
                at_best: self.limits,
            };
            let decisions = self.market.decide(&mut self.buyer, self.now, budget, changes);
            let mut has_changed = false;
            for decision in decisions {
                has_changed |= self.apply(decision);
            }
            if !has_changed {
                return self;
            }
        }
        panic!("the policy never comes to rest");
    }

    /// Advances the time by `span`, and calls the policy at each wake-up that it has asked for.
    pub fn wait(&mut self, span: u64) -> &mut Self {
        let until = self.now + span;
        let pending = self.rentals.values_mut().filter(|rental| rental.stage == Stage::Pending);
        let mut any_started = false;
        for rental in pending {
            rental.stage = Stage::Ready;
            rental.ready_at = Some(self.now);
            any_started = true;
        }
        if any_started {
            self.run();
        }
        while let Some(wake) = self.wake.take_if(|wake| *wake <= until) {
            self.now = wake;
            self.run();
        }
        self.now = until;
        self
    }

    /// Returns the simulated time.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Returns the rentals, oldest first. They are numbered from 1.
    pub fn rentals(&self) -> impl Iterator<Item = &Rental> {
        self.rentals.values()
    }

    /// Describes each rental as its offer's id and then its assigned slots (`JOB.SLOT`), such as
    /// `small 1.0 1.1`.
    pub fn housing(&self) -> Vec<String> {
        let describe = |rental: &Rental| {
            let tenants = rental.tenants.iter().map(|t| format!(" {}.{}", t.job, t.slot));
            rental.lot.offer.id.clone() + &tenants.collect::<String>()
        };
        self.rentals().map(describe).collect()
    }

    /// Returns a job's explanations, warnings and reasons for giving up, one on each line.
    pub fn remarks(&self, job: JobId) -> String {
        let remarks = self.decisions.iter().filter_map(|decision| match decision {
            Decision::Explain(r) | Decision::Warn(r) | Decision::GiveUp(r) if r.job == job => {
                Some(format!("{}\n", r.text))
            }
            _ => None,
        });
        remarks.collect()
    }

    fn remaining_allowance(&self) -> Allowance {
        let per_hour = self.limits.per_hour - self.rentals().map(|r| r.price).sum::<f64>();
        let machines = match self.limits.machines {
            u32::MAX => u32::MAX,
            limit => limit.saturating_sub(self.rentals.len() as u32),
        };
        Allowance { per_hour: per_hour.max(0.0), machines }
    }

    fn markets(&self, lot: &Lot) -> Vec<MarketId> {
        let parts = self.jobs.values().flat_map(|job| {
            let parts =
                job.parts().filter(|(.., slots)| !lot.offer.spot || job.allows_spot(slots.start));
            parts.map(|(role, id, _)| (id, &role.needs))
        });
        let needs = parts.collect::<BTreeMap<_, _>>();
        let machine = lot.machine();
        needs.into_iter().filter_map(|(id, needs)| machine.fit(needs).map(|_| id)).collect()
    }

    fn is_on_offer(&self, lot: &Lot, market: MarketId) -> bool {
        self.markets(lot).contains(&market) && !self.rentals().any(|r| r.lot.excludes(lot))
    }

    fn send_offers(&mut self, market: MarketId) {
        let lots = self.lots.iter().filter(|lot| self.is_on_offer(lot, market)).cloned().collect();
        self.pending_changes.push(Change::Stock(Stock { market, lots, at: self.now }));
    }

    fn changes(&mut self) -> Vec<Change> {
        let mut rentals = self.rentals.clone();
        let mut assigned = BTreeSet::new();
        for rental in rentals.values_mut() {
            rental.markets = self.markets(&rental.lot);
            rental.room = rental.lot.machine();
            for Tenant { job, slot } in &rental.tenants {
                let (role, ..) = self.jobs[job].part(*slot).expect("no such slot");
                assert!(rental.room.admit(&role.needs), "{job}.{slot} does not fit");
                assigned.insert((*job, *slot));
            }
            let since = rental.idle_since.unwrap_or(self.now);
            rental.idle_since = rental.tenants.is_empty().then_some(since);
        }
        for job in self.jobs.values_mut() {
            let is_placed = |slot| job.placed.iter().any(|at| at.slot == slot);
            let is_vacant = |&slot: &u32| !assigned.contains(&(job.id, slot)) && !is_placed(slot);
            job.vacant = (0..job.size()).filter(is_vacant).collect();
        }
        self.rentals = rentals.clone();
        let (old_jobs, old_rentals) =
            std::mem::replace(&mut self.last_sent, (self.jobs.clone(), rentals));
        let jobs = self.jobs.values().filter(|job| old_jobs.get(&job.id) != Some(job));
        let rentals = self.rentals.values().filter(|r| old_rentals.get(&r.id) != Some(r));
        (self.pending_changes.drain(..))
            .chain(jobs.cloned().map(Change::Job))
            .chain(rentals.cloned().map(Change::Rental))
            .chain(self.machines.iter().cloned().map(Change::Machine))
            .collect()
    }

    /// Applies a decision, and returns whether the policy must be called again.
    fn apply(&mut self, decision: Decision) -> bool {
        self.decisions.push(decision.clone());
        match decision {
            Decision::Search(market) => self.send_offers(market),
            Decision::Rent(rent) => self.rent(rent),
            Decision::Assign(Assign { rental, job, slots }) => {
                self.assign_slots(rental, job, slots)
            }
            Decision::Release(rental) => {
                self.lose(rental, Cause::Released);
            }
            Decision::GiveUp(remark) => {
                assert!(self.jobs[&remark.job].started.is_none(), "job {} runs", remark.job);
                self.finish(remark.job);
            }
            Decision::WakeAt(time) => {
                self.wake = Some(time);
                return false;
            }
            Decision::Explain(_) | Decision::Warn(_) => return false,
        }
        true
    }

    fn rent(&mut self, Rent { cloud, offer, job, slots, bid }: Rent) {
        let (_, market, _) = self.jobs[&job].part(slots[0]).expect("no such slot");
        let id = self.decisions.iter().filter(|d| matches!(d, Decision::Rent(_))).count() as u64;
        // The policy's offer list may be older than `self.lots`, so the offer may be gone.
        let Some(lot) = self.lots.iter().find(|lot| lot.cloud == cloud && lot.offer.id == offer)
        else {
            self.pending_changes
                .push(Change::RentalGone(Outcome { rental: id, cause: Cause::Unavailable }));
            self.last_sent.0.remove(&job);
            return self.send_offers(market);
        };
        assert!(self.is_on_offer(lot, market), "{offer} is not on offer to job {job}");
        let order = Order { lot: lot.clone(), slots: slots.clone(), bid };
        let price = order.price();
        assert!(self.remaining_allowance().covers(&[order]), "{offer} is over the budget");
        let rental = Rental {
            expiry: self.lease.map(|lease| self.now + lease),
            ..Rental::ordered(id, lot.clone(), price, self.markets(lot), self.now)
        };
        self.rentals.insert(id, rental);
        self.assign_slots(id, job, slots);
    }

    fn assign_slots(&mut self, rental: RentalId, id: JobId, slots: Vec<u32>) {
        let job = self.jobs.get_mut(&id).expect("no such job");
        for slot in slots {
            assert!(job.vacant.contains(&slot), "{id}.{slot} is not vacant");
            job.vacant.retain(|&other| other != slot);
            let rental = self.rentals.get_mut(&rental).expect("no such rental");
            rental.tenants.push(Tenant { job: id, slot });
        }
    }
}

/// Creates a queued job with one role, whose members each need one CPU and `gpus` GPUs. Its
/// market's id is `gpus`.
pub fn job(id: JobId, slots: u32, gpus: u32) -> Job {
    let needs =
        Needs { cpus: 1000, memory_mib: 0, gpus, gpu_share: 1000, vram_mib: 0, gpu_models: None };
    Job {
        id,
        name: format!("job-{id}"),
        priority: 0,
        submitted: 0,
        started: None,
        roles: vec![Role::new("main", slots, needs)],
        markets: vec![gpus],
        machines: Vec::new(),
        progress: Progress::default(),
        placed: Vec::new(),
        vacant: Vec::new(),
        upload_bytes: 0,
        params: "{}".into(),
        labels: Vec::new(),
    }
}

/// Creates an on-demand cloud offer with eight CPUs, which can be rented any number of times.
pub fn lot(id: &str, gpus: u32, price: f64) -> Lot {
    let offer = Offer {
        cpus: 8000,
        memory_mib: 32 << 10,
        gpus,
        gpu_model: if gpus > 0 { "V100" } else { "" }.into(),
        vram_mib: 16 << 10,
        disk_gb: 100,
        enforcer: Enforcer::Provider,
        ..Offer::new(id, price)
    };
    Lot { cloud: "cloud".into(), offer }
}
