//! The store, on real files.
#![allow(clippy::unwrap_used)]

use std::{collections::BTreeMap, fs, path::Path, thread};

use schedhost_core::{
    Effects, Event, Happening, Job, JobId, JobSpec, Level, Link, MachineRules, Role, Round,
    Scheduler, Signal, Submission, Timestamp,
};
use schedhost_store::{Error, Store};
use tempfile::tempdir;

/// sled's threads may hold its lock for a moment after the last handle is dropped.
fn open(path: &Path) -> Result<Store, Error> {
    loop {
        match Store::open(path) {
            Err(Error::Locked(_)) => thread::yield_now(),
            opened => return opened,
        }
    }
}

/// A scheduler with `count` queued jobs.
fn queue(count: usize) -> Scheduler {
    let mut scheduler = Scheduler::default();
    scheduler.enrol("lab", MachineRules { lost_after: Default::default(), reserved: false });
    let roles = vec![Role { slots: 1, ..Role::default() }];
    let specs = vec![JobSpec { name: "näme".into(), roles, ..JobSpec::default() }; count];
    scheduler.submit(vec![Submission { specs, max_parallel: None, after: vec![] }], |_| None);
    scheduler
}

fn note(job: u64, text: impl ToString) -> (JobId, Event) {
    (JobId(job), Event { at: Timestamp(0), what: Happening::Note(Level::Info, text.to_string()) })
}

fn all_jobs(store: &Store) -> Result<Vec<Job>, Error> {
    store.jobs().collect()
}

#[test]
fn records_survive_reopening_in_the_order_of_their_numbers() {
    let folder = tempdir().unwrap();
    let round = |number| Round {
        number,
        started: Timestamp(1),
        ended: Timestamp(2),
        work: BTreeMap::new(),
    };
    let mut effects = queue(300).take_effects();
    effects.jobs[0].metrics.insert("loss".into(), 0.1 + 0.2);
    effects.rounds = vec![(JobId(1), round(256)), (JobId(1), round(2)), (JobId(2), round(1))];
    let store = open(folder.path()).unwrap();
    assert_eq!(store.last_job_id().unwrap(), 0);
    store.commit(&effects).unwrap();
    store.put_setting("link", &Link::Up).unwrap();
    drop(store);

    let store = open(folder.path()).unwrap();
    assert_eq!(all_jobs(&store).unwrap(), effects.jobs);
    assert_eq!(store.last_job_id().unwrap(), 300);
    assert_eq!(store.job(JobId(301)).unwrap(), None);
    assert_eq!(store.rounds(JobId(1)).unwrap(), [round(2), round(256)]);
    assert_eq!(store.setting("link").unwrap(), Some(Link::Up));
    assert_eq!(store.setting::<Link>("lin").unwrap(), None);
}

#[test]
fn a_job_is_unsettled_until_it_ends_and_again_once_resumed() {
    let folder = tempdir().unwrap();
    let (store, mut scheduler) = (open(folder.path()).unwrap(), queue(3));
    let unsettled = |scheduler: &mut Scheduler| {
        store.commit(&scheduler.take_effects()).unwrap();
        store.unsettled_jobs().unwrap().iter().map(|job| job.id.0).collect::<Vec<_>>()
    };
    assert_eq!(unsettled(&mut scheduler), [1, 2, 3]);
    scheduler.signal(JobId(3), Signal::Term, "enough");
    assert_eq!(unsettled(&mut scheduler), [1, 2]);
    assert_eq!(store.last_job_id().unwrap(), 3);
    scheduler.resume(store.job(JobId(3)).unwrap().unwrap(), |_| None);
    assert_eq!(unsettled(&mut scheduler), [1, 2, 3]);
}

#[test]
fn events_keep_their_order_and_their_job_across_reopening() {
    let folder = tempdir().unwrap();
    let mut expected = Vec::new();
    for _ in 0..2 {
        let store = open(folder.path()).unwrap();
        let events: Vec<_> = (0..600).map(|count| note(1 + count % 2, count)).collect();
        let effects = Effects { events: events.clone(), ..Effects::default() };
        let numbered = store.commit(&effects).unwrap().into_iter().zip(events).step_by(2);
        expected.extend(numbered.map(|(number, (_, event))| (number, event)));
        store.flush().unwrap();
    }
    assert_eq!(open(folder.path()).unwrap().events(JobId(1)).unwrap(), expected);
}

