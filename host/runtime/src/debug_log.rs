//! Writes the debug log: a line for each input, action, cloud request and policy answer.
//!
//! A line holds only ids, names and counts that are picked out here. Plans, specs and the free text
//! of programs, plugins and clouds are left out, because they may be large or may hold a secret.
//! The spans are at debug level too, so that they add nothing to the warnings that users see.

use itertools::Itertools;
use schedhost_core::{
    AcquisitionDecision, Action, CloudCall, CloudReply, CloudRequest, Decision, ExternalCommand,
    ExternalJobEvent, Fault, Input, JobId, MemberId, Observation, Receipt, Scheduler,
    WorkerCommand,
};
use tracing::{Span, debug, debug_span};

/// The most items of a list, such as the decisions of one answer, that a line names.
const MAX_LISTED: usize = 10;

pub(crate) fn job_span(job: JobId) -> Span {
    debug_span!("job", id = job.0)
}

pub(crate) fn member_span(member: MemberId) -> Span {
    debug_span!("member", job = member.job.0, index = member.index)
}

pub(crate) fn machine_span(name: &str) -> Span {
    debug_span!(parent: None, "machine", name)
}

pub(crate) fn cloud_call_span(request: &CloudRequest) -> Span {
    debug_span!("cloud_call", cloud = request.cloud, subject = ?request.subject)
}

pub(crate) fn policy_span(kind: &str, plugin: &str) -> Span {
    debug_span!("policy", kind, plugin)
}

/// Logs an input, and gives it to the scheduler.
pub(crate) fn handle_input(scheduler: &mut Scheduler, input: Input) {
    debug!("input: {}", describe_input(&input));
    scheduler.handle(input);
}

pub(crate) fn action(action: &Action) {
    debug!("action: {}", describe_action(action));
}

pub(crate) fn cloud_request(call: &CloudCall) {
    debug!("cloud request: {}", describe_cloud_call(call));
}

pub(crate) fn placement_answer(decisions: &[Decision]) {
    debug!("policy answer: {}", describe_list(decisions, describe_placement));
}

pub(crate) fn acquisition_answer(decisions: &[AcquisitionDecision]) {
    debug!("policy answer: {}", describe_list(decisions, describe_acquisition));
}

fn describe_input(input: &Input) -> String {
    match input {
        Input::MachineUp(name, _) => format!("machine {name} is up"),
        Input::MachineInspected(name, _) => format!("machine {name} was inspected"),
        Input::MachineDown(name, _) => format!("machine {name} is down"),
        Input::MachineRetried(name) => format!("machine {name} is tried again"),
        Input::MachineChanged(name) => format!("machine {name} has changed"),
        Input::DevicesInUse(name, users) => {
            format!("machine {name} has {} devices in use", users.len())
        }
        Input::Contact(name, _) => format!("the lease of machine {name} was renewed"),
        Input::CloudAnswered { cloud, subject, answer } => {
            format!("cloud {cloud} answered about {subject:?}: {}", describe_cloud_answer(answer))
        }
        Input::SecretsMissing(job, names) => format!("job {job} lacks {} secrets", names.len()),
        Input::Prepared(id, _) => format!("{} is prepared", member(id)),
        Input::Faulted { member: id, exit_code, .. } => {
            format!("{} has failed, with exit code {exit_code:?}", member(id))
        }
        Input::GpuTaken { member: id, index, .. } => format!("{} has lost GPU {index}", member(id)),
        Input::Planned(members, plan) => {
            format!("planning {} {}", describe_list(members, member), outcome(plan))
        }
        Input::External(id, event) => {
            format!("the external job of {} {}", member(id), describe_external_event(event))
        }
        Input::Exited { member: id, process, exit } => {
            format!("process {process} of {} exited with code {:?}", member(id), exit.code)
        }
        Input::Reported { member: id, rank, metrics } => {
            format!("rank {rank} of {} reported {} metrics", member(id), metrics.len())
        }
        Input::MetricAmbiguous(id, _) => format!("a metric of {} is ambiguous", member(id)),
        Input::UsageMeasured(id, _) => format!("the usage of {} was measured", member(id)),
        Input::Released(id, result) => format!("releasing {} {}", member(id), outcome(result)),
        Input::TimedOut(id, _) => format!("{} has reached its time limit", member(id)),
        Input::Checkpointed(id, _) => format!("a checkpoint of {} is stored", member(id)),
        Input::RestoredOnTrial(id, _) => format!("{} has a save on trial", member(id)),
        Input::Gathered(job, result) => format!("gathering job {job} {}", outcome(result)),
        Input::WorkerReady(id, _) => format!("{} is ready for rounds", member(id)),
        Input::Shared(id, result) => {
            format!("downloading the initial weights of {} {}", member(id), outcome(result))
        }
        Input::Trained { member: id, round, result } => {
            format!("round {round} of {} {}", member(id), outcome(result))
        }
        Input::WorkerLeft { member: id, last_round, .. } => {
            format!("{} has left after round {last_round}", member(id))
        }
        Input::Averaged { job, round, left_out } => {
            format!("averaging round {round} of job {job} {}", outcome(left_out))
        }
    }
}

