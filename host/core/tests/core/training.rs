//! Tests of local SGD: which workers take part in which round.

use schedhost_core::{Action, Frozen, Input, JobId, JobSpec, State::*, Work, WorkerCommand};

use crate::{
    local_sgd, member, with_outputs,
    world::{LOST_AFTER, World, member_of},
};

const KILLED: i32 = 137;

/// Returns a world with job 1 placed on machines a, b and c in that order, which have one CPU each.
fn placed(spec: JobSpec) -> World {
    let mut world = World::new(&[("a", 1, 0), ("b", 1, 0), ("c", 1, 0)]);
    world.submit(spec, &[]);
    world
}

/// Returns one world for each point in a job of two workers and three rounds: after no answered
/// action, after one, and so on.
fn at_every_moment() -> impl Iterator<Item = World> {
    (0..).map_while(|answers| {
        let mut world = placed(local_sgd(2, 3));
        for _ in 0..answers {
            world.answer(0);
        }
        (world.states() == [Running]).then_some(world)
    })
}

fn is_round(number: u32) -> impl Fn(&Action) -> bool {
    move |action| matches!(action, Action::WorkerCommand(_, WorkerCommand::Train { round, .. }) if *round == number)
}

fn is_finish(action: &Action) -> bool {
    matches!(action, Action::WorkerCommand(_, WorkerCommand::Finish { .. }))
}

fn workers_by_round(world: &World) -> Vec<usize> {
    world.rounds.iter().map(|(_, round)| round.work.len()).collect()
}

#[test]
fn a_restart_at_any_moment_keeps_the_workers_and_every_round_whole() {
    for mut world in at_every_moment() {
        world.restart();
        world.run();
        assert_eq!((world.states(), workers_by_round(&world)), (vec![Succeeded], vec![2, 2, 2]));
        assert_eq!(world.job(1).members.len(), 2);
    }
}

#[test]
fn a_worker_may_be_killed_at_any_moment_and_a_leader_still_finishes() {
    for (victim, restarts) in [(0, false), (1, false), (0, true), (1, true)] {
        for mut world in at_every_moment() {
            world.exit(member(1, victim), KILLED);
            if restarts {
                world.restart();
            }
            world.run();
            assert_eq!((world.states(), world.rounds.len()), (vec![Succeeded], 3));
            let leader = world.job(1).training.leader.unwrap();
            assert!(world.exits[&leader].is_success());
        }
    }
}

#[test]
fn a_machine_may_be_lost_at_any_moment() {
    for name in ["a", "b"] {
        for mut world in at_every_moment() {
            world.set_link(name, false);
            world.advance_time(LOST_AFTER);
            world.run();
            assert_eq!((world.states(), world.rounds.len()), (vec![Succeeded], 3));
        }
    }
}

#[test]
fn a_lost_workers_late_result_is_refused() {
    let mut world = placed(local_sgd(2, 1));
    world.run_except(is_round(1));
    world.set_link("a", false);
    world.advance_time(LOST_AFTER);
    world.send_input(Input::Trained {
        member: member(1, 0),
        round: 1,
        result: Ok(Work::default()),
    });
    world.run();
    assert_eq!(workers_by_round(&world), [1]);
}

#[test]
fn a_replacement_joins_the_next_round() {
    let mut world = placed(local_sgd(2, 3));
    world.run_except(is_round(2));
    world.exit(member(1, 0), KILLED);
    world.run_except(is_round(2));
    world.run();
    assert_eq!((workers_by_round(&world), world.job(1).attempts.len()), (vec![2, 1, 2], 1));
}

#[test]
fn a_slow_replacement_holds_nobody_up_even_after_a_restart() {
    let mut world = placed(local_sgd(2, 3));
    world.run_except(is_round(2));
    world.exit(member(1, 0), KILLED);
    world.run_except(|action| !matches!(action, Action::Stop(..)));
    world.restart();
    world.run_except(|action| *action == Action::Prepare(member(1, 2)));
    assert_eq!((world.states(), workers_by_round(&world)), (vec![Succeeded], vec![2, 1, 1]));
}

#[test]
fn a_worker_is_planned_even_if_the_one_beside_it_is_lost() {
    let mut world = placed(local_sgd(2, 1));
    world.run_except(|action| matches!(action, Action::Plan(_)));
    world.set_link("a", false);
    world.restart();
    world.advance_time(LOST_AFTER);
    world.run();
    assert_eq!(world.states(), [Succeeded]);
}

