//! A model of a cloud that keeps its own billing records, and of the watchdog on each machine.

use std::time::Duration;

use schedhost_core::{
    CloudCall, CloudReply, CloudRequest, CloudRules, Enforcer, Fault, Input, Instance,
    InstanceStatus as Status, Listing, Offer, Purchase, Route, Timestamp, Traffic, WHOLE,
};

use super::{
    host::HostEvent,
    machines::Machine,
    world::{Counter, Event, World},
};

pub const CLOUD: &str = "sky";
pub const LABEL: &str = "schedhost-ours-";
/// The hourly price in dollars, which comes to a cent a second.
pub const PRICE: f64 = 36.0;
/// These limits are shorter than the defaults, so that a history reaches each of them.
pub const RULES: CloudRules = CloudRules {
    poll: Duration::from_secs(20),
    boot: Duration::from_mins(6),
    settle: Duration::from_secs(90),
    lost_after: Duration::from_mins(2),
    unattended: Duration::from_mins(2),
    expiry: Duration::from_hours(24),
    jobs_may_outlast_expiry: true,
    keep_disk: Duration::from_hours(2),
    min_reliability: 0.0,
    min_bandwidth: 0.0,
    peers: true,
};
/// The provider checks its machines as often as a real watchdog does.
const TICK: Duration = Duration::from_secs(5);
/// The size of every image, which the offers state.
const IMAGE_GB: f64 = 2.0;

#[derive(Default)]
pub struct Provider {
    pub offers: Vec<Offer>,
    /// Every machine ever created. The first one belongs to another user.
    pub vms: Vec<Vm>,
    /// The end of the current outage, during which the provider answers no call.
    pub outage_until: Timestamp,
    is_ticking: bool,
}

/// The provider's own record of a machine that it has created.
pub struct Vm {
    /// The machine's address, which is also its instance id.
    pub address: String,
    pub order: Purchase,
    pub status: Status,
    /// Whether the machine is a duplicate or came after `settle`, which no budget can cover.
    pub is_stray: bool,
    /// The dollars billed for running at the ordered price, the image, traffic and a stopped disk.
    pub bill: f64,
    /// The traffic that the host has not yet read from the machine's counters.
    unread: Traffic,
    billed_until: Timestamp,
    /// The machine's next status, and the time at which it changes.
    next: Option<(Timestamp, Status)>,
    flaw: Option<Flaw>,
    /// The expiry that the host last asked for.
    lease: Option<Timestamp>,
    /// The expiry that the watchdog knows.
    expiry: Option<Timestamp>,
    /// The time at which the provider deletes the machine, if it is still running.
    limit: Option<Timestamp>,
    /// After a boot, the watchdog gives the host until this time to renew the lease.
    grace_until: Timestamp,
    /// The time at which the machine last had work or heard from the host.
    last_active: Timestamp,
    stopped_at: Option<Timestamp>,
    pub is_revoked: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    RefusesLogin,
    Overcharges,
}

impl Provider {
    pub fn is_open(&self) -> bool {
        !self.offers.is_empty()
    }

    /// Returns our machines that still exist.
    pub fn live(&self) -> impl Iterator<Item = &Vm> {
        self.vms.iter().skip(1).filter(|vm| vm.status != Status::Gone)
    }
}

impl Vm {
    fn instance(&self) -> Instance {
        let route = Route { user: "root".into(), host: self.address.clone(), port: 22 };
        Instance {
            id: self.address.clone(),
            handle: self.address.clone(),
            label: self.order.label.clone(),
            status: self.status.clone(),
            routes: Vec::from_iter((self.status == Status::Running).then_some(route)),
            price: (self.flaw == Some(Flaw::Overcharges)).then_some(self.order.price * 2.0),
            ..Instance::default()
        }
    }

