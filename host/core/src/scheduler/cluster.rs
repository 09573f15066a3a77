//! Tracks the machines, and which members are on each.
//!
//! A preempted job's claims are free at once, so that a policy's decisions apply in order. So are
//! those of a job that is expected to end within moments. The members that take over the claims are
//! prepared meanwhile, and are launched once the leaving members are gone.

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
    /// The members that have freed their claims early, with what they may use until their release.
    leaving: BTreeMap<MemberId, (Needs, Placement)>,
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
                self.leaving.insert(member.id, (needs.clone(), member.placement.clone()));
            }
        }
    }

    /// Frees the claims of a job's members before the members are gone.
    pub fn preempt_members(&mut self, job: &Job) {
        for member in job.latest_members().filter(|member| job.has_claim(member)) {
            self.free_claims_early(job, member);
        }
    }

    pub fn free_claims_early(&mut self, job: &Job, member: &Member) {
        if let Some(needs) = job.needs_of(member).filter(|_| !self.has_freed_claims(member.id)) {
            self.ledger.release(needs, &member.placement);
            self.leaving.insert(member.id, (needs.clone(), member.placement.clone()));
        }
    }

    /// Undoes [`free_claims_early`](Self::free_claims_early), even if that overcommits the machine.
    pub fn take_claims_back(&mut self, member: MemberId) {
        if let Some((needs, placement)) = self.leaving.remove(&member) {
            self.ledger.claim(&needs, &placement);
        }
    }

    pub fn has_freed_claims(&self, member: MemberId) -> bool {
        self.leaving.contains_key(&member)
    }

    /// Forgets a member that is gone, and frees its claims unless it has done so early.
    pub fn remove_member(&mut self, job: &Job, member: &Member) {
        let freed = self.leaving.remove(&member.id);
        if let (None, Some(needs)) = (freed, job.needs_of(member)) {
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

    /// Returns the placements of the members on a machine that have freed their claims early.
    pub fn leaving_placements(&self, machine: &str) -> impl Iterator<Item = &Placement> {
        self.leaving.values().map(|(_, at)| at).filter(move |at| at.machine == machine)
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
