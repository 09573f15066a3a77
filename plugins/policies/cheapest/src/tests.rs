use schedhost_sdk::acquisition::{
    Cause, Decision, HOUR, Job, Lot, MINUTE,
    bench::{Bench, job, lot},
};

use crate::Cheapest;

fn bench(settings: &str, lots: impl Into<Vec<Lot>>) -> Bench<Cheapest> {
    let mut bench = Bench::new(settings).unwrap();
    bench.lots = lots.into();
    bench
}

/// Returns a lot that can be rented only once.
fn unit(id: &str, gpus: u32, price: f64) -> Lot {
    let mut lot = lot(id, gpus, price);
    lot.offer.unit = Some(id.into());
    lot
}

fn estimated(mut job: Job, estimate: u64) -> Job {
    job.progress.estimate = Some(estimate);
    job
}

fn count(bench: &Bench<Cheapest>, is_counted: fn(&Decision) -> bool) -> usize {
    bench.decisions.iter().filter(|decision| is_counted(decision)).count()
}

#[test]
fn traffic_and_upload_time_count_against_a_short_job() {
    let mut slow = lot("slow", 1, 0.30);
    let mut metered = lot("metered", 1, 0.35);
    slow.offer.bandwidth = Some(100.0);
    metered.offer.inbound_price = 0.01;
    for (estimate, best) in [(HOUR, "fast 1.0"), (100 * HOUR, "slow 1.0")] {
        let mut bench = bench("{}", [slow.clone(), metered.clone(), lot("fast", 1, 0.40)]);
        bench.submit(Job { upload_bytes: 50_000_000_000, ..estimated(job(1, 1, 1), estimate) });
        assert_eq!(bench.run().housing(), [best]);
    }
}

/// Returns a job that receives and sends 100 GB.
fn job_with_traffic(id: u64) -> Job {
    let label = |name: &str| (name.to_owned(), "100000000000".to_owned());
    Job { labels: vec![label("inbound-bytes"), label("outbound-bytes")], ..job(id, 1, 1) }
}

#[test]
fn the_image_and_the_traffic_each_way_are_priced() {
    let candidate = |job: Job, inbound_price, outbound_price, image_gb: Option<&str>| {
        let mut metered = lot("metered", 1, 0.30);
        metered.offer.inbound_price = inbound_price;
        metered.offer.outbound_price = outbound_price;
        metered.offer.labels.extend(image_gb.map(|size| ("image-gb".into(), size.into())));
        bench("{}", [metered, lot("free", 1, 0.35)]).submit(job).run().housing()
    };
    assert_eq!(candidate(job(1, 1, 1), 0.01, 0.0, None), ["free 1.0"]);
    assert_eq!(candidate(job(1, 1, 1), 0.01, 0.9, Some("1")), ["metered 1.0"]);
    assert_eq!(candidate(job_with_traffic(1), 0.01, 0.0, Some("1")), ["free 1.0"]);
    assert_eq!(candidate(job_with_traffic(1), 0.0, 0.01, None), ["free 1.0"]);
}

#[test]
fn a_rental_is_reused_unless_the_next_job_has_too_much_traffic_for_it() {
    let mut metered = lot("metered", 1, 0.30);
    metered.offer.outbound_price = 0.9;
    let mut bench = bench("{}", [metered, lot("free", 1, 0.35)]);
    bench.limits.machines = 1;
    bench.submit(job(1, 1, 1)).submit(job(2, 1, 1)).submit(job_with_traffic(3)).run();
    assert_eq!(bench.finish(1).run().housing(), ["metered 2.0"]);
    assert_eq!(count(&bench, |d| matches!(d, Decision::Rent(_))), 1);
    assert_eq!(bench.finish(2).run().housing(), ["free 3.0"]);
}

#[test]
fn a_job_that_waits_for_a_limit_does_not_search() {
    let mut elastic = job(1, 6, 1);
    elastic.roles[0].min_slots = 1;
    for jobs in [vec![job(1, 1, 1), job(2, 1, 1)], vec![elastic]] {
        // A cheaper machine could meet a price limit, so a job blocked by one searches hourly.
        for (machines, per_hour, searches) in [(1, 9.0, 1), (9, 1.5, 11)] {
            let mut bench = bench("{}", [lot("one", 1, 1.0)]);
            bench.limits.machines = machines;
            bench.limits.per_hour = per_hour;
            for job in &jobs {
                bench.submit(job.clone());
            }
            assert_eq!(bench.run().wait(10 * HOUR).housing(), ["one 1.0"]);
            assert_eq!(count(&bench, |d| matches!(d, Decision::Search(_))), searches);
        }
    }
}

