//! Places the next job of a sweep while the one before it still runs, if the sweep's jobs are so
//! short that placing and preparing one takes as long as running it.
//!
//! A member that is expected to be short frees its claims as soon as it is launched. The policy
//! gives them to another job, which is prepared meanwhile and launched once there is room. If the
//! member turns out to be long, it takes its claims back, and that job returns to the queue.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use itertools::Itertools;

use crate::{
    Job, JobId, MachineView, Member, MemberId, Stage, Timestamp,
    scheduler::{context::Context, outbox::Timer},
};

/// A member is short if it succeeds within this time from its launch.
const SHORT_RUN: Duration = Duration::from_millis(50);
/// A sweep's next member on a machine is expected to be short if this many in a row have been.
const MIN_SHORT_RUNS: u32 = 8;
/// A member takes its claims back once it has run for one to two times this long.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The latest streak of short members on each machine.
#[derive(Default)]
pub(super) struct LookAhead(BTreeMap<String, Streak>);

struct Streak {
    sweep: JobId,
    length: u32,
}

impl LookAhead {
    pub fn record_release(&mut self, job: &Job, member: &Member) {
        let machine = &member.placement.machine;
        let Some(sweep) = eligible_sweep(job).filter(|_| was_short(member)) else {
            self.0.remove(machine);
            return;
        };
        let earlier = self.streak_length(machine, sweep);
        self.0.insert(machine.clone(), Streak { sweep, length: earlier.saturating_add(1) });
    }

    /// Frees the claims of a member that has just been launched, if it is expected to be short.
    pub fn free_claims_if_short(&self, context: &mut Context, id: MemberId) {
        let Some(job) = context.jobs.get(id.job) else { return };
        let Some(sweep) = eligible_sweep(job) else { return };
        let member = &job.members[id.index];
        let machine = member.placement.machine.clone();
        if self.streak_length(&machine, sweep) < MIN_SHORT_RUNS {
            return;
        }
        // A job that needs more might never find room while smaller ones keep taking it.
        let needs_same = |other: &Member| {
            let other_job = context.jobs.get(other.id.job).filter(|it| it.spec.slot_count() == 1);
            other_job.and_then(|it| it.needs_of(other)) == job.needs_of(member)
        };
        let is_none_overtaken = context
            .members_on(&machine)
            .filter(|other| other.stage <= Stage::Prepared)
            .all(needs_same);
        if member.stage == Stage::Running && is_none_overtaken {
            free_claims(context, id);
            schedule_check(context, machine);
        }
    }

    /// Takes back the claims of the machine's members that have turned out to be long. Returns the
    /// members that were given those claims, and must go back to the queue.
    pub fn check(&mut self, context: &mut Context, machine: &str) -> Vec<MemberId> {
        let now = context.now();
        let is_overdue = |since: Timestamp| since + TIMEOUT <= now;
        let Context { jobs, cluster, .. } = context;
        for id in cluster.members_on(machine).collect_vec() {
            let Some(job) = jobs.get(id.job) else { continue };
            let member = &job.members[id.index];
            // The claims of a preempted member are gone for good.
            let can_take_back = cluster.has_freed_claims(id) && job.has_claim(member);
            if can_take_back && member.launched.is_some_and(is_overdue) {
                cluster.take_claims_back(id);
                jobs.changes.unsent.insert(id.job);
                self.0.remove(machine);
            }
        }

        let mut unlaunched = members_with_claims(context, machine, |_, member| {
            member.launched.is_none() && member.stage != Stage::Planning
        });
        // Those that are leaving in any case go first, and then those that have waited the least.
        unlaunched.sort_by_key(|id| {
            let job = context.jobs.get(id.job)?;
            let member = &job.members[id.index];
            Some(Reverse((
                member.stage == Stage::Stopping,
                job.attempts[member.attempt - 1].placed,
            )))
        });
        let mut displaced = free_claims_while_overcommitted(context, machine, unlaunched);
        displaced
            .retain(|&id| context.jobs.member(id).is_some_and(|it| it.stage < Stage::Stopping));
        displaced
    }

    fn streak_length(&self, machine: &str, sweep: JobId) -> u32 {
        self.0.get(machine).filter(|streak| streak.sweep == sweep).map_or(0, |streak| streak.length)
    }
}

/// Frees claims again after a restart, which gives every member its claims back. This must happen
/// before a policy sees the machine, because policies assume that no more is claimed than exists.
pub(in crate::scheduler) fn resume(context: &mut Context, machine: &str) {
    let mut members = members_with_claims(context, machine, |job, member| match member.launched {
        Some(_) => eligible_sweep(job).is_some(),
        None => member.stage == Stage::Stopping,
    });
    // Those that never ran go first, and then the newest, which are the least likely to be long.
    members.sort_by_key(|&id| context.jobs.member(id).map(|member| member.launched.map(Reverse)));
    if !free_claims_while_overcommitted(context, machine, members).is_empty() {
        schedule_check(context, machine.to_owned());
    }
}

/// Returns those of a machine's members that have their claims, and for which `is_wanted` holds.
fn members_with_claims(
    Context { jobs, cluster, .. }: &Context,
    machine: &str,
    is_wanted: impl Fn(&Job, &Member) -> bool,
) -> Vec<MemberId> {
    let with_claims = cluster.members_on(machine).filter(|&id| !cluster.has_freed_claims(id));
    let is_wanted =
        |id: &MemberId| jobs.get(id.job).is_some_and(|job| is_wanted(job, &job.members[id.index]));
    with_claims.filter(is_wanted).collect()
}

/// Frees the claims of as few of the first `members` as needed, and returns those members.
fn free_claims_while_overcommitted(
    context: &mut Context,
    machine: &str,
    members: Vec<MemberId>,
) -> Vec<MemberId> {
    let mut freed = Vec::new();
    for id in members {
        if !context.cluster.ledger.get(machine).is_some_and(MachineView::is_overcommitted) {
            break;
        }
        free_claims(context, id);
        freed.push(id);
    }
    freed
}

fn free_claims(Context { jobs, cluster, .. }: &mut Context, id: MemberId) {
    if let Some(job) = jobs.get(id.job) {
        cluster.free_claims_early(job, &job.members[id.index]);
        jobs.changes.unsent.insert(id.job);
    }
}

/// The time is rounded up, so that all the members of one period share a check.
fn schedule_check(context: &mut Context, machine: String) {
    let due = (context.now() + TIMEOUT).0.next_multiple_of(TIMEOUT.as_millis() as u64);
    context.outbox.set_timer(Timestamp(due), Timer::LookAhead(machine));
}

/// Returns the job's sweep, unless the job is of a kind that takes long to start in any case.
fn eligible_sweep(job: &Job) -> Option<JobId> {
    let spec = &job.spec;
    let is_eligible = spec.slot_count() == 1
        && !spec.wants_gpus()
        && !spec.may_rent()
        && spec.local_sgd.is_none()
        && spec.delegation.is_none();
    job.sweep.as_ref().filter(|_| is_eligible).map(|sweep| sweep.first)
}

fn was_short(member: &Member) -> bool {
    let Some(launched) = member.launched else { return false };
    let mut exits = member.processes.iter().map(|process| process.exit.as_ref());
    exits.all(|exit| exit.is_some_and(|it| it.is_success() && it.at.since(launched) <= SHORT_RUN))
}
