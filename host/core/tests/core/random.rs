//! Random histories. The world checks its invariants at every step.

use std::time::Duration;

use fastrand::Rng;
use schedhost_core::{Action, Input, JobSpec, OnLoss, Role, Signal, Stage};

use crate::{gang, local_sgd, with_gpus, with_outputs, world::World};

const MACHINES: [(&str, u32, u32); 3] = [("a", 2, 2), ("b", 3, 1), ("c", 1, 0)];

#[test]
fn whatever_happens_every_job_settles_and_every_claim_is_freed() {
    let mut rounds = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let (mut rng, mut world) = (Rng::with_seed(seed), World::new(&MACHINES));
        for _ in 0..300 {
            disturb(&mut world, &mut rng);
        }
        MACHINES.iter().for_each(|(name, ..)| world.set_link(name, true));
        world.finish();
        let unsettled = world.stored.values().find(|job| !job.is_settled());
        assert!(unsettled.is_none(), "{unsettled:#?}");
        assert_eq!(world.scheduler.jobs().count(), 0);
        assert!(world.scheduler.machines().all(|machine| machine.claimed_cpus == 0));
        rounds += world.rounds.len();
    }
    assert!(rounds > 200, "only {rounds} rounds were reached");
}

fn disturb(world: &mut World, rng: &mut Rng) {
    let count = world.stored.len() as u64;
    if count == 0 {
        return world.submit(spec(rng), &[]);
    }
    let job = rng.u64(1..=count);
    match rng.u32(..100) {
        0 => world.sweep(spec(rng), 3, rng.u32(1..3)),
        1 => world.submit(spec(rng), &[job]),
        2..4 => world.submit(spec(rng), &[]),
        4..6 => world.signal(job, [Signal::Term, Signal::Kill, Signal::Usr1][rng.usize(..3)]),
        6..9 => world.resume(job),
        9..11 => world.restart(),
        11..16 => world.set_link(MACHINES[rng.usize(..3)].0, rng.u8(..3) > 0),
        16..22 => world.pass(rng.u64(..50)),
        22..28 => end_a_process(world, rng),
        28..36 => repeat_an_answer(world, rng),
        36..40 => drop(world.preempt(job)),
        _ => answer(world, rng),
    }
}

fn spec(rng: &mut Rng) -> JobSpec {
    let slots = rng.u32(1..4);
    let spec = if rng.bool() { gang(slots) } else { local_sgd(slots, rng.u32(1..4)) };
    let mut spec = with_gpus(rng.u32(..2), if rng.bool() { with_outputs(spec) } else { spec });
    spec.roles[0].needs.gpu_share = rng.u32(1..3) * 500;
    if let Some(sgd) = &mut spec.local_sgd {
        sgd.overlap = sgd.rounds > 2;
    }
    if spec.local_sgd.is_none() && rng.bool() {
        let rules = [OnLoss::Restart, OnLoss::Replace, OnLoss::Continue];
        let mut role = |slots| {
            let (on_loss, optional_slots) = (rules[rng.usize(..3)], rng.u32(..slots));
            Role { slots, optional_slots, on_loss, leads: rng.bool(), ..gang(1).roles.remove(0) }
        };
        spec.roles = vec![role(1), role(slots)];
    }
    let mut limit = || (rng.u8(..4) == 0).then(|| Duration::from_secs(rng.u64(1..200)));
    JobSpec { max_wait: limit(), max_run: limit(), retries: rng.u32(..3), ..spec }
}

fn end_a_process(world: &mut World, rng: &mut Rng) {
    let members = world.stored.values().flat_map(|job| &job.members);
    let running = members.filter(|m| m.stage == Stage::Running && world.is_in_reach(m.id));
    if let Some(id) = rng.choice(running.map(|member| member.id).collect::<Vec<_>>()) {
        world.exit(id, [0, 0, 1, 137, 137][rng.usize(..5)]);
    }
}

/// Answers again a recent action that has been answered, or that nobody waits for any more.
fn repeat_an_answer(world: &mut World, rng: &mut Rng) {
    let recent = &world.asked[world.asked.len().saturating_sub(20)..];
    if let Some(action) = rng.choice(recent).filter(|a| !world.pending.contains(a)).cloned() {
        world.outcome(action).into_iter().for_each(|input| world.tell(input));
    }
}

fn answer(world: &mut World, rng: &mut Rng) {
    let doable = (0..world.pending.len()).filter(|&index| world.can_do(&world.pending[index]));
    let Some(index) = rng.choice(doable.collect::<Vec<_>>()) else { return };
    if rng.u8(..25) > 0 {
        return world.answer(index);
    }
    let action = world.pending.remove(index);
    let why = || "bad luck".to_owned();
    let inputs = match action {
        Action::Prepare(member) | Action::Start(member) => {
            vec![Input::Faulted { member, reason: why(), exit_code: None }]
        }
        action => world.outcome(action),
    };
    for input in inputs {
        world.tell(match input {
            Input::Planned(members, _) => Input::Planned(members, Err(why())),
            Input::Released(member, _) => Input::Released(member, Err(why())),
            Input::Gathered(job, _) => Input::Gathered(job, Err(why())),
            Input::Shared(member, _) => Input::Shared(member, Err(why())),
            Input::Trained { member, round, .. } => {
                Input::Trained { member, round, result: Err(why()) }
            }
            Input::Averaged { job, round, .. } => {
                Input::Averaged { job, round, left_out: Err(why()) }
            }
            other => other,
        });
    }
}
