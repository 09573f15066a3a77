//! Lets some changes to a job wait for the next commit, since each commit costs a sync.
//!
//! An action may start before its record is stored only if nothing differs when a crash loses that
//! record. Two actions of a job with one member are like that: asking its launchers for a plan, and
//! cleaning up after its processes have all exited. A plan soon leads to a commit, so the actions
//! that come with the request for it can wait for that commit.

use std::{
    mem::take,
    time::{Duration, Instant},
};

use schedhost_core::{Action, Effects, Job};

/// The longest that a change waits. Users see it only once it is stored.
const MAX_WAIT: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct GroupCommit {
    /// The records that wait, and those of their actions that have not been started.
    waiting: Effects,
    due: Option<Instant>,
}

impl GroupCommit {
    /// Returns how long it is until the waiting records must be stored.
    pub fn time_until_due(&self) -> Option<Duration> {
        self.due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    pub fn can_take(&self, effects: &Effects) -> bool {
        let Effects { jobs, rounds, rentals, actions, requests, .. } = effects;
        let is_planning = actions.iter().any(|action| matches!(action, Action::Plan(_)));
        let can_wait = |action: &Action| match action {
            Action::Plan(allocation) => jobs.iter().any(|job| job.id == allocation.job),
            Action::Stop(member, _) => {
                jobs.iter().any(|job| job.id == member.job && has_exited(job))
            }
            action => is_planning && can_be_delayed(action),
        };
        let has_records = self.due.is_some() || !jobs.is_empty() || !effects.events.is_empty();
        has_records
            && self.time_until_due() != Some(Duration::ZERO)
            && rounds.is_empty()
            && rentals.is_empty()
            && requests.is_empty()
            && jobs.iter().all(is_simple)
            && actions.iter().all(can_wait)
    }

    /// Keeps a copy of the job records of `effects`, and takes its other records and the actions
    /// that need them.
    pub fn add(&mut self, effects: &mut Effects) {
        self.due.get_or_insert_with(|| Instant::now() + MAX_WAIT);
        self.forget_replaced(&effects.jobs);
        self.waiting.jobs.extend(effects.jobs.iter().cloned());
        self.waiting
            .actions
            .extend(effects.actions.extract_if(.., |action| can_be_delayed(action)));
        self.waiting.events.append(&mut effects.events);
        self.waiting.metric_points.append(&mut effects.metric_points);
    }

    /// Puts the waiting records and actions in front of those of `effects`.
    pub fn move_into(&mut self, effects: &mut Effects) {
        self.forget_replaced(&effects.jobs);
        let Effects { jobs, actions, events, metric_points, .. } = take(self).waiting;
        effects.jobs.splice(..0, jobs);
        effects.actions.splice(..0, actions);
        effects.events.splice(..0, events);
        effects.metric_points.splice(..0, metric_points);
    }

    fn forget_replaced(&mut self, newer: &[Job]) {
        self.waiting.jobs.retain(|waiting| newer.iter().all(|job| job.id != waiting.id));
    }
}

/// Returns whether no later action can depend on this one having been started.
fn can_be_delayed(action: &Action) -> bool {
    matches!(action, Action::Discard(_) | Action::Gather(_))
}

/// Returns whether no other member, cloud or external scheduler acts on the job's record.
fn is_simple(job: &Job) -> bool {
    job.members.len() == 1
        && job.rentals.is_empty()
        && job.spec.local_sgd.is_none()
        && job.spec.delegation.is_none()
}

fn has_exited(job: &Job) -> bool {
    let mut processes = job.members.iter().flat_map(|member| &member.processes).peekable();
    processes.peek().is_some() && processes.all(|process| process.exit.is_some())
}

#[cfg(test)]
mod tests {
    use schedhost_core::{
        Allocation, Exit, JobId, JobSpec, Member, MemberId, Placement, PlannedProcess, Process,
        Scheduler, Signal, Submission, Timestamp,
    };

    use super::*;

    const MEMBER: MemberId = MemberId { job: JobId(1), index: 0 };
    const SUCCESS: Exit =
        Exit { code: Some(0), at: Timestamp(1), error_line: None, follows_memory_kill: false };

    fn effects(exit: Option<Exit>, actions: Vec<Action>) -> Effects {
        let placement = Placement { slot: 0, machine: "lab".into(), devices: Vec::new() };
        let mut member = Member::new(MEMBER, 1, placement);
        member.processes.push(Process { plan: PlannedProcess::default(), exit });
        let mut scheduler = Scheduler::new(Timestamp(0), 0);
        let specs = vec![JobSpec::default()];
        scheduler
            .submit(vec![Submission { specs, max_parallel: None, after: Vec::new() }], |_| None);
        let job = Job { members: vec![member], ..scheduler.job(MEMBER.job).unwrap().clone() };
        Effects { jobs: vec![job], actions, ..Effects::default() }
    }

    #[test]
    fn nothing_is_started_signalled_or_removed_before_its_record_is_stored() {
        let exit = Some(SUCCESS);
        let can_wait = |exit, action| GroupCommit::default().can_take(&effects(exit, vec![action]));
        assert!(can_wait(exit.clone(), Action::Stop(MEMBER, Signal::Term)));
        assert!(!can_wait(None, Action::Stop(MEMBER, Signal::Term)));
        for action in [Action::Prepare(MEMBER), Action::Start(MEMBER), Action::Discard(MEMBER)] {
            assert!(!can_wait(exit.clone(), action));
        }
    }

    #[test]
    fn a_clean_up_that_comes_with_a_plan_is_held_until_the_next_commit() {
        let plan = Action::Plan(Allocation {
            job: MEMBER.job,
            spec: Default::default(),
            attempt: 1,
            member_allocations: Vec::new(),
            peers: Vec::new(),
        });
        let mut first = effects(None, vec![Action::Discard(MEMBER), plan.clone()]);
        let mut group = GroupCommit::default();
        assert!(group.can_take(&first));
        group.add(&mut first);
        assert_eq!(first.actions, [plan]);
        let mut next = effects(None, vec![Action::Start(MEMBER)]);
        group.move_into(&mut next);
        assert_eq!(next.actions, [Action::Discard(MEMBER), Action::Start(MEMBER)]);
    }

    #[test]
    fn only_the_latest_record_of_a_job_is_stored() {
        let exit = Some(SUCCESS);
        let mut group = GroupCommit::default();
        group.add(&mut effects(None, Vec::new()));
        let mut latest = effects(exit.clone(), Vec::new());
        group.move_into(&mut latest);
        let exits = Vec::from_iter(latest.jobs.iter().map(|job| &job.members[0].processes[0].exit));
        assert_eq!((exits, group.time_until_due()), (vec![&exit], None));
    }
}
