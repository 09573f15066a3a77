//! Data sets: cached once a machine, and linked into the project.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use schedhost_core::DataSource;
use schedhost_snapshot::Listing;

use super::{Preparer, digest, prelude::Prelude};
use crate::{Access, Error, error::blocking, quote::sh, session::Lane};

/// The most that an interrupted upload has to send again.
const PART: u64 = 16 << 20;
const BLOCK: u64 = 1 << 20;
/// About what a file adds to an archive, beyond its contents.
const ENTRY_OVERHEAD: u64 = 1024;

/// One step of an upload. The same listing always gives the same parts, so a count resumes it.
enum Part {
    SmallFiles(Vec<PathBuf>),
    Piece { file: PathBuf, offset: u64, length: u64 },
}

impl Preparer<'_> {
    /// Gives the cache folders that the job uses.
    pub(super) async fn link_data(&self, prelude: &Prelude<'_>) -> Result<Vec<String>, Error> {
        let mut used = Vec::new();
        for (path, source) in &self.request.spec.data {
            let provide = async {
                let cached = match source {
                    DataSource::OnMachine(there) => return self.link(path, there).await,
                    DataSource::Path(here)
                        if self.workspace.machine.spec().access == Access::Local =>
                    {
                        return self.link(path, &here.to_string_lossy()).await;
                    }
                    DataSource::Path(here) => self.upload(here, path).await?,
                    DataSource::Fetch(command) => self.fetch(command, path, prelude).await?,
                };
                self.link(path, &format!("{cached}/data")).await?;
                used.push(cached);
                Ok(())
            };
            provide
                .await
                .map_err(|error| error.during(&format!("providing the data {}", path.display())))?;
        }
        Ok(used)
    }

    async fn link(&self, path: &Path, target: &str) -> Result<(), Error> {
        let script = sh!(
            r#"target=$(existing {}); link {} {} "$target""#,
            target,
            self.tree,
            path.display()
        );
        self.run(Lane::Quick, &script).await.map(drop)
    }

    async fn fetch(
        &self,
        command: &str,
        path: &Path,
        prelude: &Prelude<'_>,
    ) -> Result<String, Error> {
        // A command that runs one of the project's scripts changes when that script does.
        let scripts = self.named_paths(command).filter(|input| input.extension().is_some());
        let key = digest([self.identify(command, scripts), path.display().to_string()]);
        let cached = format!("{}/data-{key}", self.workspace.facts.cache);
        let link = sh!("link {} {} {}/data", self.tree, path.display(), cached);
        self.run(Lane::Quick, &link).await?;
        let script = [
            sh!(
                r#"export SCHEDHOST_DATA={}/data
                rm -rf "$SCHEDHOST_DATA"; mkdir "$SCHEDHOST_DATA" || exit
                "#,
                cached
            ),
            prelude.running(&self.tree, command),
            sh!(
                r#" || exit
                [ -n "$(ls -A "$SCHEDHOST_DATA")" ] || {{ echo {} >&2; exit 1; }}"#,
                format!(
                    "error: the command left {} empty; it must put its files there",
                    path.display()
                )
            ),
        ];
        self.once(&cached, &format!("fetching {}", path.display()), &script.concat()).await?;
        Ok(cached)
    }

    async fn upload(&self, source: &Path, path: &Path) -> Result<String, Error> {
        let (machine, root) = (&self.workspace.machine, source.to_owned());
        let listing = blocking(move || Ok(schedhost_snapshot::list(&root)?)).await?;
        let origin =
            digest([self.workspace.machine.own.as_bytes(), source.as_os_str().as_encoded_bytes()]);
        let versions = format!("{}/data-{origin}", self.workspace.facts.cache);
        let cached = format!("{versions}-{}", digest([listing.id()]));
        let _lock = machine.lock(&versions).await;
        // Earlier versions go first, since the disk may not hold two.
        let drop_others = sh!("drop_versions {} {}", cached, self.workspace.facts.root);
        self.run(Lane::Slow, &drop_others).await?;
        let folder = if listing.is_file { cached.clone() } else { format!("{cached}/data") };
        let look =
            sh!("mkdir -p {}; cd {}; touch used; [ ! -e parts ] || cat parts", folder, cached);
        let sent: usize = self.run(Lane::Quick, &look).await?.parse().unwrap_or(0);

        let parts = parts(&listing);
        let total = parts.len();
        for (index, part) in parts.into_iter().enumerate().skip(sent) {
            if index == sent || index * 10 / total != (index - 1) * 10 / total {
                (self.request.doing)(format!(
                    "uploading {} ({}%)",
                    path.display(),
                    index * 100 / total
                ));
            }
            let done = sh!("write {}/parts {}", cached, index + 1);
            match part {
                Part::SmallFiles(files) => {
                    let root = source.to_owned();
                    let archive = blocking(move || archive(&root, &files)).await?;
                    let script = sh!(
                        "cd {}; save part.$$ {}; tar -xof part.$$ -C data; rm part.$$; ",
                        cached,
                        archive.len()
                    );
                    machine.feed_bytes(&(script + &done), &archive).await?;
                }
                Part::Piece { file, offset, length } => {
                    let (here, there) = match listing.is_file {
                        true => (source.to_owned(), format!("{cached}/data")),
                        false => (source.join(&file), format!("{cached}/data/{}", file.display())),
                    };
                    // Written in place, so a piece that arrives twice does no harm.
                    let script = sh!(
                        r#"file={}; mkdir -p "${{file%/*}}"
                        head -c {} | dd of="$file" bs={} seek={} conv=notrunc
                        [ "$(sizes "$file")" -ge {} ]; "#,
                        there,
                        length,
                        BLOCK,
                        offset / BLOCK,
                        offset + length
                    );
                    machine.feed_file(&|| script.clone() + &done, &here, offset, length).await?;
                }
            }
        }
        Ok(cached)
    }
}

fn parts(listing: &Listing) -> Vec<Part> {
    let (mut parts, mut batch, mut batch_bytes) = (Vec::new(), Vec::new(), 0);
    for (file, size) in &listing.files().map(|(f, s)| (f.to_owned(), s)).collect::<Vec<_>>() {
        // A name that is not UTF-8 cannot be written in a script, but can in an archive.
        if listing.is_file || (*size >= PART && file.to_str().is_some()) {
            let piece = |offset| Part::Piece {
                file: file.clone(),
                offset,
                length: PART.min(size - offset),
            };
            parts.extend((0..*size.max(&1)).step_by(PART as usize).map(piece));
            continue;
        }
        batch.push(file.clone());
        batch_bytes += size + ENTRY_OVERHEAD;
        if batch_bytes >= PART {
            parts.push(Part::SmallFiles(std::mem::take(&mut batch)));
            batch_bytes = 0;
        }
    }
    parts.extend((!batch.is_empty()).then_some(Part::SmallFiles(batch)));
    parts
}

fn archive(root: &Path, files: &[PathBuf]) -> Result<Vec<u8>, Error> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.sparse(false);
    for file in files {
        let path = root.join(file);
        File::open(&path)
            .and_then(|mut open| archive.append_file(file, &mut open))
            .map_err(Error::at(&path))?;
    }
    archive.into_inner().map_err(Error::new)
}
