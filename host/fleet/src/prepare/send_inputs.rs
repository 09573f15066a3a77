//! Puts the outputs of earlier jobs in a copy of the project.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use schedhost_snapshot::Snapshot;

use super::{
    context::Context,
    inputs::InputFile,
    mirror::nul_separated,
    template::Template,
    upload::{self, Contents, UploadEntry},
};
use crate::{Error, quote::sh, session::Lane};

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
        let metadata = fs::symlink_metadata(source).map_err(Error::at(source))?;
        let mut first = None;
        for path in paths.iter().filter_map(|path| destination(path)) {
            let contents = match &first {
                _ if metadata.is_symlink() => {
                    Contents::Link(fs::read_link(source).map_err(Error::at(source))?)
                }
                Some(first) => Contents::SameAs(PathBuf::clone(first)),
                None => Contents::File { source: source.clone(), size: metadata.len() },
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
    for (name, list) in
        [("parents", nul_separated(parents)), ("replaced", nul_separated(&replaced))]
    {
        let save = sh!("save {}/{} {}", copy, name, list.len());
        member.link().feed_bytes(&save, &list).await?;
    }
    let clear = sh!(
        r#"cd {}
        xargs -0 sh -c 'for path do [ -d "$path" ] && [ ! -h "$path" ] || rm -f "$path"; done' sh <parents
        xargs -0 sh -c '[ $# = 0 ] || rm -rf "$@"' sh <replaced; rm parents replaced"#,
        copy
    );
    context.run(Lane::Slow, &clear).await?;
    for part in upload::parts(entries) {
        part.send(member.link(), copy, "").await?;
    }
    Ok(())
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
