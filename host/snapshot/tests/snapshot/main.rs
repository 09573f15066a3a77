//! Holds the integration tests of the snapshot crate, and the fixture that they share.

#![allow(clippy::unwrap_used)]

mod blob_store;
mod fuzz;
mod listing;
mod rules;
mod sending;
mod unpacking;

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use schedhost_snapshot::{BlobStore, Error, IgnoreRules, Snapshot, capture};
use tempfile::TempDir;
use walkdir::WalkDir;

/// An empty project with a blob store beside it.
struct Fixture {
    scratch: TempDir,
    project: PathBuf,
    blob_store: BlobStore,
}

impl Fixture {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let project = scratch.path().join("project");
        fs::create_dir(&project).unwrap();
        Self {
            blob_store: BlobStore::open(&scratch.path().join("vault")).unwrap(),
            scratch,
            project,
        }
    }

    /// Returns a path that is next to the project folder, and so outside the project.
    fn sibling_path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        write(&self.project.join(path), contents);
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.project.join(path)).unwrap();
    }

    fn chmod(&self, path: impl AsRef<Path>, mode: u32) {
        fs::set_permissions(self.project.join(path), Permissions::from_mode(mode)).unwrap();
    }

    fn capture(&self) -> Snapshot {
        upload(&self.blob_store, &self.project, &IgnoreRules::default()).unwrap().0
    }
}

/// Captures a project and has the blob store receive it, as a client and the daemon do.
fn upload(
    blob_store: &BlobStore,
    project: &Path,
    rules: &IgnoreRules,
) -> Result<(Snapshot, Vec<String>), Error> {
    let mut stream = Vec::new();
    let captured = capture(project, rules, &blob_store.last_capture(project)?, &mut stream)?;
    blob_store.receive(stream.as_slice())?;
    Ok(captured)
}

fn write(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

fn unix_time(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(seconds)
}

fn set_mtime(path: &Path, time: SystemTime) {
    File::open(path).unwrap().set_modified(time).unwrap();
}

fn run(folder: &Path, argv: &[&str]) -> Vec<u8> {
    let output = Command::new(argv[0]).args(&argv[1..]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{argv:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Describes everything beneath `root`. A folder is `/`, a link is `-> target`, and a file is its
/// text, followed by `*` if the file is executable.
fn tree(root: &Path) -> BTreeMap<PathBuf, String> {
    let describe = |entry: walkdir::DirEntry| {
        let path = entry.path();
        let metadata = entry.metadata().unwrap();
        let description = if metadata.is_dir() {
            "/".to_owned()
        } else if metadata.is_symlink() {
            format!("-> {}", fs::read_link(path).unwrap().display())
        } else {
            let star = if metadata.permissions().mode() & 0o100 == 0 { "" } else { "*" };
            fs::read_to_string(path).unwrap() + star
        };
        (path.strip_prefix(root).unwrap().to_owned(), description)
    };
    WalkDir::new(root).min_depth(1).into_iter().map(Result::unwrap).map(describe).collect()
}

#[track_caller]
fn assert_tree(root: &Path, expected: &[(&str, &str)]) {
    let expected = expected.iter().map(|&(path, what)| (path.into(), what.to_owned()));
    assert_eq!(tree(root), expected.collect());
}
