//! Downloads the files of a checkpoint into a new version on the host.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use itertools::Itertools;
use schedhost_protocol::{
    checkpoint::SnapshotKind,
    transfer::{ArchiveEntry, Source},
};
use schedhost_snapshot::DiskGuard;

use super::{
    draft::{Draft, Origins},
    history::Version,
    listing::{Listing, ListingEntry, within},
    remote::RemoteCheckpoint,
    slot::Slot,
    survey::Survey,
};
use crate::{Error, download, error::blocking};

/// The most that an archive spends on one entry besides its contents, and on its own end.
const ARCHIVE_OVERHEAD: u64 = 32 << 10;
/// How much the logs in one archive may have grown since they were listed.
const LOG_GROWTH: u64 = 64 << 20;

pub(super) struct Downloader {
    remote: Arc<RemoteCheckpoint>,
    slot: Arc<Slot>,
    max_bytes: u64,
    /// The files of a copy that a change interrupted, which the next copy need not download again.
    partial_download: Option<(Version, Listing)>,
}

impl Downloader {
    pub fn new(remote: Arc<RemoteCheckpoint>, slot: Arc<Slot>, max_bytes: u64) -> Self {
        Self { remote, slot, max_bytes, partial_download: None }
    }

    /// Keeps the files of a draft that will not be committed, for the next download to reuse.
    pub fn keep_partial(&mut self, draft: Draft) {
        self.partial_download = Some((draft.version, draft.listing));
    }

    /// Downloads the entries of `listing` that the host lacks, from the snapshot if one is given.
    /// Returns `None` if a file changed during the download.
    pub async fn download(
        &mut self,
        survey: &Survey,
        listing: Listing,
        growing: BTreeSet<PathBuf>,
        snapshot: Option<SnapshotKind>,
    ) -> Result<Option<Draft>, Error> {
        let source =
            if snapshot.is_some() { self.remote.snapshot_path()? } else { self.remote.path() };
        let may_change = snapshot != Some(SnapshotKind::Copies);
        self.download_from(&source, may_change, survey, listing, growing).await
    }

    /// Works like [`download`](Self::download) for the checkpoint or copy at `source`.
    pub async fn download_from(
        &mut self,
        source: &Path,
        may_change: bool,
        survey: &Survey,
        listing: Listing,
        growing: BTreeSet<PathBuf>,
    ) -> Result<Option<Draft>, Error> {
        let last_synced = self.slot.last_synced();
        let known = self
            .slot
            .last_synced_copy(&last_synced)
            .map(|copy| (copy.version, last_synced.listing));
        let sources = known.into_iter().chain(self.partial_download.take()).collect_vec();
        self.check_size(&listing, &sources)?;
        let mut draft = self.new_draft(listing, growing)?;
        let missing = draft.run_blocking(move |draft| draft.reuse(&sources)).await?;
        self.slot.tidy().await;

        let mut archives = Vec::new();
        let downloaded = self.download_archives(&draft, source, &missing, &mut archives).await;
        let mut changed = BTreeSet::new();
        if may_change {
            let after = self.remote.list(source).await?;
            let has_changed = |(path, entry): &(PathBuf, ListingEntry)| {
                !after.has(path, entry) && !draft.growing.contains(path)
            };
            changed.extend(missing.into_iter().filter(has_changed).map(|(path, _)| path));
        }
        let origins = self.origins(survey);
        draft = blocking(move || draft.unpack(&archives, &origins)).await?;
        if !changed.is_empty() {
            draft.listing.0.retain(|path, _| !changed.contains(path));
            self.keep_partial(draft);
            return Ok(None);
        }
        downloaded?;
        draft.run_blocking(Draft::verify_and_flush).await?;
        Ok(Some(draft))
    }

    /// Makes a version with only a part of a finished draft, and downloads nothing.
    pub async fn part_of(&self, whole: &Draft, part: Listing) -> Result<Draft, Error> {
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
            version: self.slot.store.draft().map_err(Error::at(&self.slot.store.0))?,
            listing,
            outside_links: BTreeMap::new(),
            warnings: Vec::new(),
            name: self.slot.name()?.to_owned(),
            growing,
        })
    }

    /// Returns the paths that a program's links may begin with. It may build them from `$PWD`, or
    /// from a path in which links are resolved.
    fn origins(&self, survey: &Survey) -> Origins {
        let relative = self.remote.relative_path.clone();
        let mut project = vec![PathBuf::from(self.remote.member.project())];
        if survey.real_path.ends_with(&relative) {
            let real_project = survey.real_path.ancestors().nth(relative.iter().count());
            project.extend(real_project.map(Path::to_owned));
        }
        Origins {
            checkpoint: vec![self.remote.path(), survey.real_path.clone()],
            project,
            relative,
        }
    }

    /// Refuses a checkpoint whose listing shows that it is too large, before any download.
    fn check_size(&self, listing: &Listing, sources: &[(Version, Listing)]) -> Result<(), Error> {
        let limit = self.max_bytes;
        if listing.bytes() > limit {
            return Err(schedhost_snapshot::Error::DownloadTooLarge(limit).into());
        }
        let new_bytes = listing
            .contents()
            .filter(|(path, entry)| !sources.iter().any(|(_, known)| known.has(path, entry)))
            .map(|(_, entry)| entry.size)
            .fold(0, u64::saturating_add);
        let mut disk_guard = DiskGuard::at(&self.slot.store.0);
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
        let (folder, top) = if draft.is_folder() {
            (source, PathBuf::new())
        } else {
            (source.parent().unwrap_or(source), PathBuf::from(&draft.name))
        };
        let (growing, fixed): (Vec<_>, Vec<_>) =
            missing.iter().partition(|(path, _)| draft.growing.contains(path));
        for (files, is_growing) in [(fixed, false), (growing, true)] {
            if files.is_empty() {
                continue;
            }
            let entries = files.iter().map(|(path, _)| ArchiveEntry {
                path: within(&top, path).into(),
                follows_link: !draft.is_folder(),
            });
            let source = Source::Archive { folder: folder.into(), entries: entries.collect() };
            let sizes = files.iter().map(|(_, entry)| entry.size.saturating_add(ARCHIVE_OVERHEAD));
            let slack = ARCHIVE_OVERHEAD + if is_growing { LOG_GROWTH } else { 0 };
            let limit = sizes.fold(slack, u64::saturating_add);
            let archive = draft.archives().join(archives.len().to_string());
            let problem =
                download::to_file(self.remote.member.link(), &source, &archive, limit).await?;
            archives.push(archive);
            // A log may be deleted or truncated at any time, and no save depends on it.
            if let Some(problem) = problem.filter(|_| !is_growing) {
                return Err(problem);
            }
        }
        Ok(())
    }
}
