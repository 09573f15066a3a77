//! The database of release 0.1.0 opens whole, wherever its conversion is interrupted.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use itertools::Itertools;
use schedhost_core::{Effects, Job, JobId};
use schedhost_store::{Error, Store, settings};
use schedhost_test_support::suite;
use serde::Serialize;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::{all_jobs, commit_jobs, note, open};

/// The variable that names the database which a child process is to open and close.
const CHILD_DATABASE: &str = "SCHEDHOST_TEST_DATABASE";

fn released_database() -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    let world = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/released/0.1.0");
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", "--strip-components=2", "-xzf"]).arg(world.join("world.tar.gz"));
    tar.arg("project/.schedhost/db").current_dir(&folder);
    assert!(tar.status().unwrap().success());
    let path = folder.path().join("db");
    (folder, path)
}

fn with_sled<T>(path: &Path, work: impl FnOnce(&sled::Db) -> T) -> T {
    let db = loop {
        match sled::Config::new().path(path).flush_every_ms(None).open() {
            Err(error) if error.to_string().contains("could not acquire lock") => {}
            opened => break opened.unwrap(),
        }
    };
    let result = work(&db);
    db.flush().unwrap();
    result
}

/// Returns the JSON of the records whose keys start with `prefix`.
fn records_under(db: &sled::Db, prefix: &[u8]) -> Vec<Value> {
    let values = db.scan_prefix(prefix).values();
    values.map(|value| serde_json::from_slice(&value.unwrap()[1..]).unwrap()).collect()
}

/// Appends copies of the first job, which has ended, up to the id `last`.
fn add_copies(path: &Path, last: u64) {
    with_sled(path, |db| {
        let jobs = records_under(db, b"j");
        let mut job = jobs[0].clone();
        for id in jobs.len() as u64 + 1..=last {
            job["id"] = id.into();
            let key = [&b"j"[..], &id.to_be_bytes()].concat();
            db.insert(key, format!("\x01{job}").into_bytes()).unwrap();
        }
    });
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-r").args([from, to]).status().unwrap().success());
}

fn migrated_jobs(original: &Path) -> Vec<Job> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    copy(original, &path);
    all_jobs(&open(&path).unwrap()).unwrap()
}

/// Stores jobs in a new database, and returns the records of each one's parts. The core has enums
/// in place of format 1's flags, so a job's own JSON cannot be compared with that format.
fn records_of(jobs: Vec<Job>) -> Vec<Value> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    let ids = jobs.iter().map(|job| job.id.0.to_be_bytes()).collect_vec();
    commit_jobs(&open(&path).unwrap(), jobs);
    with_sled(&path, |db| {
        let parts = |id: &[u8; 8]| {
            let prefixes = b"jpwz".map(|table| [&[table], &id[..]].concat());
            prefixes.iter().flat_map(|prefix| records_under(db, prefix)).collect()
        };
        ids.iter().map(parts).collect()
    })
}

/// Returns the numbers, strings and booleans in some JSON, whatever their fields are called.
fn leaves(json: &Value) -> Vec<String> {
    match json {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values().flat_map(leaves).collect(),
        leaf => vec![leaf.to_string()],
    }
}

#[track_caller]
fn assert_keeps_values<T: Serialize>(before: &[Value], after: &[T]) {
    assert!(!before.is_empty() && before.len() == after.len());
    for (before, after) in before.iter().zip(after) {
        let kept = leaves(&serde_json::to_value(after).unwrap()).into_iter().counts();
        for (leaf, count) in leaves(before).into_iter().counts() {
            assert!(kept.get(&leaf) >= Some(&count), "{leaf} is lost from {before}");
        }
    }
}

