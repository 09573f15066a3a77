//! What a checkpoint holds, told well enough to see any change without reading it.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Component, Path, PathBuf},
};

use itertools::Itertools;
use memchr::memmem;
use schedhost_snapshot::is_manageable;

pub(super) const MAX_ENTRIES: usize = 200_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Folder = 0o040000,
    File = 0o100000,
    Link = 0o120000,
}

impl Kind {
    fn of(mode: u32) -> Option<Self> {
        [Self::Folder, Self::File, Self::Link].into_iter().find(|&k| k as u32 == mode & 0o170000)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub kind: Kind,
    pub size: u64,
    /// Its inode and times.
    stamp: String,
}

/// By path within the checkpoint, whose own is empty. Every entry's parent is a listed folder.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Listing(pub BTreeMap<PathBuf, Entry>);

impl Listing {
    /// Reads the entries that `survey` in `sh/checkpoint.sh` prints, less sockets and the like.
    pub fn parse(mut text: &[u8]) -> Option<Self> {
        let mut listing = Self::default();
        while !text.is_empty() {
            let (record, rest) = text.split_at(memmem::find(text, b"//\n")?);
            text = &rest[3..];
            let (facts, name) = record.splitn(2, |&byte| byte == b'/').collect_tuple()?;
            let (mode, size, stamp) = str::from_utf8(facts).ok()?.splitn(3, ' ').collect_tuple()?;
            let path = Path::new(OsStr::from_bytes(name)).strip_prefix(".").ok()?;
            let is_below = path.components().all(|part| matches!(part, Component::Normal(_)));
            if !is_below || !is_manageable(path) || listing.0.len() == MAX_ENTRIES {
                return None;
            }
            if let Some(kind) = Kind::of(u32::from_str_radix(mode, 16).ok()?) {
                let entry = Entry { kind, size: size.parse().ok()?, stamp: stamp.into() };
                listing.0.insert(path.to_owned(), entry);
            }
        }
        let mut parents = listing.0.keys().filter_map(|path| path.parent());
        parents.all(|parent| listing.is_folder(parent)).then_some(listing)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let record = |(path, Entry { kind, size, stamp }): (&PathBuf, &Entry)| {
            let facts = format!("{:x} {size} {stamp}/", *kind as u32);
            [facts.as_bytes(), within(Path::new("."), path).as_os_str().as_bytes(), b"//\n"]
                .concat()
        };
        self.0.iter().flat_map(record).collect()
    }

    /// Of a copy on the host, where an unchanged file is the same file in each version.
    pub fn of(root: &Path) -> io::Result<Self> {
        let (mut listing, mut ahead) = (Self::default(), vec![PathBuf::new()]);
        while let Some(path) = ahead.pop() {
            let full = within(root, &path);
            let found = fs::symlink_metadata(&full)?;
            if found.is_dir() {
                for child in fs::read_dir(&full)? {
                    ahead.push(path.join(child?.file_name()));
                    if ahead.len() + listing.0.len() >= MAX_ENTRIES {
                        return Err(io::Error::other("the checkpoint has too many files"));
                    }
                }
            }
            // The time of birth tells a file from an earlier one with its inode.
            let stamp = format!("{} {} {:?}", found.ino(), found.mtime(), found.created().ok());
            let entry = |kind| (path, Entry { kind, size: found.len(), stamp });
            listing.0.extend(Kind::of(found.mode()).map(entry));
        }
        Ok(listing)
    }

    pub fn is_folder(&self, path: &Path) -> bool {
        self.0.get(path).is_some_and(|entry| entry.kind == Kind::Folder)
    }

    pub fn has(&self, path: &Path, entry: &Entry) -> bool {
        self.0.get(path) == Some(entry)
    }

    /// Whether it has not one byte to resume from.
    pub fn is_hollow(&self) -> bool {
        self.0.values().all(|entry| entry.kind != Kind::File || entry.size == 0)
    }

    /// Its files and links.
    pub fn contents(&self) -> impl Iterator<Item = (&PathBuf, &Entry)> {
        self.0.iter().filter(|(_, entry)| entry.kind != Kind::Folder)
    }
}

/// Like `join`, which would end the checkpoint's own path in a slash although it may be a file.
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
