//! Tests of roles: which members end a job, which join late, and what happens to a lost member.

use itertools::Itertools;
use schedhost_core::{
    Action, Input, JobSpec, Member, MemberAllocation, Metrics, OnLoss, Role, Stage, State,
};

use crate::{
    gang, member, with_outputs,
    world::{LOST_AFTER, World},
};

fn role(name: &str, slots: u32, on_loss: OnLoss) -> Role {
    Role { name: name.into(), on_loss, ..gang(slots).roles.remove(0) }
}

/// Returns a job with a chief in slot 0, a server in slot 1, and one or two workers.
fn cluster(chief: OnLoss, workers: OnLoss) -> JobSpec {
    let roles = vec![
        Role { leads: true, ..role("chief", 1, chief) },
        role("ps", 1, OnLoss::Restart),
        Role { optional_slots: 1, ..role("worker", 2, workers) },
    ];
    JobSpec { roles, ..JobSpec::default() }
}

/// Returns a world in which each slot runs on a machine of its own, and machine `e` is free.
fn running(spec: JobSpec) -> World {
    let mut world = World::new(&["a", "b", "c", "d", "e"].map(|name| (name, 1, 0)));
    world.submit(spec, &[]);
    world.run();
    world
}

fn running_slots(world: &World) -> Vec<u32> {
    let running = world.job(1).members.iter().filter(|member| member.stage == Stage::Running);
    running.map(Member::slot).sorted().collect()
}

/// Returns the slots of the last plan's members, and the slots of their peers.
fn last_plan(world: &World) -> [Vec<u32>; 2] {
    let slots = |members: &Vec<MemberAllocation>| {
        members.iter().map(|member| member.placement.slot).collect()
    };
    let mut plans = world.actions.iter().filter_map(|action| match action {
        Action::Plan(allocation) => {
            Some([&allocation.member_allocations, &allocation.peers].map(slots))
        }
        _ => None,
    });
    plans.next_back().unwrap()
}

#[test]
fn a_job_ends_with_its_leading_role_and_the_others_are_stopped() {
    let mut world = running(cluster(OnLoss::Restart, OnLoss::Replace));
    world.exit(member(1, 2), 0);
    world.run();
    assert_eq!(running_slots(&world), [0, 1, 3], "a worker that is done is not replaced");
    world.exit(member(1, 0), 0);
    world.run();
    assert_eq!(world.states(), [State::Succeeded]);
    assert!(world.job(1).is_finalized());
}

#[test]
fn a_job_with_no_leader_waits_for_all_but_followers() {
    let follower = Role { follows_checkpoint: true, ..role("evaluator", 1, OnLoss::Replace) };
    let roles = vec![role("a", 1, OnLoss::Restart), role("b", 1, OnLoss::Replace), follower];
    let mut world = running(JobSpec { roles, ..JobSpec::default() });
    for (rank, accuracy) in [(2, 0.5), (2, 0.9), (1, 0.1)] {
        let metrics = Metrics::from([("accuracy".into(), accuracy)]);
        world.send_input(Input::Reported { member: member(1, rank as usize), rank, metrics });
    }
    world.exit(member(1, 0), 0);
    world.run();
    assert_eq!(world.states(), [State::Running]);
    world.exit(member(1, 1), 0);
    world.run();
    assert_eq!((world.job(1).state(), world.job(1).metrics["accuracy"]), (State::Succeeded, 0.9));
}

#[test]
fn only_finite_values_that_count_join_a_metric_series() {
    let mut world = running(cluster(OnLoss::Restart, OnLoss::Restart));
    for (rank, step, loss) in [(0, 10.0, 0.5), (1, 11.0, 9.0), (0, 12.0, f64::NAN), (0, 12.5, 0.25)]
    {
        let metrics = Metrics::from([("step".into(), step), ("loss".into(), loss)]);
        world.scheduler.handle(Input::Reported { member: member(1, rank as usize), rank, metrics });
    }
    let points = world.scheduler.take_effects().metric_points;
    let losses = points.iter().filter(|(_, name, _)| name == "loss");
    let losses = losses.map(|(_, _, point)| (point.attempt, point.step, point.value));
    assert_eq!(losses.collect_vec(), [(1, Some(10), 0.5), (1, None, 0.25)]);
}

