//! Generates the fixed and the random scenarios.

use std::ops::Range;

use fastrand::Rng;
use schedhost_core::{Budget, Needs, WHOLE};

use super::scenario::{Job, MODELS, Machine, Market, Scenario};
use crate::conformance::shrink::modified;

/// Jobs arrive, and faults begin, within this many minutes of the start.
const BUSY_MINUTES: u64 = 20;

/// Returns the simplest scenario for each rule, so that no seed can miss a rule. The smallest
/// comes first, since a failure that takes the whole time limit is not shrunk.
pub fn fixed(rents: bool) -> Vec<Scenario> {
    let machine = |name: &str, gpus| Machine { name: name.into(), gpus, ..Machine::default() };
    let single_job = Scenario {
        machines: if rents { Vec::new() } else { vec![machine("a", 1)] },
        jobs: vec![Job::plain()],
        market: rents.then(Market::default),
        restarts: vec![300],
    };
    let three_jobs = modified(&single_job, |it| it.jobs = vec![Job::plain(); 3]);
    let gang = modified(&single_job, |it| it.jobs[0].members = 3);
    if rents {
        let within = |budget| {
            modified(&three_jobs, |it| it.market = Some(Market { budget, ..Market::default() }))
        };
        let revoked = modified(&gang, |it| {
            it.jobs[0].allows_spot = true;
            it.market = Some(Market { spot_outage: Some(240..900), ..Market::default() });
        });
        let machine_limit = within(Budget { machines: Some(1), ..Budget::default() });
        let tiny_budget = within(Budget { total: Some(0.01), ..Budget::default() });
        vec![single_job, gang, machine_limit, tiny_budget, revoked]
    } else {
        let spread = modified(&gang, |it| it.machines.push(machine("b", 2)));
        let reserved_machine = modified(&three_jobs, |it| {
            it.machines.push(Machine { reserved: true, ..machine("b", 2) });
            it.jobs[0].on = Some("b".into());
        });
        let with_outage = modified(&three_jobs, |it| it.machines[0].outage = Some(60..900));
        vec![single_job, three_jobs, spread, reserved_machine, with_outage]
    }
}

pub fn scenario(rng: &mut Rng, rents: bool) -> Scenario {
    let owned = if rents { usize::from(rng.u8(..4) == 0) } else { rng.usize(1..=3) };
    let mut scenario = Scenario {
        machines: ["a", "b", "c"][..owned].iter().map(|name| machine(rng, name)).collect(),
        jobs: Vec::new(),
        market: rents.then(|| market(rng)),
        restarts: (0..rng.usize(1..=2)).map(|_| random_time(rng) + rng.u64(..60)).collect(),
    };
    scenario.restarts.sort_unstable();
    let wanted = if rents { rng.usize(1..=3) } else { rng.usize(2..=8) };
    while scenario.jobs.len() < wanted {
        let job = job(rng, &scenario);
        scenario.jobs.push(job);
        if !scenario.is_feasible() {
            scenario.jobs.pop();
        }
    }
    scenario.jobs.sort_by_key(|job| job.at);
    scenario
}

fn machine(rng: &mut Rng, name: &str) -> Machine {
    Machine {
        name: name.into(),
        gpus: pick(rng, [0, 1, 2, 2, 4, 4]),
        model: rng.usize(..MODELS.len()),
        reserved: name != "a" && rng.u8(..4) == 0,
        outage: one_in(4, rng, random_period),
        foreign_gpu_use: one_in(6, rng, random_period),
    }
}

fn market(rng: &mut Rng) -> Market {
    let budget = Budget {
        total: None,
        per_hour: one_in(3, rng, |rng| pick(rng, [1.5, 3.0, 4.5])),
        machines: one_in(3, rng, |rng| rng.u32(1..=3)),
    };
    Market {
        budget,
        spot_outage: one_in(2, rng, random_period),
        sold_out: one_in(4, rng, random_period),
    }
}

fn job(rng: &mut Rng, scenario: &Scenario) -> Job {
    let work = 60 * rng.u64(1..=15);
    let members = pick(rng, [1, 1, 1, 2, 2, 3]);
    let gpus = pick(rng, [0, 1, 1, 1, 2]);
    let rents = scenario.market.is_some();
    let needs = Needs {
        cpus: WHOLE * pick(rng, [1, 1, 2, 4]),
        memory_mib: pick(rng, [0, 0, 4, 20]) << 10,
        gpus,
        gpu_share: if gpus == 1 { pick(rng, [WHOLE, WHOLE, 500, 300]) } else { WHOLE },
        gpu_model: one_in(6, rng, |rng| pick(rng, MODELS).0.to_owned()).filter(|_| gpus > 0),
        vram_mib: if gpus > 0 { pick(rng, [0, 0, 0, 16, 40]) << 10 } else { 0 },
        gpus_optional: false,
    };
    let named = rng.choice(&scenario.machines).filter(|_| !rents && rng.u8(..4) == 0);
    Job {
        at: if rng.bool() { 0 } else { random_time(rng) },
        work,
        members,
        optional: if rng.u8(..5) == 0 { rng.u32(..members) } else { 0 },
        needs,
        has_helper: rng.u8(..6) == 0,
        on: named.map(|machine| machine.name.clone()),
        priority: pick(rng, [0, 0, 0, 1, -1, 5]),
        // Users' estimates can be too low as well as too high.
        estimate: one_in(2, rng, |rng| work * pick(rng, [1, 2, 2, 6]) / 2),
        deadline: one_in(2, rng, |rng| work + 60 * pick(rng, [0, 20, 45])),
        allows_spot: rents && rng.u8(..3) > 0,
        cancelled_after: one_in(8, rng, |rng| pick(rng, [10, 60, 300])),
    }
}

fn random_time(rng: &mut Rng) -> u64 {
    60 * rng.u64(..BUSY_MINUTES)
}

fn random_period(rng: &mut Rng) -> Range<u64> {
    let start = random_time(rng);
    start..start + 60 * pick(rng, [1, 5, 15])
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, options: [T; N]) -> T {
    options[rng.usize(..N)]
}

fn one_in<T>(odds: u8, rng: &mut Rng, draw: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (rng.u8(..odds) == 0).then(|| draw(rng))
}
