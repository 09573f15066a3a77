//! Decides when to give up a member whose machine is unreachable. The member keeps its claim until
//! the machine is reached and it is killed, and whatever it still sends is ignored.

use super::closing;
use crate::{
    Action, EventKind, MemberId, Reason, Signal, Stage,
    scheduler::{
        context::Context,
        execution::Execution,
        job_handle::{JobHandle, Next},
    },
};

/// Returns why a member is to be given up now, if it is.
pub(super) fn reason_to_give_up(
    context: &Context,
    execution: &Execution,
    id: MemberId,
) -> Option<Reason> {
    let job = context.jobs.get(id.job)?;
    let member = job.members.get(id.index).filter(|member| member.is_present())?;
    let machine = &member.placement.machine;
    let attempt = job.open_attempt()?;
    let (since, why) = context.cluster.outage(machine)?;
    if attempt.cancelled.is_some() {
        return Some(Reason::MemberUnreachable { member: job.describe(member) });
    }
    // The external scheduler keeps running the job, so another attempt would duplicate it.
    if attempt.external.is_some() {
        return None;
    }
    // If nothing would replace the member, giving up would only kill work that may be going well.
    // The host's own network is as likely to be down as the machine.
    let is_dispensable = execution.can_survive_loss_of(job, member)
        || (attempt.ending().is_some() && !job.spec.waits_for_slot(member.slot()))
        || job.has_retries_left()
        || attempt.launched.is_none()
        || attempt.ending().is_some_and(|ending| !ending.is_success());
    let after = context.cluster.ledger.rules(machine)?.lost_after;
    let is_due = is_dispensable && since + after <= context.now();
    is_due.then(|| Reason::MemberLost { member: job.describe(member), after, why: why.clone() })
}

/// Stops waiting for a member that has been told to stop.
pub(super) fn give_up_stopping(job: &mut JobHandle, id: MemberId, reason: Reason) -> Next {
    let Some(member) = job.edit_member(id, Stage::Stopping) else { return Next::Wait };
    member.lost = true;
    job.outbox.act(Action::Stop(id, Signal::Kill));
    job.add_event(EventKind::MemberGivenUp { reason: reason.clone() });
    if !job.spec.has_outputs() {
        return Next::Wait;
    }
    closing::handle_missing_outputs(job, id, Reason::OutputsUnreachable { cause: Box::new(reason) })
}
