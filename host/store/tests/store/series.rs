//! The series of a job's metrics are appended to, thinned, and kept apart from the job's records.

use std::{
    fs,
    ops::Range,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use itertools::Itertools;
use schedhost_core::{Effects, JobId, MetricPoint, Signal, Timestamp};
use schedhost_store::{Error, MetricSeries, Store};
use tempfile::tempdir;

use crate::{commit_jobs, flushes, open, queue};

fn point(step: u64) -> MetricPoint {
    MetricPoint {
        at: Timestamp(step * 1000),
        attempt: 1,
        step: Some(step),
        value: step as f64 / 8.0,
    }
}

/// Commits points together with their job, as the scheduler does.
fn commit_points(store: &Store, job: u64, points: impl IntoIterator<Item = (String, MetricPoint)>) {
    let jobs = vec![store.job(JobId(job)).unwrap().unwrap()];
    let metric_points = points.into_iter().map(|(name, point)| (JobId(job), name, point)).collect();
    store.commit(&Effects { jobs, metric_points, ..Effects::default() }).unwrap();
}

/// Commits a point for each of the steps at once.
fn report(store: &Store, job: u64, metric: &str, steps: Range<u64>) {
    commit_points(store, job, steps.map(|step| (metric.into(), point(step))));
}

fn commit_cancelled_jobs(store: &Store, count: u64) {
    let mut scheduler = queue(count as usize);
    for id in 1..=count {
        scheduler.signal(JobId(id), Signal::Term, "enough");
    }
    store.commit(&scheduler.take_effects()).unwrap();
}

/// Returns the total length of the files in a folder and its subfolders.
fn size_of(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| size_of(&entry.unwrap().path())).sum(),
        Err(_) => path.metadata().unwrap().len(),
    }
}

fn steps_of(store: &Store, job: u64, metric: &str) -> Vec<u64> {
    let series = store.metric_series(JobId(job)).unwrap();
    series[metric].iter().map(|point| point.step.unwrap()).collect()
}

#[test]
fn points_are_read_back_by_job_and_metric_and_are_not_synced() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let store = open(&path).unwrap();
    store.commit(&queue(3).take_effects()).unwrap();
    report(&store, 1, "loss", 0..2);
    report(&store, 2, "loss", 5..6);
    report(&store, 1, "loss/größe", 7..8);
    let retried = MetricPoint { at: Timestamp(9), attempt: 2, step: None, value: 0.1 + 0.2 };
    commit_points(&store, 1, [("loss".into(), retried)]);

    let shard = folder.path().join("db.series/0");
    let is_written = || {
        let log = fs::read(shard.join("db")).unwrap_or_default();
        String::from_utf8_lossy(&log).contains("[9,2,null,0.30000000000000004]")
    };
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_written() {
        assert!(Instant::now() < deadline, "the point would not survive a kill");
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(flushes(&path), 1);
    assert!(fs::read(shard.join("witness")).unwrap().is_empty(), "the series were synced");
    drop(store);
    let store = open(&path).unwrap();
    let expected = MetricSeries::from([
        ("loss".into(), vec![point(0), point(1), retried]),
        ("loss/größe".into(), vec![point(7)]),
    ]);
    assert_eq!(store.metric_series(JobId(1)).unwrap(), expected);
    assert_eq!(steps_of(&store, 2, "loss"), [5]);
    assert_eq!(store.metric_series(JobId(3)).unwrap(), MetricSeries::new());
}

#[test]
fn a_long_series_is_thinned_evenly_however_its_points_arrive() {
    let folder = tempdir().unwrap();
    let store = open(&folder.path().join("db")).unwrap();
    store.commit(&queue(1).take_effects()).unwrap();
    report(&store, 1, "rare", 0..256);
    report(&store, 1, "at once", 0..1030);
    for step in 0..1030 {
        report(&store, 1, "singly", step..step + 1);
        // A read writes the queued points, which could otherwise be joined with the next ones.
        store.metric_series(JobId(1)).unwrap();
    }
    for steps in [0..3, 3..258, 258..1025, 1025..1030] {
        report(&store, 1, "in parts", steps);
        store.metric_series(JobId(1)).unwrap();
    }

    let expected = (0..1030).step_by(8).chain([1029]).collect_vec();
    for metric in ["at once", "singly", "in parts"] {
        assert_eq!(steps_of(&store, 1, metric), expected, "{metric}");
    }
    assert_eq!(steps_of(&store, 1, "rare"), (0..256).collect_vec());
}

#[test]
fn only_the_first_64_metrics_of_a_job_have_a_series() {
    let folder = tempdir().unwrap();
    let store = open(&folder.path().join("db")).unwrap();
    store.commit(&queue(1).take_effects()).unwrap();
    report(&store, 1, "loss", 0..1);
    commit_points(&store, 1, (0..100).map(|layer| (format!("layer {layer}"), point(0))));
    report(&store, 1, "loss", 1..2);

    assert_eq!(store.metric_series(JobId(1)).unwrap().len(), 64);
    assert_eq!(steps_of(&store, 1, "loss"), [0, 1]);
}

