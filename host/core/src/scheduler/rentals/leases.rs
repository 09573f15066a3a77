//! Fits the lease of a rental to the jobs that are assigned to it.

use std::time::Duration;

use itertools::Itertools;

use crate::{
    Cause, Job, Rental, RentalId, RentalStage, Timestamp,
    lease::{WIND_DOWN, term::term},
    provisioner::Provisioner,
    scheduler::context::Context,
};

/// Extends a rental's term to what its jobs need. A rental that cannot be extended is released if
/// it is idle and of no use to the jobs that wait for it.
pub fn fit(provisioner: &mut Provisioner, context: &Context, id: RentalId) {
    let now = context.now();
    let rental = provisioner.get(id).filter(|rental| rental.stage == RentalStage::Ready);
    let Some(rental @ Rental { lease: Some(_), .. }) = rental else { return };
    let Some(rules) = provisioner.rules(&rental.cloud_offer.cloud) else { return };
    let assignments = rental.current_assignments();
    let assignments = assignments.filter_map(|it| Some((it, context.jobs.get(it.job)?)));
    if rental.can_be_extended() {
        let terms =
            assignments.map(|(assignment, job)| rental.term_for(job, assignment, &rules, now));
        if let Some(term) = terms.max().filter(|term| *term > rental.term.unwrap_or(rules.expiry)) {
            provisioner.lengthen_term(id, term);
        }
        return;
    }
    let waiting = assignments.filter(|(it, job)| job.vacant_slots().contains(&it.slot));
    let waiting = waiting.map(|(_, job)| job).collect_vec();
    if waiting.is_empty() || context.has_members_on(&rental.machine()) {
        return;
    }
    if rental.is_for_download() {
        provisioner.expire(id);
    } else if waiting.iter().all(|job| is_too_short(provisioner, rental, job, now)) {
        let reason = "was released because its expiry was too near for the next job";
        provisioner.release(id, Cause::Released, reason.into());
    }
}

/// Returns whether a rental cannot be kept as long as this job may need, though a new one can.
pub fn is_too_short(provisioner: &Provisioner, rental: &Rental, job: &Job, now: Timestamp) -> bool {
    let Some(lease) = rental.lease else { return false };
    let Some(rules) = provisioner.rules(&rental.cloud_offer.cloud) else { return false };
    let was_rented_for_job = rental.assignments.first().is_some_and(|first| first.job == job.id);
    let mut closings = job.attempts.iter().filter_map(|attempt| attempt.closed());
    let is_first_attempt = was_rented_for_job && closings.all(|at| at <= rental.times.ordered);
    let left = lease.wind_down.since(now);
    let was_for_a_short_job =
        rental.has_fitted_term(&rules) && left < job.spec.max_run.unwrap_or(Duration::MAX);
    let fits_only_a_new_lease = job.spec.run_time().is_some_and(|run| {
        let new_term = term(&job.spec, &rental.cloud_offer.offer, &rules, 0);
        left < run && run < new_term.saturating_sub(WIND_DOWN)
    });
    (was_for_a_short_job || fits_only_a_new_lease)
        && !lease.cut_by_budget
        && !rental.can_be_extended()
        && !is_first_attempt
        && !job.is_in_progress()
}
