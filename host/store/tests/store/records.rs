//! What is stored is read back.

use std::{collections::BTreeMap, fs, sync::Arc};

use schedhost_core::{
    Effects, Event, EventKind, JobId, MetricPoint, Reason, Rental, RentalId, Round, Scheduler,
    Signal, SlotAssignment, Timestamp,
};
use schedhost_store::settings::{INSTALLATION, LOCATIONS};
use tempfile::tempdir;

use crate::{all_jobs, commit_jobs, flushes, note, open, queue};

#[test]
fn records_survive_reopening_in_the_order_of_their_numbers() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let round = |number| Round {
        number,
        started: Timestamp(1),
        ended: Timestamp(2),
        work: BTreeMap::new(),
    };
    let mut effects = queue(300).take_effects();
    effects.jobs[0].metrics.insert("loss".into(), 0.1 + 0.2);
    effects.rounds = vec![(JobId(1), round(256)), (JobId(1), round(2)), (JobId(2), round(1))];
    let store = open(&path).unwrap();
    assert_eq!(store.last_job_id().unwrap(), 0);
    store.commit(&effects).unwrap();
    store.put_setting(INSTALLATION, &"abc".into()).unwrap();
    drop(store);

    let store = open(&path).unwrap();
    assert_eq!(all_jobs(&store).unwrap(), effects.jobs);
    assert_eq!(store.last_job_id().unwrap(), 300);
    assert_eq!(store.job(JobId(301)).unwrap(), None);
    assert_eq!(store.rounds(JobId(1)).unwrap(), [round(2), round(256)]);
    assert_eq!(store.setting(INSTALLATION).unwrap().as_deref(), Some("abc"));
    assert_eq!(store.setting(LOCATIONS).unwrap(), None);
}

#[test]
fn a_job_is_unfinalized_until_it_ends_and_again_once_resumed() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let store = open(&path).unwrap();
    let mut scheduler = queue(3);
    let unfinalized = |scheduler: &mut Scheduler| {
        store.commit(&scheduler.take_effects()).unwrap();
        store.unfinalized_jobs().unwrap().iter().map(|job| job.id.0).collect::<Vec<_>>()
    };
    assert_eq!(unfinalized(&mut scheduler), [1, 2, 3]);
    scheduler.signal(JobId(3), Signal::Term, "enough");
    assert_eq!(unfinalized(&mut scheduler), [1, 2]);
    assert_eq!(store.last_job_id().unwrap(), 3);
    scheduler.resume(store.job(JobId(3)).unwrap().unwrap(), None, |_| None);
    assert_eq!(unfinalized(&mut scheduler), [1, 2, 3]);
}

#[test]
fn events_keep_their_order_and_their_job_across_reopening() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let mut expected = Vec::new();
    for _ in 0..2 {
        let store = open(&path).unwrap();
        let events: Vec<_> = (0..600).map(|count| note(1 + count % 2, count)).collect();
        let effects = Effects { events: events.clone(), ..Effects::default() };
        let numbered = store.commit(&effects).unwrap().into_iter().zip(events).step_by(2);
        expected.extend(numbered.map(|(number, (_, event))| (number, event)));
        store.flush().unwrap();
    }
    assert_eq!(open(&path).unwrap().events(JobId(1)).unwrap(), expected);
}

#[test]
fn a_metric_report_writes_only_the_metrics_and_is_not_synced() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let backup = folder.path().join("backup");
    let store = open(&path).unwrap();
    store.keep_backup(backup.clone());
    // With only a few rows, sled would keep them all in one page.
    let mut others = queue(20).take_effects().jobs;
    let mut job = others.remove(0);
    commit_jobs(&store, others);
    Arc::make_mut(&mut job.spec).snapshot = "part of the spec".into();
    commit_jobs(&store, vec![job.clone()]);
    let backup_before = fs::read(&backup).unwrap();
    let occurrences = |text: &str| {
        let log = fs::read(path.join("db")).unwrap();
        String::from_utf8_lossy(&log).matches(text).count()
    };
    let copies_of_record = || [occurrences("part of the spec"), occurrences("retries_used")];
    let mut report = |loss| {
        job.metrics.insert("loss".into(), loss);
        let point = MetricPoint { at: Timestamp(0), attempt: 1, step: None, value: loss };
        let metric_points = vec![(job.id, "loss".into(), point)];
        store
            .commit(&Effects { jobs: vec![job.clone()], metric_points, ..Effects::default() })
            .unwrap();
    };

    // sled splits the new pages, and so rewrites them, when they are next used.
    (1..10).for_each(|step| report(step.into()));
    let copies_before = copies_of_record();
    (10..40).for_each(|step| report(step.into()));
    report(0.125);
    assert!(occurrences(r#""loss":0.125"#) > 0, "the metric would not survive a kill");
    assert_eq!(copies_of_record(), copies_before);
    assert_eq!(flushes(&path), 2);
    assert_eq!(fs::read(&backup).unwrap(), backup_before);
    assert_eq!(store.job(job.id).unwrap(), Some(job));
}

#[test]
fn a_job_finds_every_rental_that_it_was_assigned_to() {
    let folder = tempdir().unwrap();
    let store = open(&folder.path().join("db")).unwrap();
    let rental = |id, jobs: &[u64]| {
        let assignment =
            |&job| SlotAssignment { job: JobId(job), slot: 0, from: Timestamp(0), until: None };
        Rental {
            id: RentalId(id),
            assignments: jobs.iter().map(assignment).collect(),
            ..Rental::default()
        }
    };
    for rentals in [vec![rental(1, &[1]), rental(2, &[2])], vec![rental(1, &[1, 2, 1])]] {
        store.commit(&Effects { rentals, ..Effects::default() }).unwrap();
    }
    let rentals_of = |job| store.rental_ids_of(JobId(job)).unwrap();
    assert_eq!(rentals_of(1), [RentalId(1)]);
    assert_eq!(rentals_of(2), [RentalId(1), RentalId(2)]);
    assert_eq!(rentals_of(3), []);
}

#[test]
fn typed_events_keep_their_data_and_no_text_is_mistaken_for_a_typed_reason() {
    let folder = tempdir().unwrap();
    let store = open(&folder.path().join("db")).unwrap();
    let last = Box::new(Reason::RentalRestarted { machine: "vast-1".into() });
    let reasons = [
        Reason::Preempted,
        Reason::GpuTaken { machine: "lab1".into(), index: 1, owner: "job 2".into() },
        Reason::NoRoom { machine: "lab1".into() },
        Reason::Text("preempted".into()),
        Reason::TooManyLosses { count: 10, last },
    ];
    let events =
        reasons.map(|reason| Event { at: Timestamp(1), what: EventKind::Requeued { reason } });
    let of_job = events.iter().map(|event| (JobId(1), event.clone())).collect();
    store.commit(&Effects { events: of_job, ..Effects::default() }).unwrap();
    let stored: Vec<_> = store.events(JobId(1)).unwrap().into_iter().map(|(_, it)| it).collect();
    assert_eq!(stored, events);
}
