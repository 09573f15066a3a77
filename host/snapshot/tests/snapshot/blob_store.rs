//! Tests capturing, reading and garbage collection in the blob store.

use crate::upload;
use schedhost_snapshot::capture;
use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    thread,
};

use schedhost_snapshot::{BlobStore, Error, IgnoreRules, Snapshot};
use schedhost_test_support::wait;
use walkdir::WalkDir;

use crate::{Fixture, set_mtime, unix_time};

fn read_text(fixture: &Fixture, snapshot: &Snapshot, path: &str) -> Option<String> {
    let bytes = fixture.blob_store.read(snapshot, Path::new(path)).unwrap();
    bytes.map(|bytes| String::from_utf8(bytes).unwrap())
}

/// Backdates everything in the blob store, so that its grace period is over.
fn expire_grace_period(fixture: &Fixture) {
    for entry in WalkDir::new(fixture.sibling_path("vault")) {
        set_mtime(entry.unwrap().path(), unix_time(1));
    }
}

#[test]
fn the_id_depends_on_contents_and_not_on_times_or_location() {
    let fixture = Fixture::new();
    let twin = Fixture::new();
    fixture.write("a", "1");
    twin.write("a", "1");
    set_mtime(&twin.project.join("a"), unix_time(5));
    let first = fixture.capture();
    assert_eq!(first.id(), twin.capture().id());

    let edits: [&dyn Fn(); 4] = [
        &|| fixture.write("a", "2"),
        &|| fixture.chmod("a", 0o755),
        &|| fs::create_dir(fixture.project.join("empty")).unwrap(),
        &|| fixture.link("b", "a"),
    ];
    let mut ids = BTreeSet::from([first.id().to_owned()]);
    for edit in edits {
        edit();
        assert!(ids.insert(fixture.capture().id().to_owned()));
    }
    assert_eq!(
        read_text(&fixture, &fixture.blob_store.load(first.id()).unwrap(), "a").unwrap(),
        "1"
    );
}

#[test]
fn paths_resolve_through_internal_links() {
    let fixture = Fixture::new();
    fixture.write("env/base.txt", "numpy");
    fixture.write("env.py", "1");
    fixture.link("current", "env");
    fixture.link("requirements.txt", "current/../current/base.txt");
    fixture.link("loop", "loop");
    fixture.link("out", "../vault/lock");
    let old = fixture.capture();
    assert_eq!(old.bytes(), 6);
    assert_eq!(read_text(&fixture, &old, "./requirements.txt").unwrap(), "numpy");
    for path in ["env", ".", "loop", "out", "absent", "../project/env.py", "/env.py"] {
        assert_eq!(read_text(&fixture, &old, path), None, "{path}");
    }
    for path in [".", "./env/", "current/base.txt"] {
        assert!(old.fingerprint(Path::new(path)).is_some(), "{path}");
    }
    for path in ["..", "en", "/env", "current/absent"] {
        assert_eq!(old.fingerprint(Path::new(path)), None);
    }

    let changed = |path: &str| {
        let fingerprint = |snapshot: &Snapshot| snapshot.fingerprint(Path::new(path)).unwrap();
        fingerprint(&old) != fingerprint(&fixture.capture())
    };
    fixture.write("env.py", "2");
    assert_eq!([".", "./env", "requirements.txt"].map(changed), [true, false, false]);
    fixture.write("env/base.txt", "torch");
    assert_eq!(["env", "current", "requirements.txt"].map(changed), [true; 3]);
}

#[test]
fn malformed_and_unknown_ids_are_reported_as_missing() {
    let fixture = Fixture::new();
    let blob = fixture.blob_store.put(b"plugin").unwrap();
    for id in ["", "..", "../lock", "\0", &format!("../blobs/{blob}"), &"0".repeat(64)] {
        assert!(fixture.blob_store.load(id).unwrap_err().is_missing(), "{id}");
        assert!(fixture.blob_store.get(id).unwrap_err().is_missing(), "{id}");
    }
}

#[test]
fn damage_is_noticed_and_its_remedy_works() {
    let fixture = Fixture::new();
    fixture.write("a", "good");
    let snapshot = fixture.capture();
    let blob =
        fixture.sibling_path("vault/blobs").join(snapshot.fingerprint(Path::new("a")).unwrap());
    fs::write(&blob, "evil").unwrap();
    assert!(matches!(fixture.blob_store.read(&snapshot, Path::new("a")), Err(Error::Damaged(_))));
    fs::remove_file(blob).unwrap();
    assert_eq!(read_text(&fixture, &fixture.capture(), "a").unwrap(), "good");

    let manifest = fixture.sibling_path("vault/manifests").join(snapshot.id());
    let bytes = fs::read(&manifest).unwrap();
    for length in 0..bytes.len() {
        fs::write(&manifest, &bytes[..length]).unwrap();
        assert!(!fixture.blob_store.load(snapshot.id()).unwrap_err().is_missing());
    }
    fs::write(&manifest, "schedhost snapshot 2\n").unwrap();
    assert!(matches!(fixture.blob_store.load(snapshot.id()), Err(Error::Format(_))));
}

