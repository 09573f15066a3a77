//! The series of a job's metrics are appended to, thinned, and archived with the job.

use std::{fs, ops::Range};

use itertools::Itertools;
use schedhost_core::{Effects, JobId, MetricPoint, Signal, Timestamp};
use schedhost_store::{MetricSeries, Store};
use tempfile::tempdir;

use crate::{flushes, open, queue};

fn point(step: u64) -> MetricPoint {
    MetricPoint {
        at: Timestamp(step * 1000),
        attempt: 1,
        step: Some(step),
        value: step as f64 / 8.0,
    }
}

/// Commits a point for each of the steps at once.
fn report(store: &Store, job: u64, metric: &str, steps: Range<u64>) {
    let metric_points = steps.map(|step| (JobId(job), metric.into(), point(step))).collect();
    store.commit(&Effects { metric_points, ..Effects::default() }).unwrap();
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
    let metric_points = vec![(JobId(1), "loss".into(), retried)];
    store.commit(&Effects { metric_points, ..Effects::default() }).unwrap();

    let log = fs::read(path.join("db")).unwrap();
    let is_written = String::from_utf8_lossy(&log).contains("[9,2,null,0.30000000000000004]");
    assert!(is_written, "the point would not survive a kill");
    assert_eq!(flushes(&path), 1);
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
    }
    for steps in [0..3, 3..258, 258..1025, 1025..1030] {
        report(&store, 1, "in parts", steps);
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
    let metric_points = (0..100).map(|layer| (JobId(1), format!("layer {layer}"), point(0)));
    store
        .commit(&Effects { metric_points: metric_points.collect(), ..Effects::default() })
        .unwrap();
    report(&store, 1, "loss", 1..2);

    assert_eq!(store.metric_series(JobId(1)).unwrap().len(), 64);
    assert_eq!(steps_of(&store, 1, "loss"), [0, 1]);
}

#[test]
fn a_series_survives_archiving_and_compaction_and_can_then_be_continued() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let store = open(&path).unwrap();
    let mut scheduler = queue(110);
    for id in 1..=110 {
        scheduler.signal(JobId(id), Signal::Term, "enough");
    }
    store.commit(&scheduler.take_effects()).unwrap();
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