    /// Bills the machine up to `now`. Running time past the lease is left out where no budget can
    /// cover it: if nothing enforces the expiry, and while a watchdog waits for the host after a
    /// boot.
    fn charge(&mut self, now: Timestamp) {
        let is_unenforced = match self.order.offer.enforcer {
            Enforcer::Provider | Enforcer::Watchdog => self.billed_until < self.grace_until,
            Enforcer::Nobody => true,
        };
        let lease = self.lease.filter(|_| is_unenforced);
        let span = lease.map_or(now, |expiry| expiry.min(now)).since(self.billed_until);
        let hours = |span: Duration| span.as_secs_f64() / 3600.0;
        match self.status {
            Status::Starting | Status::Running => self.bill += self.order.price * hours(span),
            Status::Stopped | Status::Failed(_) => {
                self.bill += self.order.offer.stopped_price * hours(now.since(self.billed_until));
            }
            Status::Unreachable | Status::Gone => {}
        }
        self.billed_until = now;
    }
}

impl World {
    pub fn open_market(&mut self, is_varied: bool) {
        let enforcers =
            [Enforcer::Provider, Enforcer::Watchdog, Enforcer::Watchdog, Enforcer::Nobody];
        let enforcer = if is_varied { self.pick(&enforcers) } else { Enforcer::Provider };
        for id in 0..4 {
            let mut offer = Offer { id: id.to_string(), enforcer, spot: true, ..Offer::default() };
            offer.cpus = WHOLE;
            offer.memory_mib = 1000;
            offer.gpus = 1;
            offer.price = PRICE;
            if is_varied {
                offer.cpus *= self.rng.u32(1..3);
                offer.price *= self.pick(&[0.0, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.5, 2.0]);
                offer.spot = id < 2;
                offer.takes_bids = id == 0;
                offer.stopped_price = offer.price / self.pick(&[5.0, 50.0, 400.0]);
                let traffic_price = self.pick(&[0.0, 0.004, 0.05, 0.2, 0.9]) * offer.price / PRICE;
                offer.inbound_price = traffic_price;
                offer.outbound_price = traffic_price;
                offer.labels.insert("image-gb".into(), IMAGE_GB.to_string());
            }
            self.provider.offers.push(offer);
        }
        let theirs = Purchase {
            offer: Offer::default(),
            label: "schedhost-theirs-1".into(),
            price: 0.0,
            image: None,
            expiry: None,
            unattended: Duration::MAX,
        };
        self.create_vm(&theirs, self.now);
    }

    pub fn answer_call(
        &mut self,
        CloudRequest { cloud, subject, call }: CloudRequest,
        caller: u64,
    ) {
        let answer = self.serve(call);
        if caller == self.host.generation {
            let latency = self.draw_latency(1);
            self.schedule_on_host(
                latency,
                HostEvent::SendInput(Input::CloudAnswered { cloud, subject, answer }.into()),
            );
        }
    }

    fn serve(&mut self, call: CloudCall) -> Result<CloudReply, Fault> {
        let no_reply = || Fault::Unknown("no reply".into());
        if self.now < self.provider.outage_until {
            return Err(no_reply());
        }
        if !self.draw_chance(self.fault_rates.cloud) {
            return self.execute(call);
        }
        match (self.rng.u8(..12), call) {
            (0..3, _) => Err(Fault::Busy("slow down".into())),
            (3, _) if self.rng.u8(..20) == 0 => Err(Fault::Denied("no credit".into())),
            (3..5, CloudCall::Create(_)) => Err(Fault::Unavailable("sold out".into())),
            (5..7, CloudCall::Create(order)) => {
                self.check_order(&order);
                let delay = self.draw_duration(150);
                self.schedule(delay, Event::LateOrder(order, self.now));
                Err(no_reply())
            }
            (7, CloudCall::Create(order)) => {
                let reply = self.execute(CloudCall::Create(order.clone()));
                let duplicate = self.create_vm(&order, self.now);
                self.provider.vms[duplicate].is_stray = true;
                reply
            }
            (3..6, CloudCall::List) => {
                let gaps = vec!["a zone".into()];
                Ok(CloudReply::Listing(Listing { instances: Vec::new(), gaps }))
            }
            // This models an adapter that falsely claims success, or sends the wrong kind of reply.
            (8, _) => {
                self.increment(Counter::PluginFaults);
                Ok(CloudReply::Done)
            }
            (9.., call) => {
                self.increment(Counter::LostReplies);
                self.execute(call).and(Err(no_reply()))
            }
            _ => Err(no_reply()),
        }
    }

