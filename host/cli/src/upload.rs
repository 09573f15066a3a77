//! Uploads what a batch of jobs needs: the project's snapshot, the listings of its data sets, and
//! plugin files. They are recorded as they are now, so that no job reads a later state.

use std::{
    collections::BTreeMap,
    io::BufWriter,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_api::{
    ApiError, Client, ClientError, ErrorCode,
    requests::{LastCapture, Uploads},
};
use schedhost_core::{DataSource, JobSpec};
use schedhost_snapshot::{BlobStore, Snapshot};
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::{
    connection::Connection, git, output::terminal::warn, plugin_lookup::PluginLookup,
    project::Project,
};

const BUFFER_BYTES: usize = 256 << 10;
/// An upload is tried again if the daemon has just deleted an unused file that it left out.
const MAX_TRIES: usize = 3;

pub async fn upload_for<'a>(
    lookup: &PluginLookup<'_>,
    specs: impl Iterator<Item = &'a JobSpec>,
) -> Result<Uploads> {
    let project = lookup.project;
    let mut connection = Connection::new(&project.address);
    let mut uploads = Uploads { plugins: upload_plugins(lookup).await?, ..Uploads::default() };
    let specs = specs.filter(|spec| spec.has_files()).collect_vec();
    if specs.is_empty() {
        return Ok(uploads);
    }
    let snapshot = upload_snapshot(&mut connection, project).await?;
    for spec in &specs {
        check_script_is_sent(spec, &snapshot, project)?;
    }
    uploads.snapshot = Some(snapshot.id().to_owned());
    uploads.revision = git::revision(&project.folder);
    uploads.data_listings = upload_listings(&mut connection, project, &specs).await?;
    Ok(uploads)
}

/// Uploads each plugin file that `lookup` has found, and returns their blobs by name.
pub async fn upload_plugins(lookup: &PluginLookup<'_>) -> Result<BTreeMap<String, String>> {
    let mut connection = Connection::new(&lookup.project.address);
    let mut blobs = BTreeMap::new();
    for (name, code) in lookup.files() {
        blobs.insert(name, upload_blob(&mut connection, code).await?);
    }
    Ok(blobs)
}

/// Returns what the daemon knows of the project's files, so that unchanged ones need not be read.
pub async fn last_capture(connection: &mut Connection, project: &Project) -> Result<Vec<u8>> {
    let request = LastCapture { project: project.folder.clone() };
    connection.with_client(async |client| Ok(client.last_capture(&request).await?.into())).await
}

/// Returns the Python file that a command runs, if it plainly runs one.
pub fn script_of(argv: &[String]) -> Option<&Path> {
    let words = argv.iter().take_while(|word| *word != "-c").take(4);
    let is_script =
        |word: &&Path| word.is_relative() && word.extension().is_some_and(|e| e == "py");
    words.map(Path::new).find(is_script)
}

async fn upload_snapshot(connection: &mut Connection, project: &Project) -> Result<Snapshot> {
    let mut tries = 0;
    loop {
        tries += 1;
        let last_capture = last_capture(connection, project).await?;
        let stream =
            async |client: &mut Client| stream_snapshot(client, project, &last_capture).await;
        match connection.with_client(stream).await {
            Err(error) if tries < MAX_TRIES && lacks_a_file(&error) => {}
            outcome => return outcome,
        }
    }
}

fn lacks_a_file(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(ClientError::Refused(ApiError { code: ErrorCode::NotFound, .. }))
    )
}

async fn stream_snapshot(
    client: &mut Client,
    project: &Project,
    last_capture: &[u8],
) -> Result<Snapshot> {
    let (writer, reader) = tokio::io::duplex(BUFFER_BYTES);
    let out = BufWriter::with_capacity(BUFFER_BYTES, SyncIoBridge::new(writer));
    let folder = project.folder.clone();
    let rules = project.rules();
    let last_capture = last_capture.to_vec();
    let capture =
        spawn_blocking(move || schedhost_snapshot::capture(&folder, &rules, &last_capture, out));
    let uploaded = client.upload_snapshot(ReaderStream::with_capacity(reader, BUFFER_BYTES)).await;
    let (snapshot, warnings) = match uploaded {
        Ok(()) => capture.await??,
        // A capture that fails cuts its upload short, and only the capture's error says why.
        Err(ClientError::Refused(refusal)) if refusal.code == ErrorCode::Invalid => {
            capture.await??;
            return Err(refusal.into());
        }
        Err(error) => return Err(error.into()),
    };
    warnings.into_iter().for_each(warn);
    Ok(snapshot)
}

fn check_script_is_sent(spec: &JobSpec, snapshot: &Snapshot, project: &Project) -> Result<()> {
    let is_left_out =
        |path: &&Path| snapshot.file(path).is_none() && project.folder.join(path).is_file();
    let mut scripts = spec.roles.iter().filter_map(|role| script_of(&role.command));
    if let Some(script) = scripts.find(is_left_out) {
        bail!(
            "job {} runs {}, which is not among the files that are sent; `--dry-run` names the rule",
            spec.entry_name(),
            script.display()
        );
    }
    Ok(())
}

async fn upload_listings(
    connection: &mut Connection,
    project: &Project,
    specs: &[&JobSpec],
) -> Result<BTreeMap<PathBuf, String>> {
    let mut listings = BTreeMap::new();
    for (link, source) in specs.iter().flat_map(|spec| &spec.data) {
        if let DataSource::Path(source) = source
            && !listings.contains_key(source)
        {
            let listing = schedhost_snapshot::list(source)?;
            project.refuse_secrets_in_data(link, source, &listing)?;
            listings.insert(source.clone(), upload_blob(connection, listing.encode()).await?);
        }
    }
    Ok(listings)
}

async fn upload_blob(connection: &mut Connection, bytes: Vec<u8>) -> Result<String> {
    connection
        .with_client(async |client| Ok(client.upload_blob(bytes.clone().into()).await?))
        .await?;
    Ok(BlobStore::id_of(&bytes))
}
