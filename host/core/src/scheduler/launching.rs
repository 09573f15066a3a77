//! Has the launchers plan the processes of prepared members, and starts those processes.

use itertools::Itertools;

use super::Scheduler;
use crate::{
    Action, Allocation, Ending, Job, JobId, Member, MemberAllocation, MemberId, Plan, Process,
    Stage, WHOLE,
};

impl Scheduler {
    /// Asks for plans for the job's prepared members. A gang starts together. Local-SGD workers,
    /// and members that join late, start as each is ready.
    pub(super) fn launch_prepared(&mut self, id: JobId) {
        let Some(job) = self.job(id).filter(|job| job.is_in_progress()) else { return };
        let at = |stage| job.active_members().filter(move |member| member.stage == stage);
        if at(Stage::Prepared).any(|member| self.is_blocked(member)) {
            self.blocked.insert(id);
            return;
        }
        let is_sgd = job.spec.local_sgd.is_some();
        let is_gang = !is_sgd && job.open_attempt().is_some_and(|it| it.launched.is_none());
        if at(Stage::Prepared).next().is_none() || (is_gang && !is_gang_prepared(job)) {
            return;
        }
        let sharers = job.active_members().counts_by(|member| &member.placement.machine);
        let allocation_of = |member: &Member| MemberAllocation {
            member: member.id,
            placement: member.placement.clone(),
            workspace_info: member.workspace_info.clone().unwrap_or_default(),
            machine_cpus: self.ledger.get(&member.placement.machine).map_or(0, |m| m.capacity.cpus),
            sharers: sharers[&member.placement.machine] as u32,
            rented_cpus: self.rented_cpus(job, member, sharers[&member.placement.machine] as u32),
        };
        let allocations_at =
            |stage| at(stage).sorted_by_key(|m| m.slot()).map(allocation_of).collect_vec();
        let prepared = allocations_at(Stage::Prepared);
        let peers = if is_sgd { Vec::new() } else { allocations_at(Stage::Running) };
        // Outside a gang each member gets its own plan, so that none waits for a plan that is
        // abandoned when another member dies.
        let group_size = if is_gang { prepared.len() } else { 1 };
        let spec = job.spec.clone();
        let attempt = job.attempts.len();
        for group in prepared.chunks(group_size) {
            for allocation in group {
                if let Some(member) = self.edit_member(allocation.member, Stage::Prepared) {
                    member.stage = Stage::Planning;
                }
            }
            self.act(Action::Plan(Allocation {
                job: id,
                spec: spec.clone(),
                attempt,
                member_allocations: group.to_vec(),
                peers: peers.clone(),
            }));
        }
    }

    /// Returns a member's share of a rental's CPUs. A member with GPUs has the same share of the
    /// CPUs as it has of the GPUs. Any other member shares the CPUs equally with the `sharers`,
    /// which are its job's members on that machine.
    fn rented_cpus(&self, job: &Job, member: &Member, sharers: u32) -> Option<u32> {
        let offered =
            self.provisioner.named(&member.placement.machine)?.cloud_offer.offer.capacity();
        let gpu_share = job.spec.role_of(member.slot())?.needs.gpu_share;
        let own = member.placement.devices.len() as u64 * u64::from(gpu_share);
        if own == 0 {
            return Some(offered.cpus / sharers);
        }
        let all = offered.devices.len() as u64 * u64::from(WHOLE);
        Some((u64::from(offered.cpus) * own / all.max(own)) as u32)
    }

    pub(super) fn planned(&mut self, members: &[MemberId], plan: Result<Plan, String>) {
        let is_planning =
            |&&id: &&MemberId| self.member(id).is_some_and(|m| m.stage == Stage::Planning);
        let Some(id) = members.iter().find(is_planning).map(|member| member.job) else { return };
        let plan = match plan {
            Ok(plan) => plan,
            Err(reason) => return self.end_attempt(id, Ending::failure(self.now, reason)),
        };
        let now = self.now;
        for &id in members {
            let Some(member) = self.edit_member(id, Stage::Planning) else { continue };
            let own = plan.processes.iter().filter(|process| process.slot == member.slot());
            member.processes = own.map(|plan| Process { plan: plan.clone(), exit: None }).collect();
            member.stage = Stage::Running;
            member.launched = Some(now);
            self.act(Action::Start(id));
        }
        if let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut()) {
            attempt.launched.get_or_insert(now);
        }
        self.set_run_limit(id);
        self.launch_prepared(id);
    }
}

/// Returns whether every member is prepared, and no required slot waits for a replacement.
fn is_gang_prepared(job: &Job) -> bool {
    job.active_members().all(|member| member.stage == Stage::Prepared)
        && job.spec.required_slots().all(|slot| job.active_members().any(|m| m.slot() == slot))
}
