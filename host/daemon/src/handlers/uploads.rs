//! Receives snapshots and blobs into the state folder's blob store.

use std::{
    io::{self, BufRead, BufReader},
    sync::Arc,
};

use axum::{
    body::{Body, Bytes},
    extract::State,
};
use futures::TryStreamExt;
use schedhost_api::{ApiError, requests::LastCapture};
use schedhost_runtime::StateFolder;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{
    error::{Error, Result},
    routing::JsonBody,
};

const BUFFER_BYTES: usize = 256 << 10;

/// Stores a blob, and answers with its id, which is the BLAKE3 hash of its bytes.
pub(crate) async fn blob(State(state): State<Arc<StateFolder>>, bytes: Bytes) -> Result<String> {
    spawn_blocking(move || Ok(state.blob_store()?.put(&bytes)?)).await?
}

pub(crate) async fn last_capture(
    State(state): State<Arc<StateFolder>>,
    JsonBody(LastCapture { project }): JsonBody<LastCapture>,
) -> Result<Vec<u8>> {
    spawn_blocking(move || Ok(state.blob_store()?.last_capture(&project)?)).await?
}

pub(crate) async fn snapshot(State(state): State<Arc<StateFolder>>, body: Body) -> Result<()> {
    let upload = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let mut upload = BufReader::with_capacity(BUFFER_BYTES, SyncIoBridge::new(upload));
    let receive = move || {
        // The first read tells the client that its request is accepted. That must not wait for the
        // blob store's lock, which garbage collection may hold for long.
        upload.fill_buf()?;
        let received = receive_snapshot(&state, &mut upload);
        // A client that is cut off while it sends would not see the error, and would try again.
        io::copy(&mut upload, &mut io::sink()).ok();
        received
    };
    spawn_blocking(receive).await?
}

fn receive_snapshot(state: &StateFolder, upload: impl io::Read) -> Result<()> {
    state.blob_store()?.receive(upload).map_err(|error| match error {
        schedhost_snapshot::Error::Missing(_) => ApiError::not_found(error).into(),
        schedhost_snapshot::Error::Upload(_) => ApiError::invalid(error).into(),
        _ => Error::from(error),
    })
}
