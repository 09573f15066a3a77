//! Rentals, in the simulated world with no faults but the test's own.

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

pub fn renter(slots: u32) -> JobSpec {
    let mut spec = JobSpec { rents_all: true, ..gang(slots) };
    (spec.roles[0].requirements.clouds, spec.roles[0].requirements.spot) =
        (vec![CLOUD.into()], true);
    spec
}

fn job(world: &World) -> &Job {
    &world.disk.jobs[&JobId(1)]
}

/// The one program of a job has just exited with 0, and its provider is out for so long.
fn after_a_clean_exit(is_revoked: bool, outage: Duration) -> World {
    let mut world = World::calm(Budget::default());
    world.submit(renter(1));
    world.run_until(|world| world.processes.len() == 1);
    world.provider.out_until = world.now + outage;
    match is_revoked {
        true => world.revoke(&world.address_of(member(1, 0)), Some(0), true),
        false => world.exit(member(1, 0), 0),
    }
    world
}

/// For a test that rents by hand.
fn search(world: &mut World) {
    world.host.scheduler.acquire(vec![AcquisitionDecision::Search(0)]).unwrap();
    world.step();
    world.pass(Duration::from_secs(5));
}

fn rent(offer: &str, job: u64, slots: &[u32]) -> AcquisitionDecision {
    let (cloud, offer, slots) = (CLOUD.into(), offer.into(), slots.to_vec());
    AcquisitionDecision::Rent { cloud, offer, job: JobId(job), slots, bid: None }
}

