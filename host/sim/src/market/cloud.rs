//! A provider that answers at once, and keeps its own ledger.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core::{
    CloudCall, CloudReply, CloudRequest, CloudRules, Enforcer, Fault, Input, Instance,
    InstanceStatus, LABEL_PREFIX, Listing, Offer, Purchase, Route, Scheduler, Subject, Timestamp,
    WHOLE,
};

use super::Scenario;

pub(super) const CLOUD: &str = "market";

pub(super) struct Cloud<'a> {
    scenario: &'a Scenario<'a>,
    /// By label, which is also the handle.
    running: BTreeMap<String, Machine>,
    /// Ticks billed for the machines that are gone, by whether they were spot.
    billed: BTreeMap<bool, u64>,
}

struct Machine {
    /// In the scheduler's fleet.
    name: String,
    is_spot: bool,
    since: Timestamp,
}

impl<'a> Cloud<'a> {
    pub fn open(scenario: &'a Scenario, scheduler: &mut Scheduler) -> Self {
        // The host searches at most once in three polls, which is then a tick. No rental expires.
        let (poll, expiry) = (scenario.tick / 3, scenario.tick * scenario.horizon() * 2);
        let expiry = expiry + Duration::from_hours(1);
        scheduler.label_rentals(LABEL_PREFIX.into());
        scheduler.open_cloud(CLOUD, CloudRules { poll, expiry, ..CloudRules::default() });
        Self { scenario, running: BTreeMap::new(), billed: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// A new machine lets the host in at once: the changeover is spent on preparing its member.
    pub fn answer(&mut self, request: CloudRequest, now: Timestamp, scheduler: &mut Scheduler) {
        let CloudRequest { cloud, subject, call } = request;
        let mut login = None;
        let answer = match call {
            CloudCall::Offers(_) => Ok(CloudReply::Offers(self.offers(now))),
            CloudCall::Create(order) if order.offer.spot && !self.scenario.has_spot(now) => {
                Err(Fault::Unavailable("there is no spot capacity".into()))
            }
            CloudCall::Create(order) => {
                let Purchase { offer, label, .. } = *order;
                let rental = scheduler.rentals().find(|r| Subject::Rental(r.id) == subject);
                let name = rental.map(|rental| rental.machine()).unwrap_or_default();
                login = Some(Input::MachineUp(name.clone(), offer.capacity()));
                self.running
                    .insert(label.clone(), Machine { name, is_spot: offer.spot, since: now });
                Ok(CloudReply::Instance(self.instance(&label).into()))
            }
            CloudCall::Poll { handle } => Ok(CloudReply::Instance(self.instance(&handle).into())),
            CloudCall::List => {
                let instances = self.running.keys().map(|label| self.instance(label)).collect();
                Ok(CloudReply::Listing(Listing { instances, gaps: Vec::new() }))
            }
            CloudCall::Start { .. } => Ok(CloudReply::Done),
            CloudCall::Destroy { handle } => {
                self.end(&handle, now);
                Ok(CloudReply::Done)
            }
        };
        scheduler.handle(Input::CloudAnswered { cloud, subject, answer });
        login.into_iter().for_each(|input| scheduler.handle(input));
    }

    /// Takes back the spot machines if the trace says so, and names them.
    pub fn revoke(&mut self, now: Timestamp) -> Vec<String> {
        let lost = self.running.iter().filter(|(_, m)| m.is_spot && !self.scenario.has_spot(now));
        let labels: Vec<_> = lost.map(|(label, _)| label.clone()).collect();
        labels.iter().filter_map(|label| self.end(label, now)).collect()
    }

    /// The ticks billed for one kind of machine, if those that still run are held until `end`.
    pub fn ticks_held(&self, spot: bool, end: Timestamp) -> u64 {
        let running = self.running.values().filter(|machine| machine.is_spot == spot);
        let running: u64 = running.map(|machine| self.ticks(machine.since, end)).sum();
        running + self.billed.get(&spot).unwrap_or(&0)
    }

    fn ticks(&self, from: Timestamp, until: Timestamp) -> u64 {
        let tick = self.scenario.start_of(1).0;
        if from < until { until.0.div_ceil(tick) - from.0 / tick } else { 0 }
    }

    fn end(&mut self, label: &str, now: Timestamp) -> Option<String> {
        let Machine { name, is_spot, since } = self.running.remove(label)?;
        *self.billed.entry(is_spot).or_default() += self.ticks(since, now);
        Some(name)
    }

    fn offers(&self, now: Timestamp) -> Vec<Offer> {
        let offer = |id: &str, spot, price| Offer {
            id: id.into(),
            cpus: 8 * WHOLE,
            memory_mib: 61 << 10,
            gpus: 1,
            gpu_model: "V100".into(),
            vram_mib: 16 << 10,
            spot,
            price,
            enforcer: Enforcer::Provider,
            ..Offer::default()
        };
        let spot =
            self.scenario.has_spot(now).then(|| offer("spot", true, self.scenario.spot_price));
        [offer("on-demand", false, self.scenario.on_demand_price)].into_iter().chain(spot).collect()
    }

    fn instance(&self, label: &str) -> Instance {
        let runs = self.running.contains_key(label);
        Instance {
            id: label.into(),
            handle: label.into(),
            label: label.into(),
            status: if runs { InstanceStatus::Running } else { InstanceStatus::Gone },
            routes: vec![Route {
                user: "nobody".into(),
                host: "simulated.invalid".into(),
                port: 22,
            }],
            ..Instance::default()
        }
    }
}
