//! Builds a new version of a checkpoint on the host, from earlier versions and from archives.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::{self, File},
    io::{self, Seek},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use schedhost_snapshot::{DiskGuard, local_target};

use super::{
    history::Version,
    listing::{EntryKind, Listing, ListingEntry, within},
    store::flush,
};
use crate::{Error, error::blocking};

/// A version that is being made.
#[derive(Clone)]
pub(super) struct Draft {
    pub version: Version,
    /// What the version is to hold, as the machine listed it.
    pub listing: Listing,
    pub outside_links: BTreeMap<String, String>,
    /// Names the entries that could not be kept.
    pub warnings: Vec<String>,
    pub name: OsString,
    /// The files that are appended to, of which any prefix is a valid copy.
    pub growing: BTreeSet<PathBuf>,
}

/// The absolute paths by which a program on the machine knows its folders.
pub(super) struct Origins {
    pub checkpoint: Vec<PathBuf>,
    pub project: Vec<PathBuf>,
    /// The checkpoint's path within the project.
    pub relative: PathBuf,
}

impl Draft {
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let draft = self.clone();
        blocking(move || work(&draft).map_err(Error::at(&draft.version))).await
    }

    /// Makes the folders, links to the files that `sources` have, and returns the other entries.
    pub fn reuse(
        &self,
        sources: &[(Version, Listing)],
    ) -> io::Result<Vec<(PathBuf, ListingEntry)>> {
        fs::create_dir(self.archives())?;
        let mut missing = Vec::new();
        for (path, entry) in &self.listing.0 {
            let destination = self.place(&self.version, path);
            let try_link = |(version, listing): &(Version, Listing)| {
                let source_path = self.place(version, path);
                listing.has(path, entry)
                    && is_file_of(entry.size, &source_path)
                    && fs::hard_link(source_path, &destination).is_ok()
            };
            if entry.kind == EntryKind::Folder {
                fs::create_dir(&destination)?;
                continue;
            }
            let was_linked = sources.iter().any(try_link);
            if !was_linked {
                missing.push((path.clone(), entry.clone()));
            }
        }
        Ok(missing)
    }

    /// Takes every entry from a version that has them all.
    pub fn link_all(&self, source: &Version) -> io::Result<()> {
        fs::create_dir(self.archives())?;
        for path in self.listing.0.keys() {
            let source_path = self.place(source, path);
            let destination = self.place(&self.version, path);
            // The source lacks outside links, and logs that were deleted during its download.
            let Ok(found) = fs::symlink_metadata(&source_path) else { continue };
            if found.is_dir() {
                fs::create_dir(destination)?;
            } else if found.is_symlink() {
                symlink(fs::read_link(source_path)?, destination)?;
            } else if fs::hard_link(&source_path, &destination).is_err() {
                fs::copy(source_path, &destination)?;
                File::open(destination)?.sync_all()?;
            }
        }
        Ok(())
    }

    pub fn unpack(mut self, archives: &[PathBuf], origins: &Origins) -> Result<Self, Error> {
        let into = if self.is_folder() {
            self.version.join(&self.name)
        } else {
            self.version.to_path_buf()
        };
        let mut disk_guard = DiskGuard::at(&into);
        for archive in archives {
            let mut file = File::open(archive).map_err(Error::at(archive))?;
            fs::remove_file(archive).map_err(Error::at(archive))?;
            let mut warnings =
                schedhost_snapshot::unpack(&file, &into, &origins.checkpoint, &mut disk_guard)?;
            if !warnings.is_empty() {
                file.rewind().map_err(Error::at(archive))?;
                let kept = self.record_outside_links(&file, origins).map_err(Error::at(archive))?;
                warnings
                    .retain(|text| !kept.iter().any(|name| text.starts_with(&format!("{name:?}"))));
            }
            self.warnings.extend(warnings);
        }
        Ok(self)
    }

    /// Records the links that unpacking skipped, and returns their names in the archive.
    fn record_outside_links(&mut self, file: &File, origins: &Origins) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in tar::Archive::new(file).entries_with_seek()? {
            let entry = entry?;
            let name = entry.path()?;
            let path = name.strip_prefix(".").unwrap_or(&name);
            let is_link = self.listing.0.get(path).is_some_and(|it| it.kind == EntryKind::Link);
            let (Some(target), Some(folder)) = (entry.link_name()?, path.parent()) else {
                continue;
            };
            let is_skipped = is_link && !self.place(&self.version, path).is_symlink();
            if !is_skipped || !schedhost_snapshot::is_within_path_limits(&target) {
                continue;
            }
            // The project's folder has another path on another machine.
            let in_project =
                local_target(&origins.project, &origins.relative.join(folder), &target);
            let target = in_project.as_deref().unwrap_or(&target);
            if let (Some(path), Some(target)) = (path.to_str(), target.to_str()) {
                self.outside_links.insert(path.to_owned(), target.to_owned());
                names.push(name.to_string_lossy().into_owned());
            }
        }
        Ok(names)
    }

    /// Checks the version against its listing, and flushes folders. Unpacking flushed the files.
    pub fn verify_and_flush(&self) -> io::Result<()> {
        fs::remove_dir_all(self.archives())?;
        let is_whole = |(path, entry): (&PathBuf, &ListingEntry)| {
            self.growing.contains(path) || is_file_of(entry.size, &self.place(&self.version, path))
        };
        let is_listed = |(path, found): (&PathBuf, &ListingEntry)| {
            self.listing.0.get(path).is_some_and(|listed| listed.kind == found.kind)
        };
        if !self.listing.files().all(is_whole)
            || fs::read_dir(&*self.version)?.count() != 1
            || !Listing::of(&self.version.join(&self.name))?.0.iter().all(is_listed)
        {
            return Err(io::Error::other("the machine did not send the files that it listed"));
        }
        for (path, entry) in self.listing.0.iter().filter(|(_, it)| it.kind == EntryKind::Folder) {
            let folder = self.place(&self.version, path);
            // Programs find their newest save by the time of its folder.
            if let Some(time) = entry.modified().and_then(|time| UNIX_EPOCH.checked_add(time)) {
                File::open(&folder)?.set_modified(time).ok();
            }
            flush(&folder)?;
        }
        Ok(())
    }

    pub fn is_growing(&self, path: &Path) -> bool {
        self.growing.contains(path)
    }

    pub fn is_folder(&self) -> bool {
        self.listing.is_folder(Path::new(""))
    }

    fn place(&self, version: &Version, path: &Path) -> PathBuf {
        within(&version.join(&self.name), path)
    }

    /// Returns the folder in which downloads wait to be unpacked.
    pub fn archives(&self) -> PathBuf {
        self.version.join(&self.name).with_added_extension("tar")
    }
}

fn is_file_of(size: u64, path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_file() && found.len() == size)
}
