use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    thread,
};

use schedhost_snapshot::{BlobStore, Error, Rules, Snapshot};
use schedhost_test_support::wait;
use walkdir::WalkDir;

use crate::{Bench, at, set_mtime};

fn text(bench: &Bench, snapshot: &Snapshot, path: &str) -> Option<String> {
    let bytes = bench.blob_store.read(snapshot, Path::new(path)).unwrap();
    bytes.map(|bytes| String::from_utf8(bytes).unwrap())
}

/// Takes away the hour of grace from all that is stored.
fn age(bench: &Bench) {
    for entry in WalkDir::new(bench.beside("vault")) {
        set_mtime(entry.unwrap().path(), at(1));
    }
}

#[test]
fn the_id_follows_contents_and_not_times_or_places() {
    let (bench, twin) = (Bench::new(), Bench::new());
    bench.write("a", "1");
    twin.write("a", "1");
    set_mtime(&twin.project.join("a"), at(5));
    let first = bench.capture();
    assert_eq!(first.id(), twin.capture().id());

    let edits: [&dyn Fn(); 4] = [
        &|| bench.write("a", "2"),
        &|| bench.chmod("a", 0o755),
        &|| fs::create_dir(bench.project.join("empty")).unwrap(),
        &|| bench.link("b", "a"),
    ];
    let mut ids = BTreeSet::from([first.id().to_owned()]);
    for edit in edits {
        edit();
        assert!(ids.insert(bench.capture().id().to_owned()));
    }
    assert_eq!(text(&bench, &bench.blob_store.load(first.id()).unwrap(), "a").unwrap(), "1");
}

#[test]
fn paths_resolve_through_internal_links() {
    let bench = Bench::new();
    bench.write("env/base.txt", "numpy");
    bench.write("env.py", "1");
    bench.link("current", "env");
    bench.link("requirements.txt", "current/../current/base.txt");
    bench.link("loop", "loop");
    bench.link("out", "../vault/lock");
    let old = bench.capture();
    assert_eq!(old.bytes(), 6);
    assert_eq!(text(&bench, &old, "./requirements.txt").unwrap(), "numpy");
    for path in ["env", ".", "loop", "out", "absent", "../project/env.py", "/env.py"] {
        assert_eq!(text(&bench, &old, path), None, "{path}");
    }
    for path in [".", "./env/", "current/base.txt"] {
        assert!(old.fingerprint(Path::new(path)).is_some(), "{path}");
    }
    for path in ["..", "en", "/env", "current/absent"] {
        assert_eq!(old.fingerprint(Path::new(path)), None);
    }

    let changed = |path: &str| {
        let fingerprint = |snapshot: &Snapshot| snapshot.fingerprint(Path::new(path)).unwrap();
        fingerprint(&old) != fingerprint(&bench.capture())
    };
    bench.write("env.py", "2");
    assert_eq!([".", "./env", "requirements.txt"].map(changed), [true, false, false]);
    bench.write("env/base.txt", "torch");
    assert_eq!(["env", "current", "requirements.txt"].map(changed), [true; 3]);
}

#[test]
fn ids_from_strangers_are_merely_missing() {
    let bench = Bench::new();
    let blob = bench.blob_store.put(b"plugin").unwrap();
    for id in ["", "..", "../lock", "\0", &format!("../blobs/{blob}"), &"0".repeat(64)] {
        assert!(bench.blob_store.load(id).unwrap_err().is_missing(), "{id}");
        assert!(bench.blob_store.get(id).unwrap_err().is_missing(), "{id}");
    }
}

#[test]
fn damage_is_noticed_and_its_remedy_works() {
    let bench = Bench::new();
    bench.write("a", "good");
    let snapshot = bench.capture();
    let blob = bench.beside("vault/blobs").join(snapshot.fingerprint(Path::new("a")).unwrap());
    fs::write(&blob, "evil").unwrap();
    let sending = bench.blob_store.write_tar(&snapshot.delta(None), io::sink());
    assert!(matches!(sending, Err(Error::Damaged(file)) if file == blob));
    assert!(matches!(bench.blob_store.read(&snapshot, Path::new("a")), Err(Error::Damaged(_))));
    fs::remove_file(blob).unwrap();
    assert_eq!(text(&bench, &bench.capture(), "a").unwrap(), "good");

    let manifest = bench.beside("vault/manifests").join(snapshot.id());
    let bytes = fs::read(&manifest).unwrap();
    for length in 0..bytes.len() {
        fs::write(&manifest, &bytes[..length]).unwrap();
        assert!(!bench.blob_store.load(snapshot.id()).unwrap_err().is_missing());
    }
    fs::write(&manifest, "schedhost snapshot 2\n").unwrap();
    assert!(matches!(bench.blob_store.load(snapshot.id()), Err(Error::Format(_))));
}

