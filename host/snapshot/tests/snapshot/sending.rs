//! Tests that deltas, unpacked by real `tar` programs, reproduce the project.

use crate::upload;
use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink, net::UnixListener},
    path::{Path, PathBuf},
    process::Command,
};

use fastrand::Rng;
use schedhost_snapshot::{Delta, IgnoreRules};
use schedhost_test_support::require;

use crate::{Fixture, assert_tree, run, set_mtime, tree, unix_time, write};

/// Applies `delta` to the folder `machine` in the same way as a real machine does.
fn apply(fixture: &Fixture, delta: &Delta, tar: &[&str], machine: &Path) {
    fs::create_dir_all(machine).unwrap();
    let mut rm = Command::new("rm");
    assert!(
        rm.args(["-rf", "--"]).args(&delta.remove).current_dir(machine).status().unwrap().success()
    );
    for folder in &delta.prune {
        let _ = fs::remove_dir(machine.join(folder));
    }
    fixture
        .blob_store
        .write_tar(delta, fs::File::create(fixture.sibling_path("delta.tar")).unwrap())
        .unwrap();
    run(machine, &[tar, &["-xf", "../delta.tar"]].concat());
}

fn assert_odd_names_survive(tar: &[&str]) {
    let fixture = Fixture::new();
    let deep = ["d".repeat(99), "é".repeat(60), "f".repeat(255)].join("/");
    let names = ["a b", "new\nline", "'\"$x\\n", "-rf", "--help/*", &"n".repeat(100), &deep];
    for name in names {
        fixture.write(name, name);
    }
    if cfg!(target_os = "linux") {
        fixture.write(OsStr::from_bytes(b"caf\xe9"), "short");
        fixture.write(OsStr::from_bytes(&[0xff; 200]), "long");
    }
    fixture.write("big", "0123456789".repeat(300_001));
    fixture.write("run.sh", "true");
    fixture.chmod("run.sh", 0o4700);
    fixture.link("far", &deep);
    fixture.link("--help/up", "../a b");
    fs::create_dir_all(fixture.project.join("empty/inside")).unwrap();

    let snapshot = fixture.blob_store.load(fixture.capture().id()).unwrap();
    apply(&fixture, &snapshot.delta(None), tar, &fixture.sibling_path("machine"));
    assert!(tree(&fixture.sibling_path("machine")) == tree(&fixture.project));
}

fn assert_random_edits_arrive(tar: &[&str]) {
    let fixture = Fixture::new();
    let mut random = Rng::with_seed(3);
    let mut last = None;
    for _ in 0..40 {
        for _ in 0..3 {
            let mut path = fixture.project.join(random.choice(["a", "a.b", "-c"]).unwrap());
            while path.is_dir() && !path.is_symlink() && random.u8(..4) > 0 {
                path.push(random.choice(["a", "a.b", "-c"]).unwrap());
            }
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
            match random.u8(..6) {
                0 => {}
                1 => symlink(random.choice(["a", ".", "a/a"]).unwrap(), &path).unwrap(),
                2 | 3 => write(&path.join("a"), "new"),
                _ => {
                    write(&path, random.choice(["one", "two"]).unwrap());
                    fixture.chmod(&path, random.choice([0o644, 0o755]).unwrap());
                }
            }
        }
        let snapshot = fixture.capture();
        apply(&fixture, &snapshot.delta(last.as_ref()), tar, &fixture.sibling_path("machine"));
        assert_eq!(tree(&fixture.sibling_path("machine")), tree(&fixture.project));
        last = Some(snapshot);
    }
}

#[test]
fn the_system_tar_unpacks_a_delta() {
    assert_odd_names_survive(&["tar"]);
    assert_random_edits_arrive(&["tar"]);
}

#[test]
fn busybox_tar_unpacks_a_delta() {
    require!("snapshot", "busybox");
    assert_odd_names_survive(&["busybox", "tar"]);
    assert_random_edits_arrive(&["busybox", "tar"]);
}

