//! Does once for a job what each of its workers would otherwise do with the same model.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use schedhost_rounds::WeightsFile;

use super::files::{Models, selections_folder};
use crate::tasks::run_blocking;

/// A selection is a further copy on the host, and its upload cannot be shared with workers that
/// need the whole model. So it must be at most this share of the model.
const MAX_SELECTED_SHARE: f64 = 0.9;

type Hashes = BTreeMap<String, String>;

pub(crate) struct ModelCache {
    folder: PathBuf,
    is_prepared: Mutex<bool>,
    /// The latest model that was opened, and its round.
    opened: Mutex<Option<(u32, Arc<WeightsFile>)>>,
    /// The hashes of the latest model that was hashed, and its round.
    hashes: Mutex<Option<(u32, Hashes)>>,
    /// This is held while a selection is written, so that all the workers get the same file.
    selecting: Mutex<()>,
}

impl ModelCache {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            is_prepared: Mutex::default(),
            opened: Mutex::default(),
            hashes: Mutex::default(),
            selecting: Mutex::default(),
        }
    }

    /// Makes sure that the folder has the model of `round`, and nothing that a killed daemon left
    /// half written. Only the first call has any work to do.
    pub async fn prepare(self: &Arc<Self>, models: &Models, round: u32) -> Result<()> {
        if self.is_prepared.try_lock().is_some_and(|is_prepared| *is_prepared) {
            return Ok(());
        }
        let cache = self.clone();
        let models = models.clone();
        run_blocking(move || {
            let mut is_prepared = cache.is_prepared.lock();
            if !*is_prepared {
                fs::create_dir_all(&cache.folder)?;
                schedhost_rounds::remove_unfinished(&cache.folder);
                models.restore(round).context("the saved model cannot be trained further")?;
                *is_prepared = true;
            }
            Ok(())
        })
        .await?
    }

    pub fn open(&self, models: &Models, round: u32) -> Result<Arc<WeightsFile>> {
        let mut opened = self.opened.lock();
        let (_, model) = match opened.take().filter(|(known, _)| *known == round) {
            Some(known) => opened.insert(known),
            None => opened.insert((round, WeightsFile::open(&models.after(round).weights)?.into())),
        };
        Ok(model.clone())
    }

    /// Returns a file with the tensors that a worker with these hashes lacks of the model of `round`,
    /// which is in `weights`. Returns `None` if the worker had better be sent the whole model.
    pub fn select_lacking(
        &self,
        round: u32,
        weights: &Path,
        theirs: &Hashes,
    ) -> Result<Option<PathBuf>> {
        let model = WeightsFile::open(weights)?;
        let mut hashes = self.hashes.lock();
        let (_, ours) = match hashes.take().filter(|(known, _)| *known == round) {
            Some(known) => hashes.insert(known),
            None => hashes.insert((round, model.digests()?)),
        };
        let differing = ours.iter().filter(|&(name, hash)| theirs.get(name) != Some(hash));
        let differing = Vec::from_iter(differing.map(|(name, _)| name.clone()));
        // A worker with another model needs the whole file, to say what the difference is.
        let has_other_tensors = theirs.keys().any(|name| !ours.contains_key(name));
        let is_small =
            model.bytes_of(&differing) as f64 <= MAX_SELECTED_SHARE * model.bytes() as f64;
        (is_small && !has_other_tensors)
            .then(|| self.select(round, weights, &differing))
            .transpose()
    }

    /// Returns a file with the named tensors of `source`. It is deleted with the model of `round`.
    pub fn select(&self, round: u32, source: &Path, names: &[String]) -> Result<PathBuf> {
        let _selecting = self.selecting.lock();
        let folder = selections_folder(&self.folder, round);
        let id = blake3::hash(format!("{source:?} {names:?}").as_bytes());
        let path = folder.join(&id.to_hex()[..32]);
        if !path.exists() {
            fs::create_dir_all(folder)?;
            schedhost_rounds::select(&WeightsFile::open(source)?, names, &path)?;
        }
        Ok(path)
    }
}
