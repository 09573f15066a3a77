//! Caches data sets once on each machine, and gives them to each job as they were submitted.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_core::{DataSource, JobSpec};
use schedhost_snapshot::{BlobStore, Listing};

use super::{
    Preparer,
    build::install_own_packages,
    digest,
    environment::Environment,
    prelude::Prelude,
    references::References,
    step::{Commands, Step},
    template::{COPY_FUNCTIONS, Template},
    upload::{self, Contents, UploadEntry},
};
use crate::{
    Access, Error, Packages, Workspace,
    error::{blocking, sanitize},
    packages::Recipe,
    quote::sh,
    session::Lane,
};

/// Each member gets a full copy of a data set up to this size, and hard links to a larger one.
const MAX_COPIED_BYTES: u64 = 256 << 20;
const MAX_NAMED_CHANGES: usize = 3;

#[derive(Clone)]
pub(super) struct DataSet {
    /// The position among the job's data sets.
    pub index: usize,
    /// Where the job finds the data set in its project.
    pub path: PathBuf,
    pub location: Location,
    /// Identifies the contents, as far as they are known.
    pub version: String,
}

#[derive(Clone)]
pub(super) enum Location {
    /// The job gets a link to this path, which is the user's own.
    External(String),
    /// The data set is `data` in this cache folder. Members share the files of a large one.
    Cached { folder: String, is_shared: bool },
}

impl DataSet {
    /// Returns the path of a member's copy, relative to the member's folder.
    pub fn copy_path(&self) -> String {
        format!("data/{}", self.index)
    }

    pub fn cache(&self) -> Option<&str> {
        match &self.location {
            Location::Cached { folder, .. } => Some(folder),
            Location::External(_) => None,
        }
    }

    pub fn external_path(&self) -> Option<&str> {
        match &self.location {
            Location::External(path) => Some(path),
            Location::Cached { .. } => None,
        }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.location, Location::Cached { is_shared: true, .. })
    }
}

/// Puts the job's data sets on the machine, and adds them to `template`.
pub(super) async fn provide(
    preparer: Preparer<'_>,
    packages: &Packages,
    environment: Option<&Environment<'_>>,
    template: &mut Template,
) -> Result<(), Error> {
    for (index, (path, source)) in preparer.request.spec.data.iter().enumerate() {
        let provided = match source {
            DataSource::OnMachine(machine_path) => find_on_machine(preparer, machine_path).await,
            DataSource::Path(host_path) => from_host(preparer, host_path, path).await,
            DataSource::Fetch(command) => {
                fetch(preparer, packages, environment, template, command, path).await
            }
        };
        let activity = format!("providing the data {}", path.display());
        let (location, version) = provided.map_err(|error| error.during(&activity))?;
        template.data.push(DataSet { index, path: path.clone(), location, version });
    }
    Ok(())
}

async fn find_on_machine(preparer: Preparer<'_>, path: &str) -> Result<(Location, String), Error> {
    let absolute = preparer.run(Lane::Quick, &sh!("existing {}", path)).await?;
    if !absolute.starts_with('/') || absolute.len() > 4096 {
        return Err(Error::new("the machine gave no path for it"));
    }
    Ok((Location::External(absolute.clone()), absolute))
}

