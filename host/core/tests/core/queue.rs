//! Tests of why jobs wait: dependencies, sweeps and limits.

use std::time::Duration;

use schedhost_core::{
    Change, Dependency, EventKind, Input, JobId, JobSpec, Signal, State::*, Submission,
};

use crate::{gang, member, with_gpus, world::World};

#[test]
fn a_failure_cancels_its_dependents_and_resuming_brings_them_back() {
    let mut world = World::new(&[("a", 4, 0)]);
    world.submit(gang(1), &[]);
    world.submit(gang(1), &[1]);
    world.submit(gang(1), &[2]);
    world.run();
    world.restart();
    world.exit(member(1, 0), 1);
    world.run();
    world.assert_ended(2, Cancelled, "job 1, which it comes after, failed");
    world.assert_ended(3, Cancelled, "job 2, which it comes after, was cancelled");
    world.resume(2);
    assert_eq!(world.states(), [Failed, Cancelled, Cancelled]);
    for id in 1..=3 {
        world.resume(id);
    }
    world.restart();
    assert_eq!(world.states(), [Running, Queued, Queued]);
    world.finish();
    assert_eq!(world.states(), [Succeeded; 3]);
}

#[test]
fn a_long_chain_is_cancelled_without_recursion() {
    let mut scheduler = World::new(&[("a", 1, 0)]).scheduler;
    let link = |index: usize| {
        let after = index.checked_sub(1).map(Dependency::Earlier).into_iter().collect();
        Submission { specs: vec![gang(1)], max_parallel: None, after }
    };
    scheduler.submit((0..20_000).map(link).collect(), |_| None);
    scheduler.signal(JobId(1), Signal::Term, "killed");
    assert!(scheduler.jobs().all(|job| job.state() == Cancelled));
}

#[test]
fn a_sweep_keeps_its_cap_through_retries_cancels_and_restarts() {
    let mut world = World::new(&[("a", 8, 0)]);
    world.sweep(JobSpec { retries: 1, ..gang(1) }, 4, 2);
    world.run();
    assert!(world.scheduler.why_waiting(JobId(3)).unwrap().contains("2 at a time"));
    world.exit(member(1, 0), 1);
    world.run();
    world.restart();
    assert_eq!(world.states(), [Running, Running, Queued, Queued]);
    world.signal(2, Signal::Term);
    world.run();
    world.resume(2);
    assert_eq!(world.states(), [Running, Queued, Running, Queued]);
    world.finish();
    assert_eq!(world.states(), [Succeeded; 4]);
}

#[test]
fn max_wait_runs_from_the_last_dependency_and_across_a_restart() {
    let mut world = World::new(&[("a", 1, 0)]);
    world.submit(gang(1), &[]);
    world.submit(gang(1), &[]);
    world.submit(JobSpec { max_wait: Some(Duration::from_secs(10)), ..gang(1) }, &[1]);
    world.run();
    world.advance_time(100);
    world.exit(member(1, 0), 0);
    world.run();
    world.advance_time(9);
    world.restart();
    assert_eq!(world.states(), [Succeeded, Running, Queued]);
    world.advance_time(1);
    world.assert_ended(3, Failed, "max_wait of 10s");
}

#[test]
fn a_job_that_no_machine_could_hold_fails_at_once_unless_its_gpus_are_optional() {
    let mut world = World::new(&[("a", 4, 1)]);
    let mut spec = with_gpus(1, gang(2));
    world.submit(spec.clone(), &[]);
    world.assert_ended(1, Failed, "needs 2 members, each with 1 CPU and 1 GPU, which");
    spec.roles[0].needs.gpus_optional = true;
    world.submit(spec, &[]);
    assert!(world.job(2).members.iter().map(|member| &member.placement.devices).eq([&[0], &[0]]));
}

#[test]
fn a_job_is_told_once_that_it_sees_no_gpu() {
    let mut world = World::new(&[("a", 4, 1)]);
    world.submit(gang(1), &[]);
    world.run();
    world.preempt(1).unwrap();
    world.run();
    assert_eq!(world.job(1).attempts.len(), 2);
    assert_eq!(world.events.iter().filter(|event| **event == EventKind::SeesNoGpu).count(), 1);
}

#[test]
fn a_job_waits_for_a_gpu_that_somebody_else_uses() {
    let mut world = World::new(&[("a", 4, 1)]);
    world.send_input(Input::DevicesInUse("a".into(), [(0, "alice".into())].into()));
    world.submit(with_gpus(1, gang(1)), &[]);
    assert!(world.scheduler.why_waiting(JobId(1)).unwrap().contains("in use by alice"));
    world.send_input(Input::DevicesInUse("a".into(), [].into()));
    assert_eq!(world.states(), [Running]);
}

