//! A cloud with a ledger of its own, and a policy that rents one machine for each vacant slot.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use schedhost_core::{
    CloudCall, CloudReply, Demand, Enforcer, Fault, Funds, Instance, InstanceStatus, JobId,
    Listing, Lot, Move, Offer, Purchase, Route, Tidings, Timestamp, WHOLE,
};

pub const CLOUD: &str = "sky";
pub const PRICE: f64 = 36.0;

pub struct Machine {
    pub label: String,
    pub status: InstanceStatus,
    expiry: Option<Timestamp>,
}

#[derive(Default)]
pub struct Provider {
    /// By id.
    pub machines: Vec<Machine>,
    pub bill: f64,
    pub orders: Vec<String>,
    /// Orders that are on their way, though their replies are lost.
    late: Vec<(Timestamp, Purchase)>,
    /// One call in so many goes wrong.
    pub odds: Option<u32>,
}

impl Provider {
    pub fn pass(&mut self, now: Timestamp, span: Duration) {
        for machine in self.machines.iter_mut().filter(|m| m.status != InstanceStatus::Gone) {
            if machine.status != InstanceStatus::Stopped && machine.label != "theirs" {
                self.bill += PRICE * span.as_secs_f64() / 3600.0;
            }
            if machine.expiry.is_some_and(|expiry| expiry <= now) {
                machine.status = InstanceStatus::Gone;
            } else if machine.status == InstanceStatus::Starting {
                machine.status = InstanceStatus::Running;
            }
        }
        let due: Vec<_> = self.late.extract_if(.., |(due, _)| *due <= now).collect();
        due.iter().for_each(|(_, purchase)| _ = self.make(&purchase.label, purchase.expiry));
    }

    pub fn make(&mut self, label: &str, expiry: Option<Timestamp>) -> usize {
        let (label, status) = (label.to_owned(), InstanceStatus::Starting);
        self.machines.push(Machine { label, status, expiry });
        self.machines.len() - 1
    }

    pub fn is_quiet(&self) -> bool {
        self.late.is_empty()
    }

    pub fn answer(
        &mut self,
        call: CloudCall,
        now: Timestamp,
        rng: &mut Rng,
    ) -> Result<CloudReply, Fault> {
        let mishap = self.odds.filter(|&odds| rng.u32(..odds) == 0).map(|_| rng.u32(..4));
        let lost = Fault::Unknown("no reply".into());
        if let CloudCall::Create(purchase) = &call {
            match mishap {
                Some(0) => return Err(Fault::Busy("slow down".into())),
                Some(1) => return Err(Fault::Unavailable("sold out".into())),
                _ => self.orders.push(purchase.label.clone()),
            }
            if mishap == Some(2) {
                self.late.push((now + Duration::from_secs(rng.u64(..150)), (**purchase).clone()));
                return Err(lost);
            }
        } else if mishap.is_some_and(|kind| kind < 3) {
            return Err(lost);
        }
        let id = |handle: &str| handle.parse::<usize>().unwrap();
        let reply = match call {
            CloudCall::Offers(_) => CloudReply::Offers((0..4).map(offer).collect()),
            CloudCall::Create(purchase) => {
                let id = self.make(&purchase.label, purchase.expiry);
                CloudReply::Instance(self.instance(id).into())
            }
            CloudCall::Poll { handle } => CloudReply::Instance(self.instance(id(&handle)).into()),
            CloudCall::List => {
                let instances = (0..self.machines.len()).map(|id| self.instance(id));
                let instances = instances.filter(|i| i.status != InstanceStatus::Gone).collect();
                CloudReply::Listing(Listing { instances, gaps: Vec::new() })
            }
            CloudCall::Start { handle, expiry } => {
                let machine = &mut self.machines[id(&handle)];
                if machine.status == InstanceStatus::Stopped {
                    (machine.status, machine.expiry) = (InstanceStatus::Starting, expiry);
                }
                CloudReply::Done
            }
            CloudCall::Destroy { handle } => {
                self.machines[id(&handle)].status = InstanceStatus::Gone;
                CloudReply::Done
            }
        };
        if mishap.is_some() { Err(lost) } else { Ok(reply) }
    }

    fn instance(&self, id: usize) -> Instance {
        let Machine { label, status, .. } = &self.machines[id];
        let route = Route { user: "root".into(), host: "host".into(), port: 22 };
        Instance {
            id: id.to_string(),
            handle: id.to_string(),
            label: label.clone(),
            status: status.clone(),
            routes: Vec::from_iter((*status == InstanceStatus::Running).then_some(route)),
            ..Instance::default()
        }
    }
}

fn offer(id: u32) -> Offer {
    let enforcer = Enforcer::Provider;
    Offer {
        id: id.to_string(),
        cpus: WHOLE,
        price: PRICE,
        spot: true,
        enforcer,
        ..Offer::default()
    }
}

#[derive(Default)]
pub struct Spender {
    jobs: BTreeMap<JobId, Demand>,
    lots: Vec<Lot>,
}

impl Spender {
    pub fn decide(&mut self, funds: Funds, tidings: Vec<Tidings>) -> Vec<Move> {
        let mut moves = Vec::new();
        for news in tidings {
            match news {
                Tidings::Job(demand) => drop(self.jobs.insert(demand.job.id, demand)),
                Tidings::JobGone(id) => drop(self.jobs.remove(&id)),
                Tidings::Stock { lots, .. } => self.lots = lots.to_vec(),
                Tidings::Rental(view) if view.rental.idle_since().is_some() => {
                    moves
                        .extend(view.rental.end.is_none().then_some(Move::Release(view.rental.id)));
                }
                _ => {}
            }
        }
        let Some(Demand { job, markets, .. }) = self.jobs.values().next() else { return moves };
        let (count, rate) = (job.vacant.len() as u32, PRICE * job.vacant.len() as f64);
        if PRICE * f64::from(job.spec.slot_count()) > funds.at_best.per_hour {
            moves.push(Move::GiveUp(job.id, "the budget is spent".into()));
        }
        match self.lots.first() {
            _ if count == 0 || rate > funds.now.per_hour || count > funds.now.machines => {}
            Some(Lot { cloud, offer }) if moves.is_empty() => {
                moves.extend(job.vacant.iter().map(|&slot| {
                    let (cloud, offer) = (cloud.clone(), offer.id.clone());
                    Move::Rent { cloud, offer, job: job.id, slots: vec![slot], bid: None }
                }));
            }
            _ => moves.push(Move::Search(markets[0])),
        }
        moves
    }
}
