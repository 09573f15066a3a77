//! Puts a checkpoint in a member's folder, before the member starts or while it reads from there.

use std::{
    cmp::Reverse,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use schedhost_protocol::{RawPath, files::FileOperation};

use super::{
    choice::{Chooser, Restored},
    history::StoredCopy,
    listing::{EntryKind, Listing, within},
    remote::RemoteCheckpoint,
    slot::Slot,
};
use crate::{
    Error,
    error::blocking,
    upload::{Contents, Upload, UploadEntry},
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

        let root = version.join(self.slot.name()?);
        let moves = changed.iter().filter(|path| path.parent().is_none_or(is_existing_folder));
        let moves = moves.sorted_by_cached_key(|path| move_order(&root, path, &old, &new));
        let is_gone = |path: &&PathBuf| {
            !new.0.contains_key(*path) && path.parent().is_some_and(|it| new.is_folder(it))
        };
        let remote = self.remote.path();
        let staged = Path::new(&self.staged()).join(self.slot.name()?);
        let at = |top: &Path, path: &Path| RawPath::from(within(top, path));
        let is_folder = new.is_folder(Path::new(""));
        let folder = if is_folder { &remote } else { remote.parent().unwrap_or(&remote) };
        let mut steps = vec![FileOperation::CreateFolder(folder.into())];
        steps.extend(
            moves.map(|path| FileOperation::Rename {
                from: at(&staged, path),
                to: at(&remote, path),
            }),
        );
        steps.extend(
            old.0.keys().filter(is_gone).map(|path| FileOperation::Remove(at(&remote, path))),
        );
        self.stage(&copy, changed.clone()).await?;
        self.remote.member.link().apply(steps).await?;
        self.slot.record_synced(Some(version), new)
    }

    async fn replace_with(&self, copy: &StoredCopy) -> Result<Listing, Error> {
        let listing = self.slot.list_version(&copy.version).await?;
        self.stage(copy, listing.0.keys().cloned().collect()).await?;
        let put_in_place = FileOperation::MoveInto {
            from: Path::new(&self.staged()).join(self.slot.name()?).into(),
            tree: self.remote.member.project().into(),
            path: (&self.remote.relative_path).into(),
        };
        self.remote.member.link().apply([put_in_place]).await?;
        Ok(listing)
    }

    /// Sends these entries to a folder from which they can be renamed into the project's.
    async fn stage(&self, copy: &StoredCopy, paths: Vec<PathBuf>) -> Result<(), Error> {
        let copy = copy.clone();
        let name = PathBuf::from(self.slot.name()?);
        let upload = Upload {
            folder: self.staged(),
            journal: self.remote.member.file("staged.upload"),
            entries: blocking(move || entries(&copy, &name, &paths)).await?,
            before: vec![FileOperation::Remove(self.staged().into())],
            ..Upload::default()
        };
        upload.send(self.remote.member.link()).await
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

/// Describes the entries with their times, since programs look for the newest file or folder.
fn entries(copy: &StoredCopy, name: &Path, paths: &[PathBuf]) -> Result<Vec<UploadEntry>, Error> {
    let mut entries = Vec::new();
    let mut folder_times = Vec::new();
    for path in paths.iter().map(|path| within(name, path)) {
        let source = copy.version.join(&path);
        let found = source.symlink_metadata().map_err(Error::at(&source))?;
        if found.is_dir() {
            let time = Contents::FolderTime(found.mtime().try_into().unwrap_or(0));
            folder_times.push(UploadEntry::new(&path, time));
            entries.push(UploadEntry::new(path, Contents::Folder));
        } else {
            entries.push(UploadEntry::new(path, Contents::of(&source)?));
        }
    }
    // The outside links come after the files, so that nothing is written through one.
    for (path, target) in &copy.record.outside_links {
        entries.push(UploadEntry::new(name.join(path), Contents::Link(target.into())));
    }
    entries.extend(folder_times);
    Ok(entries)
}
