//! When to give up a member whose machine is silent. Its claim then stands until it is killed on
//! contact, and whatever it still sends is refused.

use std::time::Duration;

use itertools::Itertools;

use super::Scheduler;
use crate::{
    Action, Ending, Job, JobId, Level, Link, Member, MemberId, Signal, Stage, State, brief,
};

/// How long after a job's end it is worth staying up for a machine that still has a member of it.
const PURSUIT: Duration = Duration::from_secs(86400);

impl Scheduler {
    /// Whether a job has yet to end, something may still be billed, or a kill is owed that there
    /// is hope of delivering.
    pub fn has_work(&self) -> bool {
        let is_in_reach = |member: &Member| {
            member.stage != Stage::Released && !self.is_down(&member.placement.machine)
        };
        self.provisioner.has_work()
            || self.jobs().any(|job| {
                job.ending.as_ref().is_none_or(|ending| {
                    !job.is_finalized()
                        && (self.now < ending.at + PURSUIT || job.members.iter().any(is_in_reach))
                })
            })
    }

    pub(super) fn enforce_silence_limit(&mut self, machine: &str) {
        for id in self.members_on(machine).map(|member| member.id).collect_vec() {
            let Some(reason) = self.reason_to_give_up(id) else { continue };
            if self.member(id).is_some_and(|member| member.stage == Stage::Stopping) {
                self.abandon_silent(id.job);
                self.advance(id.job);
            } else if let Some(entry) = self.edit(id.job) {
                entry.job.members[id.index].lost = true;
                self.member_failed(id, Ending::failure(self.now, reason), false);
            }
        }
    }

    /// Waits no longer for those of a job's stopping members that are to be given up.
    pub(super) fn abandon_silent(&mut self, job: JobId) {
        let stopping =
            self.jobs[&job].job.latest_members().filter(|member| member.stage == Stage::Stopping);
        for id in stopping.map(|member| member.id).collect_vec() {
            if let Some(reason) = self.reason_to_give_up(id)
                && let Some(member) = self.edit_member(id, Stage::Stopping)
            {
                member.lost = true;
                self.act(Action::Stop(id, Signal::Kill));
                self.note(job, Level::Warning, format!("{reason}; it will be killed on contact"));
                if self.jobs[&job].job.spec.has_outputs() {
                    self.outputs_missed(id, format!("its outputs were not downloaded: {reason}"));
                }
            }
        }
    }

    /// Why the machine of one of the job's members is out of reach, if one is.
    pub(super) fn silence(&self, job: &Job) -> Option<String> {
        job.latest_members().filter(|member| member.is_present()).find_map(
            |Member { placement, .. }| {
                let Link::Down { why, .. } = &self.ledger.get(&placement.machine)?.link else {
                    return None;
                };
                Some(format!("{} is out of reach ({why})", placement.machine))
            },
        )
    }

    fn reason_to_give_up(&self, id: MemberId) -> Option<String> {
        let (job, member) =
            (self.job(id.job)?, self.member(id).filter(|member| member.is_present())?);
        let (machine, attempt) = (&member.placement.machine, job.open_attempt()?);
        let Link::Down { since, why } = &self.ledger.get(machine)?.link else { return None };
        if attempt.cancelled.is_some() {
            return Some(format!("{} is out of reach", job.describe(member)));
        }
        // Its engine runs it on, so another attempt would be a second job there.
        if attempt.external.is_some() {
            return None;
        }
        // With nothing to take its place, giving up would only kill work that may be going well:
        // it is as likely the host's network that is away.
        let is_dispensable = job.spec.local_sgd.is_some()
            || job.is_spared(member)
            || (attempt.ending.is_some() && !job.spec.decides(member.slot()))
            || job.retries_used < job.spec.retries
            || attempt.launched.is_none()
            || attempt.ending.as_ref().is_some_and(|ending| ending.state != State::Succeeded);
        let limit = self.ledger.rules(machine)?.lost_after;
        (is_dispensable && *since + limit <= self.now).then(|| {
            format!("{} was lost after {} out of reach: {why}", job.describe(member), brief(limit))
        })
    }
}
