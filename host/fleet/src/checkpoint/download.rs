//! Downloads the files of a checkpoint into a new version on the host.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use itertools::Itertools;
use schedhost_snapshot::DiskGuard;

use super::{
    draft::{Draft, Origins},
    history::Version,
    listing::{Listing, ListingEntry, within},
    remote::RemoteCheckpoint,
    slot::Slot,
    survey::{Snapshot, Survey},
};
use crate::{Error, error::blocking, quote::quote_path};

/// This many of the longest paths still fit on a command line.
const MAX_BATCH: usize = 200;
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
        snapshot: Option<Snapshot>,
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

        let source =
            if snapshot.is_some() { self.remote.snapshot_path()? } else { self.remote.path() };
        let mut archives = Vec::new();
        let downloaded = self.download_archives(&draft, &source, &missing, &mut archives).await;
        let mut changed = BTreeSet::new();
        if snapshot != Some(Snapshot::Copies) {
            let after = self.remote.list(&source).await?;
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
            self.remote.member.link().download(&script, &archive, limit).await?;
            archives.push(archive);
        }
        Ok(())
    }
}
