//! Bringing a mirror from whatever snapshot it holds to the one that a job needs.

use std::{
    io::{BufWriter, Write},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use tempfile::NamedTempFile;

use super::Preparer;
use crate::{Error, error::blocking, quote::sh, session::Lane};

/// A spare copy is kept of a project that is slow to copy, and yet takes little room.
const SPARE_FROM_ENTRIES: usize = 500;
const SPARE_UP_TO_BYTES: u64 = 1 << 30;

impl Preparer<'_> {
    /// Begins to make the next member's copy. Nothing waits for it, or minds if it fails.
    pub(super) async fn restock(&self) {
        if self.snapshot.entry_count() >= SPARE_FROM_ENTRIES
            && self.snapshot.bytes() <= SPARE_UP_TO_BYTES
        {
            let (machine, mirror) = (self.workspace.machine.clone(), self.mirror.clone());
            let script = sh!("restock {} {}", mirror, self.snapshot.id());
            let (session, _) = machine.connection().await;
            tokio::spawn(async move {
                let _lock = machine.share(&mirror).await;
                session.run(Lane::Slow, &script).await.ok();
            });
        }
    }

    pub(super) async fn sync(&self) -> Result<(), Error> {
        let (machine, mirror, wanted) = (&self.workspace.machine, &self.mirror, self.snapshot.id());
        let look = sh!("holds {} {} || {{ mkdir -p {}; echo stale; }}", mirror, wanted, mirror);
        if self.run(Lane::Quick, &look).await?.is_empty() {
            return Ok(());
        }
        self.await_other_setups(None).await?;
        let held = self
            .run(
                Lane::Slow,
                &sh!(r#"cd {}; occupy "$PWD/busy"; touch used; [ ! -e id ] || cat id"#, mirror),
            )
            .await?;
        (self.request.doing)("copying the project".into());

        let (vault, id, scratch) =
            (self.request.vault.clone(), wanted.to_owned(), self.request.logs.to_owned());
        let (afresh, delta, archive) = blocking(move || {
            let held = vault.load(&held).ok();
            let delta = vault.load(&id)?.delta(held.as_ref());
            let archive = NamedTempFile::new_in(&scratch).map_err(Error::at(&scratch))?;
            let mut writer = BufWriter::new(archive.as_file());
            vault.write_tar(&delta, &mut writer)?;
            writer.flush().map_err(Error::at(&scratch))?;
            drop(writer);
            Ok((held.is_none(), delta, archive))
        })
        .await?;

        machine.upload(archive.path(), &format!("{mirror}/changes.tar")).await?;
        let mut steps = String::from(if afresh { "remove template setup\n" } else { "" });
        steps += "mkdir -p template/project template/0/exchange; cd template/project\n";
        let lists = [
            ("remove", &delta.remove, "rm -rf --"),
            ("prune", &delta.prune, "rmdir -- 2>/dev/null || :"),
        ];
        for (name, paths, command) in lists.into_iter().filter(|(_, paths, _)| !paths.is_empty()) {
            let list = nul_separated(paths);
            machine.feed_bytes(&sh!("save {}/{} {}", mirror, name, list.len()), &list).await?;
            steps += &format!("<../../{name} xargs -0 {command}\n");
        }
        // While it has no id, the mirror counts as holding nothing.
        let apply = format!(
            "{}\nrm -f id\n{steps}tar -xof ../../changes.tar; cd ../..\n{}; rm -f changes.tar* remove prune",
            sh!(r#"cd {}; occupy "$PWD/busy"; ! holds . {} || exit 0"#, mirror, wanted),
            sh!("write id {}", wanted),
        );
        self.run(Lane::Slow, &apply).await.map(drop)
    }
}

fn nul_separated(paths: &[PathBuf]) -> Vec<u8> {
    paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]).flatten().copied().collect()
}
