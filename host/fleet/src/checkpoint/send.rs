//! Puts a checkpoint in a member's folder, before the member starts or while it reads from there.

use std::{
    cmp::Reverse,
    io::{self, BufWriter, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use tempfile::NamedTempFile;

use super::{
    choice::{Chooser, Restored},
    history::StoredCopy,
    listing::{EntryKind, Listing, within},
    remote::{FUNCTIONS, RemoteCheckpoint},
    slot::Slot,
};
use crate::{
    Error,
    error::blocking,
    quote::{quote_path, sh},
    session::Lane,
};

pub(super) struct Sender<'a> {
    pub remote: &'a RemoteCheckpoint,
    pub slot: &'a Slot,
    pub chooser: Chooser<'a>,
}

impl Sender<'_> {
    /// Gives the member its slot's checkpoint, or else the lowest slot's. Another slot's copy
    /// becomes the member's own only once the member has changed it.
    pub async fn restore(&self) -> Result<Restored, Error> {
        let (copy, restored) = self.chooser.choose()?;
        if let Some(copy) = &copy {
            self.replace_with(copy).await?;
        }
        let listing = self.remote.list(&self.remote.path()).await?;
        self.slot.record_synced(copy.as_ref().map(|copy| &copy.version), listing)?;
        Ok(restored)
    }

    /// Gives the lowest slot's checkpoint to a member that is to [`mirror`](Self::mirror) it.
    pub async fn start_mirror(&self) -> Result<Restored, Error> {
        let copy = self.chooser.lowest_save();
        if let Some(copy) = &copy {
            self.slot.record_synced(Some(&copy.version), self.replace_with(copy).await?)?;
        }
        Ok(self.chooser.restored(copy.as_ref()))
    }

    /// Updates the member's folder to the lowest slot's checkpoint. Each file and each new folder
    /// appears whole, old ones are removed last, and the member's own files stay.
    pub async fn mirror(&self) -> Result<(), Error> {
        let last_synced = self.slot.last_synced();
        let Some(copy) =
            self.chooser.lowest_save().filter(|copy| !last_synced.is_of(&copy.version))
        else {
            return Ok(());
        };
        let version = &copy.version;
        let old = last_synced.listing;
        let new = self.slot.list_version(version).await?;
        let is_existing_folder = |path: &Path| {
            new.is_folder(path) && (old.is_folder(path) || path.as_os_str().is_empty())
        };
        let changed =
            new.0.iter().filter(|(path, entry)| !is_existing_folder(path) && !old.has(path, entry));
        let changed = changed.map(|(path, _)| path.clone()).collect_vec();
        self.stage(&copy, changed.clone()).await?;

        let root = version.join(self.slot.name()?);
        let top = Path::new(".").join(self.slot.name()?);
        let moves = changed.iter().filter(|path| path.parent().is_none_or(is_existing_folder));
        let moves = moves.sorted_by_cached_key(|path| move_order(&root, path, &old, &new));
        let is_gone = |path: &&PathBuf| {
            !new.0.contains_key(*path) && path.parent().is_some_and(|it| new.is_folder(it))
        };
        let steps = (new.is_folder(Path::new("")).then_some(("mkdir -p", Path::new(""))))
            .into_iter()
            .chain(moves.map(|path| ("put", path.as_path())))
            .chain(old.0.keys().filter(is_gone).map(|path| ("remove", path.as_path())));
        let remote = self.remote.path();
        let parent = remote.parent().unwrap_or(&remote).display();
        let script = [
            FUNCTIONS.to_owned(),
            sh!("staged={}; mkdir -p {}; cd {}\n", self.staged(), parent, parent),
            steps
                .map(|(step, path)| format!("{step} {}\n", quote_path(&within(&top, path))))
                .join(""),
        ];
        self.remote.member.link().run(Lane::Slow, &script.concat()).await?;
        self.slot.record_synced(Some(version), new)
    }

    async fn replace_with(&self, copy: &StoredCopy) -> Result<Listing, Error> {
        let listing = self.slot.list_version(&copy.version).await?;
        self.stage(copy, listing.0.keys().cloned().collect()).await?;
        let script = sh!(
            r#"new={}/{}; [ -e "$new" ] || exit 0; make_room {} {}; mv "$new" "./$rest""#,
            self.staged(),
            self.slot.name()?.display(),
            self.remote.member.project(),
            self.remote.relative_path.display(),
        );
        self.remote.member.link().run(Lane::Slow, &script).await?;
        Ok(listing)
    }

    /// Sends these entries to a folder from which they can be renamed into the project's.
    async fn stage(&self, copy: &StoredCopy, paths: Vec<PathBuf>) -> Result<(), Error> {
        let copy = copy.clone();
        let name = PathBuf::from(self.slot.name()?);
        let scratch = self.slot.store.draft().map_err(Error::at(&self.slot.store.0))?;
        let folder = scratch.clone();
        let pack = move || pack(&copy, &name, &paths, &folder).map_err(Error::at(&copy.version));
        let (archive, length) = blocking(pack).await?;
        // tar may stop reading before the archive's last blocks.
        let script = sh!(
            r#"staged={}; remove "$staged"; mkdir "$staged"; cd "$staged"
            head -c {} | {{ tar -xof -; cat >/dev/null; }}"#,
            self.staged(),
            length
        );
        let sent = self
            .remote
            .member
            .link()
            .feed_file(&|| script.clone(), archive.path(), 0, length)
            .await;
        drop((archive, scratch));
        self.slot.tidy().await;
        sent
    }

    fn staged(&self) -> String {
        format!("{}/staged", self.remote.member.path())
    }
}

/// Returns the sort key that decides when an entry appears. An entry that may name other files
/// comes after them: a link, a file that the usual libraries use as a pointer or an index, or else
/// a file that is rewritten, was written later, or is smaller.
fn move_order(root: &Path, path: &Path, old: &Listing, new: &Listing) -> impl Ord + use<> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_pointer = name == "checkpoint"
        || name.starts_with("latest")
        || new.0.get(path).is_some_and(|entry| entry.kind == EntryKind::Link);
    let found = within(root, path).symlink_metadata().ok().filter(|found| !found.is_dir());
    let age_and_size = found.map(|found| (found.mtime(), Reverse(found.len())));
    (is_pointer, name.contains(".index"), old.0.contains_key(path), age_and_size)
}

/// Archives the entries with their times, since programs look for the newest file.
fn pack(
    copy: &StoredCopy,
    name: &Path,
    paths: &[PathBuf],
    scratch: &Path,
) -> io::Result<(NamedTempFile, u64)> {
    let file = NamedTempFile::new_in(scratch)?;
    let mut archive = tar::Builder::new(BufWriter::new(file.as_file()));
    archive.follow_symlinks(false);
    archive.sparse(false);
    for path in paths.iter().map(|path| within(name, path)) {
        archive.append_path_with_name(copy.version.join(&path), &path)?;
    }
    // The outside links come last, so that nothing is unpacked through one.
    for (path, target) in &copy.record.outside_links {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Symlink);
        header.set_mode(0o777);
        header.set_size(0);
        archive.append_link(&mut header, name.join(path), target)?;
    }
    archive.into_inner()?.flush()?;
    let length = file.as_file().metadata()?.len();
    Ok((file, length))
}
