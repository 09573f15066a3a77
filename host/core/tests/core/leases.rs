//! Tests of leases and the money that they reserve, in the simulated world with no faults except
//! those that a test injects.

use std::time::Duration;

use schedhost_core::{
    Budget, Checkpoint, Enforcer, InstanceStatus, Job, JobId, JobSpec, Purpose, Rental, RentalId,
    RentalStage, State,
};

use crate::{
    member,
    renting::rented_gang,
    simulation::{PRICE, RULES, World},
    with_outputs,
};

const ENFORCERS: [Enforcer; 2] = [Enforcer::Provider, Enforcer::Watchdog];
const HOUR: Duration = Duration::from_hours(1);

/// Returns a world whose offers bill disks and traffic, and whose programs run until ended.
fn world(total: Option<f64>, enforcer: Enforcer) -> World {
    let mut world = World::without_faults(Budget { total, ..Budget::default() });
    world.programs_keep_running = true;
    for offer in &mut world.provider.offers {
        offer.enforcer = enforcer;
        offer.stopped_price = PRICE / 50.0;
        offer.inbound_price = 0.05;
        offer.outbound_price = 0.05;
    }
    world
}

fn trainer() -> JobSpec {
    let checkpoint = Checkpoint { path: "ckpt".into(), every: Duration::from_secs(10) };
    JobSpec { checkpoint: Some(checkpoint), ..with_outputs(rented_gang(1)) }
}

fn job(world: &World, id: u64) -> &Job {
    &world.disk.jobs[&JobId(id)]
}

fn rental(world: &World) -> &Rental {
    &world.disk.rentals[&RentalId(1)]
}

fn lease_length(rental: &Rental) -> Duration {
    rental.lease.unwrap().wind_down.since(rental.times.ordered)
}

fn start(world: &mut World, spec: JobSpec) {
    let count = world.processes.len();
    world.submit(spec);
    world.run_until(|world| world.processes.len() > count);
}

#[test]
fn a_host_that_returns_at_the_end_of_the_reserve_downloads_the_checkpoint_within_the_total() {
    for enforcer in ENFORCERS {
        let mut world = world(Some(PRICE), enforcer);
        start(&mut world, trainer());
        let lease = rental(&world).lease.unwrap();
        assert_eq!(lease.end().since(lease.reserved_until), RULES.keep_disk);
        world.crash(lease.end().since(world.now) - Duration::from_mins(1));
        world.finish();

        assert!(world.processes.iter().all(|process| process.is_collected));
        let reason = job(&world, 1).ending.as_ref().unwrap().reason_text().unwrap();
        assert!(reason.contains("budget of $36.00 ran out"), "{reason}");
        assert_eq!(world.user.budget.total, Some(PRICE), "it needed more money");
        assert!((PRICE * 0.8..=PRICE).contains(&world.bill()), "{}", world.bill());
        assert!(rental(&world).cost(world.now) >= world.bill());
    }
}

#[test]
fn an_expensive_disk_is_paid_for_by_running_less() {
    for enforcer in ENFORCERS {
        let mut world = world(Some(PRICE), enforcer);
        for offer in &mut world.provider.offers {
            offer.stopped_price = PRICE / 5.0;
        }
        start(&mut world, trainer());
        assert!(rental(&world).reservation(world.now) <= PRICE + 1e-6);
        let reserve_end = rental(&world).lease.unwrap().end();
        world.crash(reserve_end.since(world.now) - Duration::from_mins(2));
        world.finish();

        assert!(world.processes.iter().all(|process| process.is_collected));
        assert_eq!(world.user.budget.total, Some(PRICE), "it needed more money");
        assert!(world.bill() <= PRICE, "{}", world.bill());
        assert!(rental(&world).cost(world.now) >= world.bill());
    }
}

#[test]
fn a_host_that_returns_after_the_disk_has_passed_the_total_still_downloads_first() {
    for enforcer in ENFORCERS {
        let mut world = world(Some(PRICE / 6.0), enforcer);
        start(&mut world, trainer());
        world.crash(HOUR * 10);
        world.exit(member(1, 0), 0);
        world.advance_time(HOUR * 10);
        world.finish();

        assert!(world.bill() > PRICE / 6.0 && world.user.budget.total == Some(PRICE / 6.0));
        assert_eq!((job(&world, 1).state(), world.processes.len()), (State::Succeeded, 1));
    }
}

#[test]
fn a_host_that_is_late_twice_still_downloads_first() {
    for enforcer in ENFORCERS {
        let mut world = world(Some(PRICE / 6.0), enforcer);
        start(&mut world, trainer());
        world.crash(HOUR * 10);
        world.exit(member(1, 0), 0);
        world.advance_time(HOUR * 10);
        world.run_until(|world| rental(world).lease.unwrap().purpose == Purpose::LateDownload);
        assert!(!world.processes[0].is_collected);
        world.crash(HOUR * 10);
        world.advance_time(HOUR * 10);
        world.finish();

        assert!(world.processes[0].is_collected);
    }
}

#[test]
fn a_total_that_is_raised_after_an_expiry_lets_the_job_go_on_from_the_same_disk() {
    for enforcer in ENFORCERS {
        let mut world = world(Some(PRICE / 2.0), enforcer);
        start(&mut world, trainer());
        world.crash(HOUR);
        world.user.budget.total = Some(PRICE * 5.0);
        world.run_until(|world| world.processes.len() == 2);
        assert!(world.processes[0].is_collected);
        assert_eq!((world.disk.rentals.len(), job(&world, 1).retries_used), (1, 0));
    }
}

