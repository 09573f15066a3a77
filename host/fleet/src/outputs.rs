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
    /// Replaces the folder `into` with whichever of `outputs` exist. Gives warnings.
    pub async fn fetch_outputs(
        &self,
        outputs: &[PathBuf],
        into: &Path,
    ) -> Result<Vec<String>, Error> {
        let patterns =
            outputs.iter().map(|path| format!("./{}", glob(&path.to_string_lossy()))).join(" ");
        let script = sh!("cd {} 2>/dev/null || exit 0\n", self.project_folder())
            + &format!(
                r#"set --; for path in {patterns}; do [ ! -e "$path" ] || set -- "$@" "$path"; done
                [ $# = 0 ] || COPYFILE_DISABLE=1 tar -cf - "$@""#
            );
        let (into, archive) = (into.to_owned(), into.with_extension("tar"));
        let fetch = async {
            self.machine.download(&script, &archive, u64::MAX).await?;
            blocking(move || {
                fs::remove_dir_all(&into).ok();
                let file = File::open(&archive).map_err(Error::at(&archive))?;
                fs::remove_file(&archive).map_err(Error::at(&archive))?;
                Ok(schedhost_snapshot::unpack(BufReader::new(file), &into)?)
            })
            .await
        };
        fetch.await.map_err(|error| {
            let (folder, machine) = (self.project_folder(), self.machine.name());
            error.during(&format!("bringing outputs home from {folder} on {machine}"))
        })
    }
}