async fn fetch(
    preparer: Preparer<'_>,
    packages: &Packages,
    environment: Option<&Environment<'_>>,
    template: &Template,
    command: &str,
    path: &Path,
) -> Result<(Location, String), Error> {
    let references = References::of_command(preparer, command, &[]);
    // A dot is seldom an input here, and would make every edit download the data again.
    let folders = references.named_folders.iter().filter(|folder| folder.file_name().is_some());
    let mut inputs =
        references.files.iter().chain(folders).map(|it| preparer.fingerprint(it)).collect_vec();
    if !inputs.is_empty() {
        // A script may read more of its project than can be detected, so no other project shares
        // this.
        inputs.push(preparer.request.spec.project.display().to_string());
    }
    let named_data =
        template.data.iter().filter(|it| command.contains(&*it.path.to_string_lossy()));
    let own = [command.to_owned(), path.display().to_string(), references.variables(preparer)];
    let key =
        digest(inputs.into_iter().chain(named_data.map(|data| data.version.clone())).chain(own));
    let folder = format!("{}/fetched-{key}", preparer.workspace.facts.cache);
    let activity = format!("fetching {}", path.display());
    let step = Step { preparer, folder: folder.clone(), activity };

    let is_cached = step.result().await?.is_some();
    let was_discarded = is_cached && step.discard_if_modified(&folder, &["data".into()]).await?;
    if !is_cached || was_discarded {
        // A failure to install a package that no list names must not stop the download.
        let recipe = environment.map(|it| {
            let mut recipe = Recipe::clone(it.recipe);
            recipe.unlisted_package = None;
            recipe
        });
        let (install, variables) = match environment.zip(recipe.filter(Recipe::has_own_packages)) {
            Some((environment, recipe)) => {
                Some(install_own_packages(preparer, environment, &recipe).await?)
            }
            None => None,
        }
        .unzip();
        let prelude = Prelude::within(preparer, packages, template);
        let script = |try_folder: &str| {
            let install =
                install.as_ref().map(|install| install(&format!("{try_folder}/template")));
            let run = prelude.command_script(try_folder, command);
            install.unwrap_or_default() + &fetch_script(&folder, path, &run)
        };
        // The project's copy stays, since the data may have links or paths that lead through it.
        let finish = |try_folder: &str| {
            sh!(
                r#"remove {0}/template/env {0}/template/data; cd {1}
                if [ "$(du -sk data | cut -f 1)" -gt {2} ]; then protect data; true >shared; fi
                seal data"#,
                try_folder,
                folder,
                MAX_COPIED_BYTES >> 10
            )
        };
        let mut template = template.clone();
        let location = Location::External(format!("{folder}/data"));
        let index = template.data.len();
        template.data.push(DataSet { index, path: path.into(), location, version: String::new() });
        let variables = variables.unwrap_or_default();
        let template = Some(&template);
        step.complete(Commands {
            template,
            reads_inputs: false,
            variables,
            script: &script,
            finish: &finish,
        })
        .await?;
    }
    let shared = preparer.run(Lane::Quick, &sh!("[ ! -e {}/shared ] || echo yes", folder)).await?;
    Ok((Location::Cached { folder, is_shared: !shared.is_empty() }, key))
}

fn fetch_script(cache: &str, path: &Path, run: &str) -> String {
    let begin = sh!(
        r#"export SCHEDHOST_DATA={}/data
        rm -rf "$SCHEDHOST_DATA"; mkdir "$SCHEDHOST_DATA" || exit"#,
        cache
    );
    let check = sh!(
        r#"[ -n "$(ls -A "$SCHEDHOST_DATA")" ] || {{ echo {} >&2; exit 1; }}"#,
        format!("error: the command left {} empty; it must put its files there", path.display())
    );
    format!("{begin}\n{run} || exit\n{check}")
}

async fn from_host(
    preparer: Preparer<'_>,
    source: &Path,
    path: &Path,
) -> Result<(Location, String), Error> {
    let Preparer { workspace, request, .. } = preparer;
    let submitted = submitted_listing(request.spec, request.blob_store, path, source).await?;
    let version = submitted.id();
    let is_shared = submitted.bytes() > MAX_COPIED_BYTES;
    if is_used_in_place(workspace, &submitted) {
        check_source(source, &submitted).await?;
        return Ok((Location::External(source.display().to_string()), version));
    }

    let origin =
        digest([workspace.machine.owner_id.as_bytes(), source.as_os_str().as_encoded_bytes()]);
    let versions = format!("{}/data-{origin}", workspace.facts.cache);
    let folder = format!("{versions}-{}", digest([&version]));
    let _lock = workspace.machine.lock(&versions).await;
    let activity = format!("uploading {}", path.display());
    let step = Step { preparer, folder: folder.clone(), activity };
    let is_cached = step.result().await?.is_some();
    let was_discarded =
        is_cached && is_shared && step.discard_if_modified(&folder, &["data".into()]).await?;
    if !is_cached || was_discarded {
        check_source(source, &submitted).await?;
        // Earlier versions are removed first, since the disk may not hold two.
        let drop_others = sh!("drop_versions {} {}", folder, workspace.facts.workdir);
        preparer.run(Lane::Slow, &drop_others).await?;
        let uploaded = upload(&step, source, &submitted).await;
        // A file may have changed while it was being read.
        if let Err(changed) = check_source(source, &submitted).await {
            step.discard().await?;
            return Err(changed);
        }
        uploaded?;
        let protect = if is_shared { "protect data; seal data" } else { "" };
        let enter = sh!("cd {}", folder);
        preparer
            .run(Lane::Slow, &format!("{COPY_FUNCTIONS}{enter}\n{protect}\nwrite done 1"))
            .await?;
    }
    Ok((Location::Cached { folder, is_shared }, version))
}

