//! Downloads the files of a checkpoint into a new version on the host.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::{self, File},
    io::{self, Seek},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use itertools::Itertools;
use schedhost_snapshot::{DiskGuard, local_target};

use super::{
    CheckpointSync,
    listing::{EntryKind, Listing, ListingEntry, within},
    store::{Version, flush},
    survey::{Snapshot, Survey},
};
use crate::{Error, error::blocking, quote::quote_path};

/// This many of the longest paths still fit on a command line.
const MAX_BATCH: usize = 200;
/// The most that an archive spends on one entry besides its contents, and on its own end.
const ARCHIVE_OVERHEAD: u64 = 32 << 10;
/// How much the logs in one archive may have grown since they were listed.
const LOG_GROWTH: u64 = 64 << 20;

/// A version that is being made.
#[derive(Clone)]
pub(super) struct Draft {
    pub version: Version,
    /// What the version is to hold, as the machine listed it.
    pub listing: Listing,
    pub outside_links: BTreeMap<String, String>,
    /// Names the entries that could not be kept.
    pub warnings: Vec<String>,
    name: OsString,
    /// The files that are appended to, of which any prefix is a valid copy.
    growing: BTreeSet<PathBuf>,
}

/// The absolute paths by which a program on the machine knows its folders.
struct Origins {
    checkpoint: Vec<PathBuf>,
    project: Vec<PathBuf>,
    /// The checkpoint's path within the project.
    relative: PathBuf,
}

impl CheckpointSync {
    /// Downloads the entries of `listing` that the host lacks, from the snapshot if one is given.
    /// Returns `None` if a file changed during the download.
    pub(super) async fn download(
        &mut self,
        survey: &Survey,
        listing: Listing,
        growing: BTreeSet<PathBuf>,
        snapshot: Option<Snapshot>,
    ) -> Result<Option<Draft>, Error> {
        let last_synced = self.last_synced();
        let known =
            self.last_synced_copy(&last_synced).map(|copy| (copy.version, last_synced.listing));
        let sources = known.into_iter().chain(self.partial_download.take()).collect_vec();
        self.check_size(&listing, &sources)?;
        let mut draft = self.new_draft(listing, growing)?;
        let missing = draft.run_blocking(move |draft| draft.reuse(&sources)).await?;
        self.tidy().await;

        let source = if snapshot.is_some() { self.snapshot_path()? } else { self.remote() };
        let mut archives = Vec::new();
        let downloaded = self.download_archives(&draft, &source, &missing, &mut archives).await;
        let mut changed = BTreeSet::new();
        if snapshot != Some(Snapshot::Copies) {
            let after = self.list(&source).await?;
            let has_changed = |(path, entry): &(PathBuf, ListingEntry)| {
                !after.has(path, entry) && !draft.growing.contains(path)
            };
            changed.extend(missing.into_iter().filter(has_changed).map(|(path, _)| path));
        }
        let origins = self.origins(survey);
        draft = blocking(move || draft.unpack(&archives, &origins)).await?;
        if !changed.is_empty() {
            draft.listing.0.retain(|path, _| !changed.contains(path));
            self.partial_download = Some((draft.version, draft.listing));
            return Ok(None);
        }
        downloaded?;
        draft.run_blocking(Draft::verify_and_flush).await?;
        Ok(Some(draft))
    }

    /// Makes a version with only a part of a finished draft, and downloads nothing.
    pub(super) async fn part_of(&self, whole: &Draft, part: Listing) -> Result<Draft, Error> {
        let mut draft = self.new_draft(part, whole.growing.clone())?;
        draft.outside_links = whole.outside_links.clone();
        draft.outside_links.retain(|path, _| draft.listing.0.contains_key(Path::new(path)));
        let source = whole.version.clone();
        draft.run_blocking(move |draft| draft.link_all(&source)).await?;
        draft.run_blocking(Draft::verify_and_flush).await?;
        Ok(draft)
    }

    fn new_draft(&self, listing: Listing, growing: BTreeSet<PathBuf>) -> Result<Draft, Error> {
        Ok(Draft {
            version: self.store.draft().map_err(Error::at(&self.store.0))?,
            listing,
            outside_links: BTreeMap::new(),
            warnings: Vec::new(),
            name: self.name()?.to_owned(),
            growing,
        })
    }

