//! Gives specs the snapshot and the data sets' listings that the client has uploaded.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::Path,
};

use anyhow::{Context, Result};
use schedhost_api::requests::Uploads;
use schedhost_core::{DataSource, JobSpec};
use schedhost_fleet::Packages;
use schedhost_snapshot::{BlobStore, Snapshot};

/// A batch's uploads, which are known to be in the blob store.
pub(super) struct StoredUploads<'a> {
    uploads: &'a Uploads,
    blob_store: &'a BlobStore,
    snapshot: Option<Snapshot>,
    snapshot_bytes: u64,
    /// The size of each data set whose listing has been read, by the listing's id.
    data_bytes: BTreeMap<&'a str, u64>,
}

impl<'a> StoredUploads<'a> {
    pub fn load(uploads: &'a Uploads, blob_store: &'a BlobStore) -> Result<Self> {
        let snapshot = uploads.snapshot.as_ref().map(|id| blob_store.load(id)).transpose()?;
        let snapshot_bytes = snapshot.as_ref().map_or(0, Snapshot::bytes);
        Ok(Self { uploads, blob_store, snapshot, snapshot_bytes, data_bytes: BTreeMap::new() })
    }

    /// Fills in the files of the jobs of one table.
    pub fn attach(&mut self, specs: &mut [JobSpec]) -> Result<()> {
        let renter = specs.first().filter(|spec| spec.may_rent());
        let installs_packages = renter.is_some_and(|spec| self.installs_packages(spec));
        for spec in specs.iter_mut().filter(|spec| spec.has_files()) {
            let missing = || format!("job {} needs the project's files; upload them", spec.name);
            spec.snapshot = self.uploads.snapshot.clone().with_context(missing)?;
            spec.revision.clone_from(&self.uploads.revision);
            spec.installs_packages = installs_packages;
            spec.upload_bytes = self.snapshot_bytes;
            for (link, source) in &spec.data {
                let DataSource::Path(source) = source else { continue };
                let (listing, bytes) = self.data_set(source)?;
                spec.data_versions.insert(link.clone(), listing.to_owned());
                spec.upload_bytes = spec.upload_bytes.saturating_add(bytes);
            }
        }
        Ok(())
    }

    /// Returns the id of a data set's listing, and the data set's size.
    fn data_set(&mut self, source: &Path) -> Result<(&'a str, u64)> {
        let missing = || format!("the data set {} has no listing; upload one", source.display());
        let id = self.uploads.data_listings.get(source).with_context(missing)?;
        let bytes = match self.data_bytes.entry(id) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => *unknown.insert(self.blob_store.listing(id)?.bytes()),
        };
        Ok((id, bytes))
    }

    /// Returns whether the job installs packages. This is only for an estimate, so a package list
    /// that cannot be read is left for the job to report.
    fn installs_packages(&self, spec: &JobSpec) -> bool {
        let Some(snapshot) = &self.snapshot else { return false };
        let read = |path: &Path| Ok(self.blob_store.read(snapshot, path).ok().flatten());
        matches!(Packages::choose(&spec.environment, None, &read), Ok(Packages::Install(_)))
    }
}
