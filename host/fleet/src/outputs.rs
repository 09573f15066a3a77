//! Bringing a member's outputs home.

use std::{
    fs::{self, File},
    io::BufReader,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use crate::{
    Error, Workspace,
    error::blocking,
    quote::{glob, sh},
};

impl Workspace {
    /// Replaces the folder `into` with whichever of `outputs` exist, and gives warnings. After an
    /// error, it has as much as could be fetched.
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
        let folders =
            self.fetch(&pack(r#"[ ! -d "$path" ] || set -- "$@" "$path/.""#, "-cf"), into).await;
        let files =
            self.fetch(&pack(r#"[ ! -f "$path" ] || set -- "$@" "$path""#, "-chf"), into).await;
        folders.and_then(|warnings| Ok([warnings, files?].concat())).map_err(|error| {
            let (folder, machine) = (self.project_folder(), self.machine.name());
            error.during(&format!("bringing outputs home from {folder} on {machine}"))
        })
    }

    async fn fetch(&self, pack: &str, into: &Path) -> Result<Vec<String>, Error> {
        let (into, archive) = (into.to_owned(), into.with_extension("tar"));
        let downloaded = self.machine.download(pack, &archive, u64::MAX).await;
        let unpacked = blocking(move || {
            let file = File::open(&archive).map_err(Error::at(&archive))?;
            fs::remove_file(&archive).map_err(Error::at(&archive))?;
            Ok(schedhost_snapshot::unpack(BufReader::new(file), &into)?)
        });
        downloaded.and(unpacked.await)
    }
}
