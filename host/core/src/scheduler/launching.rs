//! From members that are prepared to processes that start.

use itertools::Itertools;

use super::Scheduler;
use crate::{
    Action, Allocation, Ending, Job, JobId, Member, MemberAllocation, MemberId, Plan, Process,
    Stage, WHOLE,
};

impl Scheduler {
    /// A gang starts together. Local-SGD workers, and members that join late, start as each is
    /// ready.
    pub(super) fn launch_prepared(&mut self, id: JobId) {
        let Some(job) = self.job(id).filter(|job| job.is_in_progress()) else { return };
        let at = |stage| job.active_members().filter(move |member| member.stage == stage);
        if at(Stage::Prepared).any(|member| self.is_blocked(member)) {
            self.blocked.insert(id);
            return;
        }
        let is_sgd = job.spec.local_sgd.is_some();
        let is_gang = !is_sgd && job.open_attempt().is_some_and(|it| it.launched.is_none());
        if at(Stage::Prepared).next().is_none() || (is_gang && !is_mustered(job)) {
            return;
        }
        let sharers = job.active_members().counts_by(|member| &member.placement.machine);
        let seat = |member: &Member| MemberAllocation {
            member: member.id,
            placement: member.placement.clone(),
            workspace_info: member.workspace_info.clone().unwrap_or_default(),
            machine_cpus: self.ledger.get(&member.placement.machine).map_or(0, |m| m.capacity.cpus),
            sharers: sharers[&member.placement.machine] as u32,
            rented_cpus: self.rented_cpus(job, member, sharers[&member.placement.machine] as u32),
        };
        let seats_at = |stage| at(stage).sorted_by_key(|m| m.slot()).map(seat).collect_vec();
        let seats = seats_at(Stage::Prepared);
        let peers = if is_sgd { Vec::new() } else { seats_at(Stage::Running) };
        // One plan for each, so that none waits for a plan that ends with another's death.
        let together = if is_gang { seats.len() } else { 1 };
        let (spec, attempt) = (job.spec.clone(), job.attempts.len());
        for seats in seats.chunks(together) {
            for seat in seats {
                if let Some(member) = self.edit_member(seat.member, Stage::Prepared) {
                    member.stage = Stage::Planning;
                }
            }
            let (spec, seats, peers) = (spec.clone(), seats.to_vec(), peers.clone());
            self.act(Action::Plan(Allocation { job: id, spec, attempt, seats, peers }));
        }
    }

    /// A member with GPUs has the same share of a rental's CPUs as it has of its GPUs. Any other
    /// shares them equally with the `sharers`, its job's members on that machine.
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

/// Whether every member is prepared, and no required slot waits for a replacement.
fn is_mustered(job: &Job) -> bool {
    job.active_members().all(|member| member.stage == Stage::Prepared)
        && job.spec.required_slots().all(|slot| job.active_members().any(|m| m.slot() == slot))
}