#[test]
fn jobs_that_lose_a_shared_gpu_wait_for_it_and_use_no_retry() {
    let mut world = World::new(&[("a", 4, 1)]);
    let mut half = with_gpus(1, gang(1));
    half.roles[0].needs.gpu_share /= 2;
    world.submit(half.clone(), &[]);
    world.submit(half, &[]);
    for job in [1, 2] {
        let member = crate::member(job, 0);
        world.send_input(Input::GpuTaken { member, index: 0, owner: "alice".into() });
        world.run_except(|action| action.job() != JobId(job));
        assert!(world.scheduler.why_waiting(JobId(job)).unwrap().contains("in use by alice"));
        assert_eq!((world.job(job).attempts.len(), world.job(job).retries_used), (1, 0));
    }
    world.send_input(Input::DevicesInUse("a".into(), [].into()));
    assert_eq!(world.states(), [Running, Running]);
}

#[test]
fn a_job_waits_for_its_secrets() {
    let mut world = World::new(&[("a", 1, 0)]);
    world.sweep(gang(1), 2, 1);
    world.send_input(Input::SecretsMissing(JobId(2), vec!["TOKEN".into()]));
    world.finish();
    assert!(world.scheduler.why_waiting(JobId(2)).unwrap().contains("the secret TOKEN"));
    world.send_input(Input::SecretsMissing(JobId(2), vec![]));
    assert_eq!(world.states(), [Succeeded, Running]);
}

#[test]
fn the_policy_hears_that_a_job_has_gone_even_if_it_is_resumed_first() {
    let mut world = World::new(&[("a", 1, 0)]);
    world.submit(gang(1), &[]);
    world.submit(gang(1), &[]);
    world.scheduler.signal(JobId(2), Signal::Term, "killed");
    let stored = world.scheduler.take_effects().jobs.remove(0);
    world.scheduler.resume(stored, None, |_| None);
    world.scheduler.handle(Input::SecretsMissing(JobId(2), vec!["TOKEN".into()]));
    assert_eq!(world.scheduler.take_changes(), Some(vec![Change::JobGone(JobId(2))]));
}

#[test]
fn a_gang_waits_a_little_for_machines_that_have_not_answered_yet() {
    for answers in [true, false] {
        let mut world = World::new(&[("a", 2, 0)]);
        world.machines.insert("b".into(), world.machines["a"].clone());
        world.scheduler.register_machine("b", crate::world::RULES);
        world.submit(gang(2), &[]);
        world.advance_time(4);
        assert_eq!(world.states(), [Queued]);
        if answers {
            world.set_link("b", true)
        } else {
            world.advance_time(1)
        }
        assert_eq!(world.states(), [Running]);
    }
}

#[test]
fn a_gpu_that_another_user_took_during_our_job_is_not_given_to_the_next_job() {
    let mut world = World::new(&[("a", 2, 1)]);
    world.submit(crate::with_gpus(1, gang(1)), &[]);
    world.submit(crate::with_gpus(1, gang(1)), &[]);
    world.run();
    world.send_input(schedhost_core::Input::DevicesInUse(
        "a".into(),
        [(0, "process 7".into())].into(),
    ));
    world.exit(member(1, 0), 0);
    world.run();
    assert_eq!(world.states(), [Succeeded, Queued]);
}

#[test]
fn a_machine_that_comes_or_goes_matters_only_to_the_jobs_that_need_it() {
    let mut world = World::new(&[("big", 2, 1), ("small", 1, 0)]);
    let on_small = JobSpec { on: vec!["small".into()], ..gang(1) };
    for spec in [gang(3), gang(1), gang(2), with_gpus(1, gang(1)), on_small, gang(2), gang(3)] {
        world.submit(spec, &[]);
    }
    world.run();
    let mut offered_after = |name, is_up| {
        world.set_link(name, is_up);
        world.policy.jobs.keys().map(|id| id.0).skip(1).collect::<Vec<_>>()
    };
    assert_eq!(offered_after("big", false), [2, 5]);
    assert_eq!(offered_after("small", false), [0; 0]);
    assert_eq!(offered_after("big", true), [2, 3, 4, 6]);
    assert_eq!(offered_after("small", true), [2, 3, 4, 5, 6, 7]);
}
