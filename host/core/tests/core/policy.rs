//! Simple placement and acquisition policies, which know only the changes that they were sent.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use schedhost_core::{
    AcquisitionChange, AcquisitionDecision, Allowance, Change, CloudOffer, Decision, Demand, JobId,
    JobView, MachineView, MarketId, Needs, Placement, RemainingBudget, RentalId, RentalView,
};

#[derive(Default)]
pub struct FirstFit {
    pub jobs: BTreeMap<JobId, JobView>,
    machines: BTreeMap<String, MachineView>,
}

impl FirstFit {
    /// Starts at most one job, because the policy learns of its claims only with the next changes.
    pub fn decide(&mut self, changes: Vec<Change>) -> Option<Decision> {
        for change in changes {
            match change {
                Change::Job(job) => {
                    self.jobs.insert(job.id, job);
                }
                Change::JobGone(id) => assert!(self.jobs.remove(&id).is_some()),
                Change::Machine(view) if view.reserved => {}
                Change::Machine(view) => {
                    self.machines.insert(view.name.clone(), view);
                }
                Change::MachineGone(name) => {
                    self.machines.remove(&name);
                }
            }
        }
        let mut waiting = self.jobs.values().filter(|job| !job.vacant.is_empty());
        waiting.find_map(|job| Some(Decision::Start(job.id, self.fit(job)?)))
    }

    fn fit(&self, job: &JobView) -> Option<Vec<Placement>> {
        let mut machines = self.machines.values().cloned().collect_vec();
        let place = |&slot: &u32| {
            let needs = &job.spec.role_of(slot)?.needs;
            machines.iter_mut().find_map(|machine| {
                let devices = find_devices(machine, needs)?;
                machine.claimed_cpus += needs.cpus;
                machine.claimed_memory_mib += needs.memory_mib;
                for &device in &devices {
                    *machine.claimed_devices.entry(device).or_default() += needs.gpu_share;
                }
                Some(Placement { slot, machine: machine.name.clone(), devices })
            })
        };
        next_slots(job).iter().map(place).collect()
    }
}

/// Rents the cheapest machine for each slot, for one job at a time.
#[derive(Default)]
pub struct CheapestOffer {
    jobs: BTreeMap<JobId, Demand>,
    offers: BTreeMap<MarketId, Arc<[CloudOffer]>>,
    /// The rentals that are not being released.
    rentals: BTreeMap<RentalId, Box<RentalView>>,
}

impl CheapestOffer {
    pub fn decide(
        &mut self,
        budget: RemainingBudget,
        changes: Vec<AcquisitionChange>,
    ) -> Vec<AcquisitionDecision> {
        for change in changes {
            match change {
                AcquisitionChange::Job(demand) => {
                    self.jobs.insert(demand.job.id, demand);
                }
                AcquisitionChange::JobGone(id) => assert!(self.jobs.remove(&id).is_some()),
                AcquisitionChange::Offers { market, cloud_offers, .. } => {
                    self.offers.insert(market, cloud_offers);
                }
                AcquisitionChange::Rental(view) => {
                    self.rentals.insert(view.rental.id, view);
                }
                AcquisitionChange::RentalGone(id, _) => {
                    self.rentals.remove(&id);
                }
                AcquisitionChange::Machine(_) | AcquisitionChange::MachineGone(_) => {}
            }
        }
        self.rentals.retain(|_, view| view.rental.end.is_none());
        let mut decisions = Vec::new();
        for demand in self.jobs.values().filter(|demand| !demand.job.vacant.is_empty()) {
            decisions.extend(self.assign(demand, budget));
            if decisions.iter().any(|decision| !matches!(decision, AcquisitionDecision::Search(_)))
            {
                return decisions;
            }
        }
        let idle = self.rentals.iter().filter(|(_, view)| view.rental.idle_since().is_some());
        decisions.extend(idle.map(|(&id, _)| AcquisitionDecision::Release(id)));
        decisions
    }

    fn assign(
        &self,
        Demand { job, markets, .. }: &Demand,
        budget: RemainingBudget,
    ) -> Vec<AcquisitionDecision> {
        let spec = &job.spec;
        let slots = next_slots(job);
        let market = |slot: u32| markets[usize::from(slot >= spec.roles[0].slots)];
        // Part of a waiting gang never shares a rental with another job, because that rental could
        // then not be released.
        if let [slot] = slots[..]
            && (job.started.is_some() || spec.slot_count() == 1)
        {
            let has_room = |view: &RentalView| {
                view.markets.contains(&market(slot))
                    && find_devices(&view.free_capacity, &spec.role_of(slot).unwrap().needs)
                        .is_some()
            };
            if let Some((&rental, _)) = self.rentals.iter().find(|(_, view)| has_room(view)) {
                return vec![AcquisitionDecision::Assign { rental, job: job.id, slots }];
            }
        }
        let cheapest = |slot| {
            let cloud_offers = self
                .offers
                .get(&market(slot))
                .into_iter()
                .flat_map(|cloud_offers| cloud_offers.iter());
            cloud_offers.min_by(|a, b| a.offer.price.total_cmp(&b.offer.price))
        };
        let mut all = spec.required_slots().chain(slots.iter().copied());
        if let Some(slot) = all.find(|&slot| cheapest(slot).is_none()) {
            return vec![AcquisitionDecision::Search(market(slot))];
        }
        let allows = |Allowance { per_hour, machines }, slots: &[u32]| {
            let prices = slots.iter().filter_map(|&slot| Some(cheapest(slot)?.offer.price));
            prices.sum::<f64>() <= per_hour && slots.len() <= machines as usize
        };
        if job.started.is_none() && !allows(budget.at_best, &spec.required_slots().collect_vec()) {
            return vec![AcquisitionDecision::GiveUp(
                job.id,
                "the budget does not allow it".into(),
            )];
        }
        if allows(budget.now, &slots) {
            let rent = |&slot: &u32| {
                let CloudOffer { cloud, offer } = cheapest(slot)?.clone();
                Some(AcquisitionDecision::Rent {
                    cloud,
                    offer: offer.id,
                    job: job.id,
                    slots: vec![slot],
                    bid: None,
                })
            };
            return slots.iter().filter_map(rent).collect();
        }
        // Two jobs that each held a part of what they need would wait for each other.
        let is_only_for_job = |view: &RentalView| {
            view.rental.current_assignments().all(|assignment| assignment.job == job.id)
        };
        let held =
            self.rentals.iter().filter(|(_, view)| job.started.is_none() && is_only_for_job(view));
        held.map(|(&id, _)| AcquisitionDecision::Release(id)).collect()
    }
}

/// Returns all the slots that a waiting job needs to start, or one more slot for a running job.
fn next_slots(job: &JobView) -> Vec<u32> {
    let mut required = job.spec.required_slots().filter(|slot| job.vacant.contains(slot));
    match job.started {
        Some(_) => vec![required.next().unwrap_or(job.vacant[0])],
        None => required.collect(),
    }
}

/// Returns the devices for one more member, if the machine has capacity for that member.
fn find_devices(machine: &MachineView, needs: &Needs) -> Option<Vec<u32>> {
    let indices = machine.capacity.devices.iter().map(|device| device.index);
    let free = indices.filter(|&index| machine.free_share(index) >= needs.gpu_share);
    let devices = free.take(needs.gpus as usize).collect_vec();
    let has_room =
        machine.free_cpus() >= needs.cpus && machine.free_memory_mib() >= needs.memory_mib;
    (has_room && devices.len() == needs.gpus as usize).then_some(devices)
}
