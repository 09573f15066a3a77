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
    download::{self, Download, Received},
    error::blocking,
    member::MemberFolder,
};

/// How far the download may be ahead of the unpacking.
const PIPE_BYTES: usize = 1 << 20;
const MAX_ENTRIES: usize = 1_000_000;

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
        let error = match self.download(spec).await {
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
                None => _ = fs::remove_dir_all(self.into),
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
        let source = Source::Archive { folder: self.member.project().into(), entries };
        self.download_archive(&source, origins.to_vec(), disk_guard).await
    }

    /// Unpacks the archive as it comes, so that the disk never has to hold both.
    async fn download_archive(
        &self,
        source: &Source,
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
            let mut download = Download::new(self.member.link(), source);
            loop {
                match download.next().await? {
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
