//! Runs acquisition policies, and converts their changes and decisions to and from WIT types.

use schedhost_core::{
    AcquisitionChange, AcquisitionDecision, Allowance, Cause, CloudOffer, Demand, JobId,
    RemainingBudget, RentalId, RentalStage, RentalView, Timestamp,
};
use serde_json::{Map, Value};

use crate::{
    Error, Plugin,
    bindings::{acquisition as wit, json, types::Remark},
    guest::Guest,
    text::sanitize,
    views::{ModelCatalogue, labels, machine},
};

/// A running acquisition policy. After an error, start a new instance and send it the full state.
pub struct AcquisitionPlugin {
    guest: Guest<wit::AcquisitionPlugin>,
    catalogue: ModelCatalogue<Demand>,
}

impl AcquisitionPlugin {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        Ok(Self { guest: plugin.start(settings)?, catalogue: ModelCatalogue::new() })
    }

    pub fn decide(
        &mut self,
        now: Timestamp,
        remaining_budget: RemainingBudget,
        changes: &[AcquisitionChange],
    ) -> Result<Vec<AcquisitionDecision>, Error> {
        let resent = self.catalogue.update(|catalogue| {
            for change in changes {
                record_change(catalogue, change);
            }
        });
        let changes: Vec<_> = (changes.iter().map(|change| self.wit_change(change)))
            .chain(resent.iter().map(|demand| wit::Change::Job(self.job(demand))))
            .collect();
        let answers = self.guest.call(|world, store| {
            world.schedhost_plugin_acquisition().call_decide(
                store,
                now.0,
                budget(remaining_budget),
                &changes,
            )
        })?;
        Ok(answers.into_iter().map(decision).collect())
    }

    fn wit_change(&self, change: &AcquisitionChange) -> wit::Change {
        match change {
            AcquisitionChange::Job(demand) => wit::Change::Job(self.job(demand)),
            AcquisitionChange::JobGone(id) => wit::Change::JobGone(id.0),
            AcquisitionChange::Machine(view) => wit::Change::Machine(machine(view)),
            AcquisitionChange::MachineGone(name) => wit::Change::MachineGone(name.clone()),
            AcquisitionChange::Offers { market, cloud_offers, at } => {
                wit::Change::Stock(wit::Stock {
                    market: *market,
                    lots: cloud_offers.iter().map(cloud_offer).collect(),
                    at: at.0,
                })
            }
            AcquisitionChange::Rental(view) => wit::Change::Rental(rental(view)),
            AcquisitionChange::RentalGone(id, why) => {
                wit::Change::RentalGone(wit::Outcome { rental: id.0, cause: cause(*why) })
            }
        }
    }

    fn job(&self, Demand { job, markets, machines }: &Demand) -> wit::Job {
        let saves = job.spec.checkpoint.is_some() || job.spec.local_sgd.is_some();
        let traffic = job.spec.traffic();
        let mut labels = labels([("peers", job.spec.needs_peers), ("saves", saves)]);
        labels.push(("inbound-bytes".into(), traffic.inbound.to_string()));
        labels.push(("outbound-bytes".into(), traffic.outbound.to_string()));
        wit::Job {
            id: job.id.0,
            name: job.spec.name.clone(),
            priority: job.spec.priority,
            submitted: job.submitted.0,
            started: job.started.map(|time| time.0),
            roles: job.spec.roles.iter().map(|role| self.catalogue.models.role(role)).collect(),
            markets: markets.clone(),
            machines: machines.clone(),
            progress: job.progress.into(),
            placed: job.placed.iter().map(Into::into).collect(),
            vacant: job.vacant.clone(),
            upload_bytes: job.spec.upload_bytes,
            params: json(&job.spec.params),
            labels,
        }
    }
}

