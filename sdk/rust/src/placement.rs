//! Placement policies: which job starts where, and when.
//!
//! The host sends changes. [`Cluster`] keeps the mirror, so a policy sees a plain queue and fleet.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde::de::DeserializeOwned;

pub use crate::glue::placement::api::{Change, Decision, Explanation, Job, Start};
use crate::{JobId, Machine, Needs, Placement, Timestamp};

/// A placement policy. Export it with [`export_policy!`](crate::export_policy).
pub trait Policy: DeserializeOwned {
    /// Called whenever a job or a machine has changed.
    fn schedule(&mut self, cluster: &mut Cluster);
}

/// The jobs and machines, with this call's own starts already counted.
#[derive(Debug, Default)]
pub struct Cluster {
    now: Timestamp,
    jobs: BTreeMap<JobId, Job>,
    queue: BTreeSet<(Reverse<i32>, JobId)>,
    short_handed: BTreeSet<JobId>,
    machines: BTreeMap<String, Machine>,
    decisions: Vec<Decision>,
}

impl Cluster {
    /// One call from the host: takes in the changes, runs the policy and gives its decisions.
    pub fn decide(
        &mut self,
        policy: &mut impl Policy,
        now: Timestamp,
        changes: Vec<Change>,
    ) -> Vec<Decision> {
        self.now = now;
        for change in changes {
            match change {
                Change::Job(job) => self.insert(job),
                Change::JobGone(id) => drop(self.remove(id)),
                Change::Machine(machine) => {
                    drop(self.machines.insert(machine.name.clone(), machine))
                }
                Change::MachineGone(name) => drop(self.machines.remove(&name)),
            }
        }
        policy.schedule(self);
        std::mem::take(&mut self.decisions)
    }

    /// The host's time.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// A queued or running job.
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    /// The queued jobs, by priority and then in the order of submission.
    pub fn queue(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.queue.iter().map(|(_, id)| &self.jobs[id])
    }

    /// The machines that can be reached, by name.
    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values()
    }

    /// The machines that a job may use: those that it names, in its order, or else all that are
    /// not reserved.
    pub fn machines_for<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Machine> {
        let named = job.machines.iter().filter_map(|name| self.machines.get(name));
        let any = self.machines().take_while(|_| job.machines.is_empty());
        named.chain(any.filter(|machine| !machine.reserved))
    }

    /// Starts a queued job if all its slots fit, spread over as many machines as will take one.
    pub fn try_start(&mut self, id: JobId) -> bool {
        let found = self.jobs.get(&id).and_then(|job| self.find_room(job, &job.vacant));
        found.map(|placements| self.start(id, placements)).is_some()
    }

    /// Replaces every lost member of a running job for which there is room.
    pub fn refill(&mut self) {
        for id in self.short_handed.clone() {
            for slot in self.jobs[&id].vacant.clone() {
                if let Some(placements) = self.find_room(&self.jobs[&id], &[slot]) {
                    self.start(id, placements);
                }
            }
        }
    }

    /// Starts members exactly where the policy says. The host refuses what does not fit.
    pub fn start(&mut self, id: JobId, placements: Vec<Placement>) {
        if let Some(mut job) = self.remove(id) {
            for placement in &placements {
                if let Some(machine) = self.machines.get_mut(&placement.machine)
                    && let Some(needs) = job.needs(placement.slot)
                {
                    machine.claim(needs, &placement.devices);
                }
                job.vacant.retain(|&slot| slot != placement.slot);
                job.placed.push(placement.clone());
            }
            job.started.get_or_insert(self.now);
            self.insert(job);
        }
        self.decisions.push(Decision::Start(Start { job: id, placements }));
    }

    /// Tells the user why a job waits, in a phrase such as "waits for 2 free GPUs".
    pub fn explain(&mut self, job: JobId, reason: impl Into<String>) {
        self.decisions.push(Decision::Explain(Explanation { job, reason: reason.into() }));
    }

    /// Asks to be called at `time` even if nothing changes.
    pub fn wake_at(&mut self, time: Timestamp) {
        self.decisions.push(Decision::WakeAt(time));
    }

    fn find_room(&self, job: &Job, slots: &[u32]) -> Option<Vec<Placement>> {
        let mut members = BTreeMap::<&str, u32>::new();
        job.placed.iter().for_each(|at| *members.entry(&at.machine).or_default() += 1);
        // Copies of the machines that earlier slots went to, with those claims made.
        let mut claimed = BTreeMap::<&str, Machine>::new();
        let mut placements = Vec::new();
        for &slot in slots {
            let needs = job.needs(slot)?;
            let mut best: Option<(u32, &Machine, Vec<u32>)> = None;
            for machine in self.machines_for(job) {
                let count = members.get(machine.name.as_str()).copied().unwrap_or(0);
                if best.as_ref().is_none_or(|(fewest, ..)| count < *fewest)
                    && let Some(devices) =
                        claimed.get(machine.name.as_str()).unwrap_or(machine).fit(needs)
                {
                    best = Some((count, machine, devices));
                    if count == 0 {
                        break;
                    }
                }
            }
            let (count, machine, devices) = best?;
            members.insert(&machine.name, count + 1);
            claimed.entry(&machine.name).or_insert_with(|| machine.clone()).claim(needs, &devices);
            placements.push(Placement { slot, machine: machine.name.clone(), devices });
        }
        Some(placements)
    }

    fn insert(&mut self, job: Job) {
        self.remove(job.id);
        if job.started.is_none() {
            self.queue.insert((Reverse(job.priority), job.id));
        } else if !job.vacant.is_empty() {
            self.short_handed.insert(job.id);
        }
        self.jobs.insert(job.id, job);
    }

    fn remove(&mut self, id: JobId) -> Option<Job> {
        let job = self.jobs.remove(&id)?;
        self.queue.remove(&(Reverse(job.priority), id));
        self.short_handed.remove(&id);
        Some(job)
    }
}

impl Job {
    /// What the member in `slot` needs.
    pub fn needs(&self, slot: u32) -> Option<&Needs> {
        let mut end = 0;
        let role = self.roles.iter().find(|role| {
            end += role.slots;
            slot < end
        });
        role.map(|role| &role.needs)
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
