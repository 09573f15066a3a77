//! Stores a member's offline snapshots.
//!
//! A snapshot is a folder with the copy and a record of the original. It is built under another
//! name, and a rename commits it.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use schedhost_protocol::{
    checkpoint::{Entry, OFFLINE_SNAPSHOTS, OfflineSnapshot, SNAPSHOT_FILES},
    checkpoint_names::is_log,
    member::FileKind,
};

use super::changes::by_path;
use crate::files::{
    basic::{self, within},
    copy::copy_attributes,
};

/// The record is JSON, because a newer agent may have to read what an older supervisor wrote.
const RECORD: &str = "record.json";
/// A copy checks whether it is still wanted between pieces of this size, at most this often.
const PIECE_BYTES: u64 = 32 << 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub fn list_for_host(member_folder: &Path) -> [Option<OfflineSnapshot>; 2] {
    let mut snapshots = Store::of(member_folder).list();
    for snapshot in &mut snapshots {
        snapshot.survey.now = basic::now();
    }
    let newest = snapshots.pop();
    [snapshots.pop(), newest]
}

pub struct Store(PathBuf);

impl Store {
    pub fn of(member_folder: &Path) -> Self {
        Self(member_folder.join(OFFLINE_SNAPSHOTS))
    }

    /// Returns the snapshots, oldest first.
    pub fn list(&self) -> Vec<OfflineSnapshot> {
        let read = |folder: PathBuf| {
            let record = fs::read(folder.join(RECORD)).ok()?;
            let snapshot: OfflineSnapshot = serde_json::from_slice(&record).ok()?;
            (folder == self.folder_of(&snapshot)).then_some(snapshot)
        };
        let mut snapshots: Vec<_> = basic::children(&self.0).into_iter().filter_map(read).collect();
        snapshots.sort_by_key(|snapshot| snapshot.id);
        snapshots
    }

    /// Removes all other snapshots, and whatever an interrupted copy has left.
    pub fn keep_only<'a>(&self, kept: impl IntoIterator<Item = &'a OfflineSnapshot>) {
        let kept: Vec<_> = kept.into_iter().map(|snapshot| self.folder_of(snapshot)).collect();
        for folder in basic::children(&self.0).iter().filter(|folder| !kept.contains(folder)) {
            // The record goes first, so that a snapshot that lacks files is never listed.
            fs::remove_file(folder.join(RECORD)).ok();
            basic::remove(folder).ok();
        }
    }

    /// Copies what `snapshot` lists, and links to the files that `previous` already has. The copy
    /// gives up once `is_wanted` is false, and is committed only if `is_valid` holds at its end.
    pub fn add(
        &self,
        snapshot: &OfflineSnapshot,
        name: &Path,
        previous: Option<&OfflineSnapshot>,
        is_wanted: &dyn Fn() -> bool,
        is_valid: &dyn Fn() -> bool,
    ) -> io::Result<()> {
        let folder = self.folder_of(snapshot);
        let draft = folder.with_extension("draft");
        let build = || {
            // No parent is created, because that would bring back a folder that has been retired.
            fs::create_dir(&self.0).ok();
            fs::create_dir(&draft)?;
            fs::create_dir(draft.join(SNAPSHOT_FILES))?;
            let mut copier = Copier { is_wanted, checked_at: Instant::now() };
            let root = draft.join(SNAPSHOT_FILES).join(name);
            let previous =
                previous.map(|it| (it, self.folder_of(it).join(SNAPSHOT_FILES).join(name)));
            copier.copy_all(snapshot, &root, previous)?;
            if !is_valid() {
                return Err(ErrorKind::Interrupted.into());
            }
            let mut record = File::create(draft.join(RECORD))?;
            record.write_all(&serde_json::to_vec(snapshot)?)?;
            record.sync_all()?;
            fs::rename(&draft, &folder)
        };
        build().inspect_err(|_| _ = basic::remove(&draft))?;
        // Some network file systems cannot flush a folder.
        File::open(&self.0).and_then(|store| store.sync_all()).ok();
        Ok(())
    }

    fn folder_of(&self, snapshot: &OfflineSnapshot) -> PathBuf {
        self.0.join(snapshot.id.to_string())
    }
}

struct Copier<'a> {
    is_wanted: &'a dyn Fn() -> bool,
    checked_at: Instant,
}

impl Copier<'_> {
    fn copy_all(
        &mut self,
        snapshot: &OfflineSnapshot,
        root: &Path,
        previous: Option<(&OfflineSnapshot, PathBuf)>,
    ) -> io::Result<()> {
        let previous = previous.map(|(snapshot, root)| (by_path(&snapshot.survey), root));
        let try_link = |entry: &Entry, to: &Path| {
            previous.as_ref().is_some_and(|(entries, root)| {
                entries.get(entry.path.0.as_path()).is_some_and(|old| *old == entry)
                    && fs::hard_link(within(root, &entry.path), to).is_ok()
            })
        };
        // A listing has each folder before its contents.
        for entry in &snapshot.survey.entries.0 {
            let from = within(&snapshot.survey.real_path, &entry.path);
            let to = within(root, &entry.path);
            let copied = match entry.kind {
                FileKind::Folder => fs::create_dir(&to),
                FileKind::Link => fs::read_link(&from).and_then(|target| symlink(target, &to)),
                FileKind::File if try_link(entry, &to) => Ok(()),
                FileKind::File => self.copy_file(&from, &to, entry.size),
            };
            match copied {
                // A log may be deleted at any time, and no save depends on it.
                Err(error) if error.kind() == ErrorKind::NotFound && is_log(&entry.path) => {}
                copied => copied?,
            }
        }
        Ok(())
    }

    /// Copies at most `size` bytes, since a log may have grown since it was listed.
    fn copy_file(&mut self, from: &Path, to: &Path, size: u64) -> io::Result<()> {
        let original = basic::open(from)?;
        let mut copy = File::create_new(to)?;
        let mut left = size;
        while left > 0 {
            self.check()?;
            match io::copy(&mut (&original).take(left.min(PIECE_BYTES)), &mut copy)? {
                0 => break,
                count => left = left.saturating_sub(count),
            }
        }
        copy_attributes(&original.metadata()?, &copy);
        copy.sync_all()
    }

    fn check(&mut self) -> io::Result<()> {
        if self.checked_at.elapsed() < CHECK_INTERVAL {
            return Ok(());
        }
        self.checked_at = Instant::now();
        if (self.is_wanted)() { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
    }
}
