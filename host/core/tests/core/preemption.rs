//! Tests of preemption: claims are free at once, processes never overlap, and no retry is used.

use std::time::Duration;

use schedhost_core::{
    Action, Input, JobId, JobSpec, PlacementError, Signal, Stage, State::*, WorkerCommand,
};

use crate::{gang, local_sgd, member, with_gpus, with_outputs, world::World};

fn is_stop(action: &Action) -> bool {
    matches!(action, Action::Stop(..))
}

fn stage(world: &World, job: u64, index: usize) -> Stage {
    world.job(job).members[index].stage
}

/// Returns a world in which job 1 was preempted after ten seconds and is still stopping, while
/// job 2 already holds the freed claims.
fn handing_over(machine: (u32, u32), first: JobSpec, second: JobSpec) -> World {
    let mut world = World::new(&[("a", machine.0, machine.1)]);
    world.submit(first, &[]);
    world.submit(second, &[]);
    world.run();
    world.advance_time(10);
    world.preempt(1).unwrap();
    world.run_except(is_stop);
    world
}

#[test]
fn a_successor_is_prepared_meanwhile_and_launched_once_the_preempted_job_has_stopped() {
    let gpu = || with_gpus(1, gang(1));
    let mut memory = gang(1);
    memory.roles[0].needs.memory_mib = 600;
    for (machine, spec) in [((1, 0), gang(1)), ((1, 2), gpu()), ((4, 1), gpu()), ((4, 0), memory)] {
        let mut world = handing_over(machine, spec.clone(), spec);
        assert!(world.actions.contains(&Action::Stop(member(1, 0), Signal::Term)));
        assert_eq!(stage(&world, 2, 0), Stage::Prepared);
        world.run();
        assert_eq!((world.states(), stage(&world, 2, 0)), (vec![Queued, Running], Stage::Running));
    }
}

#[test]
fn a_job_that_needs_nothing_of_a_preempted_job_does_not_wait_for_it() {
    let mut world = handing_over((4, 1), with_gpus(1, gang(1)), with_gpus(1, gang(1)));
    world.submit(gang(1), &[]);
    world.run_except(is_stop);
    assert_eq!(stage(&world, 3, 0), Stage::Running);
}

#[test]
fn a_preempted_job_uses_no_retry_and_keeps_the_work_that_it_saved() {
    let mut world = handing_over((1, 0), gang(1), gang(1));
    world.advance_time(3);
    world.send_input(Input::Checkpointed(member(1, 0), world.now));
    world.exit(member(1, 0), 0);
    world.run();
    let progress = world.policy.jobs[&JobId(1)].progress;
    assert_eq!([progress.ran, progress.kept], [Duration::from_secs(10); 2]);
    world.finish();
    assert_eq!(world.states(), [Succeeded; 2]);
    assert_eq!((world.job(1).attempts.len(), world.job(1).retries_used), (2, 0));
}

#[test]
fn the_policy_sees_a_preempted_job_queued_at_once_and_vacant_once_it_has_stopped() {
    let mut world = handing_over((2, 0), gang(2), gang(2));
    let view = |world: &World| {
        let job = &world.policy.jobs[&JobId(1)];
        (job.started, job.placed.len(), job.vacant.clone())
    };
    assert_eq!(view(&world), (None, 0, vec![]));
    assert_eq!(world.preempt(1), Err(PlacementError::NotRunning(JobId(1))));
    world.run();
    assert_eq!(view(&world), (None, 0, vec![0, 1]));
    assert_eq!(world.preempt(1), Err(PlacementError::NotRunning(JobId(1))));
}

#[test]
fn a_restart_in_the_middle_keeps_the_successor_waiting_whichever_is_older() {
    let mut world = handing_over((1, 0), gang(1), gang(1));
    for (preempted, successor, index) in [(1, 2, 0), (2, 1, 1)] {
        world.restart();
        world.run_except(is_stop);
        assert_eq!(stage(&world, successor, index), Stage::Prepared);
        world.run();
        assert_eq!(world.job(preempted).state(), Queued);
        world.preempt(successor).unwrap();
        world.run_except(is_stop);
    }
    world.finish();
    assert_eq!(world.states(), [Succeeded; 2]);
}

#[test]
fn a_job_that_is_cancelled_while_it_stops_is_cancelled() {
    let mut world = handing_over((1, 0), gang(1), gang(1));
    world.advance_time(1);
    world.exit_unseen(member(1, 0), 143);
    world.advance_time(1);
    world.signal(1, Signal::Kill);
    assert!(world.actions.contains(&Action::Signal(member(1, 0), Signal::Kill)));
    world.finish();
    world.assert_ended(1, Cancelled, "killed");
    assert_eq!((world.job(1).attempts.len(), world.job(2).state()), (1, Succeeded));
}

#[test]
fn a_job_that_had_just_finished_is_not_run_again() {
    let mut world = World::new(&[("a", 1, 0)]);
    world.submit(gang(1), &[]);
    world.run();
    world.exit_unseen(member(1, 0), 0);
    world.advance_time(1);
    world.preempt(1).unwrap();
    world.run();
    assert_eq!((world.states(), world.job(1).attempts.len()), (vec![Succeeded], 1));
}

#[test]
fn local_sgd_goes_on_from_its_last_round() {
    let mut world = World::new(&[("a", 2, 0)]);
    world.submit(local_sgd(2, 3), &[]);
    world.run_except(|action| matches!(action, Action::Average { round: 2, .. }));
    world.preempt(1).unwrap();
    world.run();
    assert_eq!((world.states(), world.rounds.len()), (vec![Succeeded], 3));
    assert_eq!((world.job(1).attempts.len(), world.job(1).retries_used), (2, 0));
}

#[test]
fn a_job_is_queued_again_though_a_worker_that_had_ended_could_not_send_its_outputs() {
    let mut world = World::new(&[("a", 2, 0)]);
    world.submit(with_outputs(local_sgd(2, 1)), &[]);
    world.run_except(|action| {
        matches!(action, Action::WorkerCommand(_, WorkerCommand::Finish { .. }))
    });
    world.exit(member(1, 1), 0);
    world.send_input(Input::Released(member(1, 1), Err("disk full".into())));
    world.preempt(1).unwrap();
    world.finish();
    assert_eq!((world.states(), world.job(1).attempts.len()), (vec![Succeeded], 2));
}
