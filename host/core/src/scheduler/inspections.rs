//! Checks a new rental before any job uses it.
//!
//! The runtime reports a new rental's hardware in place of its login, and repeats the report until
//! the rental is ready or has been given up.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;

use super::Scheduler;
use crate::{Defect, Hardware, Rental, RentalId, RentalStage, Role, Timestamp};

#[derive(Default)]
pub(super) struct Inspections {
    /// When each rental that is still being inspected first showed a defect.
    first_failures: BTreeMap<RentalId, Timestamp>,
}

impl Scheduler {
    /// Returns the interval between hardware reports, if the machine is a rental that has never
    /// been ready. A rental that has been ready may hold jobs or results, so it is not inspected.
    pub fn inspection_period(&self, name: &str) -> Option<Duration> {
        let rental = self.provisioner.named(name).filter(|rental| is_new(rental))?;
        Some(self.provisioner.rules(&rental.cloud_offer.cloud)?.poll)
    }

    pub(super) fn machine_inspected(&mut self, name: &str, hardware: &Hardware) {
        let first_failures = &mut self.inspections.first_failures;
        first_failures.retain(|&id, _| self.provisioner.get(id).is_some_and(is_new));
        let Some(rental) = self.provisioner.named(name).filter(|rental| is_new(rental)) else {
            return;
        };
        let id = rental.id;
        let offer = &rental.cloud_offer.offer;
        let roles =
            rental.current_assignments().filter_map(|it| self.job(it.job)?.spec.role_of(it.slot));
        let roles = roles.collect_vec();
        let driver = hardware.check_driver(offer, min_cuda(rental, &roles));
        let gpus = driver.and_then(|()| hardware.check_gpus(offer));
        let disk = hardware.check_disk(offer);
        let needs_gpus = roles.is_empty() || roles.iter().any(|role| role.needs.gpus > 0);

        match (gpus, disk) {
            (Err(defect), _) if needs_gpus => self.inspection_failed(id, &defect),
            (_, Err(defect)) => self.inspection_failed(id, &defect),
            (gpus, Ok(())) => {
                self.provisioner.correct_offer(id, hardware.cuda, gpus.err());
                // A rental's capacity is taken from its offer.
                self.machine_up(name, Default::default());
            }
        }
    }

    fn inspection_failed(&mut self, id: RentalId, defect: &Defect) {
        let rules =
            self.provisioner.get(id).and_then(|it| self.provisioner.rules(&it.cloud_offer.cloud));
        let grace = rules.unwrap_or_default().startup_grace();
        let since = *self.inspections.first_failures.entry(id).or_insert(self.now);
        if defect.may_clear() && self.now < since + grace {
            // This shows the defect as the reason why the rental's jobs wait.
            self.provisioner.logged_out(id, defect.to_string());
        } else {
            self.provisioner.reject(id, defect);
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
