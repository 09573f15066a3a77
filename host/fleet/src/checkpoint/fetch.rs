//! Bringing a checkpoint home, if it has changed and is whole.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use itertools::Itertools;
use schedhost_snapshot::Room;
use tokio::time::sleep;

use super::{
    Courier,
    listing::{Entry, Kind, Listing, within},
    shelf::{Version, flush},
};
use crate::{
    Error,
    error::blocking,
    quote::{quote_path, sh},
};

/// So many of the longest paths still fit on a command line.
const BATCH: usize = 200;
/// The most that an archive spends on one entry besides its contents, and on its own end.
const OVERHEAD: u64 = 32 << 10;

pub enum Fetched {
    /// A new copy is committed, less the entries that these warnings name.
    Saved(Vec<String>),
    /// There is nothing new, or nothing at all.
    Unchanged,
    /// It is being written. The text says how that showed.
    Unsettled(String),
    /// The program failed, perhaps in the middle of a write.
    Tainted,
}

impl Courier {
    /// While the program runs, or after it ended with no signal from us.
    pub async fn fetch(&mut self) -> Result<Fetched, Error> {
        let is_over = !self.is_running().await && !self.workspace.sweep("0").await?;
        self.fetch_if_still(if is_over { Duration::ZERO } else { self.moment() }, true).await
    }

    /// Once all that the member started has gone, after an [`interrupt`](Self::interrupt).
    pub async fn fetch_last(&mut self) -> Result<Fetched, Error> {
        match self.ended_in_order().await? {
            true => self.fetch_if_still(Duration::ZERO, false).await,
            false => Ok(Fetched::Tainted),
        }
    }

    async fn fetch_if_still(&mut self, moment: Duration, may_fail: bool) -> Result<Fetched, Error> {
        let (seen, memo) = (self.survey().await?, self.memo());
        if seen.listing.is_hollow() || seen.listing.contents().eq(memo.listing.contents()) {
            return Ok(Fetched::Unchanged);
        }
        if let Some(file) = &seen.open {
            return Ok(Fetched::Unsettled(format!("{file} is held open for writing")));
        }
        sleep(moment).await;
        if self.survey().await? != seen {
            let moment = schedhost_core::brief(moment);
            return Ok(Fetched::Unsettled(format!("it is never still for {moment}")));
        }
        if may_fail && self.has_failed().await {
            return Ok(Fetched::Tainted);
        }

        let versions = [self.shelf.current(self.slot), self.shelf.first()];
        let known = versions.into_iter().flatten().find(|version| memo.is_of(version));
        let sources = known.map(|version| (version, memo.listing)).into_iter();
        let sources = sources.chain(self.spare.take()).collect_vec();
        self.check_room(&seen.listing, &sources)?;
        let draft = Draft {
            version: self.shelf.draft().map_err(Error::at(&self.shelf.0))?,
            name: self.name()?.to_owned(),
            listing: seen.listing.clone(),
        };
        let missing = draft.work(move |draft| draft.reuse(&sources)).await?;
        self.tidy().await;

        let mut archives = Vec::new();
        let downloaded = self.download(&draft, &missing, &mut archives).await;
        let after = self.survey().await?;
        // Last, so that a failure before any of those looks is known by now.
        if may_fail && self.has_failed().await {
            return Ok(Fetched::Tainted);
        }
        let warnings = draft.work(move |draft| Ok(draft.unpack(&archives))).await??;
        if after != seen {
            let Draft { version, mut listing, .. } = draft;
            listing.0.retain(|path, entry| after.listing.has(path, entry));
            self.spare = Some((version, listing));
            return Ok(Fetched::Unsettled("it changes faster than it can be copied".into()));
        }
        downloaded?;
        draft.work(Draft::seal).await?;
        // Not on another thread, so that a task which was cancelled commits nothing.
        self.shelf.commit(self.slot, &draft.version).map_err(Error::at(&self.shelf.0))?;
        self.remember(Some(&draft.version), draft.listing)?;
        self.tidy().await;
        Ok(Fetched::Saved(warnings))
    }

    /// Refuses a checkpoint by its listing, before any of it is fetched.
    fn check_room(&self, listing: &Listing, sources: &[(Version, Listing)]) -> Result<(), Error> {
        let (mut all, mut new, mut room) = (0_u64, 0_u64, Room::at(&self.shelf.0));
        for (path, entry) in listing.contents() {
            all = all.saturating_add(entry.size);
            if !sources.iter().any(|(_, known)| known.has(path, entry)) {
                new = new.saturating_add(entry.size);
            }
        }
        let limit = self.workspace.limits.download_bytes;
        if all > limit {
            return Err(schedhost_snapshot::Error::DownloadTooLarge(limit).into());
        }
        room.take_entries(listing.0.len())?;
        Ok(room.take(new)?)
    }

