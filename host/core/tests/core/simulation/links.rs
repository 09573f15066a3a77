//! The host's connections, which notice a change only after a while.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{Contact, Input, MachineRules, Rental, RentalStage, Timestamp};

use super::{host::Chore, machines::LOST_AFTER, provider::RULES, world::World};

pub struct Link {
    pub address: String,
    /// What the scheduler was last told.
    is_up: Option<bool>,
    /// For a rental, the expiry that its watchdog is to be given.
    lease: Option<Option<Timestamp>>,
}

impl World {
    pub fn enrol_fleet(&mut self) {
        let owned = self.machines.iter().filter(|(_, machine)| machine.sale.is_none());
        for name in owned.map(|(name, _)| name.clone()).collect_vec() {
            let rules = MachineRules { lost_after: LOST_AFTER, reserved: false };
            self.host.scheduler.register_machine(&name, rules);
            self.connect(name.clone(), Link { address: name, is_up: None, lease: None });
        }
    }

    /// Keeps a rental connected, from when its provider tells the way until it is destroyed.
    pub fn follow_rental(&mut self, rental: &Rental) {
        let Some(instance) = rental.instance.as_ref().filter(|it| !it.routes.is_empty()) else {
            return;
        };
        let (name, lease) = (rental.machine(), Some(rental.lease.map(|lease| lease.expiry)));
        if matches!(rental.stage, RentalStage::Releasing | RentalStage::Ended) {
            self.host.links.remove(&name);
        } else if let Some(link) = self.host.links.get_mut(&name) {
            if std::mem::replace(&mut link.lease, lease) != lease {
                self.renew(&name);
            }
        } else {
            self.connect(name.clone(), Link { address: instance.id.clone(), is_up: None, lease });
            self.later(RULES.unattended / 5, Chore::Renew(name));
        }
    }

    /// As a command does, so that no job fails for a machine that was down a while ago.
    pub fn retry_links(&mut self) {
        let down =
            self.host.links.iter().filter(|(_, l)| l.lease.is_none() && l.is_up == Some(false));
        for name in down.map(|(name, _)| name.clone()).collect_vec() {
            self.host.scheduler.handle(Input::MachineRetried(name.clone()));
            self.connect(name.clone(), Link { address: name, is_up: None, lease: None });
        }
    }

    fn connect(&mut self, name: String, link: Link) {
        self.host.links.insert(name.clone(), link);
        let latency = self.latency(1);
        self.later(latency, Chore::Probe(name));
    }

    /// The address of a machine that the host can talk to just now.
    pub fn connection(&self, name: &str) -> Option<String> {
        let link = self.host.links.get(name).filter(|link| link.is_up == Some(true))?;
        self.machines[&link.address].is_reachable().then(|| link.address.clone())
    }

    /// Has the host find out, within so many seconds, what has changed on a machine.
    pub fn notice(&mut self, address: &str, seconds: u64) {
        let link = self.host.links.iter().find(|(_, link)| link.address == address);
        if let Some(name) = link.map(|(name, _)| name.clone()) {
            let latency = self.latency(seconds);
            self.later(latency, Chore::Probe(name));
        }
    }

    pub fn probe(&mut self, name: &str) {
        let Some(link) = self.host.links.get_mut(name) else { return };
        let machine = &self.machines[&link.address];
        let (is_up, capacity) = (machine.is_reachable(), machine.capacity.clone());
        match (link.is_up.replace(is_up) != Some(is_up), is_up) {
            (true, true) => {
                self.renew(name);
                self.tell(Input::MachineUp(name.into(), capacity));
            }
            (true, false) => self.tell(Input::MachineDown(name.into(), "no route".into())),
            (false, _) => {}
        }
        let machine = &self.machines[&self.host.links[name].address];
        if is_up && machine.sale.is_none() {
            self.tell(Input::DevicesInUse(name.into(), machine.strangers.clone()));
        }
        let there = self.host.duties.iter().filter(|(_, duty)| duty.machine == name);
        there.map(|(&id, _)| id).collect_vec().into_iter().for_each(|id| self.attend(id));
    }

    pub fn keep_renewing(&mut self, name: String) {
        if self.host.links.contains_key(&name) {
            self.renew(&name);
            self.later(RULES.unattended / 5, Chore::Renew(name));
        }
    }

    pub fn renew(&mut self, name: &str) {
        if let Some(address) = self.connection(name)
            && let Some(expiry) = self.host.links[name].lease
        {
            let (traffic, stopped_at) = self.renew_lease(&address, expiry);
            let contact = Contact {
                at: self.now,
                received: traffic.inbound,
                sent: traffic.outbound,
                stopped_at,
                latency: Duration::from_millis(30),
                bandwidth: None,
            };
            self.tell(Input::Contact(name.into(), contact));
        }
    }
}
