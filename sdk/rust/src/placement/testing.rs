//! Trying a policy out with plain `cargo test`.
//!
//! ```
//! use schedhost_sdk::placement::{Cluster, Policy, testing::{Bench, job, machine}};
//!
//! #[derive(serde::Deserialize)]
//! struct Fifo {}
//!
//! impl Policy for Fifo {
//!     fn schedule(&mut self, cluster: &mut Cluster) {
//!         cluster.start_in_order();
//!     }
//! }
//!
//! let mut bench = Bench::new(Fifo {}, [machine("lab", 4)]);
//! bench.submit([job(1).gpus(3), job(2).gpus(2), job(3).gpus(1)]);
//! assert_eq!(bench.running(), [1]);
//! bench.finish(1);
//! assert_eq!(bench.running(), [2, 3]);
//! ```

use std::collections::BTreeMap;

use super::{Change, Cluster, Decision, Fleet, Job, Policy, Start};
use crate::{Device, JobId, Machine, Needs, Progress, Role, Timestamp, WHOLE};

const SECOND: u64 = 1000;
const MAX_CALLS: usize = 1000;

/// Creates an idle machine with 16 CPUs, 64 GiB of memory, and GPUs of 16 GiB.
pub fn machine(name: &str, gpus: u32) -> Machine {
    let device = |index| Device { index, model: "GPU".into(), memory_mib: 16 << 10, free: WHOLE };
    Machine {
        name: name.into(),
        reserved: false,
        cpus: 16 * WHOLE,
        free_cpus: 16 * WHOLE,
        memory_mib: 64 << 10,
        free_memory_mib: 64 << 10,
        devices: (0..gpus).map(device).collect(),
        labels: Vec::new(),
    }
}

/// Creates a queued job of one member, which needs one CPU and no GPU.
pub fn job(id: JobId) -> JobBuilder {
    let needs = Needs {
        cpus: WHOLE,
        memory_mib: 0,
        gpus: 0,
        gpu_share: WHOLE,
        vram_mib: 0,
        gpu_models: None,
    };
    JobBuilder(Job {
        id,
        name: format!("job{id}"),
        priority: 0,
        submitted: 0,
        started: None,
        roles: vec![Role::new("worker", 1, needs)],
        machines: Vec::new(),
        progress: Progress::default(),
        placed: Vec::new(),
        vacant: vec![0],
        params: "{}".into(),
        labels: Vec::new(),
    })
}

/// A builder for a test job. Anything that has no method can be set on the inner [`Job`].
#[derive(Clone, Debug)]
pub struct JobBuilder(pub Job);

impl JobBuilder {
    /// Sets the number of GPUs for each member.
    pub fn gpus(self, gpus: u32) -> Self {
        self.with(|job| job.roles[0].needs.gpus = gpus)
    }

    /// Makes each member need `share` thousandths of one GPU.
    pub fn share(self, share: u32) -> Self {
        self.gpus(1).with(|job| job.roles[0].needs.gpu_share = share)
    }

    /// Sets the number of CPUs for each member.
    pub fn cpus(self, cpus: u32) -> Self {
        self.with(|job| job.roles[0].needs.cpus = cpus * WHOLE)
    }

    /// Makes the job need `least` members in order to start, and use up to `most`.
    pub fn members(self, least: u32, most: u32) -> Self {
        self.with(|job| {
            job.roles[0].min_slots = least;
            job.roles[0].slots = most;
            job.vacant = (0..most).collect();
        })
    }

    /// Sets the priority. Higher is more urgent.
    pub fn priority(self, priority: i32) -> Self {
        self.with(|job| job.priority = priority)
    }

    /// Sets the estimated running time.
    pub fn estimate(self, seconds: u64) -> Self {
        self.with(|job| job.progress.estimate = Some(seconds * SECOND))
    }

    /// Sets the machines that the job may use.
    pub fn on(self, machines: &[&str]) -> Self {
        self.with(|job| job.machines = machines.iter().map(|&name| name.into()).collect())
    }

    /// Sets the job's `params` to this JSON object.
    pub fn params(self, json: &str) -> Self {
        self.with(|job| job.params = json.into())
    }

    fn with(mut self, change: impl FnOnce(&mut Job)) -> Self {
        change(&mut self.0);
        self
    }
}

/// A small stand-in for the host. Jobs start at once and keep their work when they are preempted.
/// It panics at a decision that the host would refuse.
pub struct Bench<P> {
    policy: P,
    cluster: Cluster,
    now: Timestamp,
    wake: Option<Timestamp>,
    fleet: Fleet,
    jobs: BTreeMap<JobId, Job>,
    /// Every job that has been preempted, in order.
    pub preempted: Vec<JobId>,
    /// Whether preempted jobs go on stopping until [`let_go`](Self::let_go).
    pub lingers: bool,
}

impl<P: Policy> Bench<P> {
    /// Creates a bench with an empty queue, at time zero.
    pub fn new(policy: P, machines: impl IntoIterator<Item = Machine>) -> Self {
        let mut fleet = Fleet::default();
        machines.into_iter().for_each(|machine| fleet.insert(machine));
        Self {
            policy,
            cluster: Cluster::default(),
            now: 0,
            wake: None,
            fleet,
            jobs: BTreeMap::new(),
            preempted: Vec::new(),
            lingers: false,
        }
    }

