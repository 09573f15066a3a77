//! Spreads work over threads, without making its outcome depend on their timing.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

/// More threads than this would only wait for memory and for the output file's lock.
const MAX_THREADS: usize = 8;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS));

/// Applies `work` to the items on up to `max_threads` threads, which take them in order. Returns
/// the outcomes in order, or the error of the first item that has one.
pub(crate) fn try_map<I: Sync, T: Send, E: Send>(
    items: &[I],
    max_threads: usize,
    work: impl Fn(&I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let next = AtomicUsize::new(0);
    let take_items = || {
        let mut outcomes = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return outcomes };
            let outcome = work(item);
            if outcome.is_err() {
                // Every earlier item has been taken, so the first error is among the outcomes.
                next.store(items.len(), Ordering::Relaxed);
            }
            outcomes.push((index, outcome));
        }
    };
    let mut outcomes = thread::scope(|scope| {
        // A thread that cannot be started leaves its share to the others.
        let start = |_| thread::Builder::new().spawn_scoped(scope, take_items).ok();
        let helpers = Vec::from_iter((1..max_threads.min(*THREADS)).filter_map(start));
        let mut outcomes = take_items();
        for helper in helpers {
            outcomes.extend(helper.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        }
        outcomes
    });
    outcomes.sort_by_key(|&(index, _)| index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}
