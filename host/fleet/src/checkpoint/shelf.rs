//! A job's checkpoints on the host.
//!
//! A copy is a *version*, `.versions/ID/NAME`, and never changes once it is whole. `SLOT` is a link
//! to one, so a rename commits the next. `.members/INDEX` is a member's [`Memo`].

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use itertools::Itertools;
use tempfile::NamedTempFile;

use super::listing::Listing;

const VERSIONS: &str = ".versions";
const MEMBERS: &str = ".members";

/// A version's folder, which is not removed while this is held.
pub(super) type Version = Arc<PathBuf>;

#[derive(Clone)]
pub(super) struct Shelf(pub PathBuf);

/// What a member's checkpoint was when it last agreed with a version, or with the snapshot.
#[derive(Clone, Default)]
pub(super) struct Memo {
    /// Empty for the snapshot.
    pub version: OsString,
    pub listing: Listing,
}

impl Memo {
    pub fn new(version: Option<&Version>, listing: Listing) -> Self {
        let id = version.and_then(|version| version.file_name());
        Self { version: id.unwrap_or_default().to_owned(), listing }
    }

    pub fn is_of(&self, version: &Version) -> bool {
        version.file_name() == Some(&self.version)
    }
}

impl Shelf {
    pub fn current(&self, slot: u32) -> Option<Version> {
        let mut held = held();
        let folder = self.0.join(fs::read_link(self.0.join(slot.to_string())).ok()?);
        Some(hold(&mut held, folder))
    }

    /// That of the lowest slot that has one.
    pub fn first(&self) -> Option<Version> {
        self.current(self.slots().min()?)
    }

    pub fn draft(&self) -> io::Result<Version> {
        let folder = self.0.join(VERSIONS).join(format!("{:016x}", fastrand::u64(..)));
        let version = hold(&mut held(), folder);
        fs::create_dir_all(&*version)?;
        Ok(version)
    }

    /// Makes a version whose contents are flushed the slot's own.
    pub fn commit(&self, slot: u32, version: &Version) -> io::Result<()> {
        // The old one stays until the new link is on the disk.
        let _old = self.current(slot);
        let (link, target) = (version.with_extension("link"), version.strip_prefix(&self.0));
        let _link = hold(&mut held(), link.clone());
        symlink(target.map_err(io::Error::other)?, &link)?;
        version.ancestors().take(5).try_for_each(flush)?;
        fs::rename(link, self.0.join(slot.to_string()))?;
        flush(&self.0)
    }

    /// Removes all that was superseded or never finished, unless it is in use.
    pub fn tidy(&self) {
        let mut held = held();
        held.retain(|_, version| version.strong_count() > 0);
        let links = self.slots().map(|slot| fs::read_link(self.0.join(slot.to_string())));
        let Ok(current) = links.map_ok(|to| self.0.join(to)).try_collect::<_, Vec<_>, _>() else {
            return;
        };
        let all = fs::read_dir(self.0.join(VERSIONS)).into_iter().flatten().flatten();
        let is_garbage = |path: &PathBuf| !held.contains_key(path) && !current.contains(path);
        let garbage = all.map(|entry| entry.path()).filter(is_garbage).collect_vec();
        drop(held);
        for path in garbage {
            fs::remove_dir_all(path).ok();
        }
    }

    /// Without one, all that the member has counts as new.
    pub fn memo(&self, member: usize) -> Option<Memo> {
        let bytes = fs::read(self.0.join(MEMBERS).join(member.to_string())).ok()?;
        let (version, listing) = bytes.splitn(2, |&byte| byte == b'\n').collect_tuple()?;
        Some(Memo { version: OsStr::from_bytes(version).into(), listing: Listing::parse(listing)? })
    }

    pub fn put_memo(&self, member: usize, memo: &Memo) -> io::Result<()> {
        let folder = self.0.join(MEMBERS);
        fs::create_dir_all(&folder)?;
        let mut file = NamedTempFile::new_in(&folder)?;
        file.write_all(&[memo.version.as_bytes(), b"\n", &memo.listing.to_bytes()].concat())?;
        file.persist(folder.join(member.to_string()))?.sync_all()
    }

    fn slots(&self) -> impl Iterator<Item = u32> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }
}

pub(super) fn flush(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

type Held = BTreeMap<PathBuf, Weak<PathBuf>>;

/// The versions that are being read or written. Only one process at a time has a state folder.
fn held() -> MutexGuard<'static, Held> {
    static HELD: Mutex<Held> = Mutex::new(BTreeMap::new());
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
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
        let shelf = Shelf(folder.path().join("jobs/1/checkpoints"));
        let [old, new, unfinished] = [(); 3].map(|()| shelf.draft().unwrap());
        let paths = [&old, &new, &unfinished].map(|version| version.to_path_buf());
        let left = || {
            shelf.tidy();
            paths.each_ref().map(|path| path.exists())
        };
        shelf.commit(2, &old).unwrap();
        drop(old);
        let read = shelf.first().unwrap();
        shelf.commit(2, &new).unwrap();
        drop(new);
        assert_eq!(left(), [true; 3]);
        drop((read, unfinished));
        assert_eq!(left(), [false, true, false]);
    }
}
