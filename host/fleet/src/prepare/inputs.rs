//! Putting the outputs of earlier jobs in a member's folder.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use super::{
    Preparer,
    mirror::nul_separated,
    template::Template,
    upload::{self, Contents, Entry},
};
use crate::{Error, quote::sh, session::Lane};

#[derive(Default)]
pub struct Inputs {
    pub files: Vec<InputFile>,
    /// Paths that several jobs wrote. The project's own file there must not pass for their result.
    pub contested: Vec<PathBuf>,
}

pub struct InputFile {
    /// A file or a link on the host.
    pub source: PathBuf,
    /// The places in the project that it goes to.
    pub paths: Vec<PathBuf>,
}

impl Inputs {
    pub(super) fn is_empty(&self) -> bool {
        self.files.is_empty()
    }
}

pub(super) async fn send(preparer: Preparer<'_>, template: &Template) -> Result<(), Error> {
    let Preparer { workspace, request, .. } = preparer;
    preparer.announce("copying the outputs of earlier jobs");
    let mut entries = Vec::new();
    for InputFile { source, paths } in &request.inputs.files {
        let metadata = fs::symlink_metadata(source).map_err(Error::at(source))?;
        let mut first = None;
        for path in paths.iter().filter_map(|path| destination(template, path)) {
            let contents = match &first {
                _ if metadata.is_symlink() => {
                    Contents::Link(fs::read_link(source).map_err(Error::at(source))?)
                }
                Some(first) => Contents::SameAs(PathBuf::clone(first)),
                None => Contents::File { source: source.clone(), size: metadata.len() },
            };
            first.get_or_insert_with(|| path.clone());
            entries.push(Entry { path, contents });
        }
    }

    let contested = request.inputs.contested.iter().filter_map(|path| destination(template, path));
    let replaced: Vec<_> =
        entries.iter().map(|entry| entry.path.clone()).chain(contested).collect();
    // They sort from the top down, so a link is removed before anything is looked up through it.
    let parents: BTreeSet<_> = replaced.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    let parents = parents.into_iter().filter(|path| !path.as_os_str().is_empty());
    for (name, list) in
        [("parents", nul_separated(parents)), ("replaced", nul_separated(&replaced))]
    {
        let save = sh!("save {}/{} {}", workspace.folder, name, list.len());
        workspace.machine.feed_bytes(&save, &list).await?;
    }
    let clear = sh!(
        r#"cd {}
        xargs -0 sh -c 'for path do [ -d "$path" ] && [ ! -h "$path" ] || rm -f "$path"; done' sh <parents
        xargs -0 sh -c '[ $# = 0 ] || rm -rf "$@"' sh <replaced; rm parents replaced"#,
        workspace.folder
    );
    preparer.run(Lane::Slow, &clear).await?;
    for part in upload::parts(entries) {
        part.send(&workspace.machine, &workspace.folder, "").await?;
    }
    Ok(())
}

/// A project path as one from the member's folder. A data set that is the user's own gets nothing,
/// since an earlier job that wrote there has changed it already.
fn destination(template: &Template, path: &Path) -> Option<PathBuf> {
    for data in &template.data {
        if let Ok(rest) = path.strip_prefix(&data.path) {
            let within = Path::new(&data.copy_path()).join(rest);
            return data.cache().map(|_| within.components().collect());
        }
    }
    Some(Path::new("project").join(path))
}
