//! Sends the host a sample of each member that it has asked about, every few seconds.

use std::{
    collections::BTreeMap,
    sync::{Arc, Condvar, Mutex, Once},
    thread,
    time::{Duration, Instant},
};

use schedhost_protocol::{
    Event,
    usage::{Sample, Target},
};

use super::{
    gpus,
    processes::{self, CpuTime},
};
use crate::{
    failure::lock,
    process::{descendants::Trees, table},
};

/// A new member's first sample covers this long.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(10);
/// Measuring a large process takes the kernel long, so the interval grows to this many times that.
const COST_FACTOR: u32 = 20;
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

pub struct Sampler {
    send: Box<dyn Fn(Event) + Send + Sync>,
    targets: Mutex<BTreeMap<u64, Target>>,
    target_added: Condvar,
    start: Once,
}

/// What the thread remembers of a target.
#[derive(Default)]
struct History {
    /// The start of the next sample's interval.
    cpu_time: Option<CpuTime>,
    rounds: u32,
}

impl Sampler {
    pub fn new(send: Box<dyn Fn(Event) + Send + Sync>) -> Arc<Self> {
        let targets = Mutex::default();
        Arc::new(Self { send, targets, target_added: Condvar::new(), start: Once::new() })
    }

    pub fn add(self: &Arc<Self>, id: u64, target: Target) {
        self.start.call_once(|| {
            let sampler = self.clone();
            // Jobs matter more than their figures, so the agent goes on without this thread.
            thread::Builder::new().spawn(move || sampler.keep_sampling()).ok();
        });
        lock(&self.targets).insert(id, target);
        self.target_added.notify_one();
    }

    pub fn remove(&self, id: u64) {
        lock(&self.targets).remove(&id);
    }

    fn keep_sampling(&self) {
        let mut histories = BTreeMap::<u64, History>::new();
        let mut next_full_round = Instant::now();
        loop {
            drop(self.target_added.wait_while(lock(&self.targets), |targets| targets.is_empty()));
            let mut due = lock(&self.targets).clone();
            histories.retain(|id, _| due.contains_key(id));
            let began = Instant::now();
            let is_full_round = began >= next_full_round;
            if !is_full_round {
                // A new member needs two rounds for its first sample.
                due.retain(|id, _| histories.get(id).is_none_or(|history| history.rounds < 2));
            }
            if !due.is_empty() {
                self.sample(&due, &mut histories);
            }
            if is_full_round {
                let interval = (began.elapsed() * COST_FACTOR).clamp(INTERVAL, LONGEST_INTERVAL);
                next_full_round = began + interval;
            }
            thread::sleep(SHORTEST_PAUSE);
        }
    }

    /// Samples these targets with one read of the process table, and at most one run of nvidia-smi.
    fn sample(&self, targets: &BTreeMap<u64, Target>, histories: &mut BTreeMap<u64, History>) {
        let all = table::all();
        let at = Instant::now();
        let trees = Trees::new(&all);
        let mut all_gpus = None;
        for (&id, target) in targets {
            let tree = trees.of(&target.member);
            let history = histories.entry(id).or_default();
            history.rounds = history.rounds.saturating_add(1);
            let cpu_time = CpuTime::of(&tree, at);
            let earlier = history.cpu_time.take();
            let cpus = earlier.as_ref().and_then(|earlier| cpu_time.cpus_since(earlier));
            // A reading that may have missed a process would make the next sample too high.
            history.cpu_time = (earlier.is_none() || cpus.is_some()).then_some(cpu_time);
            if history.rounds == 1 {
                continue;
            }
            let sample = (!tree.processes.is_empty()).then(|| {
                let mut own_gpus = Vec::new();
                if !target.gpus.is_empty() {
                    own_gpus.clone_from(all_gpus.get_or_insert_with(gpus::sample_all));
                    own_gpus.retain(|gpu| target.gpus.contains(&gpu.index));
                    own_gpus.truncate(target.gpus.len());
                }
                Sample {
                    cpus: cpus.filter(|_| table::HAS_PROC),
                    memory_mib: table::HAS_PROC.then(|| processes::memory_mib(&tree)),
                    gpus: own_gpus,
                }
            });
            (self.send)(Event::Sample { id, sample });
        }
    }
}
