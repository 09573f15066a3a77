//! Decides when to give up a member whose machine is unreachable. The member keeps its claim until
//! the machine is reached and it is killed, and whatever it still sends is ignored.

use std::time::Duration;

use itertools::Itertools;

use super::Scheduler;
use crate::{
    Action, Ending, Job, JobId, Level, Link, Member, MemberId, Signal, Stage, State,
    format_duration,
};

/// How long after a job's end the scheduler stays up to kill a member on an unreachable machine.
const KILL_RETRY_PERIOD: Duration = Duration::from_secs(86400);

impl Scheduler {
    /// Returns whether a job has yet to end, something may still be billed, or a member has yet to
    /// be killed on a machine that may still be reached.
    pub fn has_work(&self) -> bool {
        let is_in_reach = |member: &Member| {
            member.stage != Stage::Released && !self.is_down(&member.placement.machine)
        };
        self.provisioner.has_work()
            || self.jobs().any(|job| {
                job.ending.as_ref().is_none_or(|ending| {
                    !job.is_finalized()
                        && (self.now < ending.at + KILL_RETRY_PERIOD
                            || job.members.iter().any(is_in_reach))
                })
            })
    }

    pub(super) fn enforce_lost_after(&mut self, machine: &str) {
        for id in self.members_on(machine).map(|member| member.id).collect_vec() {
            let Some(reason) = self.reason_to_give_up(id) else { continue };
            if self.member(id).is_some_and(|member| member.stage == Stage::Stopping) {
                self.give_up_unreachable(id.job);
                self.advance(id.job);
            } else if let Some(entry) = self.edit(id.job) {
                entry.job.members[id.index].lost = true;
                self.member_failed(id, Ending::failure(self.now, reason), false);
            }
        }
    }

    /// Gives up those of a job's stopping members whose machines need not be waited for any longer.
    pub(super) fn give_up_unreachable(&mut self, job: JobId) {
        let stopping =
            self.jobs[&job].job.latest_members().filter(|member| member.stage == Stage::Stopping);
        for id in stopping.map(|member| member.id).collect_vec() {
            if let Some(reason) = self.reason_to_give_up(id)
                && let Some(member) = self.edit_member(id, Stage::Stopping)
            {
                member.lost = true;
                self.act(Action::Stop(id, Signal::Kill));
                self.note(
                    job,
                    Level::Warning,
                    format!("{reason}; it will be killed when its machine is reachable again"),
                );
                if self.jobs[&job].job.spec.has_outputs() {
                    self.handle_missing_outputs(
                        id,
                        format!("its outputs were not downloaded: {reason}"),
                    );
                }
            }
        }
    }

    /// Returns why the machine of one of the job's members is unreachable, if one is.
    pub(super) fn why_unreachable(&self, job: &Job) -> Option<String> {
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
        let job = self.job(id.job)?;
        let member = self.member(id).filter(|member| member.is_present())?;
        let machine = &member.placement.machine;
        let attempt = job.open_attempt()?;
        let Link::Down { since, why } = &self.ledger.get(machine)?.link else { return None };
        if attempt.cancelled.is_some() {
            return Some(format!("{} is out of reach", job.describe(member)));
        }
        // The external scheduler keeps running the job, so another attempt would duplicate it.
        if attempt.external.is_some() {
            return None;
        }
        // If nothing would replace the member, giving up would only kill work that may be going
        // well. The host's own network is as likely to be down as the machine.
        let is_dispensable = job.spec.local_sgd.is_some()
            || job.can_survive_loss_of(member)
            || (attempt.ending.is_some() && !job.spec.waits_for_slot(member.slot()))
            || job.retries_used < job.spec.retries
            || attempt.launched.is_none()
            || attempt.ending.as_ref().is_some_and(|ending| ending.state != State::Succeeded);
        let limit = self.ledger.rules(machine)?.lost_after;
        (is_dispensable && *since + limit <= self.now).then(|| {
            format!(
                "{} was lost after {} out of reach: {why}",
                job.describe(member),
                format_duration(limit)
            )
        })
    }
}
