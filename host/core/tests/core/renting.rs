//! Tests of rentals, in the simulated world with no faults except those that a test injects.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{
    AcquisitionDecision, AcquisitionError, Budget, Job, JobId, JobSpec, LocalSgd, OnLoss, RentalId,
    RentalStage, Role, Scheduler, Signal, Stage, State, Submission, WHOLE,
};

use crate::{
    gang, member,
    simulation::{CLOUD, PRICE, World},
};

pub fn rented_gang(slots: u32) -> JobSpec {
    let mut spec = JobSpec { rents_all: true, ..gang(slots) };
    spec.roles[0].requirements.clouds = vec![CLOUD.into()];
    spec.roles[0].requirements.spot = true;
    spec
}

fn job(world: &World) -> &Job {
    &world.disk.jobs[&JobId(1)]
}

/// Returns a world in which a job's only program has just exited with 0, and the provider is down
/// for `outage`.
fn after_a_clean_exit(is_revoked: bool, outage: Duration) -> World {
    let mut world = World::without_faults(Budget::default());
    world.submit(rented_gang(1));
    world.run_until(|world| world.processes.len() == 1);
    world.provider.outage_until = world.now + outage;
    if is_revoked {
        world.revoke(&world.address_of(member(1, 0)), Some(0), true);
    } else {
        world.exit(member(1, 0), 0);
    }
    world
}

/// Searches for offers, for a test that rents by hand.
fn search(world: &mut World) {
    world.host.scheduler.acquire(vec![AcquisitionDecision::Search(0)]).unwrap();
    world.step();
    world.advance_time(Duration::from_secs(5));
}

fn rent(offer: &str, job: u64, slots: &[u32]) -> AcquisitionDecision {
    AcquisitionDecision::Rent {
        cloud: CLOUD.into(),
        offer: offer.into(),
        job: JobId(job),
        slots: slots.to_vec(),
        bid: None,
    }
}

#[test]
fn an_exit_on_a_rental_counts_only_once_its_provider_has_been_asked() {
    for (code, is_revoked) in [(0, false), (1, false), (0, true), (1, true), (143, true)] {
        let mut world = World::without_faults(Budget::default());
        let mut spec = rented_gang(1);
        let role = Role { on_loss: OnLoss::Replace, ..spec.roles.remove(0) };
        spec.roles = vec![Role { leads: true, ..role.clone() }, role];
        world.submit(spec);
        world.run_until(|world| world.processes.len() == 2);
        if is_revoked {
            world.revoke(&world.address_of(member(1, 0)), Some(code), false);
        } else {
            world.exit(member(1, 0), code);
        }
        world.run_until(|world| job(world).members[0].processes[0].exit.is_some());
        world.crash(Duration::ZERO);
        world.finish();

        let job = job(&world);
        let slots = job.members.iter().map(|member| member.slot()).collect_vec();
        let expected = if is_revoked { (vec![0, 1, 0], 0) } else { (vec![0, 1], code) };
        assert_eq!((slots, job.ending.as_ref().unwrap().exit_code.unwrap()), expected);
        assert_eq!(job.attempts.len(), 1);
    }
}

#[test]
fn an_exit_caused_by_a_revocation_is_no_success_even_if_the_job_or_its_machine_is_released_at_once()
{
    let cancel: fn(&mut World) = |world| world.signal(JobId(1), Signal::Term);
    let release: fn(&mut World) = |world| {
        world.host.scheduler.release_rentals("is released", |_| true);
        world.step();
    };
    let run_out: fn(&mut World) = |world| {
        world.host.scheduler.set_budget(Budget { total: Some(0.0), ..Budget::default() });
        world.step();
    };
    let ways = [(cancel, State::Cancelled), (release, State::Queued), (run_out, State::Failed)];
    for (give_up, otherwise) in ways {
        for is_revoked in [false, true] {
            let mut world = after_a_clean_exit(is_revoked, Duration::from_secs(2));
            world.run_until(|world| job(world).attempts[0].ending().is_some());
            give_up(&mut world);
            world.run_until(|world| job(world).attempts[0].closed().is_some());
            assert_eq!(job(&world).state(), if is_revoked { otherwise } else { State::Succeeded });
            world.finish();
        }
    }
}

