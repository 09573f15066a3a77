//! Tests of attempts: how a gang starts, why it ends, and what an unreachable machine does to it.

use std::time::Duration;

use schedhost_core::{Action, Input, JobId, JobSpec, MachineRules, Signal, State::*};

use crate::{
    gang, member, with_outputs,
    world::{LOST_AFTER, RULES, World},
};

/// Returns a world in which job 1 runs on machines a and then b, which have one CPU each.
fn running(spec: JobSpec) -> World {
    let mut world = World::new(&[("a", 1, 0), ("b", 1, 0)]);
    world.submit(spec, &[]);
    world.run();
    world
}

#[test]
fn a_gang_starts_when_its_last_member_is_prepared() {
    let mut world = World::new(&[("a", 2, 0)]);
    world.submit(gang(2), &[]);
    world.run_except(|action| *action == Action::Prepare(member(1, 1)));
    assert_eq!(world.actions.len(), 2);
    world.finish();
    assert_eq!(world.states(), [Succeeded]);
}

#[test]
fn the_first_rank_to_fail_is_named_even_if_it_is_heard_of_last() {
    let mut world = running(gang(2));
    world.exit_unseen(member(1, 1), 7);
    world.advance_time(1);
    world.exit(member(1, 0), 1);
    world.run();
    world.assert_ended(1, Failed, "rank 1 on b exited with code 7");
}

#[test]
fn retries_run_out() {
    let mut world = running(JobSpec { retries: 2, ..gang(1) });
    for index in 0..3 {
        world.exit(member(1, index), 1);
        world.run();
        world.restart();
    }
    assert_eq!((world.states(), world.job(1).attempts.len()), (vec![Failed], 3));
}

#[test]
fn a_cancelled_job_is_not_retried_and_keeps_the_strongest_signal() {
    let mut world = running(JobSpec { retries: 2, ..gang(1) });
    world.signal(1, Signal::Usr1);
    assert!(world.job(1).is_in_progress());
    world.signal(1, Signal::Kill);
    world.signal(1, Signal::Term);
    world.restart();
    assert_eq!(world.pending, [Action::Stop(member(1, 0), Signal::Kill)]);
    world.run();
    world.assert_ended(1, Cancelled, "killed");
}

#[test]
fn a_cancel_after_a_failure_stops_the_retries() {
    let mut world = running(JobSpec { retries: 2, ..gang(2) });
    world.exit(member(1, 0), 1);
    world.signal(1, Signal::Term);
    world.run();
    world.assert_ended(1, Failed, "rank 0");
}

#[test]
fn max_run_is_measured_by_the_machine_whatever_the_hosts_clock_does() {
    for (has_timed_out, state, why) in [(false, Succeeded, ""), (true, Failed, "max_run of 10s")] {
        let mut world = running(JobSpec { max_run: Some(Duration::from_secs(10)), ..gang(1) });
        world.advance_time(7200);
        world.run();
        assert_eq!(world.states(), [Running]);
        if has_timed_out {
            world.send_input(Input::TimedOut(member(1, 0), world.now));
        }
        // A program that handles the signal may exit cleanly.
        world.exit(member(1, 0), 0);
        world.run();
        world.assert_ended(1, state, why);
    }
}

#[test]
fn max_run_ends_a_job_whose_machine_stays_unreachable() {
    for limit in [1, 2 * LOST_AFTER] {
        let mut world = running(JobSpec { max_run: Some(Duration::from_secs(limit)), ..gang(1) });
        world.set_link("a", false);
        world.advance_time(limit.max(LOST_AFTER) - 1);
        world.run();
        assert_eq!(world.states(), [Running]);
        world.advance_time(1);
        world.run();
        world.assert_ended(1, Failed, "max_run");
    }
}

#[test]
fn a_short_outage_costs_nothing() {
    let mut world = running(gang(2));
    for _ in 0..2 {
        world.set_link("b", false);
        world.advance_time(LOST_AFTER - 1);
        world.set_link("b", true);
    }
    world.finish();
    assert_eq!(world.states(), [Succeeded]);
}