#[test]
fn retain_keeps_what_is_named_or_recent() {
    let fixture = Fixture::new();
    let [named, dropped, reused] = ["named", "dropped", "reused"].map(|contents| {
        fixture.write("a", contents);
        (
            fixture.capture(),
            fixture.blob_store.put(format!("{contents} plugin").as_bytes()).unwrap(),
        )
    });
    expire_grace_period(&fixture);
    fixture.capture();
    fixture.blob_store.put(b"reused plugin").unwrap();
    fixture.blob_store.retain(&BTreeSet::from([named.0.id().to_owned(), named.1.clone()])).unwrap();

    for ((snapshot, plugin), contents) in [(named, "named"), (reused, "reused")] {
        assert_eq!(
            read_text(&fixture, &fixture.blob_store.load(snapshot.id()).unwrap(), "a").unwrap(),
            contents
        );
        assert_eq!(
            fixture.blob_store.get(&plugin).unwrap(),
            format!("{contents} plugin").as_bytes()
        );
    }
    assert!(fixture.blob_store.load(dropped.0.id()).unwrap_err().is_missing());
    assert_eq!(fs::read_dir(fixture.sibling_path("vault/blobs")).unwrap().count(), 4);
}

#[test]
fn cached_files_are_not_read_again_until_they_change_or_their_blob_is_deleted() {
    let fixture = Fixture::new();
    fixture.write("a", "old");
    set_mtime(&fixture.project.join("a"), unix_time(5));
    // A capture copies each file that it reads to the scratch folder. With that folder removed, the
    // path in the error shows whether a file was read.
    let scratch = fixture.sibling_path("vault/scratch");
    wait::until("a capture that reads nothing", || {
        fixture.capture();
        fs::remove_dir(&scratch).unwrap();
        let failure =
            upload(&fixture.blob_store, &fixture.project, &IgnoreRules::default()).unwrap_err();
        fs::create_dir(&scratch).unwrap();
        matches!(failure, Error::Io { path, .. } if path != scratch)
    });

    expire_grace_period(&fixture);
    fixture.blob_store.retain(&BTreeSet::new()).unwrap();
    assert_eq!(read_text(&fixture, &fixture.capture(), "a").unwrap(), "old");
    fixture.write("a", "new");
    set_mtime(&fixture.project.join("a"), unix_time(5));
    assert_eq!(read_text(&fixture, &fixture.capture(), "a").unwrap(), "new");
}

#[test]
fn captures_stay_consistent_during_edits_and_other_captures() {
    let fixture = Fixture::new();
    for number in 0..40 {
        fixture.write(format!("{number}.py"), number.to_string());
    }
    let log = File::create(fixture.project.join("log")).unwrap();
    let capture = || {
        let blob_store = BlobStore::open(&fixture.sibling_path("vault")).unwrap();
        for _ in 0..5 {
            let (snapshot, _) =
                upload(&blob_store, &fixture.project, &IgnoreRules::default()).unwrap();
            blob_store.retain(&BTreeSet::new()).unwrap();
            let delta = blob_store.load(snapshot.id()).unwrap().delta(None);
            assert_eq!(delta.files(), 41);
            let mut blobs = delta.send.iter().filter_map(|(_, entry)| entry.blob());
            assert!(blobs.all(|blob| blob_store.path_of(&blob).is_file()));
        }
    };
    thread::scope(|scope| {
        let threads = [scope.spawn(capture), scope.spawn(capture)];
        let mut random = fastrand::Rng::with_seed(1);
        while !threads.iter().all(|thread| thread.is_finished()) {
            log.set_len(random.u64(..1 << 20)).unwrap();
            log.write_all_at(&[random.u8(..); 4096], random.u64(..1 << 20)).unwrap();
        }
    });
}

#[test]
fn the_error_names_an_unreadable_file() {
    let fixture = Fixture::new();
    // Permissions do not stop root, but a path beyond the system's limit stops everybody.
    let half = vec!["n".repeat(250); if cfg!(target_os = "linux") { 9 } else { 2 }].join("/");
    fixture.write(format!("outer/{half}/a"), "");
    fixture.write(format!("inner/{half}/a"), "");
    let inner = fixture.project.join(format!("outer/{half}/inner"));
    fs::rename(fixture.project.join("inner"), inner).unwrap();
    let message = upload(&fixture.blob_store, &fixture.project, &IgnoreRules::default())
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("project/outer/n") && message.contains(".schedhostignore"),
        "{message}"
    );
}

#[test]
fn an_upload_that_is_cut_short_or_lacks_a_file_stores_no_snapshot() {
    let fixture = Fixture::new();
    fixture.write("a", "contents");
    let rules = IgnoreRules::default();
    let mut whole = Vec::new();
    let (snapshot, _) = capture(&fixture.project, &rules, &[], &mut whole).unwrap();
    for length in 0..whole.len() {
        assert!(matches!(fixture.blob_store.receive(&whole[..length]), Err(Error::Upload(_))));
    }

    let start = whole.windows(8).position(|bytes| bytes == b"contents").unwrap();
    let mut altered = whole.clone();
    altered[start] = b'C';
    assert!(fixture.blob_store.receive(altered.as_slice()).unwrap_err().is_missing());
    assert!(fixture.blob_store.load(snapshot.id()).unwrap_err().is_missing());

    fixture.blob_store.receive(whole.as_slice()).unwrap();
    assert_eq!(
        read_text(&fixture, &fixture.blob_store.load(snapshot.id()).unwrap(), "a").unwrap(),
        "contents"
    );
}
