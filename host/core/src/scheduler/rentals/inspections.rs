//! Checks a new rental before any job uses it.
//!
//! The runtime reports a new rental's hardware in place of its login, and repeats the report until
//! the rental is ready or has been given up.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;

use crate::{
    Defect, Hardware, Rental, RentalId, RentalStage, Role, Timestamp, provisioner::Provisioner,
    scheduler::context::Context,
};

#[derive(Default)]
pub struct Inspections {
    /// When each rental that is still being inspected first showed a defect.
    first_failures: BTreeMap<RentalId, Timestamp>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Inspection {
    Passed,
    /// The machine has a defect, or is not a new rental.
    NotPassed,
}

/// Returns the interval between hardware reports, if the machine is a rental that has never been
/// ready. A rental that has been ready may hold jobs or results, so it is not inspected.
pub fn period(provisioner: &Provisioner, machine: &str) -> Option<Duration> {
    let rental = provisioner.named(machine).filter(|rental| is_new(rental))?;
    Some(provisioner.rules(&rental.cloud_offer.cloud)?.poll)
}

impl Inspections {
    /// Compares a machine's hardware with its offer, and tells the provisioner the result.
    pub fn inspect(
        &mut self,
        context: &Context,
        provisioner: &mut Provisioner,
        machine: &str,
        hardware: &Hardware,
    ) -> Inspection {
        self.first_failures.retain(|&id, _| provisioner.get(id).is_some_and(is_new));
        let Some(rental) = provisioner.named(machine).filter(|rental| is_new(rental)) else {
            return Inspection::NotPassed;
        };
        let id = rental.id;
        let offer = &rental.cloud_offer.offer;
        let assignments = rental.current_assignments();
        let roles = assignments.filter_map(|it| context.jobs.get(it.job)?.spec.role_of(it.slot));
        let roles = roles.collect_vec();
        let driver = hardware.check_driver(offer, min_cuda(rental, &roles));
        let gpus = driver.and_then(|()| hardware.check_gpus(offer));
        let disk = hardware.check_disk(offer);
        let needs_gpus = roles.is_empty() || roles.iter().any(|role| role.needs.gpus > 0);

        let defect = match (gpus, disk) {
            (Err(defect), _) if needs_gpus => defect,
            (_, Err(defect)) => defect,
            (gpus, Ok(())) => {
                provisioner.correct_offer(id, hardware.cuda, gpus.err());
                return Inspection::Passed;
            }
        };
        self.record_defect(provisioner, id, &defect, context.now());
        Inspection::NotPassed
    }

    fn record_defect(
        &mut self,
        provisioner: &mut Provisioner,
        id: RentalId,
        defect: &Defect,
        now: Timestamp,
    ) {
        let rules = provisioner.get(id).and_then(|it| provisioner.rules(&it.cloud_offer.cloud));
        let grace = rules.unwrap_or_default().startup_grace();
        let since = *self.first_failures.entry(id).or_insert(now);
        if defect.may_clear() && now < since + grace {
            // This shows the defect as the reason why the rental's jobs wait.
            provisioner.logged_out(id, defect.to_string());
        } else {
            provisioner.reject(id, defect);
        }
    }
}

fn is_new(rental: &Rental) -> bool {
    rental.stage == RentalStage::Starting && rental.times.ready.is_none() && rental.end.is_none()
}

/// Returns the highest CUDA version that the offer promised or a job asked for.
fn min_cuda(rental: &Rental, roles: &[&Role]) -> Option<f64> {
    // An offer of one physical machine describes that machine's driver. A VM gets its driver from
    // its image, so there the offer speaks only for the default image.
    let offer = &rental.cloud_offer.offer;
    let promised = offer.cuda.filter(|_| offer.unit.is_some() || rental.image.is_none());
    roles.iter().filter_map(|role| role.requirements.cuda).chain(promised).reduce(f64::max)
}
