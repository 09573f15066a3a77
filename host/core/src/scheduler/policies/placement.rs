//! Sends changes to the placement policy, and checks and applies its decisions.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::wake_up::WakeUp;
use crate::{
    Change, Decision, Job, JobId, JobSpec, JobView, Placement, PlacementError, Timestamp,
    ending::EndCause,
    ledger::{Devices, Ledger},
    scheduler::{attempts::Driver, context::Context, execution::Execution},
};

/// What the placement policy has been told, and when it wants to be called.
#[derive(Default)]
pub struct PlacementFeed {
    /// The view that was last sent of each job, unless the policy has since decided on that job. It
    /// must then hear of the job again, even if the job is back where it was.
    known_jobs: BTreeMap<JobId, Option<JobView>>,
    wake_up: WakeUp,
}

impl PlacementFeed {
    pub fn next_wake(&self) -> Option<Timestamp> {
        self.wake_up.due()
    }

    pub fn take_changes(&mut self, driver: &mut Driver) -> Option<Vec<Change>> {
        let ledger = &mut driver.context.cluster.ledger;
        let mut changes = Vec::new();
        for name in std::mem::take(&mut ledger.changed.placement) {
            let machine = ledger.usable(&name).cloned();
            changes.push(machine.map_or(Change::MachineGone(name), Change::Machine));
        }
        for id in std::mem::take(&mut driver.context.jobs.changes.unsent.placement) {
            match view(driver, id) {
                // Most steps in a job's life change nothing that a policy sees.
                Some(view) if self.known_jobs.get(&id).and_then(Option::as_ref) == Some(&view) => {}
                Some(view) => {
                    self.known_jobs.insert(id, Some(view.clone()));
                    changes.push(Change::Job(view));
                }
                None => changes.extend(self.known_jobs.remove(&id).map(|_| Change::JobGone(id))),
            }
        }
        let wake_up = self.wake_up.take_if_due(driver.context.now());
        (wake_up.is_some() || !changes.is_empty()).then_some(changes)
    }

    /// Makes the next changes describe the whole state.
    pub fn resync(&mut self, Context { jobs, cluster, .. }: &mut Context) {
        *self = Self::default();
        jobs.changes.unsent.placement = jobs.iter().map(|job| job.id).collect();
        let machines = cluster.ledger.machines().map(|machine| machine.name.clone()).collect();
        cluster.ledger.changed.placement = machines;
    }

    pub fn apply(&mut self, driver: &mut Driver, decision: Decision) -> Result<(), PlacementError> {
        if let Decision::Start(id, _) | Decision::Preempt(id) = decision
            && let Some(sent) = self.known_jobs.get_mut(&id)
        {
            *sent = None;
        }
        match decision {
            Decision::Start(id, placements) => start(driver, id, placements)?,
            Decision::Preempt(id) => preempt(driver, id)?,
            Decision::Explain(id, why) => {
                if let Some(job) = driver.context.jobs.get(id) {
                    driver.queue.explain(job, why);
                }
            }
            Decision::WakeAt(due) => self.wake_up.set(due, driver.context.now()),
        }
        Ok(())
    }
}

/// Returns the job as the placement policy sees it, or `None` if the job is hidden from the policy.
/// Slots that have rentals are left out. A queued job that may rent is shown only if the rentals of
/// its required slots are ready and owned machines could hold the rest.
fn view(Driver { context, queue, rentals, .. }: &Driver, id: JobId) -> Option<JobView> {
    let job = context.jobs.get(id)?;
    let mut view = queue.view(context, job)?;
    let spec = &job.spec;
    if !spec.may_rent() {
        return Some(view);
    }
    let ledger = &context.cluster.ledger;
    view.vacant = rentals.unassigned(job, view.vacant);
    view.vacant.retain(|&slot| ledger.could_hold_slots(spec, &[slot], Devices::All));
    let required = spec.required_slots().collect_vec();
    let rented = rentals.ready_placements(context, job, &required);
    let rest = rentals.unassigned_required(job);
    let could_start = rented.len() + rest.len() == required.len()
        && !rest.is_empty()
        && ledger.could_hold_slots(spec, &rest, Devices::NotForeign);
    (could_start || view.started.is_some()).then_some(view)
}

