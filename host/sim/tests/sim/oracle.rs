//! Each policy against its textbook rule, written as plainly as can be, on random traces that are
//! full of ties and jobs of no length.

use fastrand::Rng;
use itertools::Itertools;
use schedhost_sim::{Cluster, Delays, replay};
use serde_json::{Value, json};

use crate::{arrival, policy};

/// In GPU-milliseconds.
const SPLITS: [u64; 2] = [7000, 20_000];

/// Times are in milliseconds.
#[derive(Clone, Debug, Default)]
struct Job {
    at: u64,
    duration: u64,
    gpus: u32,
    left: u64,
    runs: bool,
    queue: usize,
    row: usize,
    stints: usize,
}

impl Job {
    fn service(&self) -> u64 {
        (self.duration - self.left) * u64::from(self.gpus)
    }
}

/// Sets `runs` on the unfinished jobs, whose order is the rule's own to keep.
type Rule = fn(&mut [Job], u32);

fn fifo(jobs: &mut [Job], gpus: u32) {
    let mut free = gpus - jobs.iter().filter(|job| job.runs).map(|job| job.gpus).sum::<u32>();
    for job in jobs.iter_mut().filter(|job| !job.runs) {
        let Some(rest) = free.checked_sub(job.gpus) else { return };
        (free, job.runs) = (rest, true);
    }
}

fn easy(jobs: &mut [Job], gpus: u32) {
    fifo(jobs, gpus);
    let Some(head) = jobs.iter().find(|job| !job.runs).map(|job| job.gpus) else { return };
    let running = || jobs.iter().filter(|job| job.runs);
    let free_after = |time| gpus - running().filter(|j| j.left > time).map(|j| j.gpus).sum::<u32>();
    let shadow =
        running().map(|job| job.left).filter(|&end| free_after(end) >= head).min().unwrap();
    let mut spare = free_after(shadow) - head;
    let mut free = gpus - running().map(|job| job.gpus).sum::<u32>();
    for job in jobs.iter_mut().filter(|job| !job.runs) {
        if job.gpus <= free && (job.left <= shadow || job.gpus <= spare) {
            (free, job.runs) = (free - job.gpus, true);
            spare -= if job.left <= shadow { 0 } else { job.gpus };
        }
    }
}

fn share_out(jobs: &mut [Job], mut free: u32) {
    for job in jobs {
        job.runs = job.gpus <= free;
        free -= if job.runs { job.gpus } else { 0 };
    }
}

fn srtf(jobs: &mut [Job], gpus: u32) {
    jobs.sort_by_key(|job| (job.left, job.at, job.row));
    share_out(jobs, gpus);
}

fn las(jobs: &mut [Job], gpus: u32) {
    let due = |job: &Job| SPLITS.iter().filter(|&&split| split <= job.service()).count();
    jobs.sort_by_key(|job| (due(job), (job.queue < due(job)).then_some((job.at, job.row))));
    jobs.iter_mut().for_each(|job| job.queue = due(job));
    share_out(jobs, gpus);
    jobs.sort_by_key(|job| (job.queue, !job.runs));
}

/// Each job's end and number of stints, in the order of submission. A decision at every tick is
/// the same as one at every event, since none of the rules changes its mind in between.
fn expect(rule: Rule, trace: &[Job], gpus: u32, tick: u64) -> Vec<(u64, usize)> {
    let mut coming = trace.iter().cloned().sorted_by_key(|job| job.at).peekable();
    let (mut now, mut jobs, mut ended) = (0, Vec::<Job>::new(), Vec::new());
    while ended.len() < trace.len() {
        ended.extend(jobs.extract_if(.., |job| job.runs && job.left == 0).map(|job| (job, now)));
        jobs.extend(coming.peeking_take_while(|job| job.at == now));
        let ran = jobs.iter().filter(|job| job.runs).map(|job| job.row).collect_vec();
        rule(&mut jobs, gpus);
        jobs.iter_mut()
            .filter(|job| job.runs && !ran.contains(&job.row))
            .for_each(|job| job.stints += 1);
        if !jobs.iter().any(|job| job.runs && job.left == 0) {
            now += tick;
            jobs.iter_mut().filter(|job| job.runs).for_each(|job| job.left -= tick);
        }
    }
    ended.sort_by_key(|(job, _)| (job.at, job.row));
    ended.into_iter().map(|(job, end)| (end, job.stints)).collect()
}

fn agrees(name: &str, settings: Value, rule: Rule, ticks: &[u64]) {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let (gpus, tick, spread) =
            (rng.u32(1..12), ticks[rng.usize(..ticks.len())], rng.u64(1..150));
        let job = |row| {
            let (at, duration) = (rng.u64(..spread) * tick, rng.u64(..25).saturating_sub(2) * tick);
            let gpus = rng.u32(1..=gpus).min(rng.u32(1..=gpus));
            Job { at, duration, gpus, left: duration, row, ..Job::default() }
        };
        let trace = (0..40).map(job).collect_vec();
        let arrivals =
            trace.iter().map(|job| arrival(job.at, job.duration, job.gpus)).collect_vec();
        let (cluster, policy) = (Cluster::pool(gpus).unwrap(), policy(name, settings.clone()));
        let outcome = replay(&arrivals, &cluster, policy, Delays::default()).unwrap();
        let found = outcome.jobs.iter().map(|(_, job)| (job.finished.unwrap().0, job.stints.len()));
        assert_eq!(found.collect_vec(), expect(rule, &trace, gpus, tick), "seed {seed}");
    }
}

#[test]
fn fifo_agrees() {
    agrees("fifo", json!({}), fifo, &[1000, 1, 333]);
}

#[test]
fn priority_among_equals_is_fifo() {
    agrees("priority", json!({}), fifo, &[1000]);
}

#[test]
fn backfill_agrees() {
    agrees("backfill", json!({}), easy, &[1000, 1, 333]);
}

#[test]
fn srtf_agrees() {
    agrees("srtf", json!({}), srtf, &[1000, 1, 333]);
}

#[test]
fn las_agrees() {
    agrees("las", json!({ "thresholds": SPLITS.map(|split| split / 1000) }), las, &[1000]);
}