    /// Carries out a call without injecting a fault into the reply.
    fn execute(&mut self, call: CloudCall) -> Result<CloudReply, Fault> {
        let index_of = |world: &Self, handle: &str| world.machines[handle].vm_index.unwrap();
        let describe = |world: &Self, index: usize| world.provider.vms[index].instance().into();
        Ok(match call {
            CloudCall::Offers(_) => CloudReply::Offers(self.provider.offers.clone()),
            CloudCall::Create(order) => {
                self.check_order(&order);
                let index = self.create_vm(&order, self.now);
                CloudReply::Instance(describe(self, index))
            }
            CloudCall::Poll { handle } => {
                CloudReply::Instance(describe(self, index_of(self, &handle)))
            }
            CloudCall::List => {
                let present = self.provider.vms.iter().filter(|vm| vm.status != Status::Gone);
                let instances = present.map(Vm::instance).collect();
                CloudReply::Listing(Listing { instances, gaps: Vec::new() })
            }
            CloudCall::Start { handle, expiry } => {
                let index = index_of(self, &handle);
                let boots_at = self.now + self.draw_duration(30);
                let vm = &mut self.provider.vms[index];
                let mut records = self.disk.rentals.values();
                let recorded = records
                    .find(|rental| rental.label == vm.order.label)
                    .and_then(|rental| rental.lease);
                if vm.is_revoked || vm.status == Status::Gone {
                    return Err(Fault::Unavailable("it is somebody else's now".into()));
                }
                if vm.status == Status::Stopped {
                    vm.next.get_or_insert((boots_at, Status::Running));
                    vm.lease = recorded.map(|lease| lease.expiry);
                    vm.limit = expiry.filter(|_| vm.order.offer.enforcer == Enforcer::Provider);
                    self.set_status(index, Status::Starting);
                }
                CloudReply::Done
            }
            CloudCall::Destroy { handle } => {
                let index = index_of(self, &handle);
                let gone_at = self.now + self.draw_duration(10);
                let next = &mut self.provider.vms[index].next;
                if next.as_ref().is_none_or(|(_, status)| *status != Status::Gone) {
                    *next = Some((gone_at, Status::Gone));
                }
                CloudReply::Done
            }
        })
    }

    /// Creates a machine for an order that arrived at `received_at`, and returns its index.
    pub fn create_vm(&mut self, order: &Purchase, received_at: Timestamp) -> usize {
        let index = self.provider.vms.len();
        let boots_at = self.now + self.draw_duration(40);
        let address = format!("i-{index}");
        let mut flaw = None;
        let mut status_after_boot = Status::Running;
        if index > 0 && self.draw_chance(self.fault_rates.cloud / 2.0) {
            match self.rng.u8(..3) {
                0 => flaw = Some(Flaw::RefusesLogin),
                1 => flaw = Some(Flaw::Overcharges),
                _ => status_after_boot = Status::Failed(Fault::Unavailable("no room".into())),
            }
        }
        self.trace(format_args!("{address} is made for {}", order.label));
        let machine = Machine {
            capacity: order.offer.capacity(),
            vm_index: Some(index),
            ..Machine::default()
        };
        self.machines.insert(address.clone(), machine);
        self.provider.vms.push(Vm {
            address,
            order: order.clone(),
            status: Status::Starting,
            // The order may have spent up to half a minute on its way.
            is_stray: self.now.since(received_at) + Duration::from_secs(30) > RULES.settle,
            bill: IMAGE_GB * order.offer.inbound_price,
            unread: Traffic::default(),
            billed_until: self.now,
            next: Some((boots_at, status_after_boot)),
            flaw,
            lease: order.expiry,
            expiry: order.expiry,
            limit: order.expiry.filter(|_| order.offer.enforcer == Enforcer::Provider),
            grace_until: self.now + RULES.unattended,
            last_active: self.now,
            stopped_at: None,
            is_revoked: false,
        });
        if !self.provider.is_ticking {
            self.provider.is_ticking = true;
            self.schedule(TICK, Event::ProviderTick);
        }
        index
    }