#[test]
fn every_value_of_the_released_database_is_kept() {
    let (_folder, path) = released_database();
    let prefixes = ["j", "e", "r", "m", "smachines", "sinstallation"];
    let [jobs, events, rounds, rentals, machines, installation] =
        with_sled(&path, |db| prefixes.map(|prefix| records_under(db, prefix.as_bytes())));

    let store = open(&path).unwrap();
    let ids = || (1..=jobs.len() as u64).map(JobId);
    let (numbers, new_events): (Vec<_>, Vec<_>) =
        ids().flat_map(|id| store.events(id).unwrap()).unzip();
    assert_keeps_values(&jobs, &records_of(all_jobs(&store).unwrap()));
    assert_keeps_values(&events, &new_events);
    assert_keeps_values(&rounds, &ids().flat_map(|id| store.rounds(id).unwrap()).collect_vec());
    assert_keeps_values(&rentals, &store.rentals().unwrap());
    assert_keeps_values(&machines, &[store.setting(settings::MACHINES).unwrap()]);
    assert_keeps_values(&installation, &[store.setting(settings::INSTALLATION).unwrap()]);

    let unfinalized = all_jobs(&store).unwrap().into_iter().filter(|job| !job.is_finalized());
    assert_eq!(store.unfinalized_jobs().unwrap(), unfinalized.collect_vec());
    assert!(ids().any(|id| !store.rental_ids_of(id).unwrap().is_empty()));
    let next = store.commit(&Effects { events: vec![note(1, "new")], ..Effects::default() });
    assert!(next.unwrap().first() > numbers.iter().max());
}

/// Fields may be added, and a field that is null may be left out.
#[track_caller]
fn assert_keeps_fields(before: &Value, after: &Value) {
    match (before, after) {
        (Value::Object(fields), _) => {
            fields.iter().for_each(|(name, value)| assert_keeps_fields(value, &after[name]));
        }
        (Value::Array(before), Value::Array(after)) if before.len() == after.len() => {
            before.iter().zip(after).for_each(|(before, after)| assert_keeps_fields(before, after));
        }
        _ => assert_eq!(before, after),
    }
}

#[test]
fn every_field_keeps_its_stored_name() {
    let (_folder, path) = released_database();
    let tables = |db: &sled::Db| [b"j", b"m", b"s"].map(|table| records_under(db, table));
    let [old_jobs, old_rentals, old_settings] = with_sled(&path, tables);

    let store = open(&path).unwrap();
    let machines = store.setting(settings::MACHINES).unwrap().unwrap();
    store.put_setting(settings::MACHINES, &machines).unwrap();
    let clouds = store.setting(settings::CLOUDS).unwrap().unwrap();
    store.put_setting(settings::CLOUDS, &clouds).unwrap();
    drop(store);

    with_sled(&path, |db| {
        let [mut jobs, rentals, settings] = tables(db);
        for (id, job) in (1u64..).zip(&mut jobs) {
            let part = |table: &[u8]| records_under(db, &[table, &id.to_be_bytes()].concat());
            job["spec"] = part(b"p").remove(0);
            job["members"] = part(b"w").into();
            job.as_object_mut().unwrap().append(part(b"z")[0].as_object_mut().unwrap());
        }
        assert_keeps_fields(&old_jobs.into(), &jobs.into());
        assert_keeps_fields(&old_rentals.into(), &rentals.into());
        assert_keeps_fields(&old_settings.into(), &settings.into());
    });
}

#[test]
fn a_crash_between_any_two_steps_of_the_swap_loses_nothing() {
    let (_old_folder, old) = released_database();
    let expected = migrated_jobs(&old);
    let (_new_folder, new) = released_database();
    open(&new).unwrap().close();
    let partial_folder = tempdir().unwrap();
    let partial = partial_folder.path().to_owned();
    fs::write(partial.join("db"), "half of a log").unwrap();

    let crashes = [
        [("db", &old), ("db.rebuilding", &partial)],
        [("db", &old), ("db.rebuilding", &new)],
        [("db.replaced", &old), ("db.rebuilding", &new)],
        [("db.replaced", &old), ("db", &new)],
        [("db.replaced", &partial), ("db", &new)],
        [("db.replaced", &old), ("removed by hand", &new)],
    ];
    for (number, folders) in crashes.iter().enumerate() {
        let folder = tempdir().unwrap();
        for (name, source) in folders {
            copy(source, &folder.path().join(name));
        }
        let store = open(&folder.path().join("db")).unwrap();
        assert!(all_jobs(&store).unwrap() == expected, "crash {number}");
        assert!(!folder.path().join("db.replaced").exists(), "crash {number}");
    }
}

