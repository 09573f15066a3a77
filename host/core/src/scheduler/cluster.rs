//! Tracks the machines, and which members are on each.
//!
//! A preempted job's claims are free at once, so that a policy's decisions apply in order. The
//! members that take over the claims are prepared meanwhile, and are launched once the preempted
//! members are gone.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::{
    ForeignDevice, Job, JobSpec, Link, MachineView, Member, MemberId, Needs, Placement, Stage,
    Timestamp, ledger::Ledger,
};

#[derive(Default)]
pub(super) struct Cluster {
    pub ledger: Ledger,
    /// The members that are not released, by machine.
    members_by_machine: BTreeMap<String, BTreeSet<MemberId>>,
    /// What each preempted member may still be using, until it is released.
    preempted: BTreeMap<MemberId, (Needs, Placement)>,
}

impl Cluster {
    /// Records a member whose needs have been claimed already.
    pub fn add_member(&mut self, member: &Member) {
        let machine = member.placement.machine.clone();
        self.members_by_machine.entry(machine).or_default().insert(member.id);
    }

    /// Records the members of a stored job, and claims their needs again.
    pub fn restore_members(&mut self, job: &Job) {
        for member in job.members.iter().filter(|member| member.stage != Stage::Released) {
            self.add_member(member);
            let Some(needs) = job.needs_of(member) else { continue };
            if job.has_claim(member) {
                self.ledger.claim(needs, &member.placement);
            } else {
                self.preempted.insert(member.id, (needs.clone(), member.placement.clone()));
            }
        }
    }

    /// Frees the claims of a job's members before the members are gone.
    pub fn preempt_members(&mut self, job: &Job) {
        for member in job.latest_members().filter(|member| job.has_claim(member)) {
            if let Some(needs) = job.needs_of(member) {
                self.ledger.release(needs, &member.placement);
                self.preempted.insert(member.id, (needs.clone(), member.placement.clone()));
            }
        }
    }

    pub fn is_preempted(&self, member: MemberId) -> bool {
        self.preempted.contains_key(&member)
    }

    /// Forgets a member that is gone, and frees its claim unless preemption has done so.
    pub fn remove_member(&mut self, job: &Job, member: &Member) {
        let preempted = self.preempted.remove(&member.id);
        if let (None, Some(needs)) = (preempted, job.needs_of(member)) {
            self.ledger.release(needs, &member.placement);
        }
        if let Some(members) = self.members_by_machine.get_mut(&member.placement.machine) {
            members.remove(&member.id);
        }
    }

    /// Returns the members on a machine that are not released.
    pub fn members_on(&self, machine: &str) -> impl Iterator<Item = MemberId> {
        self.members_by_machine.get(machine).into_iter().flatten().copied()
    }

    /// Returns whether a preempted member may still be using what this member was given. After a
    /// restart that is unknown until the machine answers, by when every job has been restored.
    pub fn is_blocked(&self, job: &Job, member: &Member) -> bool {
        let at = &member.placement;
        let Some(machine) = self.ledger.get(&at.machine) else { return false };
        let Some(needs) = job.needs_of(member) else { return false };
        let preempted = || self.preempted.values().filter(|(_, old)| old.machine == at.machine);
        let cpus: u32 = preempted().map(|(held, _)| held.cpus).sum();
        let memory_mib: u64 = preempted().map(|(held, _)| held.memory_mib).sum();
        let mut devices = preempted().flat_map(|(_, old)| &old.devices);
        machine.link == Link::Untried
            || devices.any(|device| at.devices.contains(device))
            || (needs.cpus > 0 && cpus > machine.free_cpus())
            || (needs.memory_mib > 0 && memory_mib > machine.free_memory_mib())
    }

    /// Returns since when, and why, a machine is down, if it is.
    pub fn outage(&self, machine: &str) -> Option<(Timestamp, &String)> {
        match &self.ledger.get(machine)?.link {
            Link::Down { since, why } => Some((*since, why)),
            Link::Untried | Link::Up => None,
        }
    }

    /// Describes each machine that the job may use, with its capacity or why it is unreachable.
    pub fn describe_candidates(&self, spec: &JobSpec) -> String {
        const MAX_LISTED: usize = 8;
        let describe = |MachineView { name, link, capacity, .. }: &MachineView| match link {
            Link::Untried => format!("{name} has not answered yet"),
            Link::Up => format!("{name} has {capacity}"),
            Link::Down { why, .. } => format!("{name} is unreachable: {why}"),
        };
        let mut lines = self.ledger.candidates(spec).map(describe);
        let listed = lines.by_ref().take(MAX_LISTED).join("; ");
        match lines.count() {
            0 if listed.is_empty() => "there is no machine that it may use".into(),
            0 => listed,
            more => format!("{listed}; and {more} more"),
        }
    }

    /// Returns the GPUs that the job could use if another user's process were not on them.
    pub fn foreign_devices(&self, spec: &JobSpec) -> Vec<ForeignDevice> {
        if !spec.wants_gpus() {
            return Vec::new();
        }
        let mut devices = Vec::new();
        for machine in self.ledger.candidates_with_foreign_devices(spec) {
            for (&index, user) in &machine.foreign {
                let machine = machine.name.clone();
                devices.push(ForeignDevice { machine, index, user: user.clone() });
            }
        }
        devices
    }
}
