//! A cloud that keeps its own books, and the watchdog on each of its machines.

use std::time::Duration;

use schedhost_core::{
    CloudCall, CloudReply, CloudRequest, CloudRules, Enforcer, Fault, Input, Instance,
    InstanceStatus as Status, Listing, Offer, Purchase, Route, Timestamp, Traffic, WHOLE,
};

use super::{
    host::Chore,
    machines::Machine,
    world::{Event, Sight, World},
};

pub const CLOUD: &str = "sky";
pub const LABEL: &str = "schedhost-ours-";
/// A cent a second.
pub const PRICE: f64 = 36.0;
/// Shorter than the defaults, so that a history meets each limit.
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
/// As often as a real watchdog looks.
const TICK: Duration = Duration::from_secs(5);
/// The size of every image, which the offers state.
const IMAGE_GB: f64 = 2.0;

#[derive(Default)]
pub struct Provider {
    pub offers: Vec<Offer>,
    /// The first is somebody else's.
    pub sales: Vec<Sale>,
    /// Until when it answers nothing.
    pub out_until: Timestamp,
    is_ticking: bool,
}

pub struct Sale {
    /// Its id, too.
    pub address: String,
    pub order: Purchase,
    pub status: Status,
    /// A duplicate, or one that came after `settle`. No budget can hold those.
    pub is_stray: bool,
    /// Dollars, for running at the price that was ordered, the image, traffic and the stopped disk.
    pub bill: f64,
    /// The traffic that the host has not yet read from the machine's counters.
    unread: Traffic,
    billed_until: Timestamp,
    /// What it is about to become.
    next: Option<(Timestamp, Status)>,
    flaw: Option<Flaw>,
    /// The expiry that the host last asked for, and the one that its watchdog knows.
    lease: Option<Timestamp>,
    expiry: Option<Timestamp>,
    /// When the provider deletes it, if it still runs then.
    limit: Option<Timestamp>,
    /// After a boot, its watchdog gives the host until then to renew the lease.
    grace: Timestamp,
    /// When it last had work or heard from the host.
    busy: Timestamp,
    stopped_at: Option<Timestamp>,
    pub is_revoked: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    NeverLetsIn,
    Overcharges,
}

impl Provider {
    pub fn is_open(&self) -> bool {
        !self.offers.is_empty()
    }

    /// The machines of ours that exist.
    pub fn live(&self) -> impl Iterator<Item = &Sale> {
        self.sales.iter().skip(1).filter(|sale| sale.status != Status::Gone)
    }
}

impl Sale {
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