async fn upload(step: &Step<'_>, source: &Path, listing: &Listing) -> Result<(), Error> {
    let Step { preparer, folder, activity } = step;
    let count_sent = sh!("mkdir -p {0}; cd {0}; touch used; [ ! -e parts ] || cat parts", folder);
    let sent: usize = preparer.run(Lane::Quick, &count_sent).await?.parse().unwrap_or(0);

    // Collecting the components drops the slash that joining a single file's empty path adds.
    let within = |root: &Path, path: &Path| root.join(path).components().collect::<PathBuf>();
    let top = (!listing.is_file).then_some(Path::new(""));
    let folders = top.into_iter().chain(listing.folders());
    let folders = folders.map(|path| (path, Contents::Folder));
    let files = listing.files();
    let files =
        files.map(|(path, size)| (path, Contents::File { source: within(source, path), size }));
    let entry = |(path, contents)| UploadEntry { path: within("data".as_ref(), path), contents };
    let parts = upload::parts(folders.chain(files).map(entry));

    let total = parts.len();
    for (index, part) in parts.into_iter().enumerate().skip(sent) {
        if index == sent || index * 10 / total != (index - 1) * 10 / total {
            preparer.announce(format!("{activity} ({}%)", index * 100 / total));
        }
        part.send(&preparer.workspace.machine, folder, &sh!("write parts {}", index + 1)).await?;
    }
    Ok(())
}

impl Workspace {
    /// Fails if data that the member shared was changed while it ran, since it may then have read
    /// something other than what was submitted.
    pub async fn check_data(&self, spec: &JobSpec, blob_store: &BlobStore) -> Result<(), Error> {
        for (index, (path, source)) in spec.data.iter().enumerate() {
            let changed = match source {
                DataSource::OnMachine(_) => continue,
                DataSource::Path(source) if self.machine.spec().access == Access::Local => {
                    // A state folder that was restored from its backup has no listings.
                    let submitted = submitted_listing(spec, blob_store, path, source).await.ok();
                    let Some(submitted) = submitted.filter(|it| is_used_in_place(self, it)) else {
                        continue;
                    };
                    submitted.changed_in(&list(source).await?).next().map(Path::to_owned)
                }
                _ => self.changed_shared_file(index).await?,
            };
            if let Some(file) = changed {
                let file = path.join(file);
                return Err(Error::new(format!(
                    "the data file {} was changed while the job ran, so the job may have read \
                     other data than was submitted; write to a new file instead",
                    file.components().as_path().display()
                )));
            }
        }
        Ok(())
    }

    /// Returns a file of a shared data set that was changed while the member ran. The marker
    /// `shared-N` names the cache folder and the path there that the member's copy is linked to.
    async fn changed_shared_file(&self, index: usize) -> Result<Option<PathBuf>, Error> {
        let copy = format!("data/{index}");
        // The cache tells whether anything was changed, unless it has been replaced since. The
        // member's own copy tells what: a shared file has several links, or is read-only.
        let script = sh!(
            r#"cd {0} 2>/dev/null && [ -e shared-{2} ] || exit 0
            {{ IFS= read -r cache; read -r data; }} <shared-{2}
            if [ -e "$cache/sealed" ] && [ ! "$cache/sealed" -nt ready ]; then
                [ -n "$(find "$cache/$data" -type f -newer "$cache/sealed" | head -n 1)" ] || exit 0
            fi
            find {1} -type f -newer ready \( -links +1 -o ! -perm -200 \) | head -n 1"#,
            self.folder,
            copy,
            index
        );
        let found = sanitize(self.machine.run(Lane::Slow, &script).await?.as_bytes());
        Ok(Path::new(&found).strip_prefix(copy).ok().map(Path::to_owned))
    }
}

/// Returns whether the job reads the data set where it is, since a second copy of a large one could
/// fill the host's own disk.
fn is_used_in_place(workspace: &Workspace, listing: &Listing) -> bool {
    workspace.machine.spec().access == Access::Local && listing.bytes() > MAX_COPIED_BYTES
}

async fn submitted_listing(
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

async fn check_source(source: &Path, submitted: &Listing) -> Result<(), Error> {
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
    Err(Error::new(format!(
        "{names} changed after the job was submitted; run the job again to use the new data"
    )))
}
