//! Tests the cases that only real runs meet. The rules themselves are tested in the simulator.

use schedhost_sdk::acquisition::{
    Cause, Decision, HOUR, Job, Lot, MINUTE,
    bench::{Bench, job, lot},
};

use crate::Deadline;

fn spot() -> Lot {
    let mut spot = lot("spot", 1, 1.0);
    spot.offer.spot = true;
    spot
}

fn bench(has_spot: bool) -> Bench<Deadline> {
    let mut bench = Bench::new("{}").unwrap();
    bench.lots = [lot("on-demand", 1, 3.0)].into_iter().chain(has_spot.then(spot)).collect();
    bench
}

/// Returns a job that allows spot machines and saves checkpoints.
fn timed(work: u64, deadline: u64) -> Job {
    let mut job = job(1, 1, 1);
    job.progress.estimate = Some(work);
    job.progress.deadline = Some(deadline);
    job.labels = vec![("saves".into(), "true".into())];
    job.roles[0].labels = vec![("spot".into(), "true".into())];
    job
}

/// Lets time pass until the job is on another machine, and returns the minutes that this took.
fn minutes_to_move(bench: &mut Bench<Deadline>) -> u64 {
    let ids = |bench: &Bench<Deadline>| bench.rentals().map(|r| r.id).collect::<Vec<_>>();
    let before = ids(bench);
    (1..3000).find(|_| ids(bench.wait(MINUTE)) != before).expect("it never moves")
}

#[test]
fn a_job_waits_for_spot_while_it_can_and_says_so() {
    let mut bench = bench(false);
    assert!(bench.submit(timed(HOUR, 10 * HOUR)).run().housing().is_empty());
    assert!(bench.remarks(1).contains("waits for spot machines, with under 9h to spare"));
    assert!((8 * 60..9 * 60 - 20).contains(&minutes_to_move(&mut bench)));
    assert_eq!(bench.housing(), ["on-demand 1.0"]);
    assert!(bench.finish(1).run().housing().is_empty());
}

#[test]
fn unsaved_work_moves_a_job_off_spot_in_time() {
    let mut bench = bench(true);
    bench.submit(timed(10 * HOUR, 12 * HOUR)).run().wait(20 * MINUTE).start(1).run();
    assert_eq!(bench.housing(), ["spot 1.0"]);
    // The job has two hours of slack, less the margin, one past start-up and one future start-up.
    assert_eq!(minutes_to_move(&mut bench), 120 - 12 - 20 - 20);
    assert_eq!(bench.housing(), ["on-demand 1.0"]);
}

#[test]
fn a_job_that_saves_nothing_takes_spot_only_with_time_to_start_again() {
    for (deadline, machine) in [(7 * HOUR, "on-demand 1.0"), (9 * HOUR, "spot 1.0")] {
        let mut job = timed(4 * HOUR, deadline);
        job.labels.remove(0);
        assert_eq!(bench(true).submit(job).run().housing(), [machine]);
    }
}

#[test]
fn spot_is_retried_with_backoff_when_offers_turn_out_to_be_out_of_stock() {
    let mut bench = bench(true);
    let mut stays = Vec::new();
    bench.submit(timed(40 * HOUR, 46 * HOUR)).run();
    while stays.len() < 3 {
        let rental = bench.rentals().next().map(|rental| (rental.id, rental.lot.offer.spot));
        match rental {
            Some((id, true)) => {
                bench.lose(id, Cause::Unavailable).run().wait(5 * MINUTE);
                bench.lots.push(spot());
            }
            Some(_) => stays.push(minutes_to_move(&mut bench)),
            None => drop(minutes_to_move(&mut bench)),
        }
    }
    assert!(stays[0] >= 25 && stays[2] >= 115, "{stays:?}");
}