#[test]
fn a_kill_while_converting_archiving_or_compacting_loses_nothing() {
    if let Some(path) = env::var_os(CHILD_DATABASE) {
        return Store::open(path.as_ref()).unwrap().close();
    }
    let (folder, path) = released_database();
    add_copies(&path, 500);
    let expected = migrated_jobs(&path);

    // Each child goes on from what the last one left, and is killed once a file has this size.
    let stages = [
        ("db.rebuilding/db", 600_000),
        ("db.archive/0/db", 600_000),
        ("db.archive/0/terms", 0),
        ("db.rebuilding/witness", 0),
    ];
    let mut kills = 0;
    for (stage, size) in stages {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]).env(CHILD_DATABASE, &path);
        let mut child = child.stdout(Stdio::null()).spawn().unwrap();
        let is_reached = || folder.path().join(stage).metadata().is_ok_and(|it| it.len() >= size);
        while !is_reached() && child.try_wait().unwrap().is_none() {
            thread::yield_now();
        }
        child.kill().unwrap();
        kills += usize::from(child.wait().unwrap().code().is_none());

        let after_kill = tempdir().unwrap();
        copy(&folder.path().join("."), after_kill.path());
        let store = open(&after_kill.path().join("db")).unwrap();
        let jobs = all_jobs(&store).unwrap();
        assert!(jobs == expected, "{stage}: {} jobs were found", jobs.len());
    }
    // On a busy machine, a child may finish one of the short last stages before it is killed.
    assert!(kills >= 2, "only {kills} children were killed");
}

/// Mounts a disk with `$3` KiB free beside the database `$1`, runs a test on it, and copies it to `$2`.
const ON_A_SMALL_DISK: &str = r#"
    mount -t tmpfs -o "size=$(($(du -sk "$1" | cut -f1) + $3))k" - "$2/disk" && cp -r "$1" "$2/disk" &&
    SCHEDHOST_TEST_DATABASE="$2/disk/db" "$0" --exact "$4" --nocapture && cp -r "$2/disk" "$2/after"
"#;

#[test]
fn a_disk_that_fills_during_the_conversion_loses_nothing() {
    if let Some(path) = env::var_os(CHILD_DATABASE) {
        match Store::open(path.as_ref()) {
            Ok(store) => store.close(),
            Err(error) => eprintln!("{error}"),
        }
        return;
    }
    let can_mount = Command::new("unshare").args(["-m", "true"]).output();
    if !can_mount.is_ok_and(|output| output.status.success()) {
        return suite::skip("a full disk", "the right to mount");
    }
    let (_folder, path) = released_database();
    add_copies(&path, 300);
    let expected = migrated_jobs(&path);

    for free_kib in [1700, 2500] {
        let folder = tempdir().unwrap();
        fs::create_dir(folder.path().join("disk")).unwrap();
        let mut child = Command::new("unshare");
        child.args(["-m", "sh", "-c", ON_A_SMALL_DISK]).arg(env::current_exe().unwrap());
        child.args([&path, folder.path()]).arg(free_kib.to_string());
        let output = child.arg(thread::current().name().unwrap()).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{message}");
        assert!(message.contains("nothing was changed; make room"), "{free_kib}: {message}");

        let after = folder.path().join("after");
        assert!(!after.join("db.rebuilding").exists());
        assert!(all_jobs(&open(&after.join("db")).unwrap()).unwrap() == expected);
    }
}

#[test]
fn a_record_that_cannot_be_converted_leaves_the_database_as_it_was() {
    let (folder, path) = released_database();
    let rows = |db: &sled::Db| db.iter().map(Result::unwrap).collect_vec();
    let before = with_sled(&path, |db| {
        db.insert(b"j\0\0\0\0\0\0\0\xff", b"\x01{}").unwrap();
        rows(db)
    });
    assert!(matches!(open(&path), Err(Error::Damaged { .. })));
    assert_eq!(with_sled(&path, rows), before);
    assert!(!folder.path().join("db.rebuilding").exists());
}

#[test]
fn a_database_of_a_later_release_is_refused_by_its_version() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("db");
    with_sled(&path, |db| db.insert("f", b"\x091").unwrap());
    let message = open(&path).err().unwrap().to_string();
    assert!(message.contains("version 9") && message.contains("upgrade"), "{message}");
}