#[test]
fn a_success_on_a_spot_machine_that_is_found_stopped_stands_only_if_it_starts_again() {
    for is_revoked in [false, true] {
        let mut world = after_a_clean_exit(is_revoked, Duration::from_secs(5));
        world.run_until(|world| job(world).members[0].stage == Stage::Released);
        world.crash(Duration::from_mins(5));
        world.finish();
        let job = job(&world);
        assert_eq!((job.state(), job.attempts.len()), (State::Succeeded, 1 + is_revoked as usize));
    }
}

#[test]
fn local_sgd_whose_last_worker_exits_on_a_revocation_has_not_stopped_early() {
    let mut world = World::without_faults(Budget::default());
    let local_sgd = Some(LocalSgd { rounds: 1000, ..LocalSgd::default() });
    world.submit(JobSpec { local_sgd, ..rented_gang(1) });
    world.run_until(|world| job(world).training.committed == 2);
    let address = world.address_of(member(1, 0));
    world.provider.outage_until = world.now + Duration::from_mins(10);
    world.end_processes(&address, Some(0));
    world.run_until(|world| job(world).attempts[0].ending().is_some());
    assert_eq!(job(&world).attempts[0].ending().unwrap().state(), State::Succeeded);
    world.provider.outage_until = world.now;
    world.revoke(&address, None, true);
    world.host.scheduler.release_rentals("is released", |_| true);
    world.signal(JobId(1), Signal::Term);
    world.finish();
    assert_eq!(job(&world).state(), State::Cancelled);
}

#[test]
fn a_decision_that_is_invalid_or_over_budget_is_refused_and_rents_nothing() {
    let mut world =
        World::without_faults(Budget { per_hour: Some(PRICE / 2.0), ..Budget::default() });
    world.suspend_acquisition_policy();
    world.submit(rented_gang(2));
    search(&mut world);
    let scheduler = &mut world.host.scheduler;
    let try_rent = |scheduler: &mut Scheduler, offer, job, slots: &[u32]| {
        scheduler.acquire(vec![rent(offer, job, slots)])
    };
    assert!(matches!(try_rent(scheduler, "0", 1, &[0]), Err(AcquisitionError::OverBudget(_))));
    scheduler.set_budget(Budget::default());
    assert!(matches!(try_rent(scheduler, "9", 1, &[0]), Err(AcquisitionError::UnknownId(_))));
    assert!(matches!(try_rent(scheduler, "0", 2, &[0]), Err(AcquisitionError::UnknownId(_))));
    assert!(matches!(
        try_rent(scheduler, "0", 1, &[0, 0]),
        Err(AcquisitionError::WrongSlots { .. })
    ));
    assert!(matches!(
        try_rent(scheduler, "0", 1, &[0, 1]),
        Err(AcquisitionError::Unsuitable { .. })
    ));
    assert!(scheduler.take_effects().requests.is_empty());
    try_rent(scheduler, "0", 1, &[0]).unwrap();
    assert!(matches!(try_rent(scheduler, "1", 1, &[0]), Err(AcquisitionError::WrongSlots { .. })));
    assert_eq!(scheduler.take_effects().requests.len(), 1);
}

#[test]
fn no_exit_on_a_revoked_machine_counts_while_another_member_is_evicted() {
    for code in [0, 1] {
        let mut world = World::without_faults(Budget::default());
        let mut spec = rented_gang(2);
        spec.roles[0].on_loss = OnLoss::Continue;
        spec.roles[0].needs.cpus = WHOLE / 2;
        world.suspend_acquisition_policy();
        world.submit(spec);
        search(&mut world);
        world.host.scheduler.acquire(vec![rent("0", 1, &[0, 1])]).unwrap();
        world.step();
        world.run_until(|world| world.processes.len() == 2);
        world.revoke(&world.address_of(member(1, 0)), Some(code), true);
        world.run_until(|world| job(world).state() != State::Running);
        assert_eq!((job(&world).state(), job(&world).retries_used), (State::Queued, 0));
    }
}

