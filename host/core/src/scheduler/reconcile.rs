//! Brings rentals and jobs into line with each other.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{
    attempts::Driver,
    context::Context,
    evictions::{self, Eviction},
    policies::placement,
    rentals::leases,
};
use crate::{
    EventKind, Job, JobId, MachineView, MarketId, Member, Reason, Rental, RentalId, SlotAssignment,
    Timestamp, ledger::Devices, provisioner::RentalEvent,
};

/// Updates rentals from their jobs and jobs from their rentals, until neither changes. Returns the
/// rentals that have changed.
pub(super) fn reconcile(driver: &mut Driver) -> BTreeSet<RentalId> {
    let mut all_changed = BTreeSet::new();
    while !driver.rentals.provisioner.is_idle() {
        if !driver.rentals.provisioner.has_events() {
            update_assignments(driver);
            driver.rentals.provisioner.advance();
        }
        let changed = driver.rentals.provisioner.take_changed();
        let events = driver.rentals.provisioner.take_events();
        fail_jobs_on_halted_clouds(driver);
        fail_jobs_over_budget(driver);
        if changed.is_empty() && events.is_empty() {
            break;
        }
        all_changed.extend(changed);
        for (id, event) in events {
            handle_rental_event(driver, id, event);
        }
    }
    all_changed
}

/// Updates each live rental, and then starts the slots whose rentals are ready.
fn update_assignments(driver: &mut Driver) {
    let live = || driver.rentals.provisioner.live();
    let assignments = live().flat_map(Rental::current_assignments);
    let assigned_jobs = assignments.map(|assignment| assignment.job).unique().collect_vec();
    for id in live().map(|rental| rental.id).collect_vec() {
        update_rental(driver, id);
    }
    for id in assigned_jobs {
        placement::start_on_rentals(driver, id);
    }
}

/// Ends the assignments that jobs no longer need, and destroys the rental if it has drained.
fn update_rental(driver: &mut Driver, id: RentalId) {
    let Some(rental) = driver.rentals.provisioner.get(id) else { return };
    let context = &*driver.context;
    let machine = rental.machine();
    let unneeded = rental.current_assignments().filter(|it| !is_needed(driver, it, rental));
    let unneeded = unneeded.copied().collect_vec();
    // This is worked out afresh each time, so that a host which crashed while the rental drained
    // still destroys it.
    let is_drained = rental.is_leaving()
        && !context.has_members_on(&machine)
        && !driver.rentals.must_poll_before_destroying(context, rental);
    let mut attempts = unneeded.iter().filter_map(|it| context.jobs.get(it.job)?.attempts.last());
    let has_results = attempts.any(|attempt| attempt.has_left_results());
    let has_stopped = rental.has_stopped_since_login();

    let provisioner = &mut driver.rentals.provisioner;
    if has_stopped {
        provisioner.set_unsaved_since(id, unsaved_since(context, &machine));
    }
    if has_results {
        provisioner.keep_for_results(id);
    }
    if !unneeded.is_empty() && !provisioner.is_kept_for_results(id) {
        provisioner.unassign(id, |assignment| unneeded.contains(assignment));
    }
    if is_drained {
        provisioner.destroy_if_leaving(id);
    }
    leases::fit(provisioner, context, id);
}

fn is_needed(driver: &Driver, assignment: &SlotAssignment, rental: &Rental) -> bool {
    let Some(job) = driver.context.jobs.get(assignment.job) else { return false };
    let slot = assignment.slot;
    let has_member = job.latest_members().any(|m| m.slot() == slot && m.is_present());
    let awaits_member = || !job.is_in_progress() || job.vacant_slots().contains(&slot);
    // A stored rental may have been chosen under another rule for GPU names.
    let could_start = || {
        let capacity = rental.cloud_offer.offer.capacity();
        let empty = MachineView { capacity, ..MachineView::default() };
        job.spec.role_of(slot).is_some_and(|role| empty.fit(&role.needs).is_some())
    };
    // A job may lose its place in a sweep, and its machines then serve the one that has it.
    job.ending.is_none()
        && !driver.queue.is_held_by_sweep(job)
        && (has_member || (awaits_member() && could_start()))
}

/// Returns when the oldest work that exists only on this machine began.
fn unsaved_since(context: &Context, machine: &str) -> Option<Timestamp> {
    let since = |member: &Member| {
        let saved = context.jobs.get(member.id.job)?.attempts.last()?.saved;
        member.launched.map(|launched| launched.max(saved.unwrap_or(launched)))
    };
    context.members_on(machine).filter_map(since).min()
}

