//! Compares each policy with a plain implementation of its textbook rule, on random traces that are
//! full of ties and jobs of zero length.

use fastrand::Rng;
use itertools::Itertools;
use schedhost_sim::{Cluster, Delays, replay};
use serde_json::{Value, json};

use crate::{arrival, policy};

/// The thresholds between the queues of LAS, in GPU-milliseconds.
const LAS_THRESHOLDS: [u64; 2] = [7000, 20_000];

/// A job in the reference implementation. Times are in milliseconds.
#[derive(Clone, Debug, Default)]
struct Job {
    at: u64,
    duration: u64,
    gpus: u32,
    left: u64,
    runs: bool,
    queue: usize,
    row: usize,
    intervals: usize,
}

impl Job {
    fn service(&self) -> u64 {
        (self.duration - self.left) * u64::from(self.gpus)
    }
}

/// A reference rule, which sets `runs` on the unfinished jobs. It may reorder them, and that order
/// is kept for its next call.
type Rule = fn(&mut [Job], u32);

fn fifo(jobs: &mut [Job], gpus: u32) {
    let mut free = gpus - jobs.iter().filter(|job| job.runs).map(|job| job.gpus).sum::<u32>();
    for job in jobs.iter_mut().filter(|job| !job.runs) {
        let Some(rest) = free.checked_sub(job.gpus) else { return };
        free = rest;
        job.runs = true;
    }
}

fn easy_backfill(jobs: &mut [Job], gpus: u32) {
    fifo(jobs, gpus);
    let Some(head) = jobs.iter().find(|job| !job.runs).map(|job| job.gpus) else { return };
    let running = || jobs.iter().filter(|job| job.runs);
    let free_after = |time| gpus - running().filter(|j| j.left > time).map(|j| j.gpus).sum::<u32>();
    let shadow =
        running().map(|job| job.left).filter(|&end| free_after(end) >= head).min().unwrap();
    let mut extra_gpus = free_after(shadow) - head;
    let mut free = gpus - running().map(|job| job.gpus).sum::<u32>();
    for job in jobs.iter_mut().filter(|job| !job.runs) {
        if job.gpus <= free && (job.left <= shadow || job.gpus <= extra_gpus) {
            free -= job.gpus;
            job.runs = true;
            extra_gpus -= if job.left <= shadow { 0 } else { job.gpus };
        }
    }
}

fn allocate_in_order(jobs: &mut [Job], mut free: u32) {
    for job in jobs {
        job.runs = job.gpus <= free;
        free -= if job.runs { job.gpus } else { 0 };
    }
}

fn srtf(jobs: &mut [Job], gpus: u32) {
    jobs.sort_by_key(|job| (job.left, job.at, job.row));
    allocate_in_order(jobs, gpus);
}

fn las(jobs: &mut [Job], gpus: u32) {
    let due_queue =
        |job: &Job| LAS_THRESHOLDS.iter().filter(|&&threshold| threshold <= job.service()).count();
    jobs.sort_by_key(|job| {
        (due_queue(job), (job.queue < due_queue(job)).then_some((job.at, job.row)))
    });
    jobs.iter_mut().for_each(|job| job.queue = due_queue(job));
    allocate_in_order(jobs, gpus);
    jobs.sort_by_key(|job| (job.queue, !job.runs));
}

/// Returns each job's end time and number of work intervals, in the order of submission. Deciding
/// at every tick equals deciding at every event, since no rule changes its choice between events.
fn reference_results(rule: Rule, trace: &[Job], gpus: u32, tick: u64) -> Vec<(u64, usize)> {
    let mut coming = trace.iter().cloned().sorted_by_key(|job| job.at).peekable();
    let mut now = 0;
    let mut jobs = Vec::<Job>::new();
    let mut ended = Vec::new();
    while ended.len() < trace.len() {
        ended.extend(jobs.extract_if(.., |job| job.runs && job.left == 0).map(|job| (job, now)));
        jobs.extend(coming.peeking_take_while(|job| job.at == now));
        let ran = jobs.iter().filter(|job| job.runs).map(|job| job.row).collect_vec();
        rule(&mut jobs, gpus);
        for job in jobs.iter_mut().filter(|job| job.runs && !ran.contains(&job.row)) {
            job.intervals += 1;
        }
        if !jobs.iter().any(|job| job.runs && job.left == 0) {
            now += tick;
            jobs.iter_mut().filter(|job| job.runs).for_each(|job| job.left -= tick);
        }
    }
    ended.sort_by_key(|(job, _)| (job.at, job.row));
    ended.into_iter().map(|(job, end)| (end, job.intervals)).collect()
}

fn assert_matches_reference(name: &str, settings: Value, rule: Rule, ticks: &[u64]) {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let gpus = rng.u32(1..12);
        let tick = ticks[rng.usize(..ticks.len())];
        let spread = rng.u64(1..150);
        let job = |row| {
            let at = rng.u64(..spread) * tick;
            let duration = rng.u64(..25).saturating_sub(2) * tick;
            let gpus = rng.u32(1..=gpus).min(rng.u32(1..=gpus));
            Job { at, duration, gpus, left: duration, row, ..Job::default() }
        };
        let trace = (0..40).map(job).collect_vec();
        let arrivals =
            trace.iter().map(|job| arrival(job.at, job.duration, job.gpus)).collect_vec();
        let cluster = Cluster::pool(gpus).unwrap();
        let policy = policy(name, settings.clone());
        let outcome = replay(&arrivals, &cluster, policy, Delays::default()).unwrap();
        let found =
            outcome.jobs.iter().map(|(_, job)| (job.finished.unwrap().0, job.intervals.len()));
        assert_eq!(found.collect_vec(), reference_results(rule, &trace, gpus, tick), "seed {seed}");
    }
}

#[test]
fn fifo_agrees() {
    assert_matches_reference("fifo", json!({}), fifo, &[1000, 1, 333]);
}

#[test]
fn priority_among_equals_is_fifo() {
    assert_matches_reference("priority", json!({}), fifo, &[1000]);
}

#[test]
fn backfill_agrees() {
    assert_matches_reference("backfill", json!({}), easy_backfill, &[1000, 1, 333]);
}

#[test]
fn srtf_agrees() {
    assert_matches_reference("srtf", json!({}), srtf, &[1000, 1, 333]);
}

#[test]
fn las_agrees() {
    assert_matches_reference(
        "las",
        json!({ "thresholds": LAS_THRESHOLDS.map(|threshold| threshold / 1000) }),
        las,
        &[1000],
    );
}
