//! Tests the unpacking and merging of files that are downloaded from a machine.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use schedhost_snapshot::{DiskGuard, Error, merge};
use schedhost_test_support::require;
use tar::{
    EntryType::{self, Char, Directory, Fifo, GNULongName, Link, Regular, Symlink},
    Header,
};

use crate::{Fixture, assert_tree, run, set_mtime, tree, unix_time, write};

pub fn unpack(tar: &[u8], into: &Path) -> Result<Vec<String>, Error> {
    schedhost_snapshot::unpack(tar, into, &[], &mut DiskGuard::at(into))
}

/// Builds an archive without validating the names. The text is a link's target, or else the
/// contents.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let (target, contents) =
            if matches!(kind, Link | Symlink) { (text, "") } else { ("", text) };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o7066);
        header.set_uid(4321);
        header.set_mtime(u64::MAX);
        header.set_size(contents.len() as u64);
        header.set_cksum();
        builder.append(&header, contents.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn assert_results_unpack(tar: &[&str]) {
    let fixture = Fixture::new();
    fixture.write(format!("out/{}/é", "long".repeat(50)), "deep");
    fixture.write("-new\nline", "odd");
    fixture.write("out/model", "weights".repeat(300_000));
    fixture.chmod("out/model", 0o755);
    set_mtime(&fixture.project.join("out/model"), unix_time(1_000_000));
    fixture.link("out/latest", "../out/model");
    fs::hard_link(fixture.project.join("out/model"), fixture.project.join("best")).unwrap();
    fs::create_dir(fixture.project.join("empty")).unwrap();

    let bytes = run(&fixture.project, &[tar, &["-cf", "-", ".", "best"]].concat());
    let destination = fixture.sibling_path("home");
    for _ in 0..2 {
        assert_eq!(unpack(&bytes[..], &destination).unwrap(), [""; 0]);
        assert!(tree(&destination) == tree(&fixture.project));
    }
    assert_eq!(fs::metadata(destination.join("best")).unwrap().mtime(), 1_000_000);
}

#[test]
fn the_system_tar_is_understood() {
    assert_results_unpack(&["tar"]);
    assert_results_unpack(&["tar", "--format=posix"]);
}

#[test]
fn busybox_tar_is_understood() {
    require!("snapshot", "busybox");
    assert_results_unpack(&["busybox", "tar"]);
}

#[test]
fn nothing_is_written_outside_the_destination() {
    let fixture = Fixture::new();
    let outside = fixture.sibling_path("outside");
    let destination = &fixture.project;
    write(&outside.join("victim"), "intact");
    fixture.link("door", "../outside");
    fixture.link("window", "../outside/victim");
    let absolute = outside.join("victim");
    let large = "x".repeat(2 << 20);
    let refused = [
        (Regular, "../outside/victim", large.as_str()),
        (Regular, absolute.to_str().unwrap(), "x"),
        (Regular, "door/victim", "x"),
        (Directory, "door/folder", ""),
        (Regular, "folder", "x"),
        (Regular, ".", "x"),
        (Symlink, "up", ".."),
        (Symlink, "absolute", absolute.to_str().unwrap()),
        (Symlink, "sly", "folder/top/.."),
        (Symlink, "folder/top/deep", "../.."),
        (Symlink, "blank", ""),
        (Link, "hard", "../outside/victim"),
        (Link, "hard", "door/victim"),
        (Link, "moved", "folder/top"),
        (Char, "device", ""),
        (Fifo, "\x1b[2Jpipe", ""),
    ];
    let fine =
        [(Directory, "folder", ""), (Symlink, "folder/top", ".."), (Regular, "window", "ours")];
    let warnings = unpack(&archive(&[&fine[..], &refused].concat())[..], destination).unwrap();

    assert_eq!(warnings.len(), refused.len(), "{warnings:#?}");
    for (warning, (_, name, _)) in warnings.iter().zip(refused) {
        assert!(warning.starts_with(&format!("{name:?}")), "{warning}");
    }
    assert_tree(&outside, &[("victim", "intact")]);
    let door = ("door", "-> ../outside");
    assert_tree(destination, &[door, ("folder", "/"), ("folder/top", "-> .."), ("window", "ours")]);
    let file = fs::metadata(destination.join("window")).unwrap();
    assert_eq!(
        (file.mode() & 0o7722, file.uid()),
        (0o600, fs::metadata(destination).unwrap().uid())
    );
}

#[test]
fn a_link_to_a_path_below_the_origin_becomes_relative() {
    let fixture = Fixture::new();
    let origins = ["/home/me/job".into(), "/disk/me/job".into()];
    let bytes = archive(&[
        (Symlink, "a/absolute", "/home/me/job/a/step-20"),
        (Symlink, "a/other-origin", "/disk/me/job/b/../c"),
        (Symlink, "a/out-and-back", "../../job/c"),
        (Symlink, "a/top", "/home/me/job/"),
        (Symlink, "a/sibling", "/home/me/job2/c"),
        (Symlink, "a/above", "/home/me/job/../c"),
    ]);
    let into = &fixture.project;
    let warnings = schedhost_snapshot::unpack(&bytes[..], into, &origins, &mut DiskGuard::at(into));
    assert_eq!(warnings.unwrap().len(), 2);
    assert_tree(
        into,
        &[
            ("a", "/"),
            ("a/absolute", "-> step-20"),
            ("a/other-origin", "-> ../c"),
            ("a/out-and-back", "-> ../c"),
            ("a/top", "-> .."),
        ],
    );
}

#[test]
fn a_stream_cut_anywhere_is_an_error_and_leaves_no_part_of_a_file() {
    let contents = "x".repeat(1000);
    let bytes = archive(&[(Regular, "a", &contents), (Regular, "b", &contents)]);
    for length in (128..bytes.len()).step_by(128) {
        let destination = tempfile::tempdir().unwrap();
        assert!(unpack(&bytes[..length], destination.path()).is_err(), "{length}");
        assert!(tree(destination.path()).values().all(|file| *file == contents), "{length}");
    }
}

#[test]
fn names_and_warnings_are_bounded() {
    let fixture = Fixture::new();
    let endless =
        archive(&[(GNULongName, "././@LongLink", &"n".repeat(2 << 20)), (Regular, "a", "")]);
    let message = unpack(&endless[..], &fixture.project).unwrap_err().to_string();
    assert!(message.contains("too long"), "{message}");
    let warnings = unpack(&archive(&[(Fifo, "pipe", ""); 150])[..], &fixture.project).unwrap();
    assert_eq!(warnings[100..], ["50 more entries were not downloaded"]);
}

#[test]
fn a_name_that_is_too_deep_or_long_skips_only_its_own_entry() {
    let fixture = Fixture::new();
    for name in ["d/".repeat(1000) + "f", "n".repeat(300), "n".repeat(100_000)] {
        let entries = [(GNULongName, "l", name.as_str()), (Regular, "x", ""), (Regular, "a", "1")];
        let warnings = unpack(&archive(&entries)[..], &fixture.project).unwrap();
        assert!(matches!(&warnings[..], [only] if only.len() < 300), "{warnings:?}");
        assert_tree(&fixture.project, &[("a", "1")]);
    }
}

#[test]
fn a_file_is_refused_by_the_size_that_it_declares() {
    let fixture = Fixture::new();
    let bytes = archive(&[(Regular, "a", "123"), (Regular, "b", "456")]);
    let within = |into: &Path, limit| {
        schedhost_snapshot::unpack(&bytes[..], into, &[], &mut DiskGuard::at(into).within(limit))
    };
    within(&fixture.sibling_path("enough"), 6).unwrap();
    let message = within(&fixture.project, 5).unwrap_err().to_string();
    assert!(message.contains("`max_download` of 5 B"), "{message}");
    assert_tree(&fixture.project, &[("a", "123")]);

    let mut header = Header::from_byte_slice(&bytes[..512]).clone();
    header.set_size(1 << 62);
    header.set_cksum();
    let error = unpack(&header.as_bytes()[..], &fixture.project).unwrap_err();
    assert!(error.to_string().contains("the host's disk is full"), "{error}");
}

#[test]
fn names_cannot_fill_the_memory() {
    let fixture = Fixture::new();
    let name = "n".repeat(1_000_000);
    let one = archive(&[(GNULongName, "l", &name), (Regular, "x", "")]);
    let many = one[..one.len() - 1024].repeat(140);
    let error = unpack(&many[..], &fixture.project).unwrap_err();
    assert!(error.to_string().contains("too many files"), "{error}");
}

#[test]
fn merging_loses_nothing_and_can_be_repeated() {
    let fixture = Fixture::new();
    let from = fixture.sibling_path("from");
    let clashes = fixture.sibling_path("clashes");
    for (path, contents) in [("out/same", "1"), ("out/log", "1"), ("file", "1"), ("folder/a", "1")]
    {
        fixture.write(path, contents);
    }
    fixture.link("latest", "out");
    fixture.link("link", "out");

    for log in ["2", "2", "3"] {
        for path in ["out/same", "out/new", "file/a", "folder", "link/a"] {
            write(&from.join(path), "1");
        }
        write(&from.join("out/log"), log);
        symlink("out", from.join("latest")).unwrap();
        fs::create_dir(from.join("empty")).unwrap();
        merge(&from, &fixture.project, &clashes).unwrap();
        assert!(!from.exists());
    }
    merge(&from, &fixture.project, &clashes).unwrap();

    let merged = [
        ("empty", "/"),
        ("file", "1"),
        ("folder", "/"),
        ("folder/a", "1"),
        ("latest", "-> out"),
        ("link", "-> out"),
        ("out", "/"),
        ("out/log", "1"),
        ("out/new", "1"),
        ("out/same", "1"),
    ];
    assert_tree(&fixture.project, &merged);
    let clashing = [
        ("file", "/"),
        ("file/a", "1"),
        ("folder", "1"),
        ("link", "/"),
        ("link/a", "1"),
        ("out", "/"),
        ("out/log", "2"),
        ("out/log.1", "3"),
    ];
    assert_tree(&clashes, &clashing);
}