#[test]
fn a_stopped_machine_whose_gpus_are_taken_is_waited_for_but_not_without_end() {
    for (taken_for, keeps_results) in [(10, true), (80, false)] {
        let mut world = world(None, Enforcer::Watchdog);
        start(&mut world, trainer());
        world.crash(HOUR);
        world.advance_time(HOUR / 2);
        world.exit(member(1, 0), 0);
        world.run_until(|world| world.provider.vms[1].status == InstanceStatus::Stopped);
        world.provider.vms[1].is_revoked = true;
        world.run_until(|world| world.host.is_up);
        world.advance_time(Duration::from_mins(taken_for));
        assert_eq!(rental(&world).stage == RentalStage::Stopped, keeps_results);

        world.provider.vms[1].is_revoked = false;
        world.advance_time(Duration::from_mins(5));
        assert_eq!(job(&world, 1).state() == State::Succeeded, keeps_results);
        assert_eq!(world.processes.len(), if keeps_results { 1 } else { 2 });
    }
}

#[test]
fn a_lease_fits_max_run_and_a_long_estimate_but_not_a_short_one() {
    let cases = [
        (Some(Duration::from_mins(1)), None, Duration::from_mins(10)..Duration::from_mins(30)),
        (Some(HOUR * 40), None, HOUR * 40..HOUR * 41),
        (None, Some(HOUR * 40), HOUR * 50..HOUR * 51),
        (None, Some(Duration::from_mins(1)), HOUR * 23..HOUR * 24),
    ];
    for (max_run, estimate, expected) in cases {
        let mut world = world(None, Enforcer::Provider);
        start(&mut world, JobSpec { max_run, estimate, ..rented_gang(1) });
        assert!(
            expected.contains(&lease_length(rental(&world))),
            "{:?}",
            lease_length(rental(&world))
        );
    }
}

#[test]
fn a_job_that_follows_a_short_one_gets_a_longer_lease_or_another_machine() {
    for (enforcer, machines) in [(Enforcer::Watchdog, 1), (Enforcer::Provider, 2)] {
        let mut world = world(None, enforcer);
        world.user.budget.machines = Some(1);
        world.host.scheduler.set_budget(world.user.budget);
        start(&mut world, JobSpec { max_run: Some(Duration::from_mins(1)), ..rented_gang(1) });
        world.submit(rented_gang(1));
        world.exit(member(1, 0), 0);
        world.run_until(|world| world.processes.len() == 2);
        world.crash(HOUR * 3);
        world.advance_time(HOUR * 2);
        assert!(world.processes[1].end.is_none(), "it was stopped with the first job's lease");
        assert_eq!(world.disk.rentals.len(), machines);
    }
}

#[test]
fn nothing_is_ordered_whose_image_the_budget_cannot_pay_for() {
    let mut world = world(Some(PRICE / 5.0), Enforcer::Watchdog);
    for offer in &mut world.provider.offers {
        offer.inbound_price = 0.9;
    }
    world.submit(rented_gang(1));
    world.finish();
    let reason = job(&world, 1).ending.as_ref().unwrap().reason_text().unwrap();
    assert!(reason.contains("$7.20 for the traffic") && reason.contains("`total`"), "{reason}");
    assert!(world.disk.rentals.is_empty());
}

#[test]
fn a_policy_that_ignores_traffic_is_not_shown_an_image_that_would_break_the_budget() {
    let mut world = world(Some(PRICE / 5.0), Enforcer::Watchdog);
    world.provider.offers[0].price /= 2.0;
    world.provider.offers[0].inbound_price = 0.9;
    start(&mut world, rented_gang(1));
    assert_eq!(rental(&world).cloud_offer.offer.id, "1");
}

#[test]
fn traffic_beyond_its_reserve_shortens_the_lease_before_the_host_goes_away() {
    for enforcer in ENFORCERS {
        let mut world = world(Some(PRICE), enforcer);
        start(&mut world, trainer());
        let planned = lease_length(rental(&world));
        let half_the_total = schedhost_core::Traffic { inbound: 360_000_000_000, outbound: 0 };
        world.transfer(&world.address_of(member(1, 0)), half_the_total);
        world.advance_time(Duration::from_mins(1));
        assert!(planned - lease_length(rental(&world)) >= Duration::from_mins(29));
        world.crash(HOUR);
        world.finish();
        assert!(world.processes[0].is_collected && world.bill() <= PRICE);
    }
}

#[test]
fn an_expired_machine_whose_gpus_are_taken_is_waited_for_as_long_as_its_disk_is_reserved() {
    let mut world = world(Some(PRICE), Enforcer::Watchdog);
    start(&mut world, trainer());
    let expiry = rental(&world).lease.unwrap().expiry;
    world.advance_time(expiry.since(world.now) - Duration::from_mins(6));
    world.crash(Duration::from_mins(10));
    world.run_until(|world| world.provider.vms[1].status == InstanceStatus::Stopped);
    world.provider.vms[1].is_revoked = true;
    world.advance_time(HOUR);
    world.provider.vms[1].is_revoked = false;
    world.finish();
    assert!(world.processes[0].is_collected && world.bill() <= PRICE);
}

#[test]
fn a_job_that_would_outlast_a_used_machines_fixed_lease_gets_a_new_machine() {
    let mut world = world(None, Enforcer::Provider);
    world.user.budget.machines = Some(1);
    world.host.scheduler.set_budget(world.user.budget);
    start(&mut world, rented_gang(1));
    world.submit(JobSpec { estimate: Some(HOUR * 40), ..rented_gang(1) });
    world.exit(member(1, 0), 0);
    world.run_until(|world| world.processes.len() == 2);
    assert!(lease_length(&world.disk.rentals[&RentalId(2)]) > HOUR * 40);
}
