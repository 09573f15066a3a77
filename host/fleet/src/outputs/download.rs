//! Downloads a member's outputs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use schedhost_core::JobSpec;
use schedhost_snapshot::DiskGuard;
use tokio_util::io::SyncIoBridge;

use super::written::{self, FileKind, Selection};
use crate::{
    Error,
    error::{TryError, blocking},
    member::MemberFolder,
    quote::{quote_path, sh},
    session::Lane,
    shell::Sink,
};

/// How far the download may be ahead of the unpacking.
const PIPE_BYTES: usize = 4 << 20;
const MAX_ENTRIES: usize = 1_000_000;
/// The limit on the file list. `MAX_ENTRIES` fit twice, as a listed output is also part of the
/// whole folder.
const MAX_LIST_BYTES: u64 = 384 << 20;
/// This many bytes of names fit on any system's command line.
const BATCH_BYTES: usize = 96 << 10;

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
        let download = async { self.download(self.choose_outputs(spec).await?).await };
        let error = match download.await {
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

    async fn choose_outputs(&self, spec: &JobSpec) -> Result<Selection, Error> {
        let enter = sh!("cd {} 2>/dev/null || exit 0\n", self.member.project());
        let script = &(enter + &written::changes_script(spec));
        let list = self.member.link().retry_on_reconnect(|session| async move {
            let mut list = Vec::new();
            session
                .copy(Lane::Transfer, script, Sink { writer: &mut list, limit: MAX_LIST_BYTES })
                .await?;
            Ok(list)
        });
        let selection = written::choose(spec, &list.await?)?;
        if selection.entries.len() > MAX_ENTRIES {
            return Err(schedhost_snapshot::Error::TooManyFiles.into());
        }
        Ok(selection)
    }

    async fn download(&self, selection: Selection) -> Result<Vec<String>, Error> {
        let into = self.into;
        let mut disk_guard = DiskGuard::at(into).within(self.max_bytes);
        let of_kind = |wanted: FileKind| {
            selection.entries.iter().filter(move |(_, kind)| **kind == wanted).map(|(path, _)| path)
        };
        // The folders are made before any link exists that could lead one of them outside.
        for folder in
            of_kind(FileKind::Folder).filter(|path| schedhost_snapshot::is_within_path_limits(path))
        {
            disk_guard.take_entries(1)?;
            fs::create_dir_all(into.join(folder)).map_err(Error::at(into))?;
        }
        // A program may have built an absolute link from the path with its own links resolved.
        let mut origins = vec![PathBuf::from(self.member.project())];
        if of_kind(FileKind::Link).next().is_some() {
            let resolve = sh!("cd {}; pwd -P", self.member.project());
            origins.push(self.member.link().run(Lane::Quick, &resolve).await?.trim_end().into());
        }
        let mut warnings = Vec::new();
        let mut failure = None;
        // With `-h`, a listed output that is a link to a file arrives as that file.
        for (kind, options) in [(FileKind::File, "-chf"), (FileKind::Link, "-cf")] {
            for names in batches(of_kind(kind)) {
                // GNU tar would take a backslash in a name for an escape.
                let pack = sh!(
                    "cd {}; COPYFILE_DISABLE=1 TAR_OPTIONS=--no-unquote tar {} -",
                    self.member.project(),
                    options
                );
                match self.download_archive(&(pack + &names), &origins, &mut disk_guard).await {
                    Ok(more) => warnings.extend(more),
                    Err(error) if error.is_host_disk_full() => return Err(error),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
        }
        match failure {
            Some(error) => Err(error),
            None if selection.is_incomplete => {
                Err(Error::on_machine("some of its folders cannot be read"))
            }
            None => Ok(warnings),
        }
    }

    /// Unpacks the archive as it comes, so that the disk never has to hold both.
    async fn download_archive(
        &self,
        pack: &str,
        origins: &[PathBuf],
        disk_guard: &mut DiskGuard,
    ) -> Result<Vec<String>, Error> {
        let before = &*disk_guard;
        let fetch = self.member.link().retry_on_reconnect(|session| async move {
            let (mut writer, reader) = tokio::io::duplex(PIPE_BYTES);
            let reader = SyncIoBridge::new(reader);
            let into = self.into.to_owned();
            let mut disk_guard = before.clone();
            let origins = origins.to_vec();
            let unpack = blocking(move || {
                let warnings =
                    schedhost_snapshot::unpack(reader, &into, &origins, &mut disk_guard)?;
                Ok((warnings, disk_guard))
            });
            let download = async move {
                session
                    .copy(Lane::Transfer, pack, Sink { writer: &mut writer, limit: u64::MAX })
                    .await
            };
            match tokio::join!(download, unpack) {
                (Err(lost @ TryError::Link(_)), _) => Err(lost),
                // A failure to unpack is also what ended the download.
                (_, Err(error)) => Err(error.into()),
                (downloaded, Ok(unpacked)) => downloaded.map(|()| unpacked),
            }
        });
        let (warnings, after) = fetch.await?;
        *disk_guard = after;
        Ok(warnings)
    }
}

/// Splits the paths into batches of shell words, each word with a space in front.
fn batches<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Vec<String> {
    let mut batches = Vec::<String>::new();
    for path in paths {
        let word = format!(" ./{}", quote_path(path));
        match batches.last_mut() {
            Some(batch) if batch.len() < BATCH_BYTES => *batch += &word,
            _ => batches.push(word),
        }
    }
    batches
}