    /// Time past its lease is left out where no budget can hold it: if nothing enforces the expiry,
    /// and while a watchdog waits for the host after a boot.
    fn charge(&mut self, now: Timestamp) {
        let is_unenforced = match self.order.offer.enforcer {
            Enforcer::Provider | Enforcer::Watchdog => self.billed_until < self.grace,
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
            (offer.cpus, offer.memory_mib, offer.gpus, offer.price) = (WHOLE, 1000, 1, PRICE);
            if is_varied {
                offer.cpus *= self.rng.u32(1..3);
                offer.price *= self.pick(&[0.0, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.5, 2.0]);
                (offer.spot, offer.takes_bids) = (id < 2, id == 0);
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
        self.sell(&theirs, self.now);
    }

    pub fn answer_call(
        &mut self,
        CloudRequest { cloud, subject, call }: CloudRequest,
        caller: u64,
    ) {
        let answer = self.serve(call);
        if caller == self.host.number {
            let latency = self.latency(1);
            self.later(
                latency,
                Chore::Tell(Input::CloudAnswered { cloud, subject, answer }.into()),
            );
        }
    }

    fn serve(&mut self, call: CloudCall) -> Result<CloudReply, Fault> {
        let silence = || Fault::Unknown("no reply".into());
        if self.now < self.provider.out_until {
            return Err(silence());
        }
        if !self.happens(self.odds.cloud) {
            return self.oblige(call);
        }
        match (self.rng.u8(..12), call) {
            (0..3, _) => Err(Fault::Busy("slow down".into())),
            (3, _) if self.rng.u8(..20) == 0 => Err(Fault::Denied("no credit".into())),
            (3..5, CloudCall::Create(_)) => Err(Fault::Unavailable("sold out".into())),
            (5..7, CloudCall::Create(order)) => {
                self.check_order(&order);
                let delay = self.within(150);
                self.after(delay, Event::LateOrder(order, self.now));
                Err(silence())
            }
            (7, CloudCall::Create(order)) => {
                let reply = self.oblige(CloudCall::Create(order.clone()));
                let twin = self.sell(&order, self.now);
                self.provider.sales[twin].is_stray = true;
                reply
            }
            (3..6, CloudCall::List) => {
                let gaps = vec!["a zone".into()];
                Ok(CloudReply::Listing(Listing { instances: Vec::new(), gaps }))
            }
            // An adapter that claims a success, or answers another question.
            (8, _) => {
                self.saw(Sight::PluginFaults);
                Ok(CloudReply::Done)
            }
            (9.., call) => {
                self.saw(Sight::LostReplies);
                self.oblige(call).and(Err(silence()))
            }
            _ => Err(silence()),
        }
    }

    fn oblige(&mut self, call: CloudCall) -> Result<CloudReply, Fault> {
        let sale_of = |world: &Self, handle: &str| world.machines[handle].sale.unwrap();
        let about = |world: &Self, sale: usize| world.provider.sales[sale].instance().into();
        Ok(match call {
            CloudCall::Offers(_) => CloudReply::Offers(self.provider.offers.clone()),
            CloudCall::Create(order) => {
                self.check_order(&order);
                let sale = self.sell(&order, self.now);
                CloudReply::Instance(about(self, sale))
            }
            CloudCall::Poll { handle } => CloudReply::Instance(about(self, sale_of(self, &handle))),
            CloudCall::List => {
                let present = self.provider.sales.iter().filter(|sale| sale.status != Status::Gone);
                let instances = present.map(Sale::instance).collect();
                CloudReply::Listing(Listing { instances, gaps: Vec::new() })
            }
            CloudCall::Start { handle, expiry } => {
                let (index, boots) = (sale_of(self, &handle), self.now + self.within(30));
                let sale = &mut self.provider.sales[index];
                let mut records = self.disk.rentals.values();
                let recorded =
                    records.find(|it| it.label == sale.order.label).and_then(|it| it.lease);
                if sale.is_revoked || sale.status == Status::Gone {
                    return Err(Fault::Unavailable("it is somebody else's now".into()));
                }
                if sale.status == Status::Stopped {
                    sale.next.get_or_insert((boots, Status::Running));
                    sale.lease = recorded.map(|lease| lease.expiry);
                    sale.limit = expiry.filter(|_| sale.order.offer.enforcer == Enforcer::Provider);
                    self.set_status(index, Status::Starting);
                }
                CloudReply::Done
            }
            CloudCall::Destroy { handle } => {
                let (index, gone) = (sale_of(self, &handle), self.now + self.within(10));
                let next = &mut self.provider.sales[index].next;
                if next.as_ref().is_none_or(|(_, status)| *status != Status::Gone) {
                    *next = Some((gone, Status::Gone));
                }
                CloudReply::Done
            }
        })
    }

    /// Makes a machine for an order that was `heard` then.
    pub fn sell(&mut self, order: &Purchase, heard: Timestamp) -> usize {
        let (index, boots) = (self.provider.sales.len(), self.now + self.within(40));
        let (address, mut flaw, mut fate) = (format!("i-{index}"), None, Status::Running);
        if index > 0 && self.happens(self.odds.cloud / 2.0) {
            match self.rng.u8(..3) {
                0 => flaw = Some(Flaw::NeverLetsIn),
                1 => flaw = Some(Flaw::Overcharges),
                _ => fate = Status::Failed(Fault::Unavailable("no room".into())),
            }
        }
        self.trace(format_args!("{address} is made for {}", order.label));
        let machine =
            Machine { capacity: order.offer.capacity(), sale: Some(index), ..Machine::default() };
        self.machines.insert(address.clone(), machine);
        self.provider.sales.push(Sale {
            address,
            order: order.clone(),
            status: Status::Starting,
            // The order may have spent up to half a minute on its way.
            is_stray: self.now.since(heard) + Duration::from_secs(30) > RULES.settle,
            bill: IMAGE_GB * order.offer.inbound_price,
            unread: Traffic::default(),
            billed_until: self.now,
            next: Some((boots, fate)),
            flaw,
            lease: order.expiry,
            expiry: order.expiry,
            limit: order.expiry.filter(|_| order.offer.enforcer == Enforcer::Provider),
            grace: self.now + RULES.unattended,
            busy: self.now,
            stopped_at: None,
            is_revoked: false,
        });
        if !std::mem::replace(&mut self.provider.is_ticking, true) {
            self.after(TICK, Event::ProviderTick);
        }
        index
    }

    pub fn tend_sales(&mut self) {
        for index in 0..self.provider.sales.len() {
            let (now, sale) = (self.now, &self.provider.sales[index]);
            if sale.status == Status::Gone {
                continue;
            }
            let has_work = self.running_on(&sale.address).any(|process| process.is_work);
            let has_results =
                self.processes.iter().any(|it| it.address == sale.address && it.has_folder);
            let sale = &mut self.provider.sales[index];
            sale.charge(now);
            if has_work {
                sale.busy = now;
            }
            let (is_running, enforcer) =
                (sale.status == Status::Running, sale.order.offer.enforcer);
            let has_watchdog = is_running && enforcer != Enforcer::Nobody;
            let has_expired =
                has_watchdog && sale.grace <= now && sale.expiry.is_some_and(|at| at <= now);
            let is_over_limit =
                sale.status != Status::Stopped && sale.limit.is_some_and(|limit| limit <= now);
            let is_left = has_watchdog && now.since(sale.busy) >= sale.order.unattended;
            if let Some((_, status)) = sale.next.take_if(|(due, _)| *due <= now) {
                self.set_status(index, status);
            } else if has_expired && has_results {
                sale.stopped_at = Some(now);
                self.saw(Sight::StopsAtExpiry);
                self.set_status(index, Status::Stopped);
            } else if has_expired || is_over_limit {
                self.saw(Sight::Expiries);
                self.check_expiry(index);
                self.set_status(index, Status::Gone);
            } else if is_left {
                sale.stopped_at = Some(now);
                self.saw(Sight::SelfStops);
                self.set_status(index, Status::Stopped);
            }
        }
        let has_machines = self.provider.live().next().is_some();
        self.provider.is_ticking = has_machines;
        if has_machines {
            self.after(TICK, Event::ProviderTick);
        }
    }

    fn set_status(&mut self, index: usize, status: Status) {
        let (now, sale) = (self.now, &mut self.provider.sales[index]);
        sale.charge(now);
        (sale.busy, sale.grace) = (now, now + RULES.unattended);
        if matches!(status, Status::Failed(_)) {
            sale.bill = IMAGE_GB * sale.order.offer.inbound_price;
        }
        let is_on = status == Status::Running && sale.flaw != Some(Flaw::NeverLetsIn);
        let address = sale.address.clone();
        self.trace(format_args!("{address} is {status:?}"));
        self.provider.sales[index].status = status;
        if self.machines[&address].is_on != is_on {
            self.switch(&address, is_on);
        }
    }

    /// The provider says so at once. Its programs are told to end, with `code`, a little before the
    /// machine goes.
    pub fn revoke(&mut self, address: &str, code: Option<i32>, keeps_disk: bool) {
        self.trace(format_args!("{address} is revoked"));
        self.saw(Sight::Revocations);
        let sale = &mut self.provider.sales[self.machines[address].sale.unwrap()];
        sale.charge(self.now);
        (sale.status, sale.is_revoked) =
            (if keeps_disk { Status::Stopped } else { Status::Gone }, true);
        self.end_processes(address, code);
        let warning = self.within(20);
        self.after(warning, Event::PowerOff(address.into()));
    }

    /// Bills traffic to or from a machine, if it is rented.
    pub fn transfer(&mut self, address: &str, traffic: Traffic) {
        if let Some(index) = self.machines[address].sale {
            let sale = &mut self.provider.sales[index];
            let Offer { inbound_price, outbound_price, .. } = sale.order.offer;
            sale.bill += traffic.inbound as f64 / 1e9 * inbound_price;
            sale.bill += traffic.outbound as f64 / 1e9 * outbound_price;
            sale.unread = sale.unread + traffic;
        }
    }

    /// Gives the traffic since the last renewal, and the time at which the watchdog last stopped the
    /// machine, if that is news.
    pub fn renew_lease(
        &mut self,
        address: &str,
        expiry: Option<Timestamp>,
    ) -> (Traffic, Option<Timestamp>) {
        let sale = &mut self.provider.sales[self.machines[address].sale.unwrap()];
        sale.charge(self.now);
        (sale.busy, sale.grace) = (self.now, self.now);
        (sale.lease, sale.expiry) = (expiry, expiry);
        (std::mem::take(&mut sale.unread), sale.stopped_at.take())
    }
}
