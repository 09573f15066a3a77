//! Placement policies: which job starts where, and when.
//!
//! The host sends only changes. [`Cluster`] applies them to a copy of the host's state, so a policy
//! sees a whole queue and fleet. [`Fleet`] tries placements out, [`Ranking`] keeps jobs in an order
//! of your own, and [`testing`] runs a policy without a host.

mod fleet;
mod job;
mod ranked_jobs;
mod reallocation;
pub mod testing;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde::de::DeserializeOwned;

pub use self::{fleet::Fleet, ranked_jobs::Visit};
use self::{ranked_jobs::RankedJobs, reallocation::Reallocation};
pub use crate::glue::placement::api::{Change, Decision, Job, Start};
use crate::{JobId, Machine, Placement, Timestamp};

/// A placement policy. Export it with [`export_policy!`](crate::export_policy).
pub trait Policy: DeserializeOwned {
    /// Makes the policy's decisions. The host calls this whenever a job or a machine has changed.
    fn schedule(&mut self, cluster: &mut Cluster);
}

/// The jobs and machines, with this call's own starts and preemptions already counted.
#[derive(Debug, Default)]
pub struct Cluster {
    now: Timestamp,
    jobs: BTreeMap<JobId, Job>,
    queue: BTreeSet<(Reverse<i32>, JobId)>,
    running: BTreeSet<JobId>,
    running_with_vacancies: BTreeSet<JobId>,
    changed: Vec<JobId>,
    fleet: Fleet,
    decisions: Vec<Decision>,
}

impl Cluster {
    /// Handles one call from the host: applies the changes, runs the policy and returns its
    /// decisions.
    pub fn decide(
        &mut self,
        policy: &mut impl Policy,
        now: Timestamp,
        changes: Vec<Change>,
    ) -> Vec<Decision> {
        self.now = now;
        self.changed.clear();
        for change in changes {
            match change {
                Change::Job(job) => {
                    self.changed.push(job.id);
                    self.remove(job.id);
                    self.insert(job);
                }
                Change::JobGone(id) => {
                    self.changed.push(id);
                    self.remove(id);
                }
                Change::Machine(machine) => self.fleet.insert(machine),
                Change::MachineGone(name) => self.fleet.remove(&name),
            }
        }
        policy.schedule(self);
        std::mem::take(&mut self.decisions)
    }

    /// Returns the host's time.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Returns a queued or running job.
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    /// Returns the jobs that were added, changed or removed since the last call.
    pub fn changed(&self) -> impl Iterator<Item = JobId> {
        self.changed.iter().copied()
    }

    /// Returns the jobs that could start, by priority and then in the order of submission. A
    /// preempted job takes its old place once its members are gone.
    pub fn queue(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.queue.iter().map(|(_, id)| &self.jobs[id])
    }

    /// Returns the running jobs, in the order of submission.
    pub fn running(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.running.iter().map(|id| &self.jobs[id])
    }

