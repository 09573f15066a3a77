//! The SDK's `Bench` plays the host. Its `lots` are the clouds' offers, and its `housing` lists the
//! rented machines, each as `OFFER JOB.SLOT`. Rentals are numbered from 1 as they are ordered.

use schedhost_sdk::{
    Role,
    acquisition::{
        Cause, Decision, HOUR, Job, MINUTE,
        bench::{Bench, job, lot},
    },
};

use crate::SpotTrain;

/// Returns a bench with three zones. Each offers a CPU machine, and a K80 and a V100 both as spot
/// and on demand.
fn bench(settings: &str) -> Bench<SpotTrain> {
    let mut bench = Bench::new(settings).unwrap();
    let kinds = [
        ("cpu", "", false, 0.14),
        ("k80", "Tesla K80", true, 0.25),
        ("k80-od", "Tesla K80", false, 0.7),
        ("v100", "Tesla V100", true, 0.8),
        ("v100-od", "Tesla V100", false, 2.5),
    ];
    for zone in ["east-a", "west-a", "west-b"] {
        for (name, model, spot, price) in kinds {
            let gpus = if name == "cpu" { 0 } else { 1 };
            let mut lot = lot(&format!("{name}@{zone}"), gpus, price);
            lot.offer.zone = zone.into();
            lot.offer.gpu_model = model.into();
            lot.offer.spot = spot;
            bench.lots.push(lot);
        }
    }
    bench
}

/// Returns a job with a parameter server in slot 0 and two spot workers, of which it needs `min`.
fn cluster(id: u64, min: u32, params: &str) -> Job {
    let role = |name: &str, slots, gpus| Role {
        name: name.into(),
        ..job(id, slots, gpus).roles.remove(0)
    };
    let labels = vec![("spot".into(), "true".into())];
    Job {
        roles: vec![role("ps", 1, 0), Role { min_slots: min, labels, ..role("worker", 2, 1) }],
        // Each role has a market, and the bench numbers a market by its machines' GPUs.
        markets: vec![0, 1],
        params: params.into(),
        ..job(id, 0, 0)
    }
}

#[test]
fn gpu_and_zone_arrays_give_each_worker_its_entry_and_the_server_the_last() {
    let params = r#"{"gpu_array": ["V100", "k80"], "zone_array": "east-a, west-a, west-b"}"#;
    let mut bench = bench("{}");
    let housing = bench.submit(cluster(1, 2, params)).run().housing();
    assert_eq!(housing, ["cpu@west-b 1.0", "v100@east-a 1.1", "k80@west-a 1.2"]);
    assert!(bench.finish(1).run().housing().is_empty());
}

