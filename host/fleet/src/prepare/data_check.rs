//! Checks that a job's data sets are still what was submitted.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_core::{DataSource, JobSpec};
use schedhost_protocol::member::FindChangedData;
use schedhost_snapshot::{BlobStore, Listing};

use super::data_set::MAX_COPIED_BYTES;
use crate::{
    Error, ErrorKind,
    error::{blocking, sanitize},
    member::MemberFolder,
};

const MAX_NAMED_CHANGES: usize = 3;

/// Fails if data that the member shared was changed while it ran, since it may then have read
/// something other than what was submitted.
pub(crate) async fn check_data(
    member: &MemberFolder,
    spec: &JobSpec,
    blob_store: &BlobStore,
) -> Result<(), Error> {
    for (index, (path, source)) in spec.data.iter().enumerate() {
        let changed = match source {
            DataSource::OnMachine(_) => continue,
            DataSource::Path(source) if member.machine().capabilities().shares_files => {
                // A state folder that was restored from its backup has no listings.
                let submitted = submitted_listing(spec, blob_store, path, source).await.ok();
                let Some(submitted) = submitted.filter(|it| is_used_in_place(member, it)) else {
                    continue;
                };
                submitted.changed_in(&list(source).await?).next().map(Path::to_owned)
            }
            _ => changed_shared_file(member, index).await?,
        };
        if let Some(file) = changed {
            let file = path.join(file);
            return Err(Error::new(
                ErrorKind::DataChanged,
                format!(
                    "the data file {} was changed while the job ran, so the job may have read \
                     other data than was submitted; write to a new file instead",
                    file.components().as_path().display()
                ),
            ));
        }
    }
    Ok(())
}

/// Returns a file of a shared data set that was changed while the member ran.
async fn changed_shared_file(
    member: &MemberFolder,
    index: usize,
) -> Result<Option<PathBuf>, Error> {
    let request = FindChangedData { folder: member.path().into(), index };
    let found = member.link().call(request).await?;
    Ok(found.map(|path| sanitize(path.as_os_str().as_encoded_bytes()).into()))
}

/// Returns whether the job reads the data set where it is, since a second copy of a large one could
/// fill the host's own disk.
pub(super) fn is_used_in_place(member: &MemberFolder, listing: &Listing) -> bool {
    member.machine().capabilities().shares_files && listing.bytes() > MAX_COPIED_BYTES
}

pub(super) async fn submitted_listing(
    spec: &JobSpec,
    blob_store: &BlobStore,
    path: &Path,
    source: &Path,
) -> Result<Listing, Error> {
    let Some(id) = spec.data_versions.get(path).cloned() else { return list(source).await };
    let blob_store = blob_store.clone();
    blocking(move || Ok(blob_store.listing(&id)?)).await
}

async fn list(source: &Path) -> Result<Listing, Error> {
    let source = source.to_owned();
    blocking(move || Ok(schedhost_snapshot::list(&source)?)).await
}

pub(super) async fn check_source(source: &Path, submitted: &Listing) -> Result<(), Error> {
    let current = list(source).await?;
    if current == *submitted {
        return Ok(());
    }
    let changes = submitted.differences(&current).map(|path| source.join(path)).collect_vec();
    let named = changes.iter().take(MAX_NAMED_CHANGES);
    let mut names = named.map(|path| path.components().as_path().display()).join(", ");
    if changes.len() > MAX_NAMED_CHANGES {
        names += &format!(" and {} more", changes.len() - MAX_NAMED_CHANGES);
    }
    Err(Error::new(
        ErrorKind::DataChanged,
        format!(
            "{names} changed after the job was submitted; run the job again to use the new data"
        ),
    ))
}