#[test]
fn a_slot_whose_workers_keep_dying_stays_empty() {
    let mut world = placed(local_sgd(2, 2));
    for index in 1..4 {
        world.run_except(is_round(1));
        world.exit(member(1, index), KILLED);
    }
    world.run();
    assert_eq!((workers_by_round(&world), world.job(1).members.len()), (vec![1, 1], 4));
}

#[test]
fn a_broken_program_fails_the_job_and_resuming_goes_on_from_the_last_round() {
    let mut world = placed(local_sgd(1, 3));
    world.run_except(is_round(3));
    world.exit(member(1, 0), 1);
    world.run();
    world.assert_ended(1, Failed, "worker 0 on a exited with code 1");
    world.resume(1);
    world.run();
    assert_eq!((world.states(), world.rounds.len()), (vec![Succeeded], 3));
}

#[test]
fn a_program_that_never_asks_for_rounds_is_told_so() {
    let mut world = placed(local_sgd(1, 3));
    world.run_except(|action| matches!(action, Action::Start(_)));
    world.exit(member(1, 0), 0);
    world.run();
    world.assert_ended(1, Failed, "must loop over schedhost.rounds");
}

#[test]
fn a_round_with_no_usable_result_names_each_fault() {
    let mut world = placed(local_sgd(2, 1));
    world.run_except(is_round(1));
    world.send_input(Input::Trained {
        member: member(1, 0),
        round: 1,
        result: Err("misshapen".into()),
    });
    world.run_except(|action| matches!(action, Action::Average { .. }));
    let left_out = Ok(vec![(member(1, 1), "not finite".into())]);
    world.send_input(Input::Averaged { job: JobId(1), round: 1, left_out });
    world.run();
    world.assert_ended(1, Failed, "worker 0 on a: misshapen; worker 1 on b: not finite");
}

#[test]
fn only_the_leaders_outputs_are_needed_whoever_finishes_first() {
    for (unlucky, state) in [(0, Failed), (1, Succeeded)] {
        for first in [0, 1] {
            let mut world = placed(with_outputs(local_sgd(2, 1)));
            world.run_except(is_finish);
            for index in [first, 1 - first] {
                world.exit(member(1, index), 0);
                let outcome = if index == unlucky { Err("disk full".into()) } else { Ok(()) };
                world.send_input(Input::Released(member(1, index), outcome));
            }
            world.run();
            assert_eq!(world.states(), [state]);
        }
    }
}

#[test]
fn a_frozen_tensor_is_sent_once_to_the_worker_that_differs() {
    let mut world = placed(local_sgd(2, 2));
    world.run_except(|action| matches!(action, Action::Start(_)));
    for (index, hash) in ["same", "other"].into_iter().enumerate() {
        let hashes = [("a".into(), "same".into()), ("b".into(), hash.into())].into();
        world.send_input(Input::WorkerReady(
            member(1, index),
            Frozen { hashes, bytes: u64::MAX, ..Frozen::default() },
        ));
    }
    world.run();
    let patches = world.actions.iter().filter_map(|action| match action {
        Action::WorkerCommand(_, WorkerCommand::Train { patch, .. }) if !patch.is_empty() => {
            Some((member_of(action)?, patch.concat()))
        }
        _ => None,
    });
    assert_eq!(patches.collect::<Vec<_>>(), [(member(1, 1), "b".to_owned())]);
}

/// Runs a job of two workers until both have left after round 1.
fn run_with_workers_that_leave(world: &mut World) {
    world.run_except(is_round(2));
    for index in 0..2 {
        let member = member(1, index);
        world.send_input(Input::WorkerLeft { member, last_round: 1, lacks_samples: false });
    }
}

#[test]
fn when_all_workers_leave_they_get_the_final_model_even_after_a_restart() {
    for restarts in [false, true] {
        let mut world = placed(local_sgd(2, 3));
        run_with_workers_that_leave(&mut world);
        if restarts {
            world.restart();
        }
        world.run();
        world.assert_ended(1, Succeeded, "round 1 of 3");
        assert_eq!(world.job(1).training.leader, Some(member(1, 0)));
    }
}

#[test]
fn a_worker_that_has_left_does_not_end_the_job_while_the_other_is_replaced() {
    let mut world = placed(local_sgd(2, 3));
    world.run_except(is_round(2));
    world.send_input(Input::WorkerLeft {
        member: member(1, 0),
        last_round: 1,
        lacks_samples: false,
    });
    world.exit(member(1, 1), KILLED);
    world.run();
    assert_eq!((world.states(), workers_by_round(&world)), (vec![Succeeded], vec![2, 1, 1]));
}

