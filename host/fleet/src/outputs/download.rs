//! Downloads a member's outputs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use schedhost_core::JobSpec;
use schedhost_protocol::{
    member::{FileKind, ListChanges},
    transfer::{ArchiveEntry, Source},
};
use schedhost_snapshot::DiskGuard;
use tokio::io::AsyncWriteExt;
use tokio_util::io::SyncIoBridge;

use super::written::{self, Selection};
use crate::{
    Error,
    download::{self, Download, Received, Spool},
    error::blocking,
    member::MemberFolder,
};

/// How far the download may be ahead of the unpacking.
const PIPE_BYTES: usize = 1 << 20;
/// The most that an archive spends on one entry besides its contents, and on its own end.
const ENTRY_OVERHEAD_BYTES: u64 = 8 << 10;
const MAX_ENTRIES: usize = 1_000_000;
/// A smaller download starts again after a restart of the scheduler.
const MIN_SPOOLED_BYTES: u64 = 16 << 20;

/// One download of a member's outputs into a folder on the host.
pub(crate) struct OutputDownload<'a> {
    member: &'a MemberFolder,
    into: &'a Path,
    max_bytes: u64,
}

impl<'a> OutputDownload<'a> {
    pub fn new(member: &'a MemberFolder, into: &'a Path, max_bytes: u64) -> Self {
        Self { member, into, max_bytes }
    }

    /// Replaces the folder with what the member wrote, and returns warnings.
    pub async fn run(&self, spec: &JobSpec) -> Result<Vec<String>, Error> {
        fs::remove_dir_all(self.into).ok();
        let outcome = self.download(spec).await;
        remove_spool(self.into);
        let error = match outcome {
            Ok(warnings) => return Ok(warnings),
            Err(error) => error,
        };
        if error.is_host_disk_full() {
            fs::remove_dir_all(self.into).ok();
        }
        let folder = self.member.project();
        let machine = self.member.machine().name();
        Err(error.during(&format!("downloading outputs from {folder} on {machine}")))
    }

    async fn download(&self, spec: &JobSpec) -> Result<Vec<String>, Error> {
        let request =
            ListChanges { folder: self.member.path().into(), outputs: written::outputs_of(spec) };
        let changes = self.member.link().call(request).await?;
        let has_too_many = changes.has_too_many;
        // A program may have built an absolute link from the path with its own links resolved.
        let origins = [self.member.project().into(), changes.real_project.0.clone()];
        let selection = written::choose(spec, changes)?;
        if has_too_many || selection.entries.len() > MAX_ENTRIES {
            return Err(schedhost_snapshot::Error::TooManyFiles.into());
        }
        for _ in 0..download::MAX_STARTS {
            match self.download_selection(&selection, &origins).await? {
                None => {
                    fs::remove_dir_all(self.into).ok();
                    remove_spool(self.into);
                }
                Some(_) if selection.is_incomplete => {
                    return Err(Error::on_machine("some of its folders cannot be read"));
                }
                Some(warnings) => return Ok(warnings),
            }
        }
        Err(download::keeps_changing())
    }

    /// Returns warnings, or `None` if the files changed while the download was interrupted.
    async fn download_selection(
        &self,
        selection: &Selection,
        origins: &[PathBuf],
    ) -> Result<Option<Vec<String>>, Error> {
        let mut disk_guard = DiskGuard::at(self.into).within(self.max_bytes);
        let of_kind = |wanted: FileKind| {
            selection.entries.iter().filter(move |(_, kind)| **kind == wanted).map(|(path, _)| path)
        };
        // The folders are made before any link exists that could lead one of them outside.
        for folder in
            of_kind(FileKind::Folder).filter(|it| schedhost_snapshot::is_within_path_limits(it))
        {
            disk_guard.take_entries(1)?;
            fs::create_dir_all(self.into.join(folder)).map_err(Error::at(self.into))?;
        }
        // A listed output that is a link to a file counts as a file, and arrives as one.
        let entries = [FileKind::File, FileKind::Link].into_iter().flat_map(|kind| {
            let follows_link = kind == FileKind::File;
            of_kind(kind).map(move |path| ArchiveEntry { path: path.into(), follows_link })
        });
        let entries: Vec<_> = entries.collect();
        if entries.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let spool_limit = self.spool_limit(&entries).await?;
        let source = Source::Archive { folder: self.member.project().into(), entries };
        let mut download = Download::new(self.member.link(), &source);
        let mut spool = None;
        if let Some(limit) = spool_limit {
            spool = Some(Spool::open(&spool_path(self.into), limit, &mut download).await?);
        } else {
            remove_spool(self.into);
        }
        self.unpack(download, spool, origins.to_vec(), disk_guard).await
    }

    /// Returns the most that the archive should take, if its download may take long and the disk has
    /// room for both it and its files.
    async fn spool_limit(&self, entries: &[ArchiveEntry]) -> Result<Option<u64>, Error> {
        if self.member.machine().capabilities().shares_files {
            return Ok(None);
        }
        let project = PathBuf::from(self.member.project());
        let files = entries.iter().filter(|entry| entry.follows_link);
        let paths = files.map(|entry| project.join(&entry.path.0).into()).collect();
        let sizes = self.member.link().sizes(paths).await?;
        let bytes = sizes.into_iter().flatten().fold(0, u64::saturating_add);
        let limit = bytes.saturating_add(ENTRY_OVERHEAD_BYTES * entries.len() as u64);
        let spooled = spool_path(self.into).metadata().map_or(0, |file| file.len());
        let needed = limit.saturating_mul(2).saturating_sub(spooled);
        let has_room = DiskGuard::at(self.into).take(needed).is_ok();
        Ok((has_room && (MIN_SPOOLED_BYTES..=self.max_bytes).contains(&bytes)).then_some(limit))
    }

    /// Unpacks the archive as it comes, so that the disk needs room only for the files.
    async fn unpack(
        &self,
        mut download: Download<'_>,
        mut spool: Option<Spool>,
        origins: Vec<PathBuf>,
        mut disk_guard: DiskGuard,
    ) -> Result<Option<Vec<String>>, Error> {
        let (mut writer, reader) = tokio::io::duplex(PIPE_BYTES);
        let reader = SyncIoBridge::new(reader);
        let into = self.into.to_owned();
        let unpack = blocking(move || {
            Ok(schedhost_snapshot::unpack(reader, &into, &origins, &mut disk_guard)?)
        });
        let download = async move {
            loop {
                let received = match &mut spool {
                    Some(spool) => spool.next(&mut download).await?,
                    None => download.next().await?,
                };
                match received {
                    Received::Bytes(bytes) if writer.write_all(&bytes).await.is_ok() => {}
                    last => return Ok::<_, Error>(last),
                }
            }
        };
        match tokio::join!(download, unpack) {
            (Err(error), _) => Err(error),
            (Ok(Received::Changed), _) => Ok(None),
            (_, Err(error)) | (Ok(Received::End { first_problem: Some(error) }), _) => Err(error),
            (Ok(Received::End { .. }), Ok(warnings)) => Ok(Some(warnings)),
            (Ok(Received::Bytes(_)), Ok(_)) => Err(Error::invalid_reply("its archive has no end")),
        }
    }
}

/// Removes the copy from which an unfinished download into this folder could have gone on.
pub fn remove_spool(into: &Path) {
    fs::remove_file(spool_path(into)).ok();
}

/// Returns the file in which the archive outlasts a restart of the scheduler.
fn spool_path(into: &Path) -> PathBuf {
    into.with_added_extension("tar")
}
