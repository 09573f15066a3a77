//! A cloud that exists only as the answers that it gives, and keeps its own ledger.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core::{
    CloudCall, CloudReply, CloudRequest, Fault, Input, Instance, InstanceStatus, Listing, Offer,
    Purchase, Route, Subject, Timestamp,
};

use crate::World;

#[derive(Default)]
pub struct Provider {
    /// From an order to the host's login.
    boot: Duration,
    /// By label, which is also the handle.
    running: BTreeMap<String, Sale>,
    ended: Vec<(Sale, Timestamp)>,
}

pub struct Sale {
    /// In the scheduler's fleet.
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

    /// Every machine ever sold, and when it ended if it has.
    pub fn sales(&self) -> impl Iterator<Item = (&Sale, Option<Timestamp>)> {
        let ended = self.ended.iter().map(|(sale, end)| (sale, Some(*end)));
        ended.chain(self.running().map(|sale| (sale, None)))
    }

    /// Answers at once. `stock` is what can be had just now.
    pub fn answer(&mut self, request: CloudRequest, stock: &[Offer], world: &mut World) {
        let CloudRequest { cloud, subject, call } = request;
        let (now, mut login) = (world.now(), None);
        let answer = match call {
            CloudCall::Offers(_) => Ok(CloudReply::Offers(stock.to_vec())),
            CloudCall::Create(order) if stock.iter().all(|offer| offer.id != order.offer.id) => {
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
                self.ended.extend(self.running.remove(&handle).map(|sale| (sale, now)));
                Ok(CloudReply::Done)
            }
        };
        world.scheduler.handle(Input::CloudAnswered { cloud, subject, answer });
        login.into_iter().for_each(|input| world.after(self.boot, input));
    }

    /// Takes back the spot machines, and names them.
    pub fn revoke(&mut self, now: Timestamp) -> Vec<String> {
        let lost = self.running.extract_if(.., |_, sale| sale.offer.spot);
        let known = self.ended.len();
        self.ended.extend(lost.map(|(_, sale)| (sale, now)));
        self.ended[known..].iter().map(|(sale, _)| sale.machine.clone()).collect()
    }

    fn instance(&self, label: &str) -> Instance {
        let runs = self.running.contains_key(label);
        let route = Route { user: "nobody".into(), host: "simulated.invalid".into(), port: 22 };
        Instance {
            id: label.into(),
            handle: label.into(),
            label: label.into(),
            status: if runs { InstanceStatus::Running } else { InstanceStatus::Gone },
            routes: vec![route],
            ..Instance::default()
        }
    }
}
