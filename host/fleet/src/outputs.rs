//! Bringing a member's outputs home.

use std::{
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use schedhost_snapshot::Room;
use tokio_util::io::SyncIoBridge;

use crate::{
    Error, Workspace,
    error::{Setback, blocking},
    quote::{glob, sh},
    session::Lane,
    shell::Sink,
};

/// How far the download may be ahead of the unpacking.
const LEAD: usize = 4 << 20;

impl Workspace {
    /// Replaces the folder `into` with whichever of `outputs` exist, and gives warnings. After an
    /// error, it has as much as could be fetched, unless the host's disk is full.
    pub async fn fetch_outputs(
        &self,
        outputs: &[PathBuf],
        into: &Path,
    ) -> Result<Vec<String>, Error> {
        let patterns =
            outputs.iter().map(|path| format!("./{}", glob(&path.to_string_lossy()))).join(" ");
        let pack = |choice: &str, options: &str| {
            sh!("cd {} 2>/dev/null || exit 0\n", self.project_folder())
                + &format!(
                    r#"set --; for path in {patterns}; do {choice}; done
                    [ $# = 0 ] || COPYFILE_DISABLE=1 tar {options} - "$@""#
                )
        };
        fs::remove_dir_all(into).ok();
        // An output that is itself a link is followed; links within a folder stay links.
        let folders = pack(r#"[ ! -d "$path" ] || set -- "$@" "$path/.""#, "-cf");
        let files = pack(r#"[ ! -f "$path" ] || set -- "$@" "$path""#, "-chf");
        let mut room = Room::at(into).within(self.limits.download_bytes);
        let folders = self.fetch(&folders, into, &mut room).await;
        let files = self.fetch(&files, into, &mut room).await;
        folders.and_then(|warnings| Ok([warnings, files?].concat())).map_err(|error| {
            if error.room_needed.is_some() {
                fs::remove_dir_all(into).ok();
            }
            let (folder, machine) = (self.project_folder(), self.machine.name());
            error.during(&format!("bringing outputs home from {folder} on {machine}"))
        })
    }

    /// Unpacks the archive as it comes, so that the disk never has to hold both.
    async fn fetch(&self, pack: &str, into: &Path, room: &mut Room) -> Result<Vec<String>, Error> {
        let before = &*room;
        let fetch = self.machine.persist(|session| async move {
            let (mut writer, reader) = tokio::io::duplex(LEAD);
            let (reader, into, mut room) =
                (SyncIoBridge::new(reader), into.to_owned(), before.clone());
            let origins = [PathBuf::from(self.project_folder())];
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
                (Err(lost @ Setback::Link(_)), _) => Err(lost),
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