    /// Queues jobs together.
    pub fn submit(&mut self, jobs: impl IntoIterator<Item = JobBuilder>) {
        let jobs = jobs.into_iter().map(|JobBuilder(job)| Job { submitted: self.now, ..job });
        let jobs: BTreeMap<_, _> = jobs.map(|job| (job.id, job)).collect();
        let ids = jobs.keys().copied().collect();
        self.jobs.extend(jobs);
        self.call_policy(ids);
    }

    /// Ends a job.
    pub fn finish(&mut self, id: JobId) {
        let job = self.jobs.remove(&id).expect("no such job");
        self.fleet.release(&job, &job.placed);
        self.call_policy(vec![id]);
    }

    /// Advances the time, and calls the policy at each wake-up that it has asked for.
    pub fn wait(&mut self, seconds: u64) {
        let end = self.now + seconds * SECOND;
        while let Some(due) = self.wake.take_if(|due| *due <= end) {
            self.now = due;
            self.call_policy(Vec::new());
        }
        self.now = end;
    }

    /// Lets the preempted jobs finish stopping, so that they are queued again.
    pub fn let_go(&mut self) {
        let stopping = self.jobs.values_mut().filter(|job| job.is_stopping());
        let ids = stopping.map(vacate).collect();
        self.call_policy(ids);
    }

    /// Replaces the policy with a fresh one, and sends it the whole state.
    pub fn restart(&mut self, policy: P) {
        self.policy = policy;
        self.cluster = Cluster::default();
        self.wake = None;
        self.call_policy(self.jobs.keys().copied().collect());
    }

    /// Returns the running jobs, sorted by id.
    pub fn running(&self) -> Vec<JobId> {
        self.jobs.values().filter(|job| job.is_running()).map(|job| job.id).collect()
    }

    /// Returns the machines of a job's members, in the order in which the members were started.
    pub fn machines_of(&self, id: JobId) -> Vec<&str> {
        self.jobs[&id].placed.iter().map(|at| at.machine.as_str()).collect()
    }

    /// Returns the devices of a job's members, in the order in which the members were started.
    pub fn devices_of(&self, id: JobId) -> Vec<u32> {
        self.jobs[&id].placed.iter().flat_map(|at| at.devices.iter().copied()).collect()
    }

    fn call_policy(&mut self, mut ids: Vec<JobId>) {
        for _ in 0..MAX_CALLS {
            let job = |id| self.jobs.get(id).cloned().map_or(Change::JobGone(*id), Change::Job);
            let machines = self.fleet.machines().cloned().map(Change::Machine);
            let changes = machines.chain(ids.iter().map(job)).collect();
            let decisions = self.cluster.decide(&mut self.policy, self.now, changes);
            ids = decisions.into_iter().filter_map(|decision| self.apply(decision)).collect();
            if ids.is_empty() {
                return;
            }
        }
        panic!("the policy never stops starting and preempting");
    }

    /// Applies a decision, and returns the job that it changed.
    fn apply(&mut self, decision: Decision) -> Option<JobId> {
        match decision {
            Decision::Start(start) => return Some(self.start(start)),
            Decision::Preempt(id) => return Some(self.preempt(id)),
            Decision::WakeAt(time) => self.wake = Some(time.max(self.now + 1)),
            Decision::Explain(_) => {}
        }
        None
    }

    fn start(&mut self, Start { job: id, placements }: Start) -> JobId {
        let job = self.jobs.get_mut(&id).expect("it started an unknown job");
        assert!(!placements.is_empty(), "it started no member of job {id}");
        for at in &placements {
            let vacancy = job.vacant.iter().position(|&slot| slot == at.slot);
            job.vacant.remove(vacancy.unwrap_or_else(|| panic!("job {id} does not want {at:?}")));
            let is_allowed = self.fleet.machines_for(job).any(|machine| machine.name == at.machine);
            let is_whole = job.needs(at.slot).is_some_and(|n| n.gpus as usize == at.devices.len());
            assert!(is_allowed && is_whole, "{at:?} does not suit job {id}");
        }
        assert!(
            job.is_running() || !job.vacant.iter().any(|&slot| job.requires(slot)),
            "job {id} lacks a required member"
        );
        assert!(self.fleet.try_claim(job, &placements), "job {id} does not fit: {placements:?}");
        job.placed.extend(placements);
        job.started.get_or_insert(self.now);
        job.progress.running_since.get_or_insert(self.now);
        id
    }

    fn preempt(&mut self, id: JobId) -> JobId {
        let job = self.jobs.get_mut(&id).filter(|job| job.is_running());
        let job = job.unwrap_or_else(|| panic!("it preempted job {id}, which is not running"));
        self.fleet.release(job, &job.placed);
        job.mark_stopping(self.now);
        job.progress.kept = job.progress.ran;
        self.preempted.push(id);
        if self.lingers { id } else { vacate(job) }
    }
}

fn vacate(job: &mut Job) -> JobId {
    job.vacant = (0..job.roles.iter().map(|role| role.slots).sum()).collect();
    job.id
}
