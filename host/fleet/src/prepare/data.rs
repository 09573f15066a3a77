//! Caches data sets once on each machine, and gives them to each job as they were submitted.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_core::DataSource;
use schedhost_snapshot::Listing;

use super::{
    build::install_own_packages,
    context::Context,
    data_check::{check_source, is_used_in_place, submitted_listing},
    data_set::{DataSet, Location, MAX_COPIED_BYTES},
    environment::Environment,
    key::digest,
    prelude::Prelude,
    references::References,
    step::{Commands, Step},
    template::{COPY_FUNCTIONS, Template},
    upload::{self, Contents, UploadEntry},
};
use crate::{Error, Packages, packages::Recipe, quote::sh, session::Lane};

/// Puts the job's data sets on the machine, and adds them to `template`.
pub(super) async fn provide(
    context: Context<'_>,
    packages: &Packages,
    environment: Option<&Environment<'_>>,
    template: &mut Template,
) -> Result<(), Error> {
    for (index, (path, source)) in context.request.spec.data.iter().enumerate() {
        let provided = match source {
            DataSource::OnMachine(machine_path) => find_on_machine(context, machine_path).await,
            DataSource::Path(host_path) => from_host(context, host_path, path).await,
            DataSource::Fetch(command) => {
                fetch(context, packages, environment, template, command, path).await
            }
        };
        let activity = format!("providing the data {}", path.display());
        let (location, version) = provided.map_err(|error| error.during(&activity))?;
        template.data.push(DataSet { index, path: path.clone(), location, version });
    }
    Ok(())
}

async fn find_on_machine(context: Context<'_>, path: &str) -> Result<(Location, String), Error> {
    let absolute = context.run(Lane::Quick, &sh!("existing_path {}", path)).await?;
    if !absolute.starts_with('/') || absolute.len() > 4096 {
        return Err(Error::invalid_reply("the machine gave no path for it"));
    }
    Ok((Location::External(absolute.clone()), absolute))
}

async fn fetch(
    context: Context<'_>,
    packages: &Packages,
    environment: Option<&Environment<'_>>,
    template: &Template,
    command: &str,
    path: &Path,
) -> Result<(Location, String), Error> {
    let references = References::of_command(context, command, &[]);
    // A dot is seldom an input here, and would make every edit download the data again.
    let folders = references.named_folders.iter().filter(|folder| folder.file_name().is_some());
    let mut inputs =
        references.files.iter().chain(folders).map(|it| context.fingerprint(it)).collect_vec();
    if !inputs.is_empty() {
        // A script may read more of its project than can be detected, so no other project shares
        // this.
        inputs.push(context.request.spec.project.display().to_string());
    }
    let named_data =
        template.data.iter().filter(|it| command.contains(&*it.path.to_string_lossy()));
    let own = [command.to_owned(), path.display().to_string(), references.variables(context)];
    let key =
        digest(inputs.into_iter().chain(named_data.map(|data| data.version.clone())).chain(own));
    let folder = format!("{}/fetched-{key}", context.member.facts().cache);
    let activity = format!("fetching {}", path.display());
    let step = Step { context, folder: folder.clone(), activity };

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
                Some(install_own_packages(context, environment, &recipe).await?)
            }
            None => None,
        }
        .unzip();
        let prelude = Prelude::within(context, packages, template);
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
    let shared = context.run(Lane::Quick, &sh!("[ ! -e {}/shared ] || echo yes", folder)).await?;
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
    context: Context<'_>,
    source: &Path,
    path: &Path,
) -> Result<(Location, String), Error> {
    let Context { member, request, .. } = context;
    let submitted = submitted_listing(request.spec, request.blob_store, path, source).await?;
    let version = submitted.id();
    let is_shared = submitted.bytes() > MAX_COPIED_BYTES;
    if is_used_in_place(member, &submitted) {
        check_source(source, &submitted).await?;
        return Ok((Location::External(source.display().to_string()), version));
    }

    let origin =
        digest([member.machine().owner_id().as_bytes(), source.as_os_str().as_encoded_bytes()]);
    let versions = format!("{}/data-{origin}", member.facts().cache);
    let folder = format!("{versions}-{}", digest([&version]));
    let _lock = member.machine().locks().exclusive(&versions).await;
    let activity = format!("uploading {}", path.display());
    let step = Step { context, folder: folder.clone(), activity };
    let is_cached = step.result().await?.is_some();
    let was_discarded =
        is_cached && is_shared && step.discard_if_modified(&folder, &["data".into()]).await?;
    if !is_cached || was_discarded {
        check_source(source, &submitted).await?;
        // Earlier versions are removed first, since the disk may not hold two.
        let drop_others = sh!("drop_versions {} {}", folder, member.facts().workdir);
        context.run(Lane::Slow, &drop_others).await?;
        let uploaded = upload(&step, source, &submitted).await;
        // A file may have changed while it was being read.
        if let Err(changed) = check_source(source, &submitted).await {
            step.discard().await?;
            return Err(changed);
        }
        uploaded?;
        let protect = if is_shared { "protect data; seal data" } else { "" };
        let enter = sh!("cd {}", folder);
        context
            .run(Lane::Slow, &format!("{COPY_FUNCTIONS}{enter}\n{protect}\nreplace_file done 1"))
            .await?;
    }
    Ok((Location::Cached { folder, is_shared }, version))
}

async fn upload(step: &Step<'_>, source: &Path, listing: &Listing) -> Result<(), Error> {
    let Step { context, folder, activity } = step;
    let count_sent = sh!("mkdir -p {0}; cd {0}; touch used; [ ! -e parts ] || cat parts", folder);
    let sent: usize = context.run(Lane::Quick, &count_sent).await?.parse().unwrap_or(0);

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
            context.announce(format!("{activity} ({}%)", index * 100 / total));
        }
        part.send(context.member.link(), folder, &sh!("replace_file parts {}", index + 1)).await?;
    }
    Ok(())
}