#[test]
fn an_exit_on_a_rental_counts_only_once_its_provider_has_been_asked() {
    for (code, is_revoked) in [(0, false), (1, false), (0, true), (1, true), (143, true)] {
        let (mut world, mut spec) = (World::calm(Budget::default()), renter(1));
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
fn an_answer_to_a_revocation_is_no_success_though_the_job_or_its_machine_is_given_up_at_once() {
    let cancel: fn(&mut World) = |world| world.signal(JobId(1), Signal::Term);
    let give_back: fn(&mut World) = |world| {
        world.host.scheduler.release_rentals("is given back", |_| true);
        world.step();
    };
    let run_out: fn(&mut World) = |world| {
        world.host.scheduler.set_budget(Budget { total: Some(0.0), ..Budget::default() });
        world.step();
    };
    let ways = [(cancel, State::Cancelled), (give_back, State::Queued), (run_out, State::Failed)];
    for (give_up, otherwise) in ways {
        for is_revoked in [false, true] {
            let mut world = after_a_clean_exit(is_revoked, Duration::from_secs(2));
            world.run_until(|world| job(world).attempts[0].ending.is_some());
            give_up(&mut world);
            world.run_until(|world| job(world).attempts[0].closed.is_some());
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
fn local_sgd_whose_last_worker_answers_a_revocation_has_not_stopped_early() {
    let mut world = World::calm(Budget::default());
    let local_sgd = Some(LocalSgd { rounds: 1000, ..LocalSgd::default() });
    world.submit(JobSpec { local_sgd, ..renter(1) });
    world.run_until(|world| job(world).training.committed == 2);
    let address = world.address_of(member(1, 0));
    world.provider.out_until = world.now + Duration::from_mins(10);
    world.end_processes(&address, Some(0));
    world.run_until(|world| job(world).attempts[0].ending.is_some());
    assert_eq!(job(&world).attempts[0].ending.as_ref().unwrap().state, State::Succeeded);
    world.provider.out_until = world.now;
    world.revoke(&address, None, true);
    world.host.scheduler.release_rentals("is given back", |_| true);
    world.signal(JobId(1), Signal::Term);
    world.finish();
    assert_eq!(job(&world).state(), State::Cancelled);
}

#[test]
fn a_move_that_is_unsound_or_beyond_the_budget_is_vetoed_and_rents_nothing() {
    let mut world = World::calm(Budget { per_hour: Some(PRICE / 2.0), ..Budget::default() });
    world.suspend_buyer();
    world.submit(renter(2));
    search(&mut world);
    let scheduler = &mut world.host.scheduler;
    let ask = |scheduler: &mut Scheduler, offer, job, slots: &[u32]| {
        scheduler.acquire(vec![rent(offer, job, slots)])
    };
    assert!(matches!(ask(scheduler, "0", 1, &[0]), Err(AcquisitionError::OverBudget(_))));
    scheduler.set_budget(Budget::default());
    assert!(matches!(ask(scheduler, "9", 1, &[0]), Err(AcquisitionError::UnknownId(_))));
    assert!(matches!(ask(scheduler, "0", 2, &[0]), Err(AcquisitionError::UnknownId(_))));
    assert!(matches!(ask(scheduler, "0", 1, &[0, 0]), Err(AcquisitionError::WrongSlots { .. })));
    assert!(matches!(ask(scheduler, "0", 1, &[0, 1]), Err(AcquisitionError::Unsuitable { .. })));
    assert!(scheduler.take_effects().requests.is_empty());
    ask(scheduler, "0", 1, &[0]).unwrap();
    assert!(matches!(ask(scheduler, "1", 1, &[0]), Err(AcquisitionError::WrongSlots { .. })));
    assert_eq!(scheduler.take_effects().requests.len(), 1);
}

#[test]
fn no_member_of_a_revoked_machine_is_believed_while_another_is_evicted() {
    for code in [0, 1] {
        let (mut world, mut spec) = (World::calm(Budget::default()), renter(2));
        (spec.roles[0].on_loss, spec.roles[0].needs.cpus) = (OnLoss::Continue, WHOLE / 2);
        world.suspend_buyer();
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
    let mut world = World::calm(Budget::default());
    world.submit(renter(2));
    world.run_until(|world| world.processes.len() == 2);
    let address = world.address_of(member(1, 1));
    assert_ne!(address, world.address_of(member(1, 0)));
    world.crash(Duration::from_secs(60));
    world.revoke(&address, None, false);
    world.exit(member(1, 0), 1);
    world.run_until(|world| job(world).attempts[0].closed.is_some());
    assert_eq!((&job(&world).ending, job(&world).retries_used), (&None, 0));
}

#[test]
fn a_machine_that_came_and_went_while_no_host_looked_is_paid_for() {
    for (absence, is_paid_for) in [(10, false), (3600, true)] {
        let mut world = World::calm(Budget { total: Some(PRICE / 10.0), ..Budget::default() });
        world.submit(renter(1));
        world.run_until(|world| !world.disk.rentals.is_empty());
        // The order is heard only if the host is to stay away.
        world.provider.out_until = world.now + Duration::from_secs(if is_paid_for { 0 } else { 5 });
        world.crash(Duration::from_secs(absence));
        world.run_until(|world| world.disk.rentals[&RentalId(1)].stage == RentalStage::Ended);
        let cost = world.disk.rentals[&RentalId(1)].cost(world.now);
        assert_eq!((cost > 0.0, cost >= world.bill()), (is_paid_for, true));
        world.finish();
    }
}

#[test]
fn a_bid_on_a_free_offer_costs_nothing() {
    let mut world = World::calm(Budget { total: Some(PRICE), ..Budget::default() });
    (world.provider.offers[0].price, world.provider.offers[0].takes_bids) = (0.0, true);
    world.suspend_buyer();
    world.submit(renter(1));
    search(&mut world);
    let (cloud, offer, bid) = (CLOUD.into(), "0".into(), Some(PRICE));
    let rent = AcquisitionDecision::Rent { cloud, offer, job: JobId(1), slots: vec![0], bid };
    world.host.scheduler.acquire(vec![rent]).unwrap();
    assert_eq!(world.host.scheduler.rentals().map(|rental| rental.price).collect_vec(), [0.0]);
}

/// A sweep of two that runs one at a time, restarted once the second `has_begun` and the first has
/// been resumed.
fn overtaken(budget: Budget, has_begun: fn(&World) -> bool) -> World {
    let (mut world, mut spec) = (World::calm(budget), renter(1));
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
    let world = overtaken(Budget::default(), |world| world.processes.len() == 1);
    assert!(world.host.scheduler.why_waiting(JobId(1)).unwrap().contains("its turn in a sweep"));
}

#[test]
fn a_job_that_loses_its_place_in_a_sweep_keeps_no_machine() {
    let budget = Budget { machines: Some(1), ..Budget::default() };
    let mut world = overtaken(budget, |world| world.provider.live().count() == 1);
    world.finish();
    assert!(world.disk.jobs.values().all(|job| job.state() == State::Succeeded));
}