#[test]
fn a_lost_member_is_retried_elsewhere_and_keeps_its_claim_until_contact() {
    let mut world = running(JobSpec { retries: 1, ..gang(1) });
    world.set_link("a", false);
    world.advance_time(LOST_AFTER);
    world.exit(member(1, 0), 1);
    world.finish();
    assert!(world.states() == [Succeeded] && !world.job(1).is_finalized());
    world.restart();
    world.set_link("a", true);
    world.run();
    assert!(world.job(1).is_finalized());
}

#[test]
fn a_new_lost_after_applies_to_an_outage_under_way() {
    let mut world = running(JobSpec { retries: 1, ..gang(1) });
    world.set_link("a", false);
    world
        .scheduler
        .register_machine("a", MachineRules { lost_after: RULES.lost_after * 2, ..RULES });
    world.advance_time(LOST_AFTER);
    assert!(!world.job(1).members[0].lost);
    world.advance_time(LOST_AFTER);
    assert!(world.job(1).members[0].lost);
}

#[test]
fn a_member_that_nothing_could_replace_is_awaited_however_long() {
    for has_ended in [false, true] {
        let mut world = running(with_outputs(gang(1)));
        if has_ended {
            world.exit(member(1, 0), 0);
        }
        world.set_link("a", false);
        world.advance_time(LOST_AFTER * 100);
        assert!(world.scheduler.why_waiting(JobId(1)).unwrap().contains("a, which is unreachable"));
        world.set_link("a", true);
        world.finish();
        assert_eq!((world.states(), world.job(1).attempts.len()), (vec![Succeeded], 1));
    }
}

#[test]
fn a_gang_that_has_failed_does_not_wait_for_a_member_long_silent() {
    let mut world = running(gang(2));
    world.set_link("a", false);
    world.advance_time(LOST_AFTER * 2);
    world.exit(member(1, 1), 3);
    world.run();
    world.assert_ended(1, Failed, "code 3");
}

#[test]
fn a_machine_lost_during_set_up_uses_up_no_retry() {
    let mut world = World::new(&[("a", 1, 0), ("b", 1, 0)]);
    world.submit(gang(1), &[]);
    world.set_link("a", false);
    world.advance_time(LOST_AFTER);
    world.finish();
    assert_eq!((world.states(), world.job(1).attempts.len()), (vec![Succeeded], 2));
}

#[test]
fn a_cancel_does_not_wait_for_a_silent_machine() {
    let mut world = running(gang(1));
    world.set_link("a", false);
    world.signal(1, Signal::Term);
    world.assert_ended(1, Cancelled, "killed");
    assert_eq!(world.pending, [Action::Stop(member(1, 0), Signal::Kill)]);
}

#[test]
fn success_needs_the_outputs_to_be_downloaded() {
    let faults: [fn(&mut World); 3] = [
        |world| world.send_input(Input::Released(member(1, 0), Err("no outputs".into()))),
        |world| {
            world.run_except(|action| matches!(action, Action::Gather(_)));
            world.send_input(Input::Gathered(JobId(1), Err("no outputs".into())));
        },
        |world| {
            world.set_link("a", false);
            world.signal(1, Signal::Term);
        },
    ];
    for fault in faults {
        let mut world = running(with_outputs(gang(1)));
        world.exit(member(1, 0), 0);
        fault(&mut world);
        world.run();
        world.assert_ended(1, Failed, "outputs");
    }
}

#[test]
fn a_late_clean_exit_does_not_make_up_for_a_lost_members_outputs() {
    let mut world = running(JobSpec { retries: 1, ..with_outputs(gang(2)) });
    world.exit(member(1, 0), 0);
    world.exit_unseen(member(1, 1), 0);
    world.set_link("a", false);
    world.advance_time(LOST_AFTER);
    world.run();
    let ending = world.job(1).attempts[0].ending().unwrap();
    assert!(
        ending.state() == Failed
            && ending.reason_text().unwrap().contains("worker 0 on a was lost")
    );
}

#[test]
fn outputs_that_a_stopped_member_could_not_send_rule_out_no_retry() {
    let mut world = running(with_outputs(JobSpec { retries: 1, ..gang(2) }));
    world.exit(member(1, 0), 1);
    world.exit(member(1, 1), 0);
    world.send_input(Input::Released(member(1, 1), Err("disk full".into())));
    world.finish();
    assert_eq!((world.states(), world.job(1).attempts.len()), (vec![Succeeded], 2));
}
