//! The host's connections to machines. A connection notices a change only after a delay.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{Contact, Input, MachineRules, Rental, RentalStage, Timestamp};

use super::{host::HostEvent, machines::LOST_AFTER, provider::RULES, world::World};

pub struct Link {
    pub address: String,
    /// The state that the scheduler was last told of.
    is_up: Option<bool>,
    /// For a rental, the expiry that its watchdog is to be given.
    lease: Option<Option<Timestamp>>,
}

impl World {
    pub fn register_fleet(&mut self) {
        let owned = self.machines.iter().filter(|(_, machine)| machine.vm_index.is_none());
        for name in owned.map(|(name, _)| name.clone()).collect_vec() {
            let rules = MachineRules { lost_after: LOST_AFTER, reserved: false };
            self.host.scheduler.register_machine(&name, rules);
            self.connect(name.clone(), Link { address: name, is_up: None, lease: None });
        }
    }

    /// Keeps a rental connected, from when its provider reports a route until it is destroyed.
    pub fn follow_rental(&mut self, rental: &Rental) {
        let Some(instance) =
            rental.instance.as_ref().filter(|instance| !instance.routes.is_empty())
        else {
            return;
        };
        let name = rental.machine();
        let lease = Some(rental.lease.map(|lease| lease.expiry));
        if matches!(rental.stage, RentalStage::Releasing | RentalStage::Ended) {
            self.host.links.remove(&name);
        } else if let Some(link) = self.host.links.get_mut(&name) {
            if link.lease != lease {
                link.lease = lease;
                self.renew(&name);
            }
        } else {
            self.connect(name.clone(), Link { address: instance.id.clone(), is_up: None, lease });
            self.schedule_on_host(RULES.unattended / 5, HostEvent::Renew(name));
        }
    }

    /// Reconnects to the owned machines that are down, as a real command does, so that no job fails
    /// because a machine was down a while ago.
    pub fn retry_links(&mut self) {
        let down = self
            .host
            .links
            .iter()
            .filter(|(_, link)| link.lease.is_none() && link.is_up == Some(false));
        for name in down.map(|(name, _)| name.clone()).collect_vec() {
            self.host.scheduler.handle(Input::MachineRetried(name.clone()));
            self.connect(name.clone(), Link { address: name, is_up: None, lease: None });
        }
    }

    fn connect(&mut self, name: String, link: Link) {
        self.host.links.insert(name.clone(), link);
        let latency = self.draw_latency(1);
        self.schedule_on_host(latency, HostEvent::Probe(name));
    }

    /// Returns the address of a machine, if the host can talk to it right now.
    pub fn connection(&self, name: &str) -> Option<String> {
        let link = self.host.links.get(name).filter(|link| link.is_up == Some(true))?;
        self.machines[&link.address].is_reachable().then(|| link.address.clone())
    }

    /// Makes the host find out what has changed on a machine, usually within `seconds`.
    pub fn schedule_probe(&mut self, address: &str, seconds: u64) {
        let link = self.host.links.iter().find(|(_, link)| link.address == address);
        if let Some(name) = link.map(|(name, _)| name.clone()) {
            let latency = self.draw_latency(seconds);
            self.schedule_on_host(latency, HostEvent::Probe(name));
        }
    }

    pub fn probe(&mut self, name: &str) {
        let Some(link) = self.host.links.get_mut(name) else { return };
        let machine = &self.machines[&link.address];
        let is_up = machine.is_reachable();
        let capacity = machine.capacity.clone();
        let has_changed = link.is_up != Some(is_up);
        link.is_up = Some(is_up);
        if has_changed && is_up {
            self.renew(name);
            self.send_input(Input::MachineUp(name.into(), capacity));
        } else if has_changed {
            self.send_input(Input::MachineDown(name.into(), "no route".into()));
        }
        let machine = &self.machines[&self.host.links[name].address];
        if is_up && machine.vm_index.is_none() {
            self.send_input(Input::DevicesInUse(name.into(), machine.foreign_users.clone()));
        }
        let on_machine = self.host.runners.iter().filter(|(_, runner)| runner.machine == name);
        for id in on_machine.map(|(&id, _)| id).collect_vec() {
            self.run_task(id);
        }
    }

    pub fn keep_renewing(&mut self, name: String) {
        if self.host.links.contains_key(&name) {
            self.renew(&name);
            self.schedule_on_host(RULES.unattended / 5, HostEvent::Renew(name));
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
            self.send_input(Input::Contact(name.into(), contact));
        }
    }
}