#[test]
fn a_job_is_not_given_up_on_old_prices() {
    let mut bench = bench("{}", [lot("old", 1, 1.0)]);
    bench.limits.per_hour = 1.5;
    bench.submit(job(1, 1, 1)).run().wait(10 * MINUTE);
    bench.lots.push(lot("new", 1, 0.2));
    assert_eq!(bench.submit(job(2, 2, 1)).run().housing(), ["old 1.0", "new 2.0", "new 2.1"]);
}

#[test]
fn a_gang_shares_a_machine_only_where_its_gpus_are_cheaper() {
    let housing = |gpus, quad| {
        let lots = [lot("one", 1, 0.6), lot("two", 2, 1.0), lot("four", 4, quad)];
        bench("{}", lots).submit(job(1, 3, gpus)).run().housing()
    };
    assert_eq!(housing(1, 2.0), ["two 1.0 1.1", "one 1.2"]);
    assert_eq!(housing(1, 1.55), ["four 1.0 1.1 1.2"]);
    assert_eq!(housing(0, 2.0), ["one 1.0", "one 1.1", "one 1.2"]);
}

#[test]
fn a_dearer_plan_is_taken_if_only_it_is_within_the_limits() {
    let mut bench = bench("{}", [lot("one", 1, 0.1), lot("two", 2, 1.0)]);
    bench.limits.machines = 1;
    assert_eq!(bench.submit(job(1, 2, 1)).run().housing(), ["two 1.0 1.1"]);
}

#[test]
fn a_gang_is_rented_whole_or_not_at_all_and_searches_go_on_slowly() {
    let mut bench = bench("{}", [unit("a", 1, 0.5), unit("b", 1, 0.5)]);
    assert!(bench.submit(job(1, 3, 1)).run().wait(10 * MINUTE).housing().is_empty());
    assert!(bench.remarks(1).contains("room for 2 of 3 members"), "{}", bench.remarks(1));
    assert_eq!(count(&bench, |d| matches!(d, Decision::Search(_))), 21);
    assert_eq!(bench.remarks(1).lines().count(), 2);
    bench.lots.push(unit("c", 1, 0.5));
    assert_eq!(bench.wait(MINUTE).housing().len(), 3);
}

#[test]
fn peers_stay_in_one_cloud() {
    let elsewhere = |lot| Lot { cloud: "other".into(), ..lot };
    let mut bench = bench("{}", [unit("lone", 1, 0.1), elsewhere(lot("many", 1, 0.5))]);
    bench.submit(Job { labels: vec![("peers".into(), "true".into())], ..job(1, 2, 1) });
    assert_eq!(bench.run().housing(), ["many 1.0", "many 1.1"]);
    assert_eq!(bench.lose(1, Cause::Revoked).run().housing(), ["many 1.1", "many 1.0"]);
}

#[test]
fn only_what_owned_machines_have_no_room_for_is_rented() {
    let mut bench = bench("{}", [lot("one", 1, 0.5)]);
    bench.machines = vec![lot("lab", 2, 0.0).machine()];
    for (id, slots) in [(1, 3), (2, 1)] {
        bench.submit(Job { machines: vec!["lab".into()], ..job(id, slots, 1) });
    }
    assert_eq!(bench.run().housing(), ["one 1.2", "one 2.0"]);
}

#[test]
fn optional_slots_are_filled_as_the_budget_allows_and_after_required_ones() {
    let mut elastic = job(1, 6, 1);
    elastic.roles[0].min_slots = 1;
    let mut bench = bench("{}", [lot("one", 1, 0.1)]);
    bench.limits.per_hour = 0.35;
    bench.submit(elastic).submit(job(2, 1, 1));
    assert_eq!(bench.run().housing(), ["one 1.0", "one 2.0", "one 1.1"]);
    assert_eq!(bench.finish(2).run().housing(), ["one 1.0", "one 1.2", "one 1.1"]);
}

#[test]
fn a_sweep_shares_eight_machines_and_releases_them() {
    let mut bench = bench("{}", [lot("two", 2, 1.0)]);
    for id in 1..=40 {
        bench.submit(job(id, 1, 1));
    }
    assert_eq!(bench.run().housing()[7], "two 15.0 16.0");
    assert!(bench.remarks(40).contains("8 rented already, and `max_machines` is 8"));
    for id in 1..=40 {
        bench.finish(id).run();
    }
    assert_eq!(count(&bench, |d| matches!(d, Decision::Rent(_))), 8);
    assert!(bench.housing().is_empty());
}