fn start(driver: &mut Driver, id: JobId, owned: Vec<Placement>) -> Result<(), PlacementError> {
    let view = view(driver, id).filter(|view| !view.vacant.is_empty());
    let JobView { spec, vacant, started, .. } = view.ok_or(PlacementError::NotWaiting(id))?;
    let given = owned.iter().map(|placement| placement.slot).sorted().collect_vec();
    let mut required = spec.required_slots().filter(|slot| vacant.binary_search(slot).is_ok());
    let is_valid = !given.is_empty()
        && given.iter().all_unique()
        && given.iter().all(|slot| vacant.binary_search(slot).is_ok())
        && (started.is_some() || required.all(|slot| given.binary_search(&slot).is_ok()));
    if !is_valid {
        return Err(PlacementError::WrongSlots { job: id, given, vacant });
    }
    claim_all(&mut driver.context.cluster.ledger, id, &spec, &owned)?;
    let ready =
        |job: &Job| driver.rentals.ready_placements(driver.context, job, &job.vacant_slots());
    let rented = driver.context.jobs.get(id).map(ready).unwrap_or_default();
    claim_rented(&mut driver.context.cluster.ledger, &spec, &rented);
    driver.place(id, [owned, rented].concat());
    Ok(())
}

/// Starts the slots that are assigned to rentals, if the placement policy has no say in it.
pub fn start_on_rentals(driver: &mut Driver, id: JobId) {
    let Some(job) = driver.context.jobs.get(id) else { return };
    let Some(JobView { spec, vacant, started, .. }) = driver.queue.view(driver.context, job) else {
        return;
    };
    let rented = driver.rentals.ready_placements(driver.context, job, &vacant);
    let is_placed = |slot| rented.iter().any(|placement| placement.slot == slot);
    if !rented.is_empty() && (started.is_some() || spec.required_slots().all(is_placed)) {
        claim_rented(&mut driver.context.cluster.ledger, &spec, &rented);
        driver.place(id, rented);
    }
}

/// Claims all of a policy's placements, or none if one of them is not valid.
fn claim_all(
    ledger: &mut Ledger,
    id: JobId,
    spec: &JobSpec,
    placements: &[Placement],
) -> Result<(), PlacementError> {
    let roles = spec.slots().collect_vec();
    let needs = |placement: &Placement| &roles[placement.slot as usize].needs;
    for (count, placement) in placements.iter().enumerate() {
        if let Some(problem) = ledger.objection(spec, needs(placement), placement) {
            for claimed in &placements[..count] {
                ledger.release(needs(claimed), claimed);
            }
            let machine = placement.machine.clone();
            return Err(PlacementError::DoesNotFit { job: id, machine, problem });
        }
        ledger.claim(needs(placement), placement);
    }
    Ok(())
}

/// Claims placements on rentals. The host chose these, so they are known to fit.
fn claim_rented(ledger: &mut Ledger, spec: &JobSpec, placements: &[Placement]) {
    for placement in placements {
        if let Some(role) = spec.role_of(placement.slot) {
            ledger.claim(&role.needs, placement);
        }
    }
}

fn preempt(driver: &mut Driver, id: JobId) -> Result<(), PlacementError> {
    let can_be_preempted = |job: &&Job| {
        job.open_attempt().is_some_and(|attempt| !attempt.is_preempted())
            && Execution::is_placed_by_policy(&job.spec)
    };
    let job = driver.context.jobs.get(id).filter(can_be_preempted);
    driver.context.cluster.preempt_members(job.ok_or(PlacementError::NotRunning(id))?);
    driver.end(id, EndCause::Preempted { at: driver.context.now() });
    Ok(())
}
