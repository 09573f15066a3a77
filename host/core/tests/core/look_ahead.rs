//! Tests of look-ahead: a short job's successor is prepared meanwhile, and never waits for long.

use fastrand::Rng;
use schedhost_core::{Action, JobId, JobSpec, MemberId, Signal, Stage, State};

use crate::{gang, member, with_gpus, with_outputs, world::World};

/// The number of short jobs after which the scheduler looks ahead.
const STREAK: u64 = 8;

/// Returns a world with one CPU, in which a streak of a sweep's jobs have each taken `seconds`.
fn after_streak(spec: JobSpec, seconds: u64) -> World {
    let mut world = World::new(&[("a", 1, 1)]);
    world.looks_ahead = true;
    world.sweep(spec, STREAK as usize + 3, 100);
    for id in 1..=STREAK {
        world.run();
        assert_eq!(world.job(id + 1).state(), State::Queued);
        world.advance_time(seconds);
        world.exit(member(id, 0), 0);
    }
    world.run();
    world
}

fn stages(world: &World, job: u64) -> Vec<Stage> {
    world.job(job).members.iter().map(|member| member.stage).collect()
}

#[test]
fn the_next_job_is_prepared_while_a_short_one_runs_and_launched_once_that_is_gone() {
    let mut world = after_streak(gang(1), 0);
    assert_eq!(stages(&world, STREAK + 1), [Stage::Running]);
    assert_eq!(stages(&world, STREAK + 2), [Stage::Prepared]);
    assert_eq!(world.job(STREAK + 3).state(), State::Queued);

    world.exit(member(STREAK + 1, 0), 0);
    assert_eq!(stages(&world, STREAK + 2), [Stage::Prepared]);
    world.run();
    assert_eq!(stages(&world, STREAK + 2), [Stage::Running]);
    assert_eq!(stages(&world, STREAK + 3), [Stage::Prepared]);
}

#[test]
fn jobs_that_are_long_or_use_a_gpu_are_placed_only_once_there_is_room() {
    for (spec, seconds) in [(gang(1), 1), (with_gpus(1, gang(1)), 0)] {
        assert_eq!(after_streak(spec, seconds).job(STREAK + 2).state(), State::Queued);
    }
}

#[test]
fn a_job_behind_one_that_turns_out_long_is_queued_again_and_its_attempt_does_not_count() {
    for restarts in [false, true] {
        let mut world = after_streak(gang(1), 0);
        if restarts {
            world.restart();
            world.run();
        }
        world.advance_time(2);
        world.run();
        assert_eq!(world.job(STREAK + 2).state(), State::Queued);

        world.finish();
        let job = world.job(STREAK + 2);
        assert_eq!((job.state(), job.retries_used), (State::Succeeded, 0));
        assert_eq!((job.attempts.len(), job.run_number(2)), (2, 1));
    }
}

#[test]
fn the_next_job_still_waits_if_its_machine_is_down_at_a_restart() {
    let mut world = after_streak(gang(1), 0);
    world.set_link("a", false);
    world.restart();
    world.set_link("a", true);
    world.run();
    assert_eq!(stages(&world, STREAK + 2), [Stage::Prepared]);
}

#[test]
fn a_gang_is_not_overtaken_by_the_sweep_that_it_waits_for() {
    let mut world = World::new(&[("a", 3, 0)]);
    world.looks_ahead = true;
    // The gang has the lowest id, so the policy prefers it once it is resumed.
    world.submit(gang(2), &[]);
    world.signal(1, Signal::Term);
    world.sweep(gang(1), 40, 100);
    let end_oldest = |world: &mut World| {
        world.run();
        let members = world.stored.values().flat_map(|job| &job.members);
        let oldest = members.filter(|it| it.stage == Stage::Running).map(|it| it.id).next();
        world.exit(oldest.unwrap(), 0);
    };
    (0..2 * STREAK).for_each(|_| end_oldest(&mut world));
    world.resume(1);

    // Two members free their claims in one step, which makes room for the gang.
    let is_plan = |action: &Action| matches!(action, Action::Plan(_));
    world.run_except(is_plan);
    world.exit(member(2 * STREAK + 2, 0), 0);
    world.run_except(is_plan);
    for plan in std::mem::take(&mut world.pending) {
        world.outcome(plan).into_iter().for_each(|input| world.scheduler.handle(input));
    }
    world.step();
    world.run();
    assert_eq!(stages(&world, 1)[2..], [Stage::Prepared; 2]);

    (0..3).for_each(|_| end_oldest(&mut world));
    world.run();
    assert!(world.job(1).members[2].launched.is_some());
}

/// The world checks after each step that the running processes fit their machines.
#[test]
fn no_history_overcommits_a_machine_or_leaves_a_job_waiting() {
    let mut turned_away = 0;
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut world = World::new(&[("a", 2, 0), ("b", 1, 0)]);
        world.looks_ahead = true;
        world.sweep(with_outputs(gang(1)), 60, 100);
        for _ in 0..500 {
            take_random_step(&mut world, &mut rng);
        }
        world.finish();
        assert!(world.states().iter().all(|state| state.has_ended()), "seed {seed}");
        assert!(world.scheduler.machines().all(|machine| machine.claimed_cpus == 0), "seed {seed}");
        let jobs = world.stored.values();
        turned_away +=
            jobs.filter(|it| it.run_number(it.attempts.len()) < it.attempts.len()).count();
    }
    assert!(turned_away > 0, "the seeds prove nothing about long jobs");
}

fn take_random_step(world: &mut World, rng: &mut Rng) {
    let is_started = |id: &MemberId| !world.pending.contains(&Action::Start(*id));
    let members = world.stored.values().flat_map(|job| &job.members);
    let running = members.filter(|member| member.stage == Stage::Running);
    let running = rng.choice(Vec::from_iter(running.map(|member| member.id).filter(is_started)));
    let placed = world.stored.values().filter(|job| job.state() == State::Running);
    let placed = rng.choice(Vec::from_iter(placed.map(|job| job.id)));
    match (rng.u16(..500), running, placed) {
        (0..2, ..) => world.advance_time(2),
        (2..4, ..) => world.restart(),
        (4, ..) => world.submit(gang(2), &[]),
        (5, _, Some(JobId(id))) => world.signal(id, Signal::Term),
        (6..8, _, Some(JobId(id))) => _ = world.preempt(id),
        (8..120, Some(id), _) => world.exit(id, 0),
        _ if world.pending.is_empty() => {}
        _ => world.answer(rng.usize(..world.pending.len())),
    }
}
