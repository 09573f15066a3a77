//! Tests that the scheduler refuses a policy's invalid placements.

use schedhost_core::{
    Decision, Input, JobId, JobSpec, MachineRules, Placement, PlacementError, Submission,
};

use crate::{
    gang, with_gpus,
    world::{RULES, World},
};

/// Places each `(slot, machine, devices)` of job 1, and returns the scheduler's error.
fn refusal(spec: JobSpec, placements: &[(u32, &str, &[u32])]) -> PlacementError {
    let mut world = World::new(&[("big", 8, 4), ("small", 1, 1), ("away", 8, 2), ("kept", 8, 2)]);
    world.set_link("away", false);
    world.send_input(Input::DevicesInUse("big".into(), [(3, "alice".into())].into()));
    let scheduler = &mut world.scheduler;
    scheduler.register_machine("kept", MachineRules { reserved: true, ..RULES });
    let submission = Submission { specs: vec![spec], max_parallel: None, after: vec![] };
    scheduler.submit(vec![submission], |_| None);
    let placements = placements.iter().map(|&(slot, machine, devices)| Placement {
        slot,
        machine: machine.into(),
        devices: devices.into(),
    });
    let refusal = scheduler.decide(Decision::Start(JobId(1), placements.collect())).unwrap_err();
    assert!(
        scheduler
            .machines()
            .all(|machine| machine.claimed_cpus == 0 && machine.claimed_devices.is_empty())
    );
    assert_eq!(scheduler.take_effects().actions, []);
    refusal
}

#[test]
fn a_job_that_is_unknown_running_or_held_back_is_not_waiting() {
    let mut world = World::new(&[("a", 8, 0)]);
    world.submit(gang(1), &[]);
    world.submit(gang(1), &[1]);
    for id in [1, 2, 3].map(JobId) {
        let at = Placement { machine: "a".into(), ..Placement::default() };
        let answer = world.scheduler.decide(Decision::Start(id, vec![at]));
        assert_eq!(answer, Err(PlacementError::NotWaiting(id)));
    }
}

#[test]
fn a_gang_is_placed_whole_with_each_slot_once() {
    for slots in [&[][..], &[0], &[0, 0], &[0, 2], &[0, 1, 1]] {
        let placements: Vec<_> = slots.iter().map(|&slot| (slot, "big", &[][..])).collect();
        assert!(
            matches!(refusal(gang(2), &placements), PlacementError::WrongSlots { .. }),
            "{slots:?}"
        );
    }
}

#[test]
fn a_member_that_does_not_fit_undoes_the_claims_before_it() {
    let mut spec = with_gpus(1, gang(2));
    spec.roles[0].needs.memory_mib = 600;
    for (machine, devices, expected) in [
        ("atlantis", &[0][..], "not a reachable machine"),
        ("away", &[0], "not a reachable machine"),
        ("kept", &[0], "may not use"),
        ("small", &[0], "too few CPUs"),
        ("big", &[], "number of devices"),
        ("big", &[0, 1], "number of devices"),
        ("big", &[9], "no such suitable device"),
        ("big", &[3], "no such suitable device"),
    ] {
        let message = refusal(spec.clone(), &[(0, "small", &[0]), (1, machine, devices)]);
        assert!(message.to_string().contains(expected), "{message}");
    }
    let twice = [(0, "big", &[0][..]), (1, "big", &[0])];
    assert!(refusal(spec, &twice).to_string().contains("too little memory"));
    assert!(refusal(with_gpus(1, gang(2)), &twice).to_string().contains("no such suitable"));
    assert!(refusal(with_gpus(2, gang(1)), &[(0, "big", &[0, 0])]).to_string().contains("number"));
}