fn describe_external_event(event: &ExternalJobEvent) -> String {
    match event {
        ExternalJobEvent::Planned(..) => "is planned".into(),
        ExternalJobEvent::ReadyToFollow => "can be followed".into(),
        ExternalJobEvent::Submitted(Receipt::Accepted(_)) => "was accepted".into(),
        ExternalJobEvent::Submitted(Receipt::Refused(_)) => "was refused".into(),
        ExternalJobEvent::Submitted(Receipt::Unsure(_)) => "may have been submitted".into(),
        ExternalJobEvent::Polled(seen) | ExternalJobEvent::PolledAfterCancel(seen) => {
            describe_observation(seen)
        }
        ExternalJobEvent::Collected(status) => format!("has ended as {:?}", status.phase),
        ExternalJobEvent::ReadyToCancel(_) => "can be cancelled".into(),
        ExternalJobEvent::CancelSent(result, seen) => {
            format!("{}, and cancelling it {}", describe_observation(seen), outcome(result))
        }
    }
}

fn describe_observation(observation: &Observation) -> String {
    match observation {
        Observation::Listed(status) => format!("has the status {:?}", status.phase),
        Observation::Unlisted { .. } => "is not listed".into(),
        Observation::Failed(_) => "has no status".into(),
    }
}

fn describe_action(action: &Action) -> String {
    match action {
        Action::Prepare(id) => format!("prepare {}", member(id)),
        Action::Plan(allocation) => {
            let members = &allocation.member_allocations;
            format!("plan {}", describe_list(members, |allocated| member(&allocated.member)))
        }
        Action::Start(id) => format!("start {}", member(id)),
        Action::Signal(id, signal) => format!("send {signal} to {}", member(id)),
        Action::Stop(id, signal) => format!("stop {} with {signal}", member(id)),
        Action::Discard(id) => format!("discard {}", member(id)),
        Action::Gather(job) => format!("gather job {job}"),
        Action::WorkerCommand(id, WorkerCommand::Share { .. }) => {
            format!("tell {} to share its weights", member(id))
        }
        Action::WorkerCommand(id, WorkerCommand::Train { round, .. }) => {
            format!("tell {} to train round {round}", member(id))
        }
        Action::WorkerCommand(id, WorkerCommand::Finish { .. }) => {
            format!("tell {} to finish", member(id))
        }
        Action::External(id, ExternalCommand::Collect(_)) => {
            format!("collect the logs of the external job of {}", member(id))
        }
        Action::External(id, command) => {
            format!("{command:?} for the external job of {}", member(id))
        }
        Action::Average { job, round, results, .. } => {
            format!("average {} results of round {round} of job {job}", results.len())
        }
        Action::DropModel { job, round } => format!("drop the model of round {round} of job {job}"),
    }
}

fn describe_cloud_call(call: &CloudCall) -> String {
    match call {
        CloudCall::Offers(_) => "search for offers".into(),
        CloudCall::Create(purchase) => format!("create {}", purchase.label),
        CloudCall::Poll { .. } => "poll".into(),
        CloudCall::List => "list".into(),
        CloudCall::Start { .. } => "start".into(),
        CloudCall::Destroy { .. } => "destroy".into(),
    }
}

