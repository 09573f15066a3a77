//! Puts the outputs of earlier jobs in a copy of the project.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use schedhost_protocol::{RawPath, files::FileOperation};
use schedhost_snapshot::Snapshot;

use super::{context::Context, inputs::InputFile, template::Template};
use crate::{
    Error,
    upload::{Contents, Upload, UploadEntry},
};

/// Uploads the outputs of earlier jobs into the folder `copy`, which is a copy of `template`.
pub(super) async fn send_inputs(
    context: Context<'_>,
    template: &Template,
    copy: &str,
) -> Result<(), Error> {
    let activity = "copying the outputs of earlier jobs";
    context.announce(activity);
    replace_files(context, template, copy).await.map_err(|error| error.during(activity))
}

async fn replace_files(context: Context<'_>, template: &Template, copy: &str) -> Result<(), Error> {
    let Context { member, request, snapshot, .. } = context;
    let destination = |path: &Path| destination(template, snapshot, path);
    let mut entries = Vec::new();
    for InputFile { source, paths } in &request.inputs.files {
        let mut first = None;
        for path in paths.iter().filter_map(|path| destination(path)) {
            let contents = match (Contents::of(source)?, &first) {
                (Contents::File { .. }, Some(first)) => Contents::SameAs(PathBuf::clone(first)),
                (contents, _) => contents,
            };
            first.get_or_insert_with(|| path.clone());
            entries.push(UploadEntry { path, contents });
        }
    }

    let stale = request.inputs.contested.iter().map(PathBuf::as_path);
    let stale = stale.chain(request.inputs.leftovers(snapshot)).filter_map(destination);
    let replaced: Vec<_> = entries.iter().map(|entry| entry.path.clone()).chain(stale).collect();
    // Parents sort from the top down, so a link is removed before anything is looked up through it.
    let parents: BTreeSet<_> = replaced.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    let parents = parents.into_iter().filter(|path| !path.as_os_str().is_empty());
    let in_copy = |path: &Path| RawPath::from(Path::new(copy).join(path));
    let before = parents.map(in_copy).map(FileOperation::RemoveUnlessFolder);
    let before = before.chain(replaced.iter().map(|path| FileOperation::Remove(in_copy(path))));
    let upload = Upload {
        folder: copy.to_owned(),
        journal: format!("{copy}/upload"),
        before: before.collect(),
        entries,
        ..Upload::default()
    };
    upload.send(member.link()).await
}

/// Returns where a project path lies, relative to the copy's folder. Returns `None` within a data
/// set that is the user's own, since an earlier job that wrote there has changed it already.
fn destination(template: &Template, snapshot: &Snapshot, path: &Path) -> Option<PathBuf> {
    for data in &template.data {
        if let Ok(rest) = path.strip_prefix(&data.path) {
            let within = Path::new(&data.copy_path()).join(rest);
            return data.cache().map(|_| within.components().collect());
        }
    }
    // A link that stays within the project is followed. One that leaves it is replaced by a folder.
    let folders = path.ancestors().skip(1).filter(|folder| snapshot.file(folder).is_none());
    let resolved = folders
        .into_iter()
        .find_map(|folder| Some(snapshot.resolve(folder)?.join(path.strip_prefix(folder).ok()?)));
    Some(Path::new("project").join(resolved?))
}