    /// Returns the paths that a program's links may begin with. It may build them from `$PWD`, or
    /// from a path in which links are resolved.
    fn origins(&self, survey: &Survey) -> Origins {
        let relative = self.checkpoint.path.clone();
        let mut project = vec![PathBuf::from(self.workspace.project_folder())];
        if survey.real_path.ends_with(&relative) {
            let real_project = survey.real_path.ancestors().nth(relative.iter().count());
            project.extend(real_project.map(Path::to_owned));
        }
        Origins { checkpoint: vec![self.remote(), survey.real_path.clone()], project, relative }
    }

    /// Refuses a checkpoint whose listing shows that it is too large, before any download.
    fn check_size(&self, listing: &Listing, sources: &[(Version, Listing)]) -> Result<(), Error> {
        let limit = self.workspace.limits.download_bytes;
        if listing.bytes() > limit {
            return Err(schedhost_snapshot::Error::DownloadTooLarge(limit).into());
        }
        let new_bytes = listing
            .contents()
            .filter(|(path, entry)| !sources.iter().any(|(_, known)| known.has(path, entry)))
            .map(|(_, entry)| entry.size)
            .fold(0, u64::saturating_add);
        let mut disk_guard = DiskGuard::at(&self.store.0);
        disk_guard.take_entries(listing.0.len())?;
        Ok(disk_guard.take(new_bytes)?)
    }

    /// Adds each archive that arrives whole to `archives`.
    async fn download_archives(
        &self,
        draft: &Draft,
        source: &Path,
        missing: &[(PathBuf, ListingEntry)],
        archives: &mut Vec<PathBuf>,
    ) -> Result<(), Error> {
        // A checkpoint that is itself a link is followed, while links within a folder stay links.
        let (folder, top, options) = if draft.is_folder() {
            (source, PathBuf::from("."), "-cf")
        } else {
            (source.parent().unwrap_or(source), Path::new(".").join(&draft.name), "-chf")
        };
        let (growing, fixed): (Vec<_>, Vec<_>) =
            missing.iter().partition(|(path, _)| draft.growing.contains(path));
        let fixed = fixed.chunks(MAX_BATCH).map(|batch| (batch, false));
        let growing = growing.chunks(MAX_BATCH).map(|batch| (batch, true));
        for (batch, is_growing) in fixed.chain(growing).collect_vec() {
            let names = batch.iter().map(|(path, _)| quote_path(&within(&top, path))).join(" ");
            // GNU tar would take a backslash in a name for an escape.
            let mut script = format!(
                "cd {}; COPYFILE_DISABLE=1 TAR_OPTIONS=--no-unquote tar {options} - {names}",
                quote_path(folder)
            );
            let sizes = batch.iter().map(|(_, entry)| entry.size.saturating_add(ARCHIVE_OVERHEAD));
            let mut limit = sizes.fold(ARCHIVE_OVERHEAD, u64::saturating_add);
            if is_growing {
                // tar fails if a file grows while it is read, although its archive is sound.
                script += " || :";
                limit = limit.saturating_add(LOG_GROWTH);
            }
            let archive = draft.archives().join(archives.len().to_string());
            self.workspace.machine.download(&script, &archive, limit).await?;
            archives.push(archive);
        }
        Ok(())
    }
}

impl Draft {
    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let draft = self.clone();
        blocking(move || work(&draft).map_err(Error::at(&draft.version))).await
    }

    /// Makes the folders, links to the files that `sources` have, and returns the other entries.
    fn reuse(&self, sources: &[(Version, Listing)]) -> io::Result<Vec<(PathBuf, ListingEntry)>> {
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
    fn link_all(&self, source: &Version) -> io::Result<()> {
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

    fn unpack(mut self, archives: &[PathBuf], origins: &Origins) -> Result<Self, Error> {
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
    fn verify_and_flush(&self) -> io::Result<()> {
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

    fn is_folder(&self) -> bool {
        self.listing.is_folder(Path::new(""))
    }

    fn place(&self, version: &Version, path: &Path) -> PathBuf {
        within(&version.join(&self.name), path)
    }

    /// Returns the folder in which downloads wait to be unpacked.
    fn archives(&self) -> PathBuf {
        self.version.join(&self.name).with_added_extension("tar")
    }
}

fn is_file_of(size: u64, path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_file() && found.len() == size)
}
