//! Updates a machine's copy of the project from whatever snapshot it holds to the one a job needs.
//!
//! The file `id` names the snapshot that a copy holds. During an update there is none, and the file
//! `update` names the snapshots at both ends, so that the same update can go on later.

use schedhost_protocol::{RawPath, files::FileOperation, member::MakeSpareCopy};
use schedhost_snapshot::{BlobStore, Delta, Node, Snapshot};

use super::context::Context;
use crate::{
    Error,
    error::blocking,
    upload::{Contents, FileOrigin, Upload, UploadEntry},
};

/// A spare copy is kept of a project that is slow to copy, and yet takes little disk space.
const SPARE_FROM_ENTRIES: usize = 500;
const SPARE_UP_TO_BYTES: u64 = 1 << 30;

/// Starts making the next member's copy in the background. A failure is ignored.
pub(super) async fn start_spare_copy(context: Context<'_>) {
    let Context { member, snapshot, .. } = context;
    if snapshot.entry_count() >= SPARE_FROM_ENTRIES && snapshot.bytes() <= SPARE_UP_TO_BYTES {
        let machine = member.machine().clone();
        let mirror = context.mirror.to_owned();
        let request = MakeSpareCopy { mirror: (&mirror).into(), snapshot: snapshot.id().into() };
        let session = machine.link().connection().await.session;
        tokio::spawn(async move {
            let _lock = machine.locks().shared(&mirror).await;
            session.call(request).await.ok();
        });
    }
}

/// Returns whether [`sync`] would keep the other files in `folder`, rather than start afresh.
pub(super) async fn can_update(context: Context<'_>, folder: &str) -> Result<bool, Error> {
    Ok(match contents_of(context, folder).await? {
        Held::Current => true,
        Held::Other(id) => load(context, id).await?.is_some(),
    })
}

/// Updates `template/project` in `folder`, which is a mirror or a build.
pub(super) async fn sync(context: Context<'_>, folder: &str) -> Result<(), Error> {
    let Held::Other(held_id) = contents_of(context, folder).await? else { return Ok(()) };
    if folder == context.mirror {
        context.announce("copying the project");
    }
    let held = load(context, held_id).await?;
    let wanted = context.snapshot.id();
    let delta = context.snapshot.delta(held.as_ref());
    let project = format!("{folder}/template/project");
    let file = |name: &str| RawPath::from(format!("{folder}/{name}"));
    let in_project = |path| RawPath::from(std::path::Path::new(&project).join(path));

    let held_id = held.as_ref().map_or("", Snapshot::id);
    let mut before = vec![
        FileOperation::Touch(file("used")),
        FileOperation::write(file("update"), format!("{held_id} {wanted}")),
        FileOperation::Remove(file("id")),
    ];
    before.extend(held.is_none().then(|| FileOperation::Remove(file("template"))));
    before.extend(delta.remove.iter().map(in_project).map(FileOperation::Remove));
    before.extend(delta.prune.iter().map(in_project).map(FileOperation::RemoveIfEmpty));
    let upload = Upload {
        entries: entries(&delta, context.request.blob_store),
        journal: format!("{folder}/upload"),
        before,
        after: vec![
            FileOperation::write(file("id"), wanted),
            FileOperation::Remove(file("update")),
        ],
        folder: project.clone(),
        ..Upload::default()
    };
    upload.send(context.member.link()).await
}

enum Held {
    Current,
    /// The folder can be updated from the snapshot with this id, which is empty if it has none.
    Other(String),
}

async fn contents_of(context: Context<'_>, folder: &str) -> Result<Held, Error> {
    let link = context.member.link();
    let wanted = context.snapshot.id();
    if let Some(id) = link.read_text(format!("{folder}/id")).await? {
        return Ok(if id == wanted { Held::Current } else { Held::Other(id) });
    }
    let update = link.read_text(format!("{folder}/update")).await?.unwrap_or_default();
    let interrupted = update.split_once(' ').filter(|(_, to)| *to == wanted);
    Ok(Held::Other(interrupted.map_or("", |(from, _)| from).to_owned()))
}

async fn load(context: Context<'_>, id: String) -> Result<Option<Snapshot>, Error> {
    let blob_store = context.request.blob_store.clone();
    blocking(move || Ok(blob_store.load(&id).ok())).await
}

fn entries(delta: &Delta, blob_store: &BlobStore) -> Vec<UploadEntry> {
    let entries = delta.send.iter().map(|(path, entry)| {
        let contents = match &entry.node {
            Node::Folder => Contents::Folder,
            Node::Link { target } => Contents::Link(target.into()),
            &Node::File { blob, executable: is_executable } => Contents::File {
                source: blob_store.path_of(&blob),
                size: blob.size,
                origin: FileOrigin::Blob { hash: blob.hash, is_executable, modified: entry.mtime },
            },
        };
        UploadEntry::new(path, contents)
    });
    entries.collect()
}
