//! Flushes, locks and damage.

use std::{fs, path::Path};

use schedhost_core::{Effects, Job, JobId, Scheduler, Signal};
use schedhost_store::{Error, Store};
use tempfile::tempdir;

use crate::{all_jobs, commit_jobs, flushes, note, open, queue};

#[test]
fn a_second_opener_is_told_that_it_is_locked() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let _first = open(&path).unwrap();
    assert!(matches!(Store::open(&path), Err(Error::Locked(_))));
}

/// Stores jobs one by one, opening the database so many times, and returns them.
fn fill(path: &Path, openings: usize) -> Vec<Job> {
    let jobs = queue(12).take_effects().jobs;
    for chunk in jobs.chunks(jobs.len() / openings) {
        let store = open(path).unwrap();
        for job in chunk {
            commit_jobs(&store, vec![job.clone()]);
        }
    }
    jobs
}

/// Returns where the last record of job 5 begins in sled's log.
fn middle(log: &[u8]) -> usize {
    log.windows(8).rposition(|bytes| bytes == br#"{"id":5,"#).unwrap()
}

#[test]
fn damage_is_reported_every_time_and_never_passes_for_a_shorter_history() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage); 5] = [
        ("emptied", Vec::clear),
        ("truncated", |log| log.truncate(middle(log))),
        ("overwritten", |log| log.fill(0x5a)),
        ("bad header", |log| log[..20].fill(0x5a)),
        ("one bit", |log| {
            let at = middle(log);
            log[at] ^= 1;
        }),
    ];
    for (openings, (name, damage)) in
        [1, 2].into_iter().flat_map(|n| damages.map(|damage| (n, damage)))
    {
        let folder = tempdir().unwrap();
        let path = folder.path().join("db");
        let log = path.join("db");
        fill(&path, openings);
        let mut bytes = fs::read(&log).unwrap();
        damage(&mut bytes);
        fs::write(&log, &bytes).unwrap();
        for _ in 0..2 {
            let read = open(&path).and_then(|store| all_jobs(&store)).map(|jobs| jobs.len());
            assert!(matches!(read, Err(Error::Damaged { .. })), "{name}, {openings}: {read:?}");
        }
        assert!(fs::read(folder.path().join("db.damaged/db")).unwrap() == bytes, "{name}");
        fs::rename(&path, folder.path().join("aside")).unwrap();
        assert_eq!(open(&path).unwrap().last_job_id().unwrap(), 0);
    }
}

#[test]
fn a_flush_counter_that_missed_the_last_flushes_is_no_damage() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let jobs = fill(&path, 1);
    fs::write(path.join("witness"), "").unwrap();
    assert_eq!(all_jobs(&open(&path).unwrap()).unwrap(), jobs);
}

#[test]
fn a_closed_database_is_known_to_be_finalized_only_while_that_holds_and_it_is_untouched() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let mut scheduler = queue(1);
    let commit_and_close = |scheduler: &mut Scheduler| {
        let store = open(&path).unwrap();
        assert!(!Store::is_finalized(&path));
        store.commit(&scheduler.take_effects()).unwrap();
        store.close();
        Store::is_finalized(&path)
    };
    assert!(!commit_and_close(&mut scheduler));
    scheduler.signal(JobId(1), Signal::Term, "enough");
    assert!(commit_and_close(&mut scheduler));
    assert!(commit_and_close(&mut scheduler));
    fs::write(path.join("db"), "damage").unwrap();
    assert!(!Store::is_finalized(&path));
}

#[test]
fn a_batch_of_any_size_takes_one_flush_and_events_take_none() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let store = open(&path).unwrap();
    store.commit(&queue(1000).take_effects()).unwrap();
    store.commit(&Effects { events: vec![note(1, "text")], ..Effects::default() }).unwrap();
    assert_eq!(flushes(&path), 1);
}
