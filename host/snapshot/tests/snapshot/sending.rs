use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink, net::UnixListener},
    path::{Path, PathBuf},
    process::Command,
};

use fastrand::Rng;
use schedhost_snapshot::{Delta, Rules};
use schedhost_test_support::require;

use crate::{Bench, assert_tree, at, run, set_mtime, tree, write};

/// Does to the folder `machine` what a machine does with a delta.
fn apply(bench: &Bench, delta: &Delta, tar: &[&str], machine: &Path) {
    fs::create_dir_all(machine).unwrap();
    let mut rm = Command::new("rm");
    assert!(
        rm.args(["-rf", "--"]).args(&delta.remove).current_dir(machine).status().unwrap().success()
    );
    for folder in &delta.prune {
        let _ = fs::remove_dir(machine.join(folder));
    }
    bench
        .blob_store
        .write_tar(delta, fs::File::create(bench.beside("delta.tar")).unwrap())
        .unwrap();
    run(machine, &[tar, &["-xf", "../delta.tar"]].concat());
}

fn odd_names_survive(tar: &[&str]) {
    let bench = Bench::new();
    let deep = ["d".repeat(99), "é".repeat(60), "f".repeat(255)].join("/");
    let names = ["a b", "new\nline", "'\"$x\\n", "-rf", "--help/*", &"n".repeat(100), &deep];
    for name in names {
        bench.write(name, name);
    }
    if cfg!(target_os = "linux") {
        bench.write(OsStr::from_bytes(b"caf\xe9"), "short");
        bench.write(OsStr::from_bytes(&[0xff; 200]), "long");
    }
    bench.write("big", "0123456789".repeat(300_001));
    bench.write("run.sh", "true");
    bench.chmod("run.sh", 0o4700);
    bench.link("far", &deep);
    bench.link("--help/up", "../a b");
    fs::create_dir_all(bench.project.join("empty/inside")).unwrap();

    let snapshot = bench.blob_store.load(bench.capture().id()).unwrap();
    apply(&bench, &snapshot.delta(None), tar, &bench.beside("machine"));
    assert!(tree(&bench.beside("machine")) == tree(&bench.project));
}

fn random_edits_arrive(tar: &[&str]) {
    let (bench, mut random) = (Bench::new(), Rng::with_seed(3));
    let mut last = None;
    for _ in 0..40 {
        for _ in 0..3 {
            let mut path = bench.project.join(random.choice(["a", "a.b", "-c"]).unwrap());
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
                    bench.chmod(&path, random.choice([0o644, 0o755]).unwrap());
                }
            }
        }
        let snapshot = bench.capture();
        apply(&bench, &snapshot.delta(last.as_ref()), tar, &bench.beside("machine"));
        assert_eq!(tree(&bench.beside("machine")), tree(&bench.project));
        last = Some(snapshot);
    }
}

#[test]
fn the_system_tar_unpacks_it() {
    odd_names_survive(&["tar"]);
    random_edits_arrive(&["tar"]);
}

#[test]
fn busybox_tar_unpacks_it() {
    require!("snapshot", "busybox");
    odd_names_survive(&["busybox", "tar"]);
    random_edits_arrive(&["busybox", "tar"]);
}

#[test]
fn a_delta_holds_only_changes_and_spares_what_set_up_left() {
    let (bench, paths) =
        (Bench::new(), |paths: &[&str]| Vec::from_iter(paths.iter().map(PathBuf::from)));
    for file in ["edited", "flat/a", "gone/deep/a", "same"] {
        bench.write(file, "old");
    }
    let (old, machine) = (bench.capture(), bench.beside("machine"));
    apply(&bench, &old.delta(None), &["tar"], &machine);
    write(&machine.join("gone/built.so"), "built");

    for folder in ["flat", "gone"] {
        fs::remove_dir_all(bench.project.join(folder)).unwrap();
    }
    bench.write("flat", "file");
    bench.write("edited", "new");
    let delta = bench.capture().delta(Some(&old));
    assert_eq!(delta.remove, paths(&["edited", "flat", "gone/deep/a"]));
    assert_eq!(delta.prune, paths(&["gone/deep", "gone"]));
    assert_eq!((delta.files(), delta.bytes(), delta.is_empty()), (2, 7, false));
    apply(&bench, &delta, &["tar"], &machine);
    let built = ("gone/built.so", "built");
    assert_tree(
        &machine,
        &[("edited", "new"), ("flat", "file"), ("gone", "/"), built, ("same", "old")],
    );
    assert!(old.delta(Some(&old)).is_empty());
}

#[test]
fn headers_are_plain_and_every_edit_advances_the_mtime() {
    let bench = Bench::new();
    let header = |contents: &str, mode: u32| {
        bench.write("a.py", contents);
        bench.chmod("a.py", mode);
        set_mtime(&bench.project.join("a.py"), at(1_000_000));
        let mut bytes = Vec::new();
        bench.blob_store.write_tar(&bench.capture().delta(None), &mut bytes).unwrap();
        let header = tar::Header::from_byte_slice(&bytes[..512]);
        assert_eq!((header.uid().unwrap(), header.gid().unwrap()), (0, 0));
        (header.mode().unwrap(), header.mtime().unwrap())
    };
    assert_eq!(header("lr = 1", 0o600), (0o644, 1_000_000));
    let ((_, second), (mode, third)) = (header("lr = 2", 0o600), header("lr = 3", 0o6777));
    assert!(1_000_000 < second && second < third);
    assert_eq!(mode, 0o755);
}

#[test]
fn links_stay_links_and_only_outside_ones_warn() {
    let bench = Bench::new();
    bench.write("src/a.py", "a");
    write(&bench.beside("secret"), "secret");
    symlink("project", bench.beside("alias")).unwrap();
    bench.link("src/absolute", bench.project.join("src/a.py"));
    bench.link("src/aliased", bench.beside("alias"));
    bench.link("around", "../project/src");
    bench.link("outside", "../secret");
    let _socket = UnixListener::bind(bench.project.join("socket")).unwrap();
    run(&bench.project, &["mkfifo", "tube"]);

    let (snapshot, warnings) = bench.blob_store.capture(&bench.project, &Rules::default()).unwrap();
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    for (warning, name) in warnings.iter().zip(["\"outside\"", "\"socket\"", "\"tube\""]) {
        assert!(warning.contains(name), "{warning}");
    }
    apply(&bench, &snapshot.delta(None), &["tar"], &bench.beside("machine"));
    let expected = [
        ("around", "-> src"),
        ("outside", "-> ../secret"),
        ("src", "/"),
        ("src/a.py", "a"),
        ("src/absolute", "-> a.py"),
        ("src/aliased", "-> .."),
    ];
    assert_tree(&bench.beside("machine"), &expected);
}