#[test]
fn a_series_survives_archiving_and_compaction_and_can_then_be_continued() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let store = open(&path).unwrap();
    commit_cancelled_jobs(&store, 110);
    report(&store, 1, "archived metric", 0..300);
    report(&store, 110, "live metric", 0..3);
    store.archive_old_jobs().unwrap();
    store.close();

    let log = fs::read(path.join("db")).unwrap();
    assert!(!String::from_utf8_lossy(&log).contains("archived metric"));
    let store = open(&path).unwrap();
    assert_eq!(steps_of(&store, 110, "live metric"), [0, 1, 2]);
    let every_second_step = || (0..300).step_by(2);
    let archived = steps_of(&store, 1, "archived metric");
    assert_eq!(archived, every_second_step().chain([299]).collect_vec());
    report(&store, 1, "archived metric", 300..301);
    let continued = steps_of(&store, 1, "archived metric");
    assert_eq!(continued, every_second_step().chain([300]).collect_vec());
}

#[test]
fn series_make_neither_the_live_database_nor_the_archive_larger() {
    let sizes_with = |points: u64| {
        let folder = tempdir().unwrap();
        let path = folder.path().join("db");
        let store = open(&path).unwrap();
        commit_cancelled_jobs(&store, 110);
        for job in (1..=10).chain(101..=110) {
            for metric in ["loss", "accuracy", "step", "learning rate"] {
                report(&store, job, metric, 0..points);
            }
        }
        store.archive_old_jobs().unwrap();
        store.close();
        [size_of(&path), size_of(&folder.path().join("db.archive"))]
    };

    // The size of sled's files varies a little between runs. These points take several megabytes.
    let margin = 256 << 10;
    for (without, with) in sizes_with(0).into_iter().zip(sizes_with(190)) {
        assert!(with <= without + margin, "a database grew from {without} to {with} bytes");
    }
}

#[test]
fn a_damaged_shard_fails_only_its_own_reads_and_starts_again_when_written() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let store = open(&path).unwrap();
    store.commit(&queue(20).take_effects()).unwrap();
    report(&store, 1, "loss", 0..2);
    report(&store, 20, "loss", 0..2);
    store.close();
    // A counter above the shard's last flush means that records are gone.
    fs::write(folder.path().join("db.series/0/witness"), 9u64.to_le_bytes()).unwrap();

    let store = open(&path).unwrap();
    assert!(matches!(store.metric_series(JobId(1)), Err(Error::DamagedSeries { .. })));
    assert_eq!(steps_of(&store, 20, "loss"), [0, 1]);
    report(&store, 1, "loss", 2..3);
    assert_eq!(store.metric_series(JobId(1)).unwrap(), MetricSeries::new());
    report(&store, 1, "loss", 3..4);
    assert_eq!(steps_of(&store, 1, "loss"), [3]);
}

#[test]
fn a_commit_succeeds_when_its_points_cannot_be_written() {
    let folder = tempdir().unwrap();
    let obstacle = folder.path().join("db.series");
    fs::write(&obstacle, "not a folder").unwrap();
    let store = open(&folder.path().join("db")).unwrap();
    store.commit(&queue(1).take_effects()).unwrap();
    report(&store, 1, "loss", 0..1);
    store.flush().unwrap();

    fs::remove_file(obstacle).unwrap();
    report(&store, 1, "loss", 1..2);
    assert_eq!(steps_of(&store, 1, "loss"), [1]);
}

#[test]
fn after_the_database_is_replaced_only_the_same_job_has_the_old_series() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let store = open(&path).unwrap();
    let mut jobs = queue(2).take_effects().jobs;
    commit_jobs(&store, jobs.clone());
    report(&store, 1, "loss", 0..2);
    report(&store, 2, "loss", 0..2);
    store.close();
    fs::rename(&path, folder.path().join("moved aside")).unwrap();

    // Job 1 is restored, and a later job gets the id 2.
    jobs[1].submitted = Timestamp(5000);
    let store = open(&path).unwrap();
    commit_jobs(&store, jobs);
    report(&store, 1, "loss", 2..3);
    report(&store, 2, "loss", 7..8);
    assert_eq!(steps_of(&store, 1, "loss"), [0, 1, 2]);
    assert_eq!(steps_of(&store, 2, "loss"), [7]);
}

#[test]
fn points_do_not_create_a_removed_state_folder_again() {
    let folder = tempdir().unwrap();
    let state = folder.path().join("state");
    let store = open(&state.join("db")).unwrap();
    store.commit(&queue(1).take_effects()).unwrap();
    fs::remove_dir_all(&state).unwrap();
    report(&store, 1, "loss", 0..1);
    drop(store);
    assert!(!state.exists());
}