#[test]
fn a_role_outranks_its_job_which_outranks_the_settings() {
    // `other` stands for a parameter that is meant for another plugin, and must be ignored.
    let params = r#"{"zones": ["west"], "roles": {"ps": {"zones": ["east-a"]}}, "other": 1}"#;
    let mut bench = bench(r#"{"gpu_models": ["V100"], "zones": ["east-a"]}"#);
    let housing = bench.submit(cluster(1, 2, params)).run().housing();
    assert_eq!(housing, ["cpu@east-a 1.0", "v100@west-a 1.1", "v100@west-a 1.2"]);
}

#[test]
fn a_stock_out_falls_back_by_zone_then_by_model_then_to_on_demand() {
    let mut bench = bench(r#"{"gpu_models": ["V100", "K80"], "zones": ["west-b", "east-a"]}"#);
    bench.submit(cluster(1, 2, "{}")).run();
    // Rental 3 is the second worker, and each of its replacements takes the next number.
    for (rental, next) in (3..).zip(["v100@east-a", "k80@west-b", "k80@east-a", "v100-od@west-b"]) {
        assert_eq!(
            bench.lose(rental, Cause::Unavailable).run().housing()[2],
            format!("{next} 1.2")
        );
    }
}

#[test]
fn a_revoked_worker_is_replaced_in_its_own_slot_once_spot_is_back() {
    let params = r#"{"gpu_models": ["K80"], "zones": ["west-a"], "on_demand": false}"#;
    let mut bench = bench("{}");
    bench.submit(cluster(1, 2, params)).run().start(1);
    let lots = bench.lots.clone();
    bench.lots.retain(|lot| !lot.offer.spot);
    let first_worker = 2;
    bench.wait(MINUTE).lose(first_worker, Cause::Revoked).run();
    bench.wait(60 * MINUTE);
    assert_eq!(bench.housing().len(), 2);
    assert!(bench.remarks(1).contains("waits for a spot K80 in west-a for worker 0"));
    bench.lots = lots;
    assert_eq!(bench.wait(MINUTE).housing()[2], "k80@west-a 1.1");
}

#[test]
fn optional_workers_and_later_jobs_keep_to_the_budget() {
    let mut bench = bench(r#"{"gpu_models": ["V100", "K80"], "zones": ["west-a"]}"#);
    bench.limits.per_hour = 1.2;
    let housing = bench.submit(cluster(1, 1, "{}")).run().housing();
    assert_eq!(housing, ["cpu@west-a 1.0", "v100@west-a 1.1", "k80@west-a 1.2"]);
    assert_eq!(bench.submit(cluster(2, 2, "{}")).run().housing(), housing);
    // Job 2 costs at least 0.14 + 2 x 0.25, and job 1 has taken 1.19 of the 1.20.
    assert!(
        bench.remarks(2).contains("at $0.64 an hour, and the budget allows $0.01 an hour more")
    );
    // Job 2 needs both of its workers, and two V100s would be over the budget.
    assert_eq!(bench.finish(1).run().housing()[1], "k80@west-a 2.1");
}

#[test]
fn what_cannot_work_fails_its_job_with_the_reason() {
    let mut bench = bench("{}");
    bench.limits.machines = 2;
    for (id, params, reason) in [
        (1, "{}", "needs 3 machines at $0.64 an hour, and the budget allows 2"),
        (2, r#"{"zones": 7}"#, "params.zones: expected an array of names"),
        (3, r#"{"roles": {"workers": {}}}"#, "params.roles.workers names none of: ps, worker"),
        (4, r#"{"roles": {"ps": {"zone": "a"}}}"#, "unknown field `zone`"),
    ] {
        let remarks = bench.submit(cluster(id, 2, params)).run().remarks(id);
        assert!(remarks.contains(reason) && bench.jobs.is_empty(), "{remarks}");
    }
}

#[test]
fn too_little_gpu_memory_or_dear_traffic_outweighs_a_lower_hourly_price() {
    let mut bench = Bench::<SpotTrain>::new(r#"{"gpu_models": ["V100 32GB"]}"#).unwrap();
    bench.lots = vec![lot("small", 1, 0.1), lot("metered", 1, 0.30), lot("free-traffic", 1, 0.35)];
    for lot in &mut bench.lots[1..] {
        lot.offer.vram_mib = 32 << 10;
    }
    bench.lots[1].offer.outbound_price = 0.9;
    let labels = vec![("outbound-bytes".into(), "1000000000".into())];
    assert_eq!(bench.submit(Job { labels, ..job(1, 1, 1) }).run().housing(), ["free-traffic 1.0"]);
}

#[test]
fn a_job_that_waits_for_a_machine_limit_does_not_search() {
    let second_job_waits = vec![job(1, 2, 1), job(2, 1, 1)];
    let optional_worker_waits = vec![cluster(1, 1, "{}")];
    for jobs in [second_job_waits, optional_worker_waits] {
        let mut bench = bench("{}");
        bench.limits.machines = 2;
        for job in jobs {
            bench.submit(job);
        }
        let searches = |bench: &Bench<SpotTrain>| {
            bench.decisions.iter().filter(|d| matches!(d, Decision::Search(_))).count()
        };
        let at_first = searches(bench.run());
        assert_eq!(searches(bench.wait(10 * HOUR)), at_first);
        assert_eq!(bench.housing().len(), 2);
    }
}