/// Fails the jobs that need a rented machine when renting has halted on all of their clouds.
fn fail_jobs_on_halted_clouds(driver: &mut Driver) {
    let provisioner = &driver.rentals.provisioner;
    if !provisioner.any_halted() {
        return;
    }
    let failure = |job: &Job| {
        let missing = driver.rentals.unassigned_required(job);
        let clouds = job.spec.role_of(*missing.first()?)?.requirements.clouds.iter();
        let halts = clouds.map(|cloud| Some((cloud.clone(), provisioner.halted(cloud)?.into())));
        let clouds = halts.collect::<Option<Vec<_>>>().filter(|halts| !halts.is_empty())?;
        let is_stuck = job.active_members().next().is_none()
            && (driver.queue.is_offered(job.id) || job.is_in_progress())
            && !driver.context.cluster.ledger.could_hold_slots(&job.spec, &missing, Devices::All);
        is_stuck.then_some((job.id, Reason::RentingHalted { clouds }))
    };
    for (id, reason) in driver.context.jobs.iter().filter_map(failure).collect_vec() {
        driver.fail_without_retry(id, reason);
    }
}

/// Fails a running job that has lost every member, when the budget cannot replace even one.
fn fail_jobs_over_budget(driver: &mut Driver) {
    let rentals = &*driver.rentals;
    if rentals.provisioner.budget().total.is_none() || rentals.provisioner.live().next().is_some() {
        return;
    }
    let max_price = rentals.provisioner.remaining_budget().at_best.per_hour;
    let is_too_expensive = |&market: &MarketId| {
        let Some((offers, _)) = rentals.provisioner.offer_list(market) else { return false };
        let offers = rentals.with_affordable_images(offers);
        !offers.is_empty() && offers.iter().all(|it| it.offer.price > max_price)
    };
    let stuck = driver.context.jobs.iter().filter(|job| {
        (job.spec.rents_all && job.is_in_progress() && job.active_members().next().is_none())
            && rentals.markets(job.id).iter().all(is_too_expensive)
    });
    for id in stuck.map(|job| job.id).collect_vec() {
        driver.fail_without_retry(id, Reason::BudgetExhausted);
    }
}

fn handle_rental_event(driver: &mut Driver, id: RentalId, event: RentalEvent) {
    let Some(rental) = driver.rentals.provisioner.get_live_or_ended(id).cloned() else { return };
    let machine = rental.machine();
    let jobs = rental.current_assignments().map(|it| it.job).unique().collect_vec();
    let last_job = rental.assignments.last().map(|assignment| assignment.job);
    if !matches!(event, RentalEvent::Observed) {
        driver.context.jobs.changes.unsent.extend(jobs.iter().copied());
    }
    match event {
        RentalEvent::Note(level, text) => {
            let readers = if jobs.is_empty() { Vec::from_iter(last_job) } else { jobs };
            for job in readers {
                let note = EventKind::Note(level, format!("{machine} {text}"));
                driver.context.outbox.add_event(job, note);
            }
        }
        RentalEvent::Ready if rental.pauses.is_empty() => {
            for job in jobs {
                driver.rentals.reset_failed_starts(job);
            }
        }
        RentalEvent::FailedToStart { is_permanent } => {
            let why = rental.end.map(|end| end.reason).unwrap_or_default();
            let reason = Reason::RentalEnded { machine, why };
            for job in jobs {
                if is_permanent {
                    driver.fail_without_retry(job, reason.clone());
                } else {
                    count_failed_start(driver, job, &reason);
                }
            }
        }
        RentalEvent::Observed | RentalEvent::Ready => {
            let jobs = rental.jobs().filter_map(|id| driver.context.jobs.get(id));
            let waiting = jobs.filter(|job| driver.attempts.awaits_provider(job));
            for job in waiting.map(|job| job.id).collect_vec() {
                driver.advance(job);
            }
        }
        RentalEvent::RevokedWhileDraining => evictions::invalidate_exits(driver.context, &rental),
        RentalEvent::Draining => vacate(driver, &rental, Eviction::Draining),
        RentalEvent::Lost => {
            for job in jobs {
                driver.rentals.search_after_loss(job, &rental);
            }
            vacate(driver, &rental, Eviction::Lost);
        }
        RentalEvent::Ended => {
            driver.context.cluster.ledger.remove(&machine);
            let cost = rental.cost(driver.context.now());
            if let Some(job) = last_job.filter(|_| cost > 0.0) {
                driver.context.outbox.add_event(job, EventKind::RentalGone { machine, cost });
            }
        }
    }
}

/// Counts a machine that failed to start for the job, and fails the job if that is too many.
fn count_failed_start(driver: &mut Driver, id: JobId, reason: &Reason) {
    driver.rentals.count_failed_start(id);
    if driver.context.jobs.get(id).is_some_and(|job| driver.rentals.has_too_many_failed_starts(job))
    {
        let last = Box::new(reason.clone());
        driver.fail_without_retry(id, Reason::TooManyFailedStarts { last });
    }
}

fn vacate(driver: &mut Driver, rental: &Rental, eviction: Eviction) {
    driver.context.cluster.ledger.retire(&rental.machine());
    evictions::evict(driver, rental, eviction);
    driver.rentals.provisioner.unassign(rental.id, |_| true);
}
