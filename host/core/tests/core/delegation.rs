//! Tests of jobs that an external scheduler runs.

use std::time::Duration;

use schedhost_core::{
    Action, ExitMarkers, ExternalCommand, ExternalJobEvent, ExternalPhase, ExternalStatus, Input,
    JobId, JobSpec, Observation, Plan, PlannedProcess, Receipt, Signal, State,
};

use crate::{
    gang, member, with_gpus,
    world::{LOST_AFTER, World},
};

/// Returns a world with a job of four nodes with eight GPUs each, which Slurm has accepted.
fn submitted(change: impl FnOnce(&mut JobSpec)) -> World {
    let mut world = World::new(&[("a", 1, 0), ("b", 1, 0)]);
    let mut spec = with_gpus(8, gang(4));
    spec.delegate("slurm".into(), true);
    spec.retries = 2;
    change(&mut spec);
    world.submit(spec, &[]);
    world.run_except(|action| matches!(action, Action::Plan(_)));
    world.pending.clear();
    let plan = Plan { processes: vec![PlannedProcess::default()], needs_peers: false };
    for event in [
        ExternalJobEvent::Planned(plan, Box::default()),
        ExternalJobEvent::Submitted(Receipt::Accepted(Some("7".into()))),
    ] {
        world.send_input(Input::External(member(1, 0), event));
    }
    world
}

/// Reports an event, and returns the scheduler's command, if it gives one.
fn report(world: &mut World, event: ExternalJobEvent) -> Option<ExternalCommand> {
    let earlier = world.actions.len();
    world.send_input(Input::External(member(1, 0), event));
    world.actions[earlier..].iter().find_map(|action| match action {
        Action::External(_, command) => Some(command.clone()),
        _ => None,
    })
}

/// Reports a poll, and answers the actions that follow from it.
fn report_poll(world: &mut World, observation: Observation) {
    let command = report(world, ExternalJobEvent::Polled(observation));
    if let Some(ExternalCommand::Collect(status)) = command {
        report(world, ExternalJobEvent::Collected(status));
    }
    world.run_except(|action| matches!(action, Action::Prepare(_)));
}

fn report_status(world: &mut World, phase: ExternalPhase, ran: Option<u64>) {
    let status = ExternalStatus { phase, ran: ran.map(Duration::from_secs), ..Default::default() };
    report_poll(world, Observation::Listed(status));
}

fn unlisted(history: Result<ExternalPhase, String>, exit_markers: ExitMarkers) -> Observation {
    let status = |phase| ExternalStatus { phase, ..Default::default() };
    Observation::Unlisted {
        status: status(ExternalPhase::Absent),
        history: Some(history.map(status)),
        exit_markers: Some(Ok(exit_markers)),
    }
}

#[test]
fn an_external_job_claims_nothing_and_no_policy_sees_or_preempts_it() {
    let mut world = submitted(|_| {});
    assert!(world.policy.jobs.is_empty() && world.preempt(1).is_err());
    world.submit(gang(2), &[]);
    assert_eq!(world.job(2).state(), State::Running);
    assert_eq!(world.job(1).shown_state(), State::Queued);
    assert_eq!(world.scheduler.why_waiting(JobId(1)).unwrap(), "waits in slurm's queue");
}

#[test]
fn limits_that_pass_while_the_host_is_away_do_not_fail_a_job_that_met_them() {
    let minute = Some(Duration::from_secs(60));
    let mut world = submitted(|spec| {
        spec.max_wait = minute;
        spec.max_run = minute;
    });
    world.advance_time(600);
    world.restart();
    report_status(&mut world, ExternalPhase::Running, Some(10));
    world.advance_time(600);
    world.restart();
    assert!(world.job(1).is_in_progress());
    report_status(&mut world, ExternalPhase::Succeeded, Some(50));
    assert_eq!(world.states(), [State::Succeeded]);
}

#[test]
fn a_job_that_is_back_in_the_queue_has_its_whole_wait_again() {
    let mut world = submitted(|spec| spec.max_wait = Some(Duration::from_secs(60)));
    report_status(&mut world, ExternalPhase::Running, None);
    for pause in [600, 59] {
        world.advance_time(pause);
        report_status(&mut world, ExternalPhase::Waiting, None);
        assert!(world.job(1).is_in_progress());
    }
    world.advance_time(1);
    report_status(&mut world, ExternalPhase::Waiting, None);
    world.assert_ended(1, State::Failed, "max_wait");
}

#[test]
fn an_unreachable_submit_host_causes_no_second_submission() {
    let mut world = submitted(|_| {});
    world.set_link("a", false);
    world.advance_time(10 * LOST_AFTER);
    assert!(world.job(1).is_in_progress() && world.job(1).attempts.len() == 1);
    world.signal(1, Signal::Term);
    world.assert_ended(1, State::Cancelled, "killed");
    assert!(!world.job(1).is_finalized());
}

#[test]
fn only_a_known_failure_is_retried() {
    for (phase, retries_used) in [(ExternalPhase::Failed, 1), (ExternalPhase::Preempted, 0)] {
        let mut world = submitted(|_| {});
        report_status(&mut world, phase, None);
        assert_eq!((world.job(1).attempts.len(), world.job(1).retries_used), (2, retries_used));
    }
    let mut world = submitted(|_| {});
    for _ in 0..3 {
        assert!(world.job(1).is_in_progress());
        report_poll(&mut world, unlisted(Ok(ExternalPhase::Absent), ExitMarkers::Unfinished));
    }
    world.assert_ended(1, State::Failed, "outcome unknown");
}

#[test]
fn an_unlisted_job_is_judged_by_its_history_and_then_by_its_exit_markers() {
    let mut world = submitted(|_| {});
    report_poll(&mut world, unlisted(Ok(ExternalPhase::Cancelled), ExitMarkers::AllSucceeded));
    assert_eq!(world.states(), [State::Cancelled]);

    let mut world = submitted(|_| {});
    for _ in 0..5 {
        report_poll(&mut world, unlisted(Err("no database".into()), ExitMarkers::Unfinished));
    }
    assert!(world.scheduler.why_waiting(JobId(1)).unwrap().contains("no database"));
    report_poll(&mut world, unlisted(Err("no database".into()), ExitMarkers::AllSucceeded));
    assert_eq!(world.states(), [State::Succeeded]);
}
