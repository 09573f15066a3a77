//! Keeps the latest sample of each running member, and a summary of its samples, in memory.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;
use parking_lot::Mutex;
use schedhost_core::{MemberId, Sample, Usage, UsageSummary};
use schedhost_protocol::{
    Notice,
    usage::{self, Target},
};
use tokio::sync::watch;

use crate::{
    session::Session,
    subscriptions::{Subject, Subscriptions},
};

/// A sample that follows the last one sooner than this is dropped, whatever the agent sends.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);

/// Says which member is sampled, and which figures are its own.
pub struct SamplingRequest {
    pub member: MemberId,
    pub gpus: Vec<u32>,
    /// Whether other jobs may be on those GPUs, whose figures are then not this member's.
    pub shares_gpus: bool,
    /// Whether the work is done in a container, of which the agent sees only the client.
    pub is_in_container: bool,
    /// The summary to go on from.
    pub summary: UsageSummary,
}

/// What is known about a running member.
#[derive(Clone)]
pub struct LiveUsage {
    pub member: MemberId,
    /// This is `None` while the machine is unreachable, or none of the member's processes runs.
    pub latest: Option<Sample>,
    pub summary: UsageSummary,
}

/// A member is sampled until this is dropped.
pub struct Sampling {
    id: u64,
    updates: watch::Receiver<LiveUsage>,
    samplings: Samplings,
}

impl Sampling {
    /// Waits for the next sample.
    pub async fn next_sample(&mut self) -> Sample {
        loop {
            // The sender lives as long as this does.
            self.updates.changed().await.ok();
            if let Some(sample) = self.updates.borrow_and_update().latest.clone() {
                return sample;
            }
        }
    }

    pub fn summary(&self) -> UsageSummary {
        self.updates.borrow().summary
    }
}

impl Drop for Sampling {
    fn drop(&mut self) {
        self.samplings.0.lock().remove(self.id);
    }
}

/// All that is sampled on one machine.
#[derive(Clone, Default)]
pub(crate) struct Samplings(Arc<Mutex<Subscriptions<Entry>>>);

struct Entry {
    request: SamplingRequest,
    target: Target,
    live: watch::Sender<LiveUsage>,
    last_update: Option<Instant>,
}

impl Subject for Entry {
    fn start_notice(&self, id: u64) -> Notice {
        Notice::StartSampling { id, target: self.target.clone() }
    }

    fn stop_notice(id: u64) -> Notice {
        Notice::StopSampling { id }
    }
}

impl Samplings {
    pub fn start(&self, request: SamplingRequest, target: Target) -> Sampling {
        let initial = LiveUsage { member: request.member, latest: None, summary: request.summary };
        let (live, updates) = watch::channel(initial);
        let id = self.0.lock().add(Entry { request, target, live, last_update: None });
        Sampling { id, updates, samplings: self.clone() }
    }

    /// Has the agent of a new session sample all the members.
    pub fn attach(&self, session: &Arc<Session>) {
        self.0.lock().attach(session);
    }

    /// Forgets the latest samples, which say nothing about the present once the connection is lost.
    pub fn detach(&self) {
        for entry in self.0.lock().iter() {
            entry.live.send_modify(|live| live.latest = None);
        }
    }

    pub fn update(&self, id: u64, sample: Option<usage::Sample>) {
        let mut entries = self.0.lock();
        let Some(entry) = entries.get_mut(id) else { return };
        if entry.last_update.is_some_and(|at| at.elapsed() < SHORTEST_INTERVAL) {
            return;
        }
        entry.last_update = Some(Instant::now());
        let sample = sample.map(|sample| attribute(&sample, &entry.request));
        entry.live.send_modify(|live| {
            if let Some(sample) = &sample {
                live.summary.add(sample.usage);
            }
            live.latest = sample;
        });
    }

    pub fn list(&self) -> Vec<LiveUsage> {
        self.0.lock().iter().map(|entry| entry.live.borrow().clone()).collect()
    }
}

/// Takes from an agent's sample what was asked for, and works out which of it is the member's.
fn attribute(sample: &usage::Sample, request: &SamplingRequest) -> Sample {
    let of_gpu = |index: u32| {
        let listed = sample.gpus.iter().find(|gpu| gpu.index == index);
        Usage {
            gpu_percent: listed.and_then(|gpu| gpu.percent).filter(|&percent| percent <= 100),
            gpu_memory_mib: listed.and_then(|gpu| gpu.memory_mib),
            ..Usage::default()
        }
    };
    let gpus = request.gpus.iter().map(|&index| (index, of_gpu(index))).collect_vec();
    let mut usage = Usage::default();
    if !request.shares_gpus {
        usage = Usage::total(&gpus.iter().map(|&(_, gpu)| (gpu, 1)).collect_vec());
    }
    if !request.is_in_container {
        usage.cpus = sample.cpus;
        usage.memory_mib = sample.memory_mib;
    }
    Sample { usage, gpus }
}