#[test]
fn a_late_member_is_launched_alone_with_the_running_ones_as_peers() {
    let mut world = World::new(&[("a", 3, 0), ("b", 1, 0)]);
    world.set_link("b", false);
    world.submit(cluster(OnLoss::Restart, OnLoss::Restart), &[]);
    world.run();
    assert_eq!(last_plan(&world), [vec![0, 1, 2], vec![]]);
    world.set_link("b", true);
    world.run();
    assert_eq!(last_plan(&world), [vec![3], vec![0, 1, 2]]);
    assert_eq!((running_slots(&world).len(), world.job(1).attempts.len()), (4, 1));
}

#[test]
fn a_member_that_is_killed_or_silent_follows_its_roles_rule() {
    let outcomes = [
        (OnLoss::Replace, vec![0, 1, 2, 3], 1),
        (OnLoss::Continue, vec![0, 1, 3], 1),
        (OnLoss::Restart, vec![0, 1, 2, 3], 2),
    ];
    for ((rule, slots, attempts), is_silent) in outcomes.iter().cartesian_product([false, true]) {
        let retries = u32::from(*rule == OnLoss::Restart);
        let mut world = running(JobSpec { retries, ..cluster(OnLoss::Restart, *rule) });
        if is_silent {
            world.set_link("c", false);
            world.advance_time(LOST_AFTER);
        } else {
            world.exit(member(1, 2), 137);
        }
        world.restart();
        world.run();
        assert_eq!((&running_slots(&world), &world.job(1).attempts.len()), (slots, attempts));
        world.finish();
        assert_eq!(world.states(), [State::Succeeded], "{rule:?}");
    }
}

#[test]
fn a_programs_own_failure_fails_the_job_whatever_the_rule() {
    for code in [1, 139, 255] {
        let mut world = running(cluster(OnLoss::Replace, OnLoss::Replace));
        world.exit(member(1, 3), code);
        world.run();
        world.assert_ended(1, State::Failed, "worker 1 on d");
    }
}

#[test]
fn a_lost_chief_is_replaced_until_it_has_died_early_three_times_in_a_row() {
    let mut world = running(cluster(OnLoss::Replace, OnLoss::Replace));
    for lifetime in [1, 1, 3600, 1, 1] {
        assert_eq!(running_slots(&world), [0, 1, 2, 3]);
        world.advance_time(lifetime);
        let chief = world.job(1).active_members().find(|member| member.slot() == 0).unwrap().id;
        world.exit(chief, 137);
        world.run();
    }
    world.assert_ended(1, State::Failed, "chief 0 on a was ended by signal 9");
    assert_eq!(world.job(1).attempts.len(), 1);
}

#[test]
fn a_job_cannot_continue_without_its_last_leader() {
    let mut world = running(cluster(OnLoss::Continue, OnLoss::Replace));
    world.exit(member(1, 0), 137);
    world.run();
    world.assert_ended(1, State::Failed, "chief 0");
}

#[test]
fn a_gang_waits_for_the_replacement_of_a_member_that_is_lost_during_set_up() {
    let mut world = World::new(&["a", "b", "c", "d", "e"].map(|name| (name, 1, 0)));
    world.submit(cluster(OnLoss::Restart, OnLoss::Continue), &[]);
    world.set_link("c", false);
    world.run();
    assert!(running_slots(&world).is_empty());
    world.advance_time(LOST_AFTER);
    world.run();
    assert_eq!(last_plan(&world), [vec![0, 1, 2, 3], vec![]]);
    assert_eq!(world.job(1).attempts.len(), 1);
}

#[test]
fn a_finished_job_does_without_the_outputs_of_a_silent_server() {
    let mut world = running(with_outputs(cluster(OnLoss::Restart, OnLoss::Restart)));
    world.set_link("b", false);
    world.exit(member(1, 0), 0);
    world.advance_time(LOST_AFTER);
    world.run();
    assert_eq!(world.states(), [State::Succeeded]);
}

#[test]
fn roles_that_fit_one_by_one_but_not_together_are_refused() {
    let mut world = World::new(&[("a", 2, 0)]);
    world.submit(cluster(OnLoss::Restart, OnLoss::Restart), &[]);
    world.assert_ended(1, State::Failed, "the machines cannot provide");
}
