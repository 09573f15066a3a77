//! Stores a job's checkpoints on the host.
//!
//! A copy is a *version*, `.versions/ID/NAME`, and never changes once it is whole.
//! `.history/SLOT` lists a slot's versions, and a rename of that file commits the next. `SLOT` is a
//! link to the version that the slot would start from. `.members/INDEX` is a member's
//! [`LastSynced`].

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{
    history::{History, LastSynced, Record, StoredCopy, Version},
    listing::Listing,
};

const VERSIONS: &str = ".versions";
const HISTORY: &str = ".history";
const MEMBERS: &str = ".members";

#[derive(Clone)]
pub(super) struct CheckpointStore(pub PathBuf);

#[derive(Serialize, Deserialize)]
struct HistoryFile {
    copies: Vec<Record>,
}

pub(super) fn version_name(version: &Path) -> String {
    version.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl CheckpointStore {
    /// Reads a slot's history. Its versions are not removed while the result is held.
    pub fn history(&self, slot: u32) -> History {
        let mut held = held();
        let records = self.records(slot).unwrap_or_else(|_| self.linked_record(slot));
        let open = |record: Record| {
            let version = hold(&mut held, self.folder_of(&record));
            StoredCopy { record, version }
        };
        History(records.into_iter().map(open).collect())
    }

    fn records(&self, slot: u32) -> io::Result<Vec<Record>> {
        match fs::read_to_string(self.0.join(HISTORY).join(slot.to_string())) {
            Ok(text) => Ok(toml::from_str::<HistoryFile>(&text).map_err(io::Error::other)?.copies),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(self.linked_record(slot)),
            Err(error) => Err(error),
        }
    }

    /// Reads the layout of release 0.1.0, which kept one trusted copy and only the link to find it
    /// by.
    fn linked_record(&self, slot: u32) -> Vec<Record> {
        let Ok(target) = fs::read_link(self.0.join(slot.to_string())) else { return Vec::new() };
        let version = version_name(&target);
        vec![Record { save: version.clone(), version, ..Record::default() }]
    }

    fn folder_of(&self, record: &Record) -> PathBuf {
        self.0.join(VERSIONS).join(&record.version)
    }

    pub fn draft(&self) -> io::Result<Version> {
        let folder = self.0.join(VERSIONS).join(format!("{:016x}", fastrand::u64(..)));
        let version = hold(&mut held(), folder);
        fs::create_dir_all(&*version)?;
        Ok(version)
    }

    /// Replaces a slot's history, and points the slot's link at `shown`. The contents of the
    /// history's versions must have been flushed.
    pub fn commit(&self, slot: u32, history: &History, shown: Option<&Version>) -> io::Result<()> {
        // The old versions stay until the new history is on the disk.
        let _old = self.history(slot);
        let folder = self.0.join(HISTORY);
        fs::create_dir_all(&folder)?;
        history.0.iter().try_for_each(|copy| flush(&copy.version))?;
        self.0.join(VERSIONS).ancestors().take(4).try_for_each(flush)?;

        let copies = history.0.iter().map(|copy| copy.record.clone()).collect();
        let text = toml::to_string(&HistoryFile { copies }).map_err(io::Error::other)?;
        let mut file = NamedTempFile::new_in(&folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(folder.join(slot.to_string()))?;
        flush(&folder)?;
        shown.map_or(Ok(()), |version| self.link(slot, version))
    }

    fn link(&self, slot: u32, version: &Version) -> io::Result<()> {
        let link = self.0.join(VERSIONS).join(format!("{:016x}.link", fastrand::u64(..)));
        let _link = hold(&mut held(), link.clone());
        symlink(version.strip_prefix(&self.0).map_err(io::Error::other)?, &link)?;
        fs::rename(link, self.0.join(slot.to_string()))?;
        flush(&self.0)
    }

    /// Removes the versions that were superseded or never finished, unless they are in use.
    pub fn tidy(&self) {
        let mut held = held();
        held.retain(|_, version| version.strong_count() > 0);
        let mut current = Vec::new();
        for slot in self.slots() {
            // Any version may be listed in a history that cannot be read.
            let Ok(records) = self.records(slot) else { return };
            let records = records.into_iter().chain(self.linked_record(slot));
            current.extend(records.map(|record| self.folder_of(&record)));
        }
        let all = fs::read_dir(self.0.join(VERSIONS)).into_iter().flatten().flatten();
        let is_garbage = |path: &PathBuf| !held.contains_key(path) && !current.contains(path);
        let garbage = all.map(|entry| entry.path()).filter(is_garbage).collect_vec();
        drop(held);
        for path in garbage {
            fs::remove_dir_all(path).ok();
        }
    }

    /// Reads what a member last synced. Without this record, all the member's files count as new.
    pub fn last_synced(&self, member: usize) -> Option<LastSynced> {
        let bytes = fs::read(self.0.join(MEMBERS).join(member.to_string())).ok()?;
        let (version, listing) = bytes.splitn(2, |&byte| byte == b'\n').collect_tuple()?;
        Some(LastSynced {
            version: OsStr::from_bytes(version).into(),
            listing: Listing::parse(listing)?,
        })
    }

    pub fn set_last_synced(&self, member: usize, last_synced: &LastSynced) -> io::Result<()> {
        let folder = self.0.join(MEMBERS);
        fs::create_dir_all(&folder)?;
        let mut file = NamedTempFile::new_in(&folder)?;
        file.write_all(
            &[last_synced.version.as_bytes(), b"\n", &last_synced.listing.to_bytes()].concat(),
        )?;
        file.persist(folder.join(member.to_string()))?.sync_all()
    }

    /// Returns the slots that have a copy.
    pub fn slots(&self) -> BTreeSet<u32> {
        let folders = [fs::read_dir(&self.0), fs::read_dir(self.0.join(HISTORY))];
        let entries = folders.into_iter().flatten().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}

pub(super) fn flush(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

type Held = BTreeMap<PathBuf, Weak<PathBuf>>;

/// Locks the table of versions that are being read or written. The table can be in memory, because
/// only one process at a time uses a state folder.
fn held() -> MutexGuard<'static, Held> {
    static HELD: Mutex<Held> = Mutex::new(BTreeMap::new());
    HELD.lock()
}

fn hold(held: &mut Held, folder: PathBuf) -> Version {
    let version = held.get(&folder).and_then(Weak::upgrade);
    let version = version.unwrap_or_else(|| Arc::new(folder.clone()));
    held.insert(folder, Arc::downgrade(&version));
    version
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_stays_while_it_is_current_or_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let store = CheckpointStore(folder.path().join("jobs/1/checkpoints"));
        let [old, new, unfinished] = [(); 3].map(|()| store.draft().unwrap());
        let paths = [&old, &new, &unfinished].map(|version| version.to_path_buf());
        let left = || {
            store.tidy();
            paths.each_ref().map(|path| path.exists())
        };
        let commit = |version: Version| {
            let record = Record { version: version_name(&version), ..Record::default() };
            let history = History(vec![StoredCopy { record, version: version.clone() }]);
            store.commit(2, &history, Some(&version)).unwrap();
        };
        commit(old);
        let read = store.history(2);
        commit(new);
        assert_eq!(left(), [true; 3]);
        drop((read, unfinished));
        assert_eq!(left(), [false, true, false]);
    }
}