    /// Bills each machine, and applies any status change, expiry or idle stop that is due.
    pub fn tick_provider(&mut self) {
        for index in 0..self.provider.vms.len() {
            let now = self.now;
            let vm = &self.provider.vms[index];
            if vm.status == Status::Gone {
                continue;
            }
            let has_work = self.running_on(&vm.address).any(|process| process.is_work);
            let has_results = self
                .processes
                .iter()
                .any(|process| process.address == vm.address && process.has_folder);
            let vm = &mut self.provider.vms[index];
            vm.charge(now);
            if has_work {
                vm.last_active = now;
            }
            let is_running = vm.status == Status::Running;
            let enforcer = vm.order.offer.enforcer;
            let has_watchdog = is_running && enforcer != Enforcer::Nobody;
            let has_expired =
                has_watchdog && vm.grace_until <= now && vm.expiry.is_some_and(|at| at <= now);
            let is_over_limit =
                vm.status != Status::Stopped && vm.limit.is_some_and(|limit| limit <= now);
            let is_unattended = has_watchdog && now.since(vm.last_active) >= vm.order.unattended;
            if let Some((_, status)) = vm.next.take_if(|(due, _)| *due <= now) {
                self.set_status(index, status);
            } else if has_expired && has_results {
                vm.stopped_at = Some(now);
                self.increment(Counter::StopsAtExpiry);
                self.set_status(index, Status::Stopped);
            } else if has_expired || is_over_limit {
                self.increment(Counter::Expiries);
                self.check_expiry(index);
                self.set_status(index, Status::Gone);
            } else if is_unattended {
                vm.stopped_at = Some(now);
                self.increment(Counter::SelfStops);
                self.set_status(index, Status::Stopped);
            }
        }
        let has_machines = self.provider.live().next().is_some();
        self.provider.is_ticking = has_machines;
        if has_machines {
            self.schedule(TICK, Event::ProviderTick);
        }
    }

    fn set_status(&mut self, index: usize, status: Status) {
        let now = self.now;
        let vm = &mut self.provider.vms[index];
        vm.charge(now);
        vm.last_active = now;
        vm.grace_until = now + RULES.unattended;
        if matches!(status, Status::Failed(_)) {
            vm.bill = IMAGE_GB * vm.order.offer.inbound_price;
        }
        let is_on = status == Status::Running && vm.flaw != Some(Flaw::RefusesLogin);
        let address = vm.address.clone();
        self.trace(format_args!("{address} is {status:?}"));
        self.provider.vms[index].status = status;
        if self.machines[&address].is_on != is_on {
            self.set_power(&address, is_on);
        }
    }

    /// Revokes a machine. The provider reports the new status at once, and the machine's programs
    /// exit with `code` shortly before it powers off.
    pub fn revoke(&mut self, address: &str, code: Option<i32>, keeps_disk: bool) {
        self.trace(format_args!("{address} is revoked"));
        self.increment(Counter::Revocations);
        let vm = &mut self.provider.vms[self.machines[address].vm_index.unwrap()];
        vm.charge(self.now);
        vm.status = if keeps_disk { Status::Stopped } else { Status::Gone };
        vm.is_revoked = true;
        self.end_processes(address, code);
        let warning = self.draw_duration(20);
        self.schedule(warning, Event::PowerOff(address.into()));
    }

    /// Bills traffic to or from a machine, if it is rented.
    pub fn transfer(&mut self, address: &str, traffic: Traffic) {
        if let Some(index) = self.machines[address].vm_index {
            let vm = &mut self.provider.vms[index];
            let Offer { inbound_price, outbound_price, .. } = vm.order.offer;
            vm.bill += traffic.inbound as f64 / 1e9 * inbound_price;
            vm.bill += traffic.outbound as f64 / 1e9 * outbound_price;
            vm.unread = vm.unread + traffic;
        }
    }

    /// Gives the watchdog a new expiry. Returns the traffic since the last renewal, and the time at
    /// which the watchdog last stopped the machine, if the host has not been told yet.
    pub fn renew_lease(
        &mut self,
        address: &str,
        expiry: Option<Timestamp>,
    ) -> (Traffic, Option<Timestamp>) {
        let vm = &mut self.provider.vms[self.machines[address].vm_index.unwrap()];
        vm.charge(self.now);
        vm.last_active = self.now;
        vm.grace_until = self.now;
        vm.lease = expiry;
        vm.expiry = expiry;
        (std::mem::take(&mut vm.unread), vm.stopped_at.take())
    }
}