#[test]
fn a_crash_beside_a_revocation_is_no_failure_though_the_host_was_away_for_both() {
    let mut world = World::without_faults(Budget::default());
    world.submit(rented_gang(2));
    world.run_until(|world| world.processes.len() == 2);
    let address = world.address_of(member(1, 1));
    assert_ne!(address, world.address_of(member(1, 0)));
    world.crash(Duration::from_secs(60));
    world.revoke(&address, None, false);
    world.exit(member(1, 0), 1);
    world.run_until(|world| job(world).attempts[0].closed().is_some());
    assert_eq!((&job(&world).ending, job(&world).retries_used), (&None, 0));
}

#[test]
fn a_machine_that_existed_only_while_the_host_was_away_is_paid_for() {
    for (absence, is_paid_for) in [(10, false), (3600, true)] {
        let mut world =
            World::without_faults(Budget { total: Some(PRICE / 10.0), ..Budget::default() });
        world.submit(rented_gang(1));
        world.run_until(|world| !world.disk.rentals.is_empty());
        // The provider receives the order only in the case where the host stays away for long.
        world.provider.outage_until =
            world.now + Duration::from_secs(if is_paid_for { 0 } else { 5 });
        world.crash(Duration::from_secs(absence));
        world.run_until(|world| world.disk.rentals[&RentalId(1)].stage == RentalStage::Ended);
        let cost = world.disk.rentals[&RentalId(1)].cost(world.now);
        assert_eq!((cost > 0.0, cost >= world.bill()), (is_paid_for, true));
        world.finish();
    }
}

#[test]
fn a_bid_on_a_free_offer_costs_nothing() {
    let mut world = World::without_faults(Budget { total: Some(PRICE), ..Budget::default() });
    world.provider.offers[0].price = 0.0;
    world.provider.offers[0].takes_bids = true;
    world.suspend_acquisition_policy();
    world.submit(rented_gang(1));
    search(&mut world);
    let rent = AcquisitionDecision::Rent {
        cloud: CLOUD.into(),
        offer: "0".into(),
        job: JobId(1),
        slots: vec![0],
        bid: Some(PRICE),
    };
    world.host.scheduler.acquire(vec![rent]).unwrap();
    assert_eq!(world.host.scheduler.rentals().map(|rental| rental.price).collect_vec(), [0.0]);
}

/// Submits a sweep of two jobs that run one at a time, and cancels the first. Once the second
/// `has_begun`, resumes the first and restarts the host.
fn sweep_with_second_job_first(budget: Budget, has_begun: fn(&World) -> bool) -> World {
    let mut world = World::without_faults(budget);
    let mut spec = rented_gang(1);
    spec.matrix.insert("lr".into(), 1.into());
    world.submit_all(Submission { specs: vec![spec; 2], max_parallel: Some(1), after: vec![] });
    world.signal(JobId(1), Signal::Kill);
    world.run_until(has_begun);
    world.resume(JobId(1));
    world.crash(Duration::ZERO);
    world.run_until(|world| world.host.is_up);
    world
}

#[test]
fn a_restart_gives_no_waiting_job_of_a_sweep_the_place_of_one_that_runs() {
    let world = sweep_with_second_job_first(Budget::default(), |world| world.processes.len() == 1);
    assert!(world.host.scheduler.why_waiting(JobId(1)).unwrap().contains("its turn in a sweep"));
}

#[test]
fn a_job_that_loses_its_place_in_a_sweep_keeps_no_machine() {
    let budget = Budget { machines: Some(1), ..Budget::default() };
    let mut world = sweep_with_second_job_first(budget, |world| world.provider.live().count() == 1);
    world.finish();
    assert!(world.disk.jobs.values().all(|job| job.state() == State::Succeeded));
}
