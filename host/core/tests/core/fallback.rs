//! Tests of which failures make a job skip a checkpoint that may be damaged.

use schedhost_core::{Action, Input, JobSpec, State, Trial};

use crate::{gang, member, world::World};

fn submitted(retries: u32) -> World {
    let mut world = World::new(&[("a", 1, 0)]);
    world.submit(JobSpec { retries, ..gang(1) }, &[]);
    world
}

/// Starts a member from the save `x`, and makes it exit with `code` after `seconds`.
fn fail_on_save(world: &mut World, index: usize, seconds: u64, code: i32) {
    let trial = Trial { save: "x".into(), has_second_chance: false };
    world.send_input(Input::RestoredOnTrial(member(1, index), trial));
    world.run();
    world.restart();
    world.run();
    world.advance_time(seconds);
    world.exit(member(1, index), code);
    world.run_except(|action| matches!(action, Action::Prepare(_)));
}

fn outcome(world: &World) -> (u32, bool) {
    (world.job(1).retries_used, world.job(1).rejected_saves().contains("x"))
}

#[test]
fn a_quick_crash_rejects_the_save_and_uses_no_retry_but_a_kill_does_neither() {
    for (code, expected) in [(1, (0, true)), (139, (0, true)), (137, (1, false))] {
        let mut world = submitted(1);
        fail_on_save(&mut world, 0, 5, code);
        assert_eq!(outcome(&world), expected, "{code}");
    }
}

#[test]
fn a_late_crash_rejects_the_save_only_when_it_is_the_second() {
    let mut world = submitted(1);
    fail_on_save(&mut world, 0, 600, 1);
    assert_eq!(outcome(&world), (1, false));
    fail_on_save(&mut world, 1, 600, 1);
    assert_eq!((outcome(&world), world.job(1).state()), ((1, true), State::Running));
}

#[test]
fn a_job_that_always_fails_still_ends_and_keeps_its_save() {
    let mut world = submitted(0);
    fail_on_save(&mut world, 0, 1, 1);
    world.run();
    world.exit(member(1, 1), 1);
    world.run();
    assert_eq!((outcome(&world), world.job(1).state()), ((0, false), State::Failed));
}
