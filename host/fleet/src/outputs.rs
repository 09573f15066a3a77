//! Downloading a member's outputs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use schedhost_core::JobSpec;
use schedhost_snapshot::DiskGuard;
use tokio_util::io::SyncIoBridge;

use crate::{
    Error, Workspace,
    error::{TryError, blocking},
    quote::{quote_path, sh},
    session::Lane,
    shell::Sink,
    written::{self, Choice, Kind},
};

/// How far the download may be ahead of the unpacking.
const LEAD: usize = 4 << 20;
const MAX_ENTRIES: usize = 1_000_000;
/// That many entries fit twice, as a listed output is also part of the whole folder.
const MAX_LIST_BYTES: u64 = 384 << 20;
/// So many bytes of names fit on any system's command line.
const BATCH_BYTES: usize = 96 << 10;

impl Workspace {
    /// Replaces the folder `into` with what the member wrote, and returns warnings. After an error,
    /// it has as much as could be downloaded, unless the host's disk is full.
    pub async fn fetch_outputs(&self, spec: &JobSpec, into: &Path) -> Result<Vec<String>, Error> {
        fs::remove_dir_all(into).ok();
        let download = async { self.download(self.choose_outputs(spec).await?, into).await };
        download.await.map_err(|error| {
            if error.room_needed.is_some() {
                fs::remove_dir_all(into).ok();
            }
            let (folder, machine) = (self.project_folder(), self.machine.name());
            error.during(&format!("downloading outputs from {folder} on {machine}"))
        })
    }

    async fn choose_outputs(&self, spec: &JobSpec) -> Result<Choice, Error> {
        let enter = sh!("cd {} 2>/dev/null || exit 0\n", self.project_folder());
        let script = &(enter + &written::changes_script(spec));
        let list = self.machine.persist(|session| async move {
            let mut list = Vec::new();
            session
                .copy(Lane::Transfer, script, Sink { writer: &mut list, limit: MAX_LIST_BYTES })
                .await?;
            Ok(list)
        });
        let choice = written::choose(spec, &list.await?)?;
        if choice.entries.len() > MAX_ENTRIES {
            return Err(schedhost_snapshot::Error::TooManyFiles.into());
        }
        Ok(choice)
    }

    async fn download(&self, choice: Choice, into: &Path) -> Result<Vec<String>, Error> {
        let mut room = DiskGuard::at(into).within(self.limits.download_bytes);
        let of_kind = |wanted: Kind| {
            choice.entries.iter().filter(move |(_, kind)| **kind == wanted).map(|(path, _)| path)
        };
        // The folders are made before any link exists that could lead one of them outside.
        for folder in of_kind(Kind::Folder).filter(|path| schedhost_snapshot::is_manageable(path)) {
            room.take_entries(1)?;
            fs::create_dir_all(into.join(folder)).map_err(Error::at(into))?;
        }
        // A program may have built an absolute link from the path with its own links resolved.
        let mut origins = vec![PathBuf::from(self.project_folder())];
        if of_kind(Kind::Link).next().is_some() {
            let resolve = sh!("cd {}; pwd -P", self.project_folder());
            origins.push(self.machine.run(Lane::Quick, &resolve).await?.trim_end().into());
        }
        let mut warnings = Vec::new();
        let mut failure = None;
        // With `-h`, a listed output that is a link to a file arrives as that file.
        for (kind, options) in [(Kind::File, "-chf"), (Kind::Link, "-cf")] {
            for names in batches(of_kind(kind)) {
                // GNU tar would take a backslash in a name for an escape.
                let pack = sh!(
                    "cd {}; COPYFILE_DISABLE=1 TAR_OPTIONS=--no-unquote tar {} -",
                    self.project_folder(),
                    options
                );
                match self.fetch(&(pack + &names), into, &origins, &mut room).await {
                    Ok(more) => warnings.extend(more),
                    Err(error) if error.room_needed.is_some() => return Err(error),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
        }
        match failure {
            Some(error) => Err(error),
            None if choice.is_incomplete => Err(Error::new("some of its folders cannot be read")),
            None => Ok(warnings),
        }
    }

    /// Unpacks the archive as it comes, so that the disk never has to hold both.
    async fn fetch(
        &self,
        pack: &str,
        into: &Path,
        origins: &[PathBuf],
        room: &mut DiskGuard,
    ) -> Result<Vec<String>, Error> {
        let before = &*room;
        let fetch = self.machine.persist(|session| async move {
            let (mut writer, reader) = tokio::io::duplex(LEAD);
            let (reader, into, mut room) =
                (SyncIoBridge::new(reader), into.to_owned(), before.clone());
            let origins = origins.to_vec();
            let unpack = blocking(move || {
                let warnings = schedhost_snapshot::unpack(reader, &into, &origins, &mut room)?;
                Ok((warnings, room))
            });
            let download = async move {
                session
                    .copy(Lane::Transfer, pack, Sink { writer: &mut writer, limit: u64::MAX })
                    .await
            };
            match tokio::join!(download, unpack) {
                (Err(lost @ TryError::Link(_)), _) => Err(lost),
                // A refusal here is also what ended the download.
                (_, Err(refusal)) => Err(refusal.into()),
                (downloaded, Ok(unpacked)) => downloaded.map(|()| unpacked),
            }
        });
        let warnings;
        (warnings, *room) = fetch.await?;
        Ok(warnings)
    }
}

/// The paths as shell words, each with a space in front.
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
