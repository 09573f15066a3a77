//! Reads the ledger, a file to which the jobs' processes append what they do, and checks the
//! invariants that follow from the ledger alone.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    time::SystemTime,
};

use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use super::{CPUS, MACHINES, ROUNDS};
use crate::{
    averaging::assert_model_is,
    world::{World, each, output},
};

/// The longest time after an outage, in seconds, that the host may take to try the machine again.
const SLOWEST_RETRY: f64 = 20.0;

#[derive(Deserialize)]
struct Line {
    /// The number that identifies the process which wrote the line.
    token: u64,
    #[serde(flatten)]
    event: Event,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    Start(Start),
    Round { number: u32, weight: f64 },
    Done,
}

#[derive(Debug, Deserialize)]
pub struct Start {
    job: u64,
    attempt: u64,
    rank: u64,
    kind: String,
    machine: String,
    folder: String,
    device: Option<String>,
    time: f64,
    /// The tokens of the processes that were alive, on any machine, when this one started.
    beside: Vec<u64>,
}

/// A period in which a machine was unreachable.
pub struct Outage {
    pub machine: &'static str,
    pub from: f64,
    pub until: f64,
}

#[derive(Default)]
pub struct Ledger {
    pub starts: BTreeMap<u64, Start>,
    /// The number and the starting weight of each round that a worker began.
    rounds: Vec<(u32, f64)>,
    done: BTreeSet<u64>,
}

impl Ledger {
    pub fn read(world: &World) -> Self {
        let mut ledger = Self::default();
        for line in world.read("ledger").split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let Line { token, event } = serde_json::from_str(line).unwrap();
            match event {
                Event::Start(start) => {
                    ledger.starts.insert(token, start);
                }
                Event::Round { number, weight } => ledger.rounds.push((number, weight)),
                Event::Done => {
                    ledger.done.insert(token);
                }
            }
        }
        ledger
    }

    /// Asserts that nothing started twice, that no CPU or GPU was overcommitted, and that a process
    /// ran beside its replacement only if an outage had cut it off.
    pub fn check(&self, outages: &[Outage]) {
        let folders = self.starts.values().map(|start| (&start.machine, &start.folder));
        let slots = self.starts.values().filter(|start| start.kind != "rounds");
        let slots = slots.map(|start| (start.job, start.attempt, start.rank));
        assert_eq!(folders.duplicates().next(), None, "a member started twice");
        assert_eq!(slots.duplicates().next(), None, "a job, attempt and rank started twice");

        for new in self.starts.values() {
            let beside = || new.beside.iter().filter_map(|token| self.starts.get(token));
            let is_replaced = |old: &&Start| {
                old.job == new.job && (old.attempt != new.attempt || old.rank == new.rank)
            };
            for old in beside().filter(is_replaced) {
                let cut_off_old = |outage: &Outage| {
                    outage.machine == old.machine
                        && outage.from < new.time
                        && old.time < outage.until + SLOWEST_RETRY
                };
                assert!(outages.iter().any(cut_off_old), "{new:?} started beside {old:?}");
            }
            let mut neighbours = beside().filter(|other| other.machine == new.machine);
            let capacity = if MACHINES.contains(&&*new.machine) { CPUS } else { 1 };
            assert!(neighbours.clone().count() < capacity, "{new:?} found no CPU free");
            let gpu_sharer =
                neighbours.find(|other| new.device.is_some() && other.device == new.device);
            assert!(gpu_sharer.is_none(), "{new:?} shares its GPU with {gpu_sharer:?}");
        }
        // Each round adds 1, so a result of any other round would show in the mean.
        let wrong_round =
            self.rounds.iter().find(|(number, weight)| f64::from(number - 1) != *weight);
        assert_eq!(wrong_round, None, "a round began with the wrong weights");
    }

    /// Asserts that all of the job's results come from its last attempt, and that this attempt
    /// really ran to its end.
    pub fn check_results(&self, job: &Value, logs: &str) {
        assert_eq!(job["state"], "succeeded", "{job:#}");
        let is_last = |token: &u64| {
            job["id"] == self.starts[token].job && job["attempts"] == self.starts[token].attempt
        };
        let finishers = self.done.iter().copied().filter(is_last).collect_vec();
        let result = fs::read_to_string(output(job, "result")).unwrap().parse().unwrap();
        let metric = job["metrics"]["token"].as_f64().unwrap() as u64;
        assert!(finishers.contains(&result), "{result} is none of {finishers:?}: {job:#}");
        if job["name"] == "rounds" {
            assert!(is_last(&metric), "{job:#}");
            let numbers = each(job["rounds"].as_array().unwrap(), "number");
            assert_eq!(numbers, Value::from_iter(1..=ROUNDS));
            return assert_model_is(job, ROUNDS as f64);
        }
        assert!(finishers.contains(&metric), "{metric} is none of {finishers:?}: {job:#}");
        assert_eq!(finishers.len(), job["members"].as_array().unwrap().len(), "{job:#}");
        for token in finishers {
            assert_eq!(logs.matches(&token.to_string()).count(), 1, "{token} in:\n{logs}");
        }
        if job["name"] == "checkpoint" {
            let steps = Path::new(job["checkpoint"].as_str().unwrap()).join("steps");
            assert_eq!(fs::read_to_string(steps).unwrap(), "[0, 1, 2, 3]", "{job:#}");
        }
    }
}

/// Returns the Unix time in seconds, which is how the jobs write times.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}