fn record_change(catalogue: &mut ModelCatalogue<Demand>, change: &AcquisitionChange) {
    match change {
        AcquisitionChange::Job(demand) => {
            catalogue.record_job(demand.job.id, &demand.job.spec, demand)
        }
        AcquisitionChange::JobGone(id) => catalogue.forget(*id),
        AcquisitionChange::Machine(machine) => catalogue.models.add_from(machine),
        AcquisitionChange::Rental(view) => catalogue.models.add_from(&view.free_capacity),
        AcquisitionChange::Offers { cloud_offers, .. } => {
            for CloudOffer { offer, .. } in cloud_offers.iter() {
                catalogue.models.add(&offer.gpu_model, offer.vram_mib);
            }
        }
        AcquisitionChange::MachineGone(_) | AcquisitionChange::RentalGone(..) => {}
    }
}

fn budget(RemainingBudget { dollars, now, at_best }: RemainingBudget) -> wit::Budget {
    let allowance = |Allowance { per_hour, machines }| wit::Allowance { per_hour, machines };
    wit::Budget { dollars, now: allowance(now), at_best: allowance(at_best) }
}

fn cloud_offer(CloudOffer { cloud, offer }: &CloudOffer) -> wit::Lot {
    wit::Lot { cloud: cloud.clone(), offer: offer.into() }
}

fn rental(RentalView { rental, markets, free_capacity }: &RentalView) -> wit::Rental {
    use RentalStage::{Draining, Ended, Ordering, Ready, Releasing, Starting, Stopped};
    let current_assignments = rental
        .current_assignments()
        .map(|assignment| wit::Tenant { job: assignment.job.0, slot: assignment.slot });
    wit::Rental {
        id: rental.id.0,
        lot: cloud_offer(&rental.cloud_offer),
        price: rental.price,
        stage: match rental.stage {
            Ordering | Starting | Stopped => wit::Stage::Pending,
            Ready => wit::Stage::Ready,
            Draining | Releasing | Ended => wit::Stage::Leaving,
        },
        ordered: rental.times.ordered.0,
        ready_at: rental.times.ready.map(|time| time.0),
        expiry: rental.lease.map(|lease| lease.wind_down.0),
        tenants: current_assignments.collect(),
        idle_since: rental.idle_since().map(|time| time.0),
        markets: markets.clone(),
        room: machine(free_capacity),
        labels: Vec::new(),
    }
}

fn cause(cause: Cause) -> wit::Cause {
    match cause {
        Cause::Released => wit::Cause::Released,
        Cause::Unavailable => wit::Cause::Unavailable,
        Cause::Failed => wit::Cause::Failed,
        Cause::Revoked => wit::Cause::Revoked,
        Cause::Expired => wit::Cause::Expired,
    }
}

fn decision(answer: wit::Decision) -> AcquisitionDecision {
    use wit::{Assign, Decision, Rent};
    match answer {
        Decision::Search(market) => AcquisitionDecision::Search(market),
        Decision::Rent(Rent { cloud, offer, job, slots, bid }) => AcquisitionDecision::Rent {
            cloud: sanitize(&cloud),
            offer: sanitize(&offer),
            job: JobId(job),
            slots,
            bid,
        },
        Decision::Assign(Assign { rental, job, slots }) => {
            AcquisitionDecision::Assign { rental: RentalId(rental), job: JobId(job), slots }
        }
        Decision::Release(rental) => AcquisitionDecision::Release(RentalId(rental)),
        Decision::Explain(Remark { job, text }) => {
            AcquisitionDecision::Explain(JobId(job), sanitize(&text))
        }
        Decision::Warn(Remark { job, text }) => {
            AcquisitionDecision::Warn(JobId(job), sanitize(&text))
        }
        Decision::GiveUp(Remark { job, text }) => {
            AcquisitionDecision::GiveUp(JobId(job), sanitize(&text))
        }
        Decision::WakeAt(time) => AcquisitionDecision::WakeAt(Timestamp(time)),
    }
}