#[test]
fn a_gang_or_a_budget_may_go_past_the_default_count() {
    assert_eq!(bench("{}", [lot("one", 1, 1.0)]).submit(job(1, 12, 1)).run().housing().len(), 12);
    let mut bench = bench("{}", [lot("one", 1, 1.0)]);
    bench.limits.machines = 10;
    for id in 1..=12 {
        bench.submit(job(id, 1, 1));
    }
    assert_eq!(bench.run().housing().len(), 10);
}

#[test]
fn an_idle_rental_is_kept_for_a_while_and_reused_if_it_will_last() {
    let mut bench = bench(r#"{"idle": "10m"}"#, [lot("one", 1, 1.0)]);
    bench.lease = Some(10 * HOUR);
    bench.submit(job(1, 1, 1)).run().wait(7 * HOUR).finish(1).run().wait(9 * MINUTE);
    bench.submit(estimated(job(2, 1, 1), 4 * HOUR));
    assert_eq!(bench.run().housing(), ["one", "one 2.0"]);
    bench.submit(estimated(job(3, 1, 1), HOUR));
    assert_eq!(bench.run().housing(), ["one 3.0", "one 2.0"]);
    assert_eq!(bench.finish(3).run().wait(10 * MINUTE).housing(), ["one 2.0"]);
}

#[test]
fn nothing_overtakes_a_gang_that_waits_for_the_budget() {
    let mut bench = bench("{}", [lot("one", 1, 1.0)]);
    bench.limits.per_hour = 2.0;
    bench.submit(job(1, 1, 1)).run().submit(job(2, 1, 1));
    bench.submit(Job { priority: 1, ..job(3, 2, 1) });
    assert_eq!(bench.run().housing(), ["one 1.0"]);
    assert!(bench.remarks(2).contains("behind job 3"));
    assert!(bench.remarks(3).contains("at $2.00 an hour: the budget allows $1.00 an hour more"));
    assert_eq!(bench.finish(1).run().housing(), ["one 3.0", "one 3.1"]);
}

#[test]
fn the_later_of_two_incomplete_gangs_releases_its_rentals() {
    let mut bench = bench("{}", [lot("one", 1, 1.0)]);
    bench.limits.per_hour = 4.0;
    bench.submit(job(1, 2, 1)).submit(job(2, 2, 1)).run();
    bench.lots.push(lot("dear", 1, 2.5));
    bench.wait(MINUTE).lose(2, Cause::Unavailable).lose(4, Cause::Unavailable);
    assert_eq!(bench.run().housing(), ["one 1.0", "dear 1.1"]);
}

#[test]
fn a_gang_that_cannot_be_completed_releases_its_rentals_unless_it_runs() {
    for (runs, kept) in [(false, 0), (true, 1)] {
        let mut bench = bench("{}", [unit("a", 1, 0.5), unit("b", 1, 0.6)]);
        bench.submit(job(1, 2, 1)).run();
        if runs {
            bench.start(1);
        }
        assert_eq!(bench.lose(2, Cause::Unavailable).run().wait(9 * MINUTE).housing().len(), 1);
        assert_eq!(bench.wait(MINUTE).housing().len(), kept);
    }
}

#[test]
fn orders_that_keep_failing_do_not_keep_a_gang_half_assigned() {
    let mut bench = bench("{}", [unit("a", 1, 0.5), unit("b", 1, 0.6)]);
    bench.submit(job(1, 2, 1)).run();
    for order in 2..6 {
        bench.lose(order, Cause::Unavailable).run().wait(3 * MINUTE);
        bench.lots.push(unit("b", 1, 0.6));
        bench.wait(MINUTE / 2);
        if bench.housing().is_empty() {
            return assert_eq!(bench.wait(10 * MINUTE).housing().len(), 2);
        }
    }
    panic!("it still holds {:?}", bench.housing());
}

#[test]
fn a_job_that_no_wait_can_help_is_given_up() {
    let mut bench = bench("{}", [lot("one", 1, 0.5)]);
    bench.limits.per_hour = 1.2;
    bench.machines = vec![lot("lab", 4, 0.0).machine()];
    bench.machines[0].free_cpus = 0;
    bench.submit(job(1, 3, 1)).submit(Job { machines: vec!["lab".into()], ..job(2, 3, 1) });
    assert_eq!(bench.submit(job(3, 1, 1)).run().housing(), ["one 3.0"]);
    assert!(bench.remarks(1).contains("3 machines at $1.50 an hour, and the budget allows $1.20"));
    assert!(bench.jobs.keys().eq(&[2, 3]));
}

#[test]
fn a_bad_setting_is_named() {
    let error = Bench::<Cheapest>::new(r#"{"idle": "soon"}"#).err().unwrap();
    assert!(error.starts_with("idle: expected a time"), "{error}");
}
