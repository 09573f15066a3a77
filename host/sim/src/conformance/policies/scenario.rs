//! A test scenario for a policy: a fleet, some jobs, and the faults that affect them. Times are in
//! seconds from the start.

use std::{ops::Range, time::Duration};

use itertools::Itertools;
use schedhost_core::{
    Budget, Capacity, Checkpoint, CloudRules, Device, Enforcer, JobSpec, Needs, Offer, OnLoss,
    Query, RentalRequirements, Role, WHOLE,
};

use crate::conformance::Subject;

pub const CLOUD: &str = "cloud";
/// The GPU models, each with its name and its memory in MiB.
pub const MODELS: [(&str, u64); 2] = [("RTX 4090", 24 << 10), ("A100", 80 << 10)];
/// The CPUs of every machine. The half CPU that main members cannot use lets a helper always fit.
const CPUS: u32 = 8500;
const MEMORY_MIB: u64 = 32 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scenario {
    pub machines: Vec<Machine>,
    /// The jobs in the order of submission, so that the first is job 1.
    pub jobs: Vec<Job>,
    /// The cloud market, which is present only when an acquisition policy is tested.
    pub market: Option<Market>,
    /// When the policy is replaced by a fresh instance.
    pub restarts: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub name: String,
    pub gpus: u32,
    /// An index into [`MODELS`].
    pub model: usize,
    pub reserved: bool,
    pub outage: Option<Range<u64>>,
    /// When another user's process occupies the machine's first GPU.
    pub foreign_gpu_use: Option<Range<u64>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub at: u64,
    pub work: u64,
    pub members: u32,
    /// How many of the members the job can start without.
    pub optional: u32,
    pub needs: Needs,
    /// Whether the job has a second role with one small member.
    pub has_helper: bool,
    pub on: Option<String>,
    pub priority: i32,
    pub estimate: Option<u64>,
    pub deadline: Option<u64>,
    pub allows_spot: bool,
    pub cancelled_after: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Market {
    pub budget: Budget,
    /// When spot machines are revoked and unavailable.
    pub spot_outage: Option<Range<u64>>,
    /// When no machine of any kind is available.
    pub sold_out: Option<Range<u64>>,
}

impl Scenario {
    /// Returns whether each job would fit if it were alone, however a policy packs or chooses.
    pub fn is_feasible(&self) -> bool {
        let has_room = |job: &Job| match &self.market {
            Some(Market { budget, .. }) => job.highest_price().is_some_and(|price| {
                let members = job.members + u32::from(job.has_helper);
                budget.machines.is_none_or(|limit| members <= limit)
                    && budget.per_hour.is_none_or(|limit| f64::from(members) * price <= limit)
            }),
            None => {
                let room: u32 =
                    self.machines.iter().map(|machine| machine.members_that_fit(job)).sum();
                room >= job.members - job.optional
            }
        };
        !self.jobs.is_empty() && self.jobs.iter().all(has_room)
    }

    /// Returns whether the budget can pay for the jobs. A scenario sets a total budget only in
    /// order to make it too small for anything.
    pub fn can_pay(&self) -> bool {
        self.market.as_ref().is_none_or(|market| market.budget.total.is_none())
    }
}

impl Machine {
    pub fn capacity(&self) -> Capacity {
        let (model, memory_mib) = MODELS[self.model];
        let devices = (0..self.gpus).map(|index| Device { index, model: model.into(), memory_mib });
        Capacity { cpus: CPUS, memory_mib: MEMORY_MIB, devices: devices.collect(), gpu_fault: None }
    }

    /// Returns how many of the job's members fit on this machine without sharing a device.
    fn members_that_fit(&self, Job { needs, on, .. }: &Job) -> u32 {
        let is_allowed = on.as_ref().map_or(!self.reserved, |name| *name == self.name);
        let gpus = self.capacity().devices.iter().filter(|device| device.suits(needs)).count();
        let limits = [
            (gpus as u32).checked_div(needs.gpus),
            CPUS.checked_div(needs.cpus),
            MEMORY_MIB.checked_div(needs.memory_mib).map(|members| members as u32),
        ];
        limits.into_iter().flatten().min().filter(|_| is_allowed).unwrap_or(0)
    }
}

impl Job {
    /// Returns a job of one member, which needs one CPU and one GPU for ten minutes.
    pub fn plain() -> Self {
        let needs = Needs { cpus: WHOLE, gpus: 1, gpu_share: WHOLE, ..Needs::default() };
        Self { work: 600, members: 1, needs, ..Self::default() }
    }

    pub fn spec(&self, subject: &Subject, rents: bool) -> JobSpec {
        let clouds = Vec::from_iter(rents.then(|| CLOUD.to_owned()));
        let main = Role {
            name: "main".into(),
            command: subject.command.clone(),
            slots: self.members,
            optional_slots: self.optional,
            needs: self.needs.clone(),
            requirements: RentalRequirements {
                clouds,
                spot: self.allows_spot,
                ..RentalRequirements::default()
            },
            on_loss: OnLoss::Restart,
            ..Role::default()
        };
        let helper = self.has_helper.then(|| Role {
            name: "helper".into(),
            slots: 1,
            optional_slots: 0,
            needs: Needs { cpus: 500, gpu_share: WHOLE, ..Needs::default() },
            ..main.clone()
        });
        JobSpec {
            name: "train".into(),
            roles: [main].into_iter().chain(helper).collect(),
            params: subject.params.clone(),
            priority: self.priority,
            on: self.on.iter().cloned().collect(),
            estimate: self.estimate.map(Duration::from_secs),
            deadline: self.deadline.map(Duration::from_secs),
            checkpoint: Some(Checkpoint { path: "saved".into(), every: Duration::from_mins(1) }),
            // The job must outlast every fault that affects its machines.
            retries: 100,
            max_wait: Some(Duration::from_hours(24 * 365)),
            ..JobSpec::default()
        }
    }

    fn highest_price(&self) -> Option<f64> {
        let query = Query::new(&self.needs, &RentalRequirements::default(), &CloudRules::default());
        let suitable = catalogue().into_iter().filter(|offer| query.objection(offer).is_none());
        suitable.map(|offer| offer.price).reduce(f64::max)
    }
}

impl Market {
    pub fn available_offers(&self, now: u64) -> Vec<Offer> {
        let holds = |span: &Option<Range<u64>>| span.as_ref().is_some_and(|it| it.contains(&now));
        let is_out =
            |offer: &Offer| holds(&self.sold_out) || offer.spot && holds(&self.spot_outage);
        catalogue().into_iter().filter(|offer| !is_out(offer)).collect()
    }
}

/// Returns all offers. Each machine type is offered on demand, and as spot at a third of the price.
fn catalogue() -> Vec<Offer> {
    let machines = [("east", 1, 0, 0.6), ("west", 2, 0, 0.9), ("east", 2, 1, 1.5)];
    let offer = |((zone, gpus, model, price), spot): ((&str, u32, usize, f64), bool)| Offer {
        id: format!("{gpus}x{}{}", MODELS[model].0, if spot { "/spot" } else { "" }),
        zone: zone.into(),
        cpus: CPUS,
        memory_mib: MEMORY_MIB,
        gpus,
        gpu_model: MODELS[model].0.into(),
        vram_mib: MODELS[model].1,
        disk_gb: 100,
        spot,
        price: if spot { price / 3.0 } else { price },
        takes_bids: spot,
        enforcer: Enforcer::Provider,
        ..Offer::default()
    };
    machines.into_iter().cartesian_product([false, true]).map(offer).collect()
}