#[test]
fn the_budget_outranks_the_deadline() {
    let mut bench = bench(false);
    bench.limits.per_hour = 2.0;
    assert!(bench.submit(timed(HOUR, HOUR + 15 * MINUTE)).run().wait(HOUR).housing().is_empty());
    let remarks = bench.remarks(1);
    assert!(remarks.contains("at risk: the budget does not allow $3.00 an hour on demand"));
    assert!(remarks.contains("at risk: with 1h 0m to run, it ends 1m 0s late"), "{remarks}");
    bench.lots.push(spot());
    assert_eq!(bench.wait(MINUTE).housing(), ["spot 1.0"]);
}

#[test]
fn the_last_of_the_money_is_kept_for_spot() {
    let mut bench = bench(true);
    bench.dollars = 12.0;
    assert_eq!(bench.submit(timed(10 * HOUR, 10 * HOUR)).run().housing(), ["spot 1.0"]);
    assert!(
        bench.remarks(1).contains("the rest costs $30.50 on demand, and the budget has $12.00")
    );
}

#[test]
fn a_job_moves_before_its_lease_runs_out() {
    let mut bench = bench(false);
    bench.lease = Some(24 * HOUR);
    bench.submit(timed(30 * HOUR, 31 * HOUR)).run().start(1);
    assert_eq!(minutes_to_move(&mut bench), 24 * 60 - 3);
    assert_eq!(bench.housing(), ["on-demand 1.0"]);
}

#[test]
fn a_job_without_a_deadline_or_an_estimate_runs_at_once_with_a_warning() {
    let mut no_deadline = timed(HOUR, 9 * HOUR);
    let mut no_estimate = timed(HOUR, 9 * HOUR);
    no_deadline.progress.deadline = None;
    no_estimate.progress.estimate = None;
    let mut no_spot = timed(HOUR, 9 * HOUR);
    no_spot.roles[0].labels.clear();
    for (job, machine, remark) in [
        (no_deadline, "spot 1.0", "it has no `deadline`"),
        (no_estimate, "on-demand 1.0", "no `estimate`"),
        (no_spot, "on-demand 1.0", ""),
    ] {
        let mut bench = bench(true);
        assert_eq!(bench.submit(job).run().wait(HOUR).housing(), [machine]);
        assert!(bench.remarks(1).contains(remark) && bench.remarks(1).lines().count() < 2);
    }
}

#[test]
fn spot_is_passed_over_if_its_traffic_makes_it_dearer() {
    for deadline in [None, Some(9 * HOUR)] {
        let mut job = timed(HOUR, 0);
        job.progress.deadline = deadline;
        job.labels.push(("outbound-bytes".into(), "100000000000".into()));
        let mut bench = bench(true);
        bench.lots[1].offer.outbound_price = 0.9;
        assert_eq!(bench.submit(job).run().housing(), ["on-demand 1.0"]);
    }
}

#[test]
fn no_search_is_made_for_a_job_that_cannot_move_or_that_a_limit_holds_back() {
    let mut bench = bench(true);
    bench.limits.machines = 1;
    bench.submit(job(1, 1, 1)).submit(Job { id: 2, ..timed(HOUR, 30 * HOUR) });
    bench.jobs.get_mut(&1).unwrap().priority = 1;
    assert_eq!(bench.run().wait(10 * HOUR).housing(), ["on-demand 1.0"]);
    assert_eq!(bench.decisions.iter().filter(|d| matches!(d, Decision::Search(_))).count(), 1);
    assert_eq!(bench.finish(1).run().housing(), ["spot 2.0"]);
}

#[test]
fn bad_settings_are_named() {
    let error = Bench::<Deadline>::new(r#"{"rule": "lazy"}"#).err().unwrap();
    assert!(error.contains("`uniform-progress`"), "{error}");
    let job = Job { params: r#"{"deadline": {"margin": "wide"}}"#.into(), ..timed(HOUR, HOUR) };
    assert!(bench(true).submit(job).run().remarks(1).starts_with("params.deadline.margin: "));
}
