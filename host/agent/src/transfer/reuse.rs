//! Spares the upload of the files that another version of a data set has too.

use std::{collections::HashMap, fs, path::Path, time::Duration};

use schedhost_protocol::{
    RawPath, decode, encode,
    transfer::{Manifest, MissingFiles, ReuseFiles},
};
use serde::de::DeserializeOwned;

use crate::{
    failure::Result,
    files::{basic, lock::Lock, seal::SEALED, versions},
};

/// A complete version that may have files to give.
struct Donor<'a> {
    folder: &'a Path,
    stamps: HashMap<RawPath, [u8; 16]>,
    /// A file that is newer than this has been changed by a job.
    sealed: Option<Duration>,
}

pub fn reuse_files(ReuseFiles { folder, manifest }: ReuseFiles) -> Result<MissingFiles> {
    let _lock = Lock::wait(&folder.join("busy"))?;
    if let Some(missing) = read(&folder.join("missing")) {
        return Ok(missing);
    }
    basic::remove(&folder.join("upload"))?;
    basic::remove(&folder.join("data"))?;
    let others = versions::others(&folder);
    let donors: Vec<_> = others.iter().filter_map(|it| Donor::open(it, &manifest)).collect();
    let mut missing = Vec::new();
    for (index, (path, stamp)) in (0..).zip(&manifest.files) {
        let was_linked = donors.iter().any(|donor| donor.link(path, stamp, &folder));
        if !was_linked {
            missing.push(index);
        }
    }
    let missing = MissingFiles(missing);
    basic::replace(&folder.join("manifest"), encode(&manifest))?;
    basic::replace(&folder.join("missing"), encode(&missing))?;
    Ok(missing)
}

impl<'a> Donor<'a> {
    fn open(folder: &'a Path, wanted: &Manifest) -> Option<Self> {
        let manifest: Manifest = read(&folder.join("manifest"))?;
        // Hard links share their modes, and only shared data is read-only.
        let is_usable = folder.join("done").exists() && manifest.is_shared == wanted.is_shared;
        let sealed = basic::modified(&folder.join(SEALED));
        is_usable.then(|| Self { folder, stamps: manifest.files.into_iter().collect(), sealed })
    }

    /// Links the file into `version` if it is still what was uploaded, and returns whether it did.
    fn link(&self, path: &RawPath, stamp: &[u8; 16], version: &Path) -> bool {
        let original = self.folder.join(&path.0);
        let is_intact = || self.sealed.is_none() || basic::modified(&original) <= self.sealed;
        if self.stamps.get(path) != Some(stamp) || !is_intact() {
            return false;
        }
        let link = version.join(&path.0);
        let create_folder = || link.parent().map_or(Ok(()), fs::create_dir_all);
        fs::hard_link(&original, &link)
            .or_else(|_| create_folder().and_then(|()| fs::hard_link(&original, &link)))
            .is_ok()
    }
}

fn read<T: DeserializeOwned>(file: &Path) -> Option<T> {
    decode(&fs::read(file).ok()?).ok()
}
