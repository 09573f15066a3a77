//! Handles machines that come up, go down or change, and the effects on their members.

use std::collections::BTreeMap;

use super::{
    attempts::{Driver, look_ahead},
    context::Context,
    outbox::Timer,
};
use crate::{Capacity, EventKind, Link, MachineRules, MemberId, Reason, Stage};

/// Adds a machine, or changes its rules.
pub(super) fn register(driver: &mut Driver, name: &str, rules: MachineRules) {
    let Context { cluster, outbox, .. } = driver.context;
    cluster.ledger.register_machine(name, rules);
    if let Some((since, _)) = cluster.outage(name) {
        outbox.set_timer(since + rules.lost_after, Timer::LostAfter(name.to_owned()));
    }
    driver.queue.review_all(driver.context);
}

pub(super) fn came_up(driver: &mut Driver, name: &str, capacity: Capacity) {
    let now = driver.context.now();
    let ledger = &mut driver.context.cluster.ledger;
    let provisioner = &mut driver.rentals.provisioner;
    let Some(machine) = ledger.get_mut(name) else { return };
    let rental = provisioner.named(name);
    // A rental has the capacity that was paid for, since a container may see its whole host.
    machine.capacity = rental.map_or(capacity, |rental| rental.cloud_offer.offer.capacity());
    if let Some(rental) = rental {
        provisioner.logged_in(rental.id);
    }
    let former_link = ledger.set_link(name, Link::Up, now);
    if let Some(Link::Down { .. }) = former_link {
        tell_jobs_on(driver.context, name, &EventKind::MachineBack { machine: name.to_owned() });
    }
    look_ahead::resume(driver.context, name);
    driver.unblock();
    driver.queue.review_all(driver.context);
}

pub(super) fn went_down(driver: &mut Driver, name: &str, why: String) {
    let now = driver.context.now();
    let ledger = &mut driver.context.cluster.ledger;
    let provisioner = &mut driver.rentals.provisioner;
    let Some(rules) = ledger.rules(name) else { return };
    if let Some(rental) = provisioner.named(name) {
        provisioner.logged_out(rental.id, why.clone());
    }
    let Some(machine) = ledger.get_mut(name) else { return };
    if let Link::Down { why: known, .. } = &mut machine.link {
        *known = why;
        return;
    }
    ledger.set_link(name, Link::Down { since: now, why: why.clone() }, now);
    if provisioner.named(name).is_none() {
        driver.context.outbox.set_timer(now + rules.lost_after, Timer::LostAfter(name.to_owned()));
    }
    tell_jobs_on(driver.context, name, &EventKind::MachineDown { machine: name.to_owned(), why });
    for id in driver.context.jobs_on(name) {
        driver.advance(id);
    }
    driver.queue.review_all(driver.context);
}

/// Marks a machine that is down as untried. A machine with members stays down, so that its
/// `lost_after` timeout keeps running.
pub(super) fn retried(context: &mut Context, name: &str) {
    if !context.has_members_on(name)
        && let Some(machine) = context.cluster.ledger.get_mut(name)
        && machine.link != Link::Up
    {
        machine.link = Link::Untried;
    }
}

pub(super) fn changed(driver: &mut Driver, name: &str) {
    if let Some(machine) = driver.context.cluster.ledger.get_mut(name) {
        machine.link = Link::Untried;
    }
    driver.queue.review_all(driver.context);
}

pub(super) fn devices_in_use(driver: &mut Driver, name: &str, users: BTreeMap<u32, String>) {
    let has_changed = driver.context.cluster.ledger.update_foreign_devices(name, Some(users));
    if has_changed {
        driver.queue.review_all(driver.context);
    }
}

/// Handles a member whose GPU another scheduler has claimed first.
pub(super) fn gpu_taken(driver: &mut Driver, id: MemberId, index: u32, owner: String) {
    let member = driver.context.jobs.member(id).filter(|member| member.stage < Stage::Stopping);
    let Some(machine) = member.map(|member| member.placement.machine.clone()) else { return };
    driver.context.cluster.ledger.mark_device_taken(&machine, index, owner.clone());
    driver.queue.review_all(driver.context);
    driver.turn_away(id, Reason::GpuTaken { machine, index, owner });
}

fn tell_jobs_on(context: &mut Context, name: &str, event: &EventKind) {
    for id in context.jobs_on(name) {
        context.outbox.add_event(id, event.clone());
    }
}