#[test]
fn retain_keeps_what_is_named_or_recent() {
    let bench = Bench::new();
    let [named, dropped, reused] = ["named", "dropped", "reused"].map(|contents| {
        bench.write("a", contents);
        (bench.capture(), bench.blob_store.put(format!("{contents} plugin").as_bytes()).unwrap())
    });
    age(&bench);
    bench.capture();
    bench.blob_store.put(b"reused plugin").unwrap();
    bench.blob_store.retain(&BTreeSet::from([named.0.id().to_owned(), named.1.clone()])).unwrap();

    for ((snapshot, plugin), contents) in [(named, "named"), (reused, "reused")] {
        assert_eq!(
            text(&bench, &bench.blob_store.load(snapshot.id()).unwrap(), "a").unwrap(),
            contents
        );
        assert_eq!(bench.blob_store.get(&plugin).unwrap(), format!("{contents} plugin").as_bytes());
    }
    assert!(bench.blob_store.load(dropped.0.id()).unwrap_err().is_missing());
    assert_eq!(fs::read_dir(bench.beside("vault/blobs")).unwrap().count(), 4);
}

#[test]
fn settled_files_are_not_read_again_until_they_change_or_their_blob_goes() {
    let bench = Bench::new();
    bench.write("a", "old");
    set_mtime(&bench.project.join("a"), at(5));
    // Reading a file means copying it, which this leaves no room for.
    let scratch = bench.beside("vault/scratch");
    wait::until("a capture that reads nothing", || {
        bench.capture();
        fs::remove_dir(&scratch).unwrap();
        let failure = bench.blob_store.capture(&bench.project, &Rules::default()).unwrap_err();
        fs::create_dir(&scratch).unwrap();
        matches!(failure, Error::Io { path, .. } if path != scratch)
    });

    age(&bench);
    bench.blob_store.retain(&BTreeSet::new()).unwrap();
    assert_eq!(text(&bench, &bench.capture(), "a").unwrap(), "old");
    bench.write("a", "new");
    set_mtime(&bench.project.join("a"), at(5));
    assert_eq!(text(&bench, &bench.capture(), "a").unwrap(), "new");
}

#[test]
fn captures_stay_whole_beside_edits_and_each_other() {
    let bench = Bench::new();
    (0..40).for_each(|number| bench.write(format!("{number}.py"), number.to_string()));
    let log = File::create(bench.project.join("log")).unwrap();
    let capture = || {
        let blob_store = BlobStore::open(&bench.beside("vault")).unwrap();
        for _ in 0..5 {
            let (snapshot, _) = blob_store.capture(&bench.project, &Rules::default()).unwrap();
            blob_store.retain(&BTreeSet::new()).unwrap();
            let delta = blob_store.load(snapshot.id()).unwrap().delta(None);
            assert_eq!(delta.files(), 41);
            blob_store.write_tar(&delta, io::sink()).unwrap();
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
fn an_unreadable_file_is_named() {
    let bench = Bench::new();
    // Permissions do not stop root, but a path beyond the system's limit stops everybody.
    let half = vec!["n".repeat(250); if cfg!(target_os = "linux") { 9 } else { 2 }].join("/");
    bench.write(format!("outer/{half}/a"), "");
    bench.write(format!("inner/{half}/a"), "");
    let inner = bench.project.join(format!("outer/{half}/inner"));
    fs::rename(bench.project.join("inner"), inner).unwrap();
    let message =
        bench.blob_store.capture(&bench.project, &Rules::default()).unwrap_err().to_string();
    assert!(
        message.contains("project/outer/n") && message.contains(".schedhostignore"),
        "{message}"
    );
}
