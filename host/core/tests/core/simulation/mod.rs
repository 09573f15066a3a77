//! The scheduler, the provisioner and the store in a world that goes wrong at random, and that
//! keeps its own account of what really happened. One seed gives one history: see docs/faults.md.
//!
//! `host`, `duties`, `links` and `plugins` play the runtime, and die with it. `disk`, `machines`,
//! `provider` and `user` are the world outside, `mishaps` disturbs it, and `invariants` and
//! `results` judge.

mod disk;
mod duties;
mod host;
mod invariants;
mod links;
mod machines;
mod mishaps;
mod plugins;
mod provider;
mod results;
mod user;
mod world;

use std::{
    any::Any,
    env,
    ops::Range,
    panic::catch_unwind,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use itertools::Itertools;
pub use provider::{CLOUD, PRICE, RULES};
pub use world::World;
use world::{Sight, Tally};

/// A range such as `0..100000`, or one seed, whose history is then printed.
const SEEDS: &str = "SCHEDHOST_TEST_SEEDS";
const USUAL_SEEDS: Range<u64> = 0..300;
/// After so many failures, no more seeds are begun.
const ENOUGH_FAILURES: usize = 30;

#[test]
fn no_history_breaks_an_invariant() {
    let seeds = env::var(SEEDS).map_or(USUAL_SEEDS, |text| match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed: u64| seed..seed + 1).unwrap(),
    });
    let count = seeds.end - seeds.start;
    let (next, total) = (AtomicU64::new(seeds.start), Mutex::new(Tally::default()));
    let failures = Mutex::new(Vec::new());
    let work = || {
        while let seed = next.fetch_add(1, Relaxed)
            && seed < seeds.end
            && failures.lock().unwrap().len() < ENOUGH_FAILURES
        {
            match catch_unwind(|| World::history(seed, count == 1).tally) {
                Ok(tally) => total.lock().unwrap().add(&tally),
                Err(panic) => failures.lock().unwrap().push((seed, message(&*panic))),
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().unwrap().get()).for_each(|_| _ = scope.spawn(work));
    });

    let failures = failures.into_inner().unwrap();
    let mut lines = failures.iter().sorted().map(|(seed, why)| {
        format!("seed {seed}: {why}\n    replay: cargo xtask faults simulate --seed {seed}")
    });
    assert!(failures.is_empty(), "\n{}", lines.join("\n"));

    let total = total.into_inner().unwrap();
    println!("{count} seeds held every invariant, through:\n{total}");
    if count >= USUAL_SEEDS.end {
        let unseen = Sight::ALL.iter().filter(|&&sight| total.of(sight) == 0).collect_vec();
        assert!(unseen.is_empty(), "the seeds prove nothing about {unseen:?}");
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 1..10 {
        let [first, second] = [(); 2].map(|()| World::history(seed, false));
        assert_eq!((first.now, &first.tally), (second.now, &second.tally));
        assert!(first.disk.jobs == second.disk.jobs && first.disk.rentals == second.disk.rentals);
    }
}

fn message(panic: &(dyn Any + Send)) -> String {
    let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
    literal.or_else(|| panic.downcast_ref().cloned()).unwrap_or_default()
}
