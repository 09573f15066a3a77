//! Lists what a checkpoint holds, in enough detail to see any change without reading the files.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Component, Path, PathBuf},
    time::Duration,
};

use itertools::Itertools;
use memchr::memmem;
use schedhost_protocol::{
    checkpoint::{Entries, Entry},
    member::FileKind,
};
use schedhost_snapshot::is_within_path_limits;

use super::names::{is_ambiguous_log, is_log, is_temporary};
use crate::Error;

const MAX_ENTRIES: usize = Entries::MAX_LENGTH;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EntryKind {
    Folder = 0o040000,
    File = 0o100000,
    Link = 0o120000,
}

impl EntryKind {
    fn of(mode: u32) -> Option<Self> {
        [Self::Folder, Self::File, Self::Link].into_iter().find(|&k| k as u32 == mode & 0o170000)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ListingEntry {
    pub kind: EntryKind,
    pub size: u64,
    /// The inode and time of birth, then `|` and the time of modification. The time of the last
    /// status change is left out, since a snapshot's hard links change that.
    stamp: String,
}

impl ListingEntry {
    /// Returns when the entry was last written to, on the machine's clock.
    pub fn modified(&self) -> Option<Duration> {
        parse_time(self.stamp.split_once('|')?.1)
    }

    /// Returns whether both entries describe one file, and not a file and its replacement.
    pub fn is_same_file(&self, other: &Self) -> bool {
        self.stamp.split('|').next() == other.stamp.split('|').next()
    }
}

/// Reads the seconds since the epoch that begin `text`, and the first fraction in it. In a listing
/// of release 0.1.0, that fraction is part of a date.
fn parse_time(text: &str) -> Option<Duration> {
    let seconds = text.split([' ', '.']).next()?.parse().ok()?;
    let fraction = text.split_once('.').map_or("", |(_, rest)| rest);
    let digits = fraction.chars().take_while(char::is_ascii_digit).chain(std::iter::repeat('0'));
    let nanoseconds = digits.take(9).collect::<String>().parse().ok()?;
    Some(Duration::new(seconds, nanoseconds))
}

/// A checkpoint's entries by their relative paths, where the empty path is the checkpoint itself.
/// Every entry's parent is a listed folder.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Listing(pub BTreeMap<PathBuf, ListingEntry>);

impl Listing {
    pub fn from_machine(Entries(entries): Entries) -> Result<Self, Error> {
        let seconds = |time: Duration| format!("{}.{:09}", time.as_secs(), time.subsec_nanos());
        let convert = |Entry { path, kind, size, inode, born, modified }| {
            let kind = match kind {
                FileKind::Folder => EntryKind::Folder,
                FileKind::File => EntryKind::File,
                FileKind::Link => EntryKind::Link,
            };
            let born = born.map_or("-".into(), seconds);
            let stamp = format!("{inode} {born}|{}", seconds(modified));
            (path.0, ListingEntry { kind, size, stamp })
        };
        Self::checked(entries.into_iter().map(convert)).ok_or_else(|| {
            Error::invalid_reply(format!(
                "its list of files is malformed, has over {MAX_ENTRIES} entries, or has too long a name"
            ))
        })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) writes.
    pub fn parse(mut text: &[u8]) -> Option<Self> {
        let mut entries = Vec::new();
        while !text.is_empty() {
            let (record, rest) = text.split_at(memmem::find(text, b"//\n")?);
            text = &rest[3..];
            let (facts, name) = record.splitn(2, |&byte| byte == b'/').collect_tuple()?;
            let (mode, size, stamp) = str::from_utf8(facts).ok()?.splitn(3, ' ').collect_tuple()?;
            let path = Path::new(OsStr::from_bytes(name)).strip_prefix(".").ok()?;
            if let Some(kind) = EntryKind::of(u32::from_str_radix(mode, 16).ok()?) {
                let entry = ListingEntry { kind, size: size.parse().ok()?, stamp: stamp.into() };
                entries.push((path.to_owned(), entry));
            }
        }
        Self::checked(entries)
    }

    /// Returns `None` if an entry lies outside the checkpoint or behind a link, or passes a limit.
    fn checked(entries: impl IntoIterator<Item = (PathBuf, ListingEntry)>) -> Option<Self> {
        let mut listing = Self::default();
        for (path, entry) in entries {
            let is_below = path.components().all(|part| matches!(part, Component::Normal(_)));
            if !is_below || !is_within_path_limits(&path) || listing.0.len() == MAX_ENTRIES {
                return None;
            }
            listing.0.insert(path.components().collect(), entry);
        }
        let mut parents = listing.0.keys().filter_map(|path| path.parent());
        parents.all(|parent| listing.is_folder(parent)).then_some(listing)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let record = |(path, ListingEntry { kind, size, stamp }): (&PathBuf, &ListingEntry)| {
            let facts = format!("{:x} {size} {stamp}/", *kind as u32);
            [facts.as_bytes(), within(Path::new("."), path).as_os_str().as_bytes(), b"//\n"]
                .concat()
        };
        self.0.iter().flat_map(record).collect()
    }

    /// Lists a copy on the host, where an unchanged file is the same file in each version.
    pub fn of(root: &Path) -> io::Result<Self> {
        let mut listing = Self::default();
        let mut pending = vec![PathBuf::new()];
        while let Some(path) = pending.pop() {
            let full = within(root, &path);
            let found = fs::symlink_metadata(&full)?;
            if found.is_dir() {
                for child in fs::read_dir(&full)? {
                    pending.push(path.join(child?.file_name()));
                    if pending.len() + listing.0.len() >= MAX_ENTRIES {
                        return Err(io::Error::other("the checkpoint has too many files"));
                    }
                }
            }
            // The time of birth distinguishes a file from an earlier one with the same inode.
            let stamp = format!("{} {} {:?}", found.ino(), found.mtime(), found.created().ok());
            let entry = |kind| (path, ListingEntry { kind, size: found.len(), stamp });
            listing.0.extend(EntryKind::of(found.mode()).map(entry));
        }
        Ok(listing)
    }

    pub fn is_folder(&self, path: &Path) -> bool {
        self.0.get(path).is_some_and(|entry| entry.kind == EntryKind::Folder)
    }

    pub fn has(&self, path: &Path, entry: &ListingEntry) -> bool {
        self.0.get(path) == Some(entry)
    }

    /// Returns whether some file that is not ignored has at least one byte.
    pub fn has_data_except(&self, is_ignored: impl Fn(&Path) -> bool) -> bool {
        self.files().any(|(path, entry)| entry.size > 0 && !is_ignored(path))
    }

    /// Returns whether all files with data are named like logs, of which one may still be a save.
    pub fn is_ambiguous(&self) -> bool {
        !self.has_data_except(is_log) && self.has_data_except(|path| !is_ambiguous_log(path))
    }

    /// Returns whether a file that is not ignored has been added or changed since `earlier`.
    pub fn has_new_file(&self, earlier: &Self, is_ignored: impl Fn(&Path) -> bool) -> bool {
        self.files().any(|(path, entry)| !earlier.has(path, entry) && !is_ignored(path))
    }

    /// Returns whether both listings have the same files and links, apart from the ignored ones.
    pub fn equals_except(&self, other: &Self, is_ignored: impl Fn(&Path) -> bool) -> bool {
        let counts = |(path, _): &(&PathBuf, &ListingEntry)| !is_ignored(path);
        self.contents().filter(counts).eq(other.contents().filter(counts))
    }

    /// Leaves out what was written since `earlier` and has yet to be renamed into place.
    pub fn without_new_temporaries(&self, earlier: &Self) -> Self {
        let mut listing = self.clone();
        listing.0.retain(|path, _| !is_temporary(path) || earlier.0.contains_key(path));
        listing
    }

    pub fn bytes(&self) -> u64 {
        self.contents().map(|(_, entry)| entry.size).fold(0, u64::saturating_add)
    }

    pub fn files(&self) -> impl Iterator<Item = (&PathBuf, &ListingEntry)> {
        self.0.iter().filter(|(_, entry)| entry.kind == EntryKind::File)
    }

    /// Returns the files and links.
    pub fn contents(&self) -> impl Iterator<Item = (&PathBuf, &ListingEntry)> {
        self.0.iter().filter(|(_, entry)| entry.kind != EntryKind::Folder)
    }
}

/// Returns the last part of a checkpoint's path. Fails if the path leaves the project.
pub(super) fn checkpoint_name(path: &Path) -> Result<&OsStr, Error> {
    let is_below = path.components().all(|part| matches!(part, Component::Normal(_)));
    let outside =
        || Error::invalid_project(format!("{} is not below the project's folder", path.display()));
    path.file_name().filter(|_| is_below).ok_or_else(outside)
}

/// Works like `join`, but adds no slash for the empty path, since the checkpoint may be a file.
pub(super) fn within(root: &Path, path: &Path) -> PathBuf {
    root.components().chain(path.components()).collect()
}

#[cfg(test)]
mod tests {
    use schedhost_test_support::fuzz;

    use super::*;

    const TOP: &str = "41ed 4096 1 t/.//\n";

    #[test]
    fn any_name_survives_being_stored() {
        let text = [TOP.as_bytes(), b"81a4 3 2 t/./\na \xff\n//\n11a4 0 3 t/./fifo//\n"].concat();
        let listing = Listing::parse(&text).unwrap();
        assert_eq!(listing.contents().map(|(_, entry)| entry.size).collect_vec(), [3]);
        assert_eq!(Listing::parse(&listing.to_bytes()), Some(listing));
    }

    #[test]
    fn fuzz_listings() {
        let entries = "41ed 9 2 t/./a//\n81a4 3 3 t/./a/b c//\na1ff 1 4 t/./latest//\n";
        fuzz::run(3000, &[TOP.to_owned() + entries, "81a4 3 1 t/.//\n".into()], |text| {
            let Some(listing) = Listing::parse(text) else { return false };
            for path in listing.0.keys() {
                let place = within(Path::new("/top"), path);
                assert!(place.starts_with("/top") && !place.iter().contains(OsStr::new("..")));
                assert!(path.ancestors().skip(1).all(|folder| listing.is_folder(folder)));
            }
            assert_eq!(Listing::parse(&listing.to_bytes()), Some(listing));
            true
        });
    }

    #[test]
    fn no_entry_lies_outside_or_behind_a_link() {
        let behind_link = "a1ff 1 2 t/./l//\n41ed 1 3 t/./l/x//\n";
        for entries in ["41ed 1 2 t/./..//\n", "81a4 1 2 t//etc/x//\n", behind_link, "81a4 1"] {
            assert_eq!(Listing::parse(format!("{TOP}{entries}").as_bytes()), None, "{entries}");
        }
    }
}