#[test]
fn an_error_in_the_last_worker_that_trains_fails_the_job() {
    let mut world = placed(local_sgd(2, 3));
    world.run_except(is_round(2));
    world.send_input(Input::WorkerLeft {
        member: member(1, 0),
        last_round: 1,
        lacks_samples: false,
    });
    world.exit(member(1, 1), 1);
    world.run();
    world.assert_ended(1, Failed, "worker 1 on b exited with code 1");
}

#[test]
fn a_first_worker_that_left_early_can_still_correct_its_metrics() {
    let mut world = placed(local_sgd(2, 2));
    let report = |loss| Input::Reported {
        member: member(1, 0),
        rank: 0,
        metrics: [("loss".into(), loss)].into(),
    };
    world.run_except(is_round(2));
    world.send_input(report(2.0));
    world.send_input(Input::WorkerLeft {
        member: member(1, 0),
        last_round: 1,
        lacks_samples: false,
    });
    world.run_except(is_finish);
    assert_eq!(world.job(1).training.leader, Some(member(1, 1)));
    world.send_input(report(1.0));
    assert_eq!(world.job(1).metrics["loss"], 1.0);
}

fn with_quorum(mut spec: JobSpec) -> JobSpec {
    let sgd = spec.local_sgd.as_mut().unwrap();
    sgd.quorum = Some(2);
    sgd.round_grace = Some(std::time::Duration::from_secs(10));
    spec
}

#[test]
fn a_quorum_goes_on_after_its_grace_and_the_straggler_rejoins() {
    for restarts in [false, true] {
        let mut world = placed(with_quorum(local_sgd(3, 3)));
        let is_slow =
            |action: &Action| is_round(2)(action) && member_of(action) == Some(member(1, 2));
        world.run_except(is_slow);
        if restarts {
            world.restart();
            world.run_except(is_slow);
        }
        world.advance_time(9);
        world.run_except(is_slow);
        assert_eq!(workers_by_round(&world), [3]);
        world.advance_time(1);
        // These answers include the straggler's late result for round 2.
        world.run();
        assert_eq!((world.states(), workers_by_round(&world)), (vec![Succeeded], vec![3, 2, 3]));
    }
}

#[test]
fn a_worker_that_hangs_in_set_up_or_in_the_last_round_holds_up_no_quorum() {
    let in_set_up: fn(&Action) -> bool = |action| matches!(action, Action::Prepare(_));
    for hangs in [in_set_up, |action| {
        matches!(
            action,
            Action::WorkerCommand(_, WorkerCommand::Train { .. } | WorkerCommand::Finish { .. })
        )
    }] {
        let mut world = placed(with_quorum(local_sgd(3, 1)));
        let is_slow = |action: &Action| hangs(action) && member_of(action) == Some(member(1, 0));
        world.run_except(is_slow);
        world.advance_time(10);
        world.run_except(is_slow);
        assert_eq!((world.states(), workers_by_round(&world)), (vec![Succeeded], vec![2]));
        assert_eq!(world.job(1).training.leader, Some(member(1, 1)));
    }
}

fn with_overlap(mut spec: JobSpec) -> JobSpec {
    spec.local_sgd.as_mut().unwrap().overlap = true;
    spec
}

#[test]
fn with_overlap_each_command_but_the_last_holds_the_next_rounds_seed() {
    let mut world = placed(with_overlap(local_sgd(2, 3)));
    world.run();
    let seeds = world.actions.iter().filter_map(|action| match action {
        &Action::WorkerCommand(id, WorkerCommand::Train { seed, seed_ahead, .. })
            if id == member(1, 1) =>
        {
            Some((seed, seed_ahead))
        }
        _ => None,
    });
    let (seeds, ahead): (Vec<_>, Vec<_>) = seeds.unzip();
    assert_eq!(ahead, [Some(seeds[1]), Some(seeds[2]), None]);
}

#[test]
fn a_worker_that_was_left_out_is_not_counted_and_catches_up_even_after_a_restart() {
    for overlaps in [false, true] {
        let spec = with_quorum(local_sgd(3, 3));
        let mut world = placed(if overlaps { with_overlap(spec) } else { spec });
        world.run_except(|action| is_round(1)(action) && member_of(action) == Some(member(1, 2)));
        world.advance_time(10);
        world.run_except(|action| matches!(action, Action::WorkerCommand(..)));
        world.restart();
        assert_eq!(world.job(1).training.counted, [0, 1].into());
        world.actions.clear();
        world.run();
        let short = world.actions.iter().filter_map(|action| match action {
            &Action::WorkerCommand(id, WorkerCommand::Train { round, catches_up: true, .. }) => {
                Some((id, round))
            }
            _ => None,
        });
        assert_eq!(Vec::from_iter(short), Vec::from_iter(overlaps.then_some((member(1, 2), 2))));
    }
}