    async fn has_failed(&self) -> bool {
        let statuses = self.statuses().await;
        statuses.iter().any(|it| it.was_started() && it.has_ended() && it.code != Some(0))
    }

    /// Adds each archive that arrives whole to `archives`.
    async fn download(
        &self,
        draft: &Draft,
        missing: &[(PathBuf, Entry)],
        archives: &mut Vec<PathBuf>,
    ) -> Result<(), Error> {
        // A checkpoint that is itself a link is followed; links within a folder stay links.
        let remote = self.remote();
        let (folder, top, options) = match draft.is_folder() {
            true => (remote.as_path(), PathBuf::from("."), "-cf"),
            false => (remote.parent().unwrap_or(&remote), Path::new(".").join(&draft.name), "-chf"),
        };
        for batch in missing.chunks(BATCH) {
            let names = batch.iter().map(|(path, _)| quote_path(&within(&top, path))).join(" ");
            // GNU tar would take a backslash in a name for an escape.
            let pack = sh!(
                "cd {}; COPYFILE_DISABLE=1 TAR_OPTIONS=--no-unquote tar {} - ",
                folder.display(),
                options
            );
            let sizes = batch.iter().map(|(_, entry)| entry.size.saturating_add(OVERHEAD));
            let limit = sizes.fold(OVERHEAD, u64::saturating_add);
            let archive = draft.archives().join(archives.len().to_string());
            self.workspace.machine.download(&(pack + &names), &archive, limit).await?;
            archives.push(archive);
        }
        Ok(())
    }
}

/// A version in the making.
#[derive(Clone)]
struct Draft {
    version: Version,
    name: OsString,
    listing: Listing,
}

impl Draft {
    async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let draft = self.clone();
        blocking(move || work(&draft).map_err(Error::at(&draft.version))).await
    }

    /// Makes the folders, links to the files that `sources` have, and gives the other entries.
    fn reuse(&self, sources: &[(Version, Listing)]) -> io::Result<Vec<(PathBuf, Entry)>> {
        fs::create_dir(self.archives())?;
        let mut missing = Vec::new();
        for (path, entry) in &self.listing.0 {
            let here = self.place(&self.version, path);
            let gives = |(version, listing): &(Version, Listing)| {
                let there = self.place(version, path);
                listing.has(path, entry)
                    && is_file_of(entry.size, &there)
                    && fs::hard_link(there, &here).is_ok()
            };
            if entry.kind == Kind::Folder {
                fs::create_dir(&here)?;
            } else if !sources.iter().any(gives) {
                missing.push((path.clone(), entry.clone()));
            }
        }
        Ok(missing)
    }

    fn unpack(&self, archives: &[PathBuf]) -> Result<Vec<String>, Error> {
        let into = if self.is_folder() { &self.version.join(&self.name) } else { &*self.version };
        let (mut warnings, mut room) = (Vec::new(), Room::at(into));
        for archive in archives {
            let file = File::open(archive).map_err(Error::at(archive))?;
            fs::remove_file(archive).map_err(Error::at(archive))?;
            warnings.extend(schedhost_snapshot::unpack(file, into, &[], &mut room)?);
        }
        Ok(warnings)
    }

    /// Checks that it is what was listed, and flushes the folders. Unpacking flushed the files.
    fn seal(&self) -> io::Result<()> {
        fs::remove_dir_all(self.archives())?;
        let is_whole = |(path, entry): (&PathBuf, &Entry)| {
            entry.kind == Kind::Link || is_file_of(entry.size, &self.place(&self.version, path))
        };
        let is_listed = |(path, found): (&PathBuf, &Entry)| {
            self.listing.0.get(path).is_some_and(|listed| listed.kind == found.kind)
        };
        if !self.listing.contents().all(is_whole)
            || fs::read_dir(&*self.version)?.count() != 1
            || !Listing::of(&self.version.join(&self.name))?.0.iter().all(is_listed)
        {
            return Err(io::Error::other("the machine did not send the files that it listed"));
        }
        let mut folders = self.listing.0.keys().filter(|path| self.listing.is_folder(path));
        folders.try_for_each(|path| flush(&self.place(&self.version, path)))
    }

    fn is_folder(&self) -> bool {
        self.listing.is_folder(Path::new(""))
    }

    fn place(&self, version: &Version, path: &Path) -> PathBuf {
        within(&version.join(&self.name), path)
    }

    /// Where downloads wait to be unpacked.
    fn archives(&self) -> PathBuf {
        self.version.join(&self.name).with_added_extension("tar")
    }
}

fn is_file_of(size: u64, path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_file() && found.len() == size)
}
