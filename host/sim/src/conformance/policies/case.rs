//! Shrinks a failing scenario, and describes it to the user.

use std::{ops::Range, time::Duration};

use itertools::Itertools;
use schedhost_core::{Budget, WHOLE, counted, dollars, format_duration};

use super::scenario::{CLOUD, Job, Machine, Market, Scenario};
use crate::conformance::shrink::{Case, modified};

const JOB_SIMPLIFICATIONS: &[fn(&mut Job)] = &[
    |job| *job = Job { at: job.at, ..Job::plain() },
    |job| job.cancelled_after = None,
    |job| {
        job.members = (job.members - 1).max(1);
        job.optional = 0;
    },
    |job| job.optional = 0,
    |job| job.has_helper = false,
    |job| job.on = None,
    |job| job.priority = 0,
    |job| job.estimate = None,
    |job| job.deadline = None,
    |job| job.allows_spot = false,
    |job| job.work = Job::plain().work,
    |job| job.needs.cpus = WHOLE,
    |job| job.needs.memory_mib = 0,
    |job| job.needs.gpus = job.needs.gpus.min(1),
    |job| job.needs.gpu_share = WHOLE,
    |job| job.needs.gpu_model = None,
    |job| job.needs.vram_mib = 0,
];
const MACHINE_SIMPLIFICATIONS: &[fn(&mut Machine)] = &[
    |machine| machine.outage = None,
    |machine| machine.foreign_gpu_use = None,
    |machine| machine.reserved = false,
    |machine| machine.gpus = machine.gpus.div_ceil(2),
    |machine| machine.model = 0,
];
const MARKET_SIMPLIFICATIONS: &[fn(&mut Market)] = &[
    |market| market.spot_outage = None,
    |market| market.sold_out = None,
    |market| market.budget = Budget::default(),
];

impl Case for Scenario {
    fn simpler(&self) -> Vec<Self> {
        let jobs = 0..self.jobs.len();
        let machines = 0..self.machines.len();
        let mut candidates = Vec::new();
        candidates.extend(jobs.clone().rev().map(|at| modified(self, |it| _ = it.jobs.remove(at))));
        candidates.extend(
            machines.clone().rev().map(|at| modified(self, |it| _ = it.machines.remove(at))),
        );
        candidates.extend(
            (0..self.restarts.len()).map(|at| modified(self, |it| _ = it.restarts.remove(at))),
        );
        for simplify in MARKET_SIMPLIFICATIONS {
            candidates.push(modified(self, |it| {
                if let Some(market) = &mut it.market {
                    simplify(market);
                }
            }));
        }
        for (simplify, at) in MACHINE_SIMPLIFICATIONS.iter().cartesian_product(machines) {
            candidates.push(modified(self, |it| simplify(&mut it.machines[at])));
        }
        for (simplify, at) in JOB_SIMPLIFICATIONS.iter().cartesian_product(jobs.clone()) {
            candidates.push(modified(self, |it| simplify(&mut it.jobs[at])));
        }
        let earliest = |at: usize| self.jobs[..at].last().map_or(0, |before| before.at);
        candidates.extend(jobs.map(|at| modified(self, |it| it.jobs[at].at = earliest(at))));
        candidates.retain(Self::is_feasible);
        candidates
    }

    fn describe(&self) -> Vec<String> {
        let machines = self.machines.iter().map(describe_machine);
        let jobs = self.jobs.iter().zip(1..).map(|(job, id)| describe_job(job, id));
        let restarts =
            self.restarts.iter().map(|&at| format!("at {}: it is restarted", format_seconds(at)));
        machines
            .chain(self.market.iter().map(describe_market))
            .chain(jobs)
            .chain(restarts)
            .collect()
    }
}

fn describe_machine(machine: &Machine) -> String {
    let facts = [
        Some(machine.capacity().to_string()),
        machine.reserved.then(|| "reserved".into()),
        during("unreachable", &machine.outage),
        during("somebody else uses GPU 0", &machine.foreign_gpu_use),
    ];
    format!("machine {}: {}", machine.name, facts.iter().flatten().join("; "))
}

fn describe_market(market: &Market) -> String {
    let Budget { total, per_hour, machines } = market.budget;
    let facts = [
        Some("machines of 1 or 2 GPUs, on demand and as spot".into()),
        total.map(|limit| format!("a budget of {} in all", dollars(limit))),
        per_hour.map(|limit| format!("a budget of {} an hour", dollars(limit))),
        machines.map(|limit| format!("a budget of {}", counted(limit as usize, "machine"))),
        during("spot is taken back, and there is none", &market.spot_outage),
        during("it is sold out", &market.sold_out),
    ];
    format!("{CLOUD}: {}", facts.iter().flatten().join("; "))
}

fn describe_job(job: &Job, id: u32) -> String {
    let facts = [
        Some(format!("{} for {}", job.needs.describe(job.members), format_seconds(job.work))),
        (job.optional > 0).then(|| format!("it can start without {}", job.optional)),
        job.has_helper.then(|| "a second role with 0.5 CPU".into()),
        job.on.as_ref().map(|name| format!("only on {name}")),
        (job.priority != 0).then(|| format!("priority {}", job.priority)),
        job.estimate.map(|span| format!("estimated at {}", format_seconds(span))),
        job.deadline.map(|span| format!("due within {}", format_seconds(span))),
        job.allows_spot.then(|| "spot is allowed".into()),
        job.cancelled_after.map(|span| format!("cancelled after {}", format_seconds(span))),
    ];
    format!(
        "at {}: job {id} asks for {}",
        format_seconds(job.at),
        facts.iter().flatten().join("; ")
    )
}

fn during(what: &str, span: &Option<Range<u64>>) -> Option<String> {
    span.as_ref().map(|span| {
        format!("{what} from {} to {}", format_seconds(span.start), format_seconds(span.end))
    })
}

pub fn format_seconds(seconds: u64) -> String {
    if seconds == 0 { "0s".into() } else { format_duration(Duration::from_secs(seconds)) }
}