#[test]
fn a_delta_holds_only_changes_and_keeps_files_made_by_set_up() {
    let fixture = Fixture::new();
    let paths = |paths: &[&str]| Vec::from_iter(paths.iter().map(PathBuf::from));
    for file in ["edited", "flat/a", "gone/deep/a", "same"] {
        fixture.write(file, "old");
    }
    let old = fixture.capture();
    let machine = fixture.sibling_path("machine");
    apply(&fixture, &old.delta(None), &["tar"], &machine);
    write(&machine.join("gone/built.so"), "built");

    for folder in ["flat", "gone"] {
        fs::remove_dir_all(fixture.project.join(folder)).unwrap();
    }
    fixture.write("flat", "file");
    fixture.write("edited", "new");
    let delta = fixture.capture().delta(Some(&old));
    assert_eq!(delta.remove, paths(&["edited", "flat", "gone/deep/a"]));
    assert_eq!(delta.prune, paths(&["gone/deep", "gone"]));
    assert_eq!((delta.files(), delta.bytes(), delta.is_empty()), (2, 7, false));
    apply(&fixture, &delta, &["tar"], &machine);
    let built = ("gone/built.so", "built");
    assert_tree(
        &machine,
        &[("edited", "new"), ("flat", "file"), ("gone", "/"), built, ("same", "old")],
    );
    assert!(old.delta(Some(&old)).is_empty());
}

#[test]
fn headers_are_plain_and_every_edit_advances_the_mtime() {
    let fixture = Fixture::new();
    let header = |contents: &str, mode: u32| {
        fixture.write("a.py", contents);
        fixture.chmod("a.py", mode);
        set_mtime(&fixture.project.join("a.py"), unix_time(1_000_000));
        let mut bytes = Vec::new();
        fixture.blob_store.write_tar(&fixture.capture().delta(None), &mut bytes).unwrap();
        let header = tar::Header::from_byte_slice(&bytes[..512]);
        assert_eq!((header.uid().unwrap(), header.gid().unwrap()), (0, 0));
        (header.mode().unwrap(), header.mtime().unwrap())
    };
    assert_eq!(header("lr = 1", 0o600), (0o644, 1_000_000));
    let (_, second) = header("lr = 2", 0o600);
    let (mode, third) = header("lr = 3", 0o6777);
    assert!(1_000_000 < second && second < third);
    assert_eq!(mode, 0o755);
}

#[test]
fn links_stay_links_and_only_outside_ones_warn() {
    let fixture = Fixture::new();
    fixture.write("src/a.py", "a");
    write(&fixture.sibling_path("secret"), "secret");
    symlink("project", fixture.sibling_path("alias")).unwrap();
    fixture.link("src/absolute", fixture.project.join("src/a.py"));
    fixture.link("src/aliased", fixture.sibling_path("alias"));
    fixture.link("around", "../project/src");
    fixture.link("outside", "../secret");
    let _socket = UnixListener::bind(fixture.project.join("socket")).unwrap();
    run(&fixture.project, &["mkfifo", "tube"]);

    let (snapshot, warnings) =
        upload(&fixture.blob_store, &fixture.project, &IgnoreRules::default()).unwrap();
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    for (warning, name) in warnings.iter().zip(["\"outside\"", "\"socket\"", "\"tube\""]) {
        assert!(warning.contains(name), "{warning}");
    }
    apply(&fixture, &snapshot.delta(None), &["tar"], &fixture.sibling_path("machine"));
    let expected = [
        ("around", "-> src"),
        ("outside", "-> ../secret"),
        ("src", "/"),
        ("src/a.py", "a"),
        ("src/absolute", "-> a.py"),
        ("src/aliased", "-> .."),
    ];
    assert_tree(&fixture.sibling_path("machine"), &expected);
}
