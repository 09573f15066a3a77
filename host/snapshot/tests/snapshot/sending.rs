//! Tests that deltas reproduce the project.

use crate::upload;
use std::{
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
        net::UnixListener,
    },
    path::{Path, PathBuf},
};

use fastrand::Rng;
use schedhost_snapshot::{Delta, IgnoreRules, Node};

use crate::{Fixture, assert_tree, run, set_mtime, tree, unix_time, write};

/// Applies `delta` to the folder `machine` in the same way as a real machine does.
fn apply(fixture: &Fixture, delta: &Delta, machine: &Path) {
    fs::create_dir_all(machine).unwrap();
    for path in delta.remove.iter().map(|path| machine.join(path)) {
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }
    for folder in &delta.prune {
        let _ = fs::remove_dir(machine.join(folder));
    }
    for (path, entry) in &delta.send {
        let path = machine.join(path);
        match &entry.node {
            Node::Folder => fs::create_dir_all(path).unwrap(),
            Node::Link { target } => symlink(target, path).unwrap(),
            Node::File { blob, executable } => {
                fs::write(&path, fs::read(fixture.blob_store.path_of(blob)).unwrap()).unwrap();
                let mode = if *executable { 0o755 } else { 0o644 };
                fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
            }
        }
    }
}

#[test]
fn odd_names_survive() {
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
    apply(&fixture, &snapshot.delta(None), &fixture.sibling_path("machine"));
    assert!(tree(&fixture.sibling_path("machine")) == tree(&fixture.project));
}

#[test]
fn random_edits_arrive() {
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
        apply(&fixture, &snapshot.delta(last.as_ref()), &fixture.sibling_path("machine"));
        assert_eq!(tree(&fixture.sibling_path("machine")), tree(&fixture.project));
        last = Some(snapshot);
    }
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
    apply(&fixture, &old.delta(None), &machine);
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
    apply(&fixture, &delta, &machine);
    let built = ("gone/built.so", "built");
    assert_tree(
        &machine,
        &[("edited", "new"), ("flat", "file"), ("gone", "/"), built, ("same", "old")],
    );
    assert!(old.delta(Some(&old)).is_empty());
}

#[test]
fn modes_are_plain_and_every_edit_advances_the_mtime() {
    let fixture = Fixture::new();
    let sent = |contents: &str, mode: u32| {
        fixture.write("a.py", contents);
        fixture.chmod("a.py", mode);
        set_mtime(&fixture.project.join("a.py"), unix_time(1_000_000));
        let (_, entry) = fixture.capture().delta(None).send.remove(0);
        (matches!(entry.node, Node::File { executable: true, .. }), entry.mtime)
    };
    assert_eq!(sent("lr = 1", 0o600), (false, 1_000_000));
    let (_, second) = sent("lr = 2", 0o600);
    let (is_executable, third) = sent("lr = 3", 0o6777);
    assert!(1_000_000 < second && second < third);
    assert!(is_executable);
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
    apply(&fixture, &snapshot.delta(None), &fixture.sibling_path("machine"));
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
