//! Runs the scheduler, the provisioner and the store in a simulated world that injects random
//! faults and keeps its own account of what really happened. One seed always produces the same
//! history: see docs/contributing/faults.md.
//!
//! `host`, `member_runners`, `external_runner`, `links` and `plugins` model the runtime, so their
//! state is lost in a crash. `disk`, `machines`, `provider`, `external_scheduler` and `user` model
//! everything that survives a crash. `faults` injects faults, and `invariants`, `results` and
//! `external_checks` check the outcome.

mod disk;
mod external_checks;
mod external_runner;
mod external_scheduler;
mod faults;
mod host;
mod invariants;
mod links;
mod machines;
mod member_runners;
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
use world::{Counter, Counters};

/// This variable holds a range such as `0..100000`, or one seed, whose history is then printed.
const SEEDS_VARIABLE: &str = "SCHEDHOST_TEST_SEEDS";
const DEFAULT_SEEDS: Range<u64> = 0..300;
/// The default seeds may miss these events, which are expected only of `MANY_SEEDS` or more.
const RARE: [Counter; 2] = [Counter::StopsAtExpiry, Counter::ParkedMachines];
const MANY_SEEDS: u64 = 20_000;
/// The test starts no more seeds after this many failures.
const MAX_FAILURES: usize = 30;

#[test]
fn no_history_breaks_an_invariant() {
    let seeds =
        env::var(SEEDS_VARIABLE).map_or(DEFAULT_SEEDS, |text| match text.split_once("..") {
            Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
            None => text.parse().map(|seed: u64| seed..seed + 1).unwrap(),
        });
    let count = seeds.end - seeds.start;
    let next_seed = AtomicU64::new(seeds.start);
    let total = Mutex::new(Counters::default());
    let failures = Mutex::new(Vec::new());
    let work = || {
        while let seed = next_seed.fetch_add(1, Relaxed)
            && seed < seeds.end
            && failures.lock().unwrap().len() < MAX_FAILURES
        {
            match catch_unwind(|| World::simulate(seed, count == 1).counters) {
                Ok(counters) => total.lock().unwrap().merge(&counters),
                Err(panic) => failures.lock().unwrap().push((seed, panic_message(&*panic))),
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });

    let failures = failures.into_inner().unwrap();
    let mut lines = failures.iter().sorted().map(|(seed, why)| {
        format!("seed {seed}: {why}\n    replay: cargo xtask faults simulate --seed {seed}")
    });
    assert!(failures.is_empty(), "\n{}", lines.join("\n"));

    let total = total.into_inner().unwrap();
    println!("{count} seeds held every invariant, through:\n{total}");
    if count >= DEFAULT_SEEDS.end {
        let is_due = |counter: &&Counter| count >= MANY_SEEDS || !RARE.contains(counter);
        let due = Counter::ALL.iter().filter(is_due);
        let unseen = due.filter(|&&counter| total.get(counter) == 0).collect_vec();
        assert!(unseen.is_empty(), "the seeds prove nothing about {unseen:?}");
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 1..10 {
        let [first, second] = [(); 2].map(|()| World::simulate(seed, false));
        assert_eq!((first.now, &first.counters), (second.now, &second.counters));
        assert!(first.disk.jobs == second.disk.jobs && first.disk.rentals == second.disk.rentals);
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> String {
    let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
    literal.or_else(|| panic.downcast_ref().cloned()).unwrap_or_default()
}