fn describe_cloud_answer(answer: &Result<CloudReply, Fault>) -> String {
    match answer {
        Ok(CloudReply::Offers(offers)) => format!("{} offers", offers.len()),
        Ok(CloudReply::Instance(instance)) => format!("instance {}", instance.id),
        Ok(CloudReply::Listing(_)) => "a listing".into(),
        Ok(CloudReply::Done) => "done".into(),
        Err(Fault::Unavailable(_)) => "unavailable".into(),
        Err(Fault::Busy(_)) => "busy".into(),
        Err(Fault::Denied(_)) => "denied".into(),
        Err(Fault::Invalid(_)) => "invalid".into(),
        Err(Fault::Unknown(_)) => "the outcome is unknown".into(),
    }
}

fn describe_placement(decision: &Decision) -> String {
    match decision {
        Decision::Start(job, placements) => {
            format!("start {} slots of job {job}", placements.len())
        }
        Decision::Preempt(job) => format!("preempt job {job}"),
        Decision::Explain(job, _) => format!("explain job {job}"),
        Decision::WakeAt(time) => format!("wake at {}", time.0),
    }
}

fn describe_acquisition(decision: &AcquisitionDecision) -> String {
    match decision {
        AcquisitionDecision::Search(market) => format!("search {market:?}"),
        AcquisitionDecision::Rent { job, slots, .. } => {
            format!("rent for {} slots of job {job}", slots.len())
        }
        AcquisitionDecision::Assign { rental, job, slots } => {
            format!("assign {} slots of job {job} to rental {}", slots.len(), rental.0)
        }
        AcquisitionDecision::Release(rental) => format!("release rental {}", rental.0),
        AcquisitionDecision::Explain(job, _) => format!("explain job {job}"),
        AcquisitionDecision::Warn(job, _) => format!("warn job {job}"),
        AcquisitionDecision::GiveUp(job, _) => format!("give up job {job}"),
        AcquisitionDecision::WakeAt(time) => format!("wake at {}", time.0),
    }
}

fn describe_list<T>(items: &[T], describe: impl Fn(&T) -> String) -> String {
    let listed = items.iter().take(MAX_LISTED).map(describe).join(", ");
    match items.len() {
        0 => "nothing".into(),
        1..=MAX_LISTED => listed,
        count => format!("{listed} and {} more", count - MAX_LISTED),
    }
}

fn member(id: &MemberId) -> String {
    format!("member {} of job {}", id.index, id.job)
}

fn outcome<T, E>(result: &Result<T, E>) -> &'static str {
    if result.is_ok() { "succeeded" } else { "failed" }
}

#[cfg(test)]
mod tests {
    use schedhost_core::{Exit, Subject, Timestamp};

    use super::*;

    #[test]
    fn free_text_is_left_out() {
        let secret = || "hunter2".to_owned();
        let member = MemberId { job: JobId(7), index: 0 };
        let exit = Exit {
            code: Some(1),
            at: Timestamp(0),
            error_line: Some(secret()),
            follows_memory_kill: false,
        };
        let answer = Err(Fault::Denied(secret()));
        for input in [
            Input::Faulted { member, reason: secret(), exit_code: None },
            Input::Planned(vec![member], Err(secret())),
            Input::Exited { member, process: 0, exit },
            Input::External(member, ExternalJobEvent::Submitted(Receipt::Refused(secret()))),
            Input::MachineDown("lab1".into(), secret()),
            Input::CloudAnswered { cloud: "sky".into(), subject: Subject::Account, answer },
        ] {
            assert!(!describe_input(&input).contains(&secret()), "{input:?}");
        }
    }

    #[test]
    fn a_long_answer_is_summarised() {
        let decisions = (0..1000).map(|id| Decision::Preempt(JobId(id))).collect_vec();
        let line = describe_list(&decisions, describe_placement);
        assert!(line.ends_with("preempt job 9 and 990 more"), "{line}");
    }
}