    /// Returns the fleet of machines that can be reached.
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// Returns the machines that can be reached, sorted by name.
    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.fleet.machines()
    }

    /// Returns the machines that a job may use: those that it names, in its order, or else all that
    /// are not reserved.
    pub fn machines_for<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Machine> {
        self.fleet.machines_for(job)
    }

    /// Starts a queued job if its required slots fit, and returns whether it started. Optional
    /// slots that fit start too, and the members are spread over as many machines as possible.
    pub fn try_start(&mut self, id: JobId) -> bool {
        let job = self.jobs.get(&id).filter(|job| !job.is_running());
        let required = job.and_then(|job| self.fleet.place(job));
        required.is_some_and(|placements| self.fill(id, placements))
    }

    /// Starts jobs from the head of the queue until one does not fit, and returns that job.
    pub fn start_in_order(&mut self) -> Option<JobId> {
        loop {
            let head = self.queue().next()?.id;
            if !self.try_start(head) {
                return Some(head);
            }
        }
    }

    /// Gives running jobs the members that they have lost or started without, where there is room.
    pub fn refill(&mut self) {
        for id in self.running_with_vacancies.clone() {
            self.fill(id, Vec::new());
        }
    }

    /// Reallocates the whole fleet to the jobs in rank order, skipping those that do not fit. A
    /// running job that still fits stays where it is, and one that does not is preempted. Resources
    /// are reserved for a job that is still stopping.
    pub fn run_by_rank<K: Ord + Copy>(&mut self, ranking: &Ranking<K>) {
        let Reallocation { starts, to_preempt } =
            Reallocation::plan(&self.fleet, &self.jobs, &ranking.0);
        to_preempt.into_iter().for_each(|id| self.preempt(id));
        let (reserved, starts): (Vec<_>, Vec<_>) =
            starts.into_iter().partition(|(id, _)| self.jobs[id].is_stopping());
        starts.into_iter().for_each(|(id, placements)| self.start(id, placements));
        // Lost and optional members take what is left over.
        reserved.iter().for_each(|(id, placements)| self.fleet.claim(&self.jobs[id], placements));
        self.refill();
        reserved.iter().for_each(|(id, placements)| self.fleet.release(&self.jobs[id], placements));
    }

    /// Starts members exactly where the policy says. The host refuses what does not fit.
    pub fn start(&mut self, id: JobId, placements: Vec<Placement>) {
        if let Some(mut job) = self.remove(id) {
            self.fleet.claim(&job, &placements);
            job.vacant.retain(|&slot| placements.iter().all(|at| at.slot != slot));
            job.placed.extend_from_slice(&placements);
            job.started.get_or_insert(self.now);
            self.insert(job);
        }
        self.decisions.push(Decision::Start(Start { job: id, placements }));
    }

    /// Stops a running job, which saves its checkpoint and is queued again. Its resources can be
    /// claimed at once, and the host delays the members that claim them until the job has stopped.
    pub fn preempt(&mut self, id: JobId) {
        if let Some(mut job) = self.remove(id) {
            self.fleet.release(&job, &job.placed);
            job.mark_stopping(self.now);
            self.insert(job);
        }
        self.decisions.push(Decision::Preempt(id));
    }

    /// Tells the user why a job waits, in a phrase such as "waits for 2 free GPUs".
    pub fn explain(&mut self, job: JobId, reason: impl Into<String>) {
        self.decisions.push(Decision::Explain(crate::Remark { job, text: reason.into() }));
    }

    /// Gives the same reason for each waiting job that has come or changed since the last call,
    /// unless this call has explained it already.
    pub fn explain_newcomers(&mut self, reason: &str) {
        let explained = self.decisions.iter().filter_map(|decision| match decision {
            Decision::Explain(explanation) => Some(explanation.job),
            _ => None,
        });
        let explained: BTreeSet<_> = explained.collect();
        let waits = |id: &JobId| self.job(*id).is_some_and(|job| !job.is_running());
        let newcomers: Vec<_> =
            self.changed().filter(waits).filter(|id| !explained.contains(id)).collect();
        newcomers.into_iter().for_each(|id| self.explain(id, reason));
    }

    /// Asks to be called at `time` even if nothing changes.
    pub fn wake_at(&mut self, time: Timestamp) {
        self.decisions.push(Decision::WakeAt(time));
    }

    /// Starts the members that are `claimed` already, with one for each other vacant slot that
    /// fits, and returns whether any member started.
    fn fill(&mut self, id: JobId, mut claimed: Vec<Placement>) -> bool {
        let job = &self.jobs[&id];
        for &slot in &job.vacant {
            if claimed.iter().all(|at| at.slot != slot) {
                let beside = [&job.placed[..], &claimed].concat();
                claimed
                    .extend(self.fleet.place_slots(job, vec![slot], &beside).unwrap_or_default());
            }
        }
        self.fleet.release(job, &claimed);
        let starts = !claimed.is_empty() && !job.is_stopping();
        if starts {
            self.start(id, claimed);
        }
        starts
    }

    fn insert(&mut self, job: Job) {
        if job.is_running() {
            self.running.insert(job.id);
            if !job.vacant.is_empty() {
                self.running_with_vacancies.insert(job.id);
            }
        } else if !job.is_stopping() {
            self.queue.insert((Reverse(job.priority), job.id));
        }
        self.jobs.insert(job.id, job);
    }

    fn remove(&mut self, id: JobId) -> Option<Job> {
        let job = self.jobs.remove(&id)?;
        self.queue.remove(&(Reverse(job.priority), id));
        self.running.remove(&id);
        self.running_with_vacancies.remove(&id);
        Some(job)
    }
}

/// The jobs, lowest key first, and in the order of submission where keys are equal.
///
/// Keep one in the policy, and [`update`](Self::update) it at the start of every call.
#[derive(Debug)]
pub struct Ranking<K>(RankedJobs<K>);

impl<K> Default for Ranking<K> {
    fn default() -> Self {
        Self(RankedJobs::default())
    }
}

impl<K: Ord + Copy> Ranking<K> {
    /// Asks for the keys of the running jobs, and of the others that have changed. So a job's key
    /// may change with the time only while it runs.
    pub fn update(&mut self, cluster: &Cluster, mut key: impl FnMut(&Job) -> K) {
        for id in cluster.changed() {
            self.0.remove_waiting(id);
            if let Some(job) = cluster.job(id).filter(|job| !job.is_running()) {
                self.0.insert_waiting(job, key(job));
            }
        }
        self.0.replace_running(cluster.running().map(|job| (key(job), job.id)));
    }

    /// Visits the jobs that were waiting at the last update, in order. After [`Visit::NoRoom`], the
    /// walk skips the jobs that have the same needs.
    pub fn walk_waiting(&self, mut visit: impl FnMut(JobId) -> Visit) {
        self.0.walk_waiting(|&(_, id)| visit(id));
    }
}

/// Exports a [`Policy`] as the crate's plugin.
#[macro_export]
macro_rules! export_policy {
    ($policy:ty) => {
        #[cfg_attr(not(target_family = "wasm"), allow(dead_code))]
        const _: () = {
            use $crate::placement::{Change, Cluster, Decision};

            $crate::export_plugin!(($policy, Cluster), |policy| (policy, Cluster::default()));

            impl $crate::glue::placement::api::Guest for Exported {
                fn decide(now: $crate::Timestamp, changes: Vec<Change>) -> Vec<Decision> {
                    STATE.with_borrow_mut(|state| {
                        let (policy, cluster) = state.as_mut().expect("the host configures first");
                        cluster.decide(policy, now, changes)
                    })
                }
            }

            #[cfg(target_family = "wasm")]
            $crate::glue::placement::export_placement_half!(Exported);
        };
    };
}
