//! A simulated cloud provider, which answers the scheduler's requests and records what it sold.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core::{
    CloudCall, CloudReply, CloudRequest, Fault, Input, Instance, InstanceStatus, Listing, Offer,
    Purchase, Route, Subject, Timestamp,
};

use crate::World;

#[derive(Default)]
pub struct Provider {
    /// The time from an order until the machine accepts the host's login.
    boot: Duration,
    /// The running machines, keyed by label. A machine's label is also its handle.
    running: BTreeMap<String, Sale>,
    ended: Vec<(Sale, Timestamp)>,
}

pub struct Sale {
    /// The machine's name in the scheduler's fleet.
    pub machine: String,
    pub offer: Offer,
    pub since: Timestamp,
}

impl Provider {
    pub fn new(boot: Duration) -> Self {
        Self { boot, ..Self::default() }
    }

    pub fn running(&self) -> impl Iterator<Item = &Sale> {
        self.running.values()
    }

    /// Returns every machine that was ever sold, each with its end time if it has ended.
    pub fn sales(&self) -> impl Iterator<Item = (&Sale, Option<Timestamp>)> {
        let ended = self.ended.iter().map(|(sale, end)| (sale, Some(*end)));
        ended.chain(self.running().map(|sale| (sale, None)))
    }

    /// Answers a request without delay. `available` lists the offers that can be ordered now.
    pub fn answer(&mut self, request: CloudRequest, available: &[Offer], world: &mut World) {
        let CloudRequest { cloud, subject, call } = request;
        let now = world.now();
        let mut login = None;
        let answer = match call {
            CloudCall::Offers(_) => Ok(CloudReply::Offers(available.to_vec())),
            CloudCall::Create(order)
                if available.iter().all(|offer| offer.id != order.offer.id) =>
            {
                Err(Fault::Unavailable("it is out of stock".into()))
            }
            CloudCall::Create(order) => {
                let Purchase { offer, label, .. } = *order;
                let rental = world.scheduler.rentals().find(|r| Subject::Rental(r.id) == subject);
                let machine = rental.map(|rental| rental.machine()).unwrap_or_default();
                login = Some(Input::MachineUp(machine.clone(), offer.capacity()));
                self.running.insert(label.clone(), Sale { machine, offer, since: now });
                Ok(CloudReply::Instance(self.instance(&label).into()))
            }
            CloudCall::Poll { handle } => Ok(CloudReply::Instance(self.instance(&handle).into())),
            CloudCall::List => {
                let instances = self.running.keys().map(|label| self.instance(label)).collect();
                Ok(CloudReply::Listing(Listing { instances, gaps: Vec::new() }))
            }
            CloudCall::Start { .. } => Ok(CloudReply::Done),
            CloudCall::Destroy { handle } => {
                if let Some(sale) = self.running.remove(&handle) {
                    self.ended.push((sale, now));
                }
                Ok(CloudReply::Done)
            }
        };
        world.scheduler.handle(Input::CloudAnswered { cloud, subject, answer });
        if let Some(input) = login {
            world.after(self.boot, input);
        }
    }

    /// Revokes all spot machines, and returns their names.
    pub fn revoke(&mut self, now: Timestamp) -> Vec<String> {
        let lost = self.running.extract_if(.., |_, sale| sale.offer.spot);
        let first_revoked = self.ended.len();
        self.ended.extend(lost.map(|(_, sale)| (sale, now)));
        self.ended[first_revoked..].iter().map(|(sale, _)| sale.machine.clone()).collect()
    }

    fn instance(&self, label: &str) -> Instance {
        let is_running = self.running.contains_key(label);
        let route = Route { user: "nobody".into(), host: "simulated.invalid".into(), port: 22 };
        Instance {
            id: label.into(),
            handle: label.into(),
            label: label.into(),
            status: if is_running { InstanceStatus::Running } else { InstanceStatus::Gone },
            routes: vec![route],
            ..Instance::default()
        }
    }
}
