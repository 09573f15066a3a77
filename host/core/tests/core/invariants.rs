//! The invariants that must hold after every step of every test.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use schedhost_core::{
    Action, Effects, Input, Job, JobId, Link, Member, MemberId, Outcome, Stage, State, WHOLE,
};

use crate::world::World;

#[derive(Default)]
pub struct Auditor {
    /// The results that came while their worker still belonged to its job.
    timely: BTreeSet<(MemberId, u32)>,
    planned: BTreeSet<MemberId>,
    committed: BTreeMap<JobId, u32>,
}

impl Auditor {
    pub fn observe_input(&mut self, stored: &BTreeMap<JobId, Job>, input: &Input) {
        if let &Input::Trained { member, round, .. } = input
            && stored[&member.job].members[member.index].stage == Stage::Running
        {
            self.timely.insert((member, round));
        }
    }

    pub fn check_effects(&mut self, stored: &BTreeMap<JobId, Job>, effects: &Effects) {
        for (id, round) in &effects.rounds {
            let last = self.committed.insert(*id, round.number).unwrap_or(0);
            assert_eq!(round.number, last + 1, "rounds commit once and in order");
        }
        for job in &effects.jobs {
            assert_eq!(job.training.committed, self.committed.get(&job.id).copied().unwrap_or(0));
            let Some(before) = stored.get(&job.id) else { continue };
            for (old, new) in before.members.iter().zip(&job.members) {
                // A restart asks for the plan again.
                let is_replanned = (old.stage, new.stage) == (Stage::Planning, Stage::Prepared);
                assert!(old.stage <= new.stage || is_replanned, "{} went back a stage", new.id);
                if old.stage != Stage::Running && new.stage == Stage::Running {
                    assert!(self.planned.insert(new.id), "{} has a second plan", new.id);
                }
                assert!(old.launched.is_none() || old.launched == new.launched, "launched twice");
            }
            let is_same_attempt = job.attempts.len() == before.attempts.len();
            if before.open_attempt().is_some_and(|attempt| attempt.cancelled.is_some()) {
                let is_retried = !is_same_attempt || job.state() == State::Queued;
                assert!(!is_retried, "a cancelled job is retried");
            }
            let ending = job.attempts.last().and_then(|attempt| attempt.ending());
            if is_same_attempt
                && job.state() == State::Queued
                && ending.is_some_and(|ending| ending.outcome == Outcome::Interrupted)
            {
                assert!(job.retries_used <= before.retries_used, "an interruption uses a retry");
            }
            assert!(
                !job.ending.as_ref().is_some_and(|ending| ending.outcome == Outcome::Interrupted),
                "an interruption ends a job"
            );
        }
        for action in &effects.actions {
            if let Action::Average { round, results, .. } = action {
                let is_timely = |(id, _): &(MemberId, u64)| self.timely.contains(&(*id, *round));
                assert!(results.iter().all(is_timely), "a lost member's result is averaged");
            }
        }
    }
}

/// Checks that sweeps stay within their caps, and that no job runs before its dependencies succeed.
pub fn check_order_of_jobs(stored: &BTreeMap<JobId, Job>) {
    let running = || stored.values().filter(|job| job.state() == State::Running);
    let sweeps = running().filter_map(|job| job.sweep.as_ref());
    for ((_, cap), count) in sweeps.counts_by(|sweep| (sweep.first, sweep.max_parallel)) {
        assert!(cap.is_none_or(|cap| count <= cap as usize), "a sweep exceeds its cap");
    }
    for job in running() {
        let succeeded = |id: &JobId| stored[id].state() == State::Succeeded;
        assert!(job.after.iter().all(succeeded), "job {} runs too early", job.id);
        assert!(job.active_members().map(|member| member.slot()).all_unique());
    }
}

impl World {
    pub fn check_state(&self) {
        for machine in self.scheduler.machines().filter(|machine| machine.link == Link::Up) {
            assert!(machine.claimed_cpus <= machine.capacity.cpus, "CPUs are overcommitted");
        }
        if !self.looks_ahead {
            self.check_claims();
        }
        self.check_processes();
        check_order_of_jobs(&self.stored);
        for id in self.policy.jobs.keys() {
            assert!(!self.stored[id].state().has_ended(), "the policy still knows job {id}");
        }
    }

    /// Checks that the running processes fit their machines. Checking claims is not enough, because
    /// a preempted member still runs but has no claim.
    fn check_processes(&self) {
        let members = self.stored.values().flat_map(|job| &job.members);
        let live =
            members.filter(|member| member.launched.is_some() && member.stage != Stage::Released);
        for (name, members) in live.into_group_map_by(|member| &member.placement.machine) {
            let needs = |member: &Member| {
                &self.stored[&member.id.job].spec.role_of(member.slot()).unwrap().needs
            };
            let cpus: u32 = members.iter().map(|member| needs(member).cpus).sum();
            assert!(cpus <= self.machines[name].cpus, "processes overcommit the CPUs");
            let shares = members.iter().flat_map(|member| {
                member.placement.devices.iter().map(|device| (device, needs(member).gpu_share))
            });
            let shares = shares.into_grouping_map().sum();
            assert!(shares.values().all(|&share| share <= WHOLE), "processes overcommit a device");
        }
    }

    /// Checks that the scheduler's claims agree with the stored records and are within capacity.
    fn check_claims(&self) {
        for machine in self.scheduler.machines() {
            let mut cpus = 0;
            let mut devices = BTreeMap::new();
            for member in self.stored.values().flat_map(|job| &job.members) {
                let job = &self.stored[&member.id.job];
                if job.has_claim(member) && member.placement.machine == machine.name {
                    let needs = &job.spec.role_of(member.slot()).unwrap().needs;
                    cpus += needs.cpus;
                    for &device in &member.placement.devices {
                        *devices.entry(device).or_default() += needs.gpu_share;
                    }
                }
            }
            assert_eq!((machine.claimed_cpus, &machine.claimed_devices), (cpus, &devices));
            assert!(devices.values().all(|&share| share <= WHOLE), "a device is overcommitted");
        }
    }
}