#[test]
fn a_second_opener_is_told_that_it_is_locked() {
    let folder = tempdir().unwrap();
    let _first = open(folder.path()).unwrap();
    assert!(matches!(Store::open(folder.path()), Err(Error::Locked(_))));
}

/// Stores jobs one by one over `sittings` openings, and gives them.
fn fill(path: &Path, sittings: usize) -> Vec<Job> {
    let jobs = queue(12).take_effects().jobs;
    for sitting in jobs.chunks(jobs.len() / sittings) {
        let store = open(path).unwrap();
        for job in sitting {
            store.commit(&Effects { jobs: vec![job.clone()], ..Effects::default() }).unwrap();
        }
    }
    jobs
}

/// Where the last record of job 5 begins in sled's log.
fn middle(log: &[u8]) -> usize {
    log.windows(8).rposition(|bytes| bytes == br#"{"id":5,"#).unwrap()
}

#[test]
fn damage_is_reported_every_time_and_never_passes_for_a_shorter_history() {
    type Harm = fn(&mut Vec<u8>);
    let harms: [(&str, Harm); 5] = [
        ("emptied", Vec::clear),
        ("truncated", |log| log.truncate(middle(log))),
        ("overwritten", |log| log.fill(0x5a)),
        ("bad header", |log| log[..20].fill(0x5a)),
        ("one bit", |log| {
            let at = middle(log);
            log[at] ^= 1;
        }),
    ];
    for (sittings, (name, harm)) in [1, 2].into_iter().flat_map(|n| harms.map(|harm| (n, harm))) {
        let folder = tempdir().unwrap();
        let (path, log) = (folder.path().join("db"), folder.path().join("db/db"));
        fill(&path, sittings);
        let mut bytes = fs::read(&log).unwrap();
        harm(&mut bytes);
        fs::write(&log, &bytes).unwrap();
        for _ in 0..2 {
            let read = open(&path).and_then(|store| all_jobs(&store)).map(|jobs| jobs.len());
            assert!(matches!(read, Err(Error::Damaged { .. })), "{name}, {sittings}: {read:?}");
        }
        assert!(fs::read(folder.path().join("db.damaged/db")).unwrap() == bytes, "{name}");
        fs::rename(&path, folder.path().join("aside")).unwrap();
        assert_eq!(open(&path).unwrap().last_job_id().unwrap(), 0);
    }
}

#[test]
fn a_witness_that_missed_the_last_flushes_is_no_damage() {
    let folder = tempdir().unwrap();
    let jobs = fill(folder.path(), 1);
    fs::write(folder.path().join("witness"), "").unwrap();
    assert_eq!(all_jobs(&open(folder.path()).unwrap()).unwrap(), jobs);
}

#[test]
fn a_closed_database_is_known_to_be_settled_only_while_that_holds_and_it_is_untouched() {
    let folder = tempdir().unwrap();
    let (path, mut scheduler) = (folder.path().join("db"), queue(1));
    let commit_and_close = |scheduler: &mut Scheduler| {
        let store = open(&path).unwrap();
        assert!(!Store::is_settled(&path));
        store.commit(&scheduler.take_effects()).unwrap();
        store.close();
        Store::is_settled(&path)
    };
    assert!(!commit_and_close(&mut scheduler));
    scheduler.signal(JobId(1), Signal::Term, "enough");
    assert!(commit_and_close(&mut scheduler));
    assert!(commit_and_close(&mut scheduler));
    fs::write(path.join("db"), "damage").unwrap();
    assert!(!Store::is_settled(&path));
}

#[test]
fn a_batch_of_any_size_takes_one_flush_and_events_take_none() {
    let folder = tempdir().unwrap();
    let (path, mut witness) = (folder.path().join("db"), [0; 8]);
    let store = open(&path).unwrap();
    store.commit(&queue(1000).take_effects()).unwrap();
    store.commit(&Effects { events: vec![note(1, "text")], ..Effects::default() }).unwrap();
    witness.copy_from_slice(&fs::read(path.join("witness")).unwrap());
    assert_eq!(u64::from_le_bytes(witness), 1);
}
