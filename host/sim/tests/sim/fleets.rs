//! Tests every placement policy on an uneven fleet, with slow stops and random policy restarts.

use std::time::Duration;

use fastrand::Rng;
use schedhost_core::{Capacity, Device, JobSpec, Needs, Role, Timestamp, WHOLE};
use schedhost_sim::{Delays, World};
use serde_json::json;

use crate::policy;

/// Each machine's name, CPU count, GPU model and GPU indexes.
const MACHINES: [(&str, u32, &str, &[u32]); 3] =
    [("a", 8, "A100", &[0, 1, 2, 3]), ("b", 4, "T4", &[2, 5]), ("c", 6, "", &[])];

/// Returns a random job that fits on the idle fleet.
fn spec(rng: &mut Rng) -> JobSpec {
    let whole = Needs { cpus: rng.u32(..3) * WHOLE, gpu_share: WHOLE, ..Needs::default() };
    let (slots, needs, on) = match rng.u8(..6) {
        0 => (rng.u32(1..4), Needs { cpus: 3 * WHOLE, ..whole }, vec![]),
        1 => (rng.u32(1..7), Needs { gpus: 1, ..whole }, vec![]),
        2 => (1, Needs { gpus: rng.u32(1..5), memory_mib: 600, ..whole }, vec![]),
        3 => (rng.u32(1..3), Needs { gpus: 1, gpu_share: rng.u32(1..5) * 200, ..whole }, vec![]),
        4 => (1, Needs { gpus: 2, gpu_model: Some("t4".into()), ..whole }, vec![]),
        _ => (2, Needs { gpus: 1, ..whole }, vec!["c".into(), "b".into()]),
    };
    JobSpec {
        roles: vec![Role { slots, optional_slots: rng.u32(..slots), needs, ..Role::default() }],
        on,
        priority: rng.i32(-1..2),
        estimate: rng.bool().then(|| Duration::from_secs(rng.u64(..100))),
        ..JobSpec::default()
    }
}

fn preemptions(world: &World) -> usize {
    let attempts = world.scheduler.jobs().flat_map(|job| &job.attempts);
    attempts.filter(|attempt| attempt.is_preempted()).count()
}

fn finishes_every_job(name: &str, settings: serde_json::Value, preempts: bool) {
    let mut resumptions = 0;
    for seed in 0..30 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let [start, resume, stop] = [(); 3].map(|()| Duration::from_secs(rng.u64(..4)));
        let fresh = || policy(name, settings.clone());
        let mut world = World::new(Timestamp(0), fresh(), Delays { start, resume, stop });
        for (name, cpus, model, indexes) in MACHINES {
            let device = |&index| Device { index, model: model.into(), ..Device::default() };
            let devices = indexes.iter().map(device).collect();
            let capacity =
                Capacity { cpus: cpus * WHOLE, memory_mib: 1000, devices, ..Capacity::default() };
            world.add_machine(name, capacity);
        }
        for _ in 0..30 {
            world.submit(spec(&mut rng), Duration::from_secs(rng.u64(..100)));
            world.settle().unwrap();
            if rng.u8(..5) == 0 {
                let before = preemptions(&world);
                world.replace_policy(fresh());
                world.settle().unwrap();
                assert_eq!(preemptions(&world), before, "a restart preempted a job");
            }
            world.run_until(world.now() + Duration::from_secs(rng.u64(..30))).unwrap();
            world.settle().unwrap();
        }
        world.run_to_completion().unwrap();
        for record in world.records().values() {
            let worked = record.intervals.iter().map(|interval| interval.end.since(interval.start));
            assert!(record.finished.is_some() && worked.sum::<Duration>() == record.work);
            resumptions += record.intervals.len() - 1;
        }
    }
    assert_eq!(resumptions > 0, preempts);
}

#[test]
fn fifo() {
    finishes_every_job("fifo", json!({}), false);
}

#[test]
fn priority() {
    finishes_every_job("priority", json!({}), true);
}

#[test]
fn backfill() {
    finishes_every_job("backfill", json!({}), false);
}

#[test]
fn srtf() {
    finishes_every_job("srtf", json!({}), true);
}

#[test]
fn las() {
    finishes_every_job("las", json!({ "thresholds": [20, 90] }), true);
}
