//! Lists and downloads the files in a job's folder: logs, outputs, checkpoints and models.

use std::{
    fs::DirEntry,
    io::{self, SeekFrom},
    path::PathBuf,
    sync::Arc,
};

use axum::{body::Body, extract::State};
use itertools::Itertools;
use schedhost_api::{
    ApiError,
    requests::{FilePage, ListFiles, ReadFile},
    views::FileView,
};
use schedhost_core::JobId;
use schedhost_runtime::StateFolder;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt},
    task::spawn_blocking,
};
use tokio_util::io::ReaderStream;

use crate::{error::Result, routing::JsonBody};

const PAGE_SIZE: usize = 2000;
const CHUNK_BYTES: usize = 256 << 10;

pub(crate) async fn list(state: Arc<StateFolder>, request: ListFiles) -> Result<FilePage> {
    spawn_blocking(move || list_page(&state, &request)).await?
}

fn list_page(state: &StateFolder, ListFiles { job, path, cursor }: &ListFiles) -> Result<FilePage> {
    let folder = resolve(state, *job, path)?;
    if !folder.is_dir() {
        return Err(ApiError::invalid(format!("{path:?} of job {job} is not a folder")).into());
    }
    let entries: Vec<DirEntry> = folder.read_dir()?.try_collect()?;
    let names = entries.iter().filter_map(|entry| entry.file_name().into_string().ok());
    let names = names.filter(|name| cursor.as_ref().is_none_or(|last| name > last));
    let names = names.k_smallest(PAGE_SIZE).collect_vec();
    let next = names.last().filter(|_| names.len() == PAGE_SIZE).cloned();
    let view = |name: String| {
        let metadata = folder.join(&name).metadata().ok()?;
        Some(FileView { name, size: metadata.is_file().then_some(metadata.len()) })
    };
    Ok(FilePage { files: names.into_iter().filter_map(view).collect(), next })
}

pub(crate) async fn read(
    State(state): State<Arc<StateFolder>>,
    JsonBody(ReadFile { job, path, offset, length }): JsonBody<ReadFile>,
) -> Result<Body> {
    let open = move || -> Result<_> {
        let file = resolve(&state, job, &path)?;
        if !file.is_file() {
            return Err(ApiError::invalid(format!("{path:?} of job {job} is not a file")).into());
        }
        let file = std::fs::File::open(file)?;
        let size = file.metadata()?.len();
        Ok((file, size))
    };
    let (file, size) = spawn_blocking(open).await??;
    let mut file = File::from_std(file);
    file.seek(SeekFrom::Start(offset.min(size))).await?;
    let length = length.unwrap_or(u64::MAX).min(size.saturating_sub(offset));
    let capacity = CHUNK_BYTES.min(length as usize).max(1);
    Ok(Body::from_stream(ReaderStream::with_capacity(file.take(length), capacity)))
}

/// Returns the real path of `path` within a job's folder. Neither `..` nor a link that the job made
/// can lead out of that folder, because the rest of the state folder holds keys.
fn resolve(state: &StateFolder, job: JobId, path: &str) -> Result<PathBuf> {
    let folder = state.job(job);
    let inside = || -> io::Result<_> {
        let root = folder.path().canonicalize()?;
        Ok(Some(root.join(path).canonicalize()?).filter(|real| real.starts_with(root)))
    };
    let missing = || ApiError::not_found(format!("job {job} has no file {path:?}"));
    Ok(inside().ok().flatten().ok_or_else(missing)?)
}
