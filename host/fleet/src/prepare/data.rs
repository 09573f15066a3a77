//! Caches data sets once on each machine, and gives them to each job as they were submitted.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_core::DataSource;
use schedhost_protocol::{
    command::Task,
    files::{FileOperation, ResolvePath},
    transfer::{Manifest, MissingFiles, ReuseFiles},
};
use schedhost_snapshot::Listing;

use super::{
    context::Context,
    data_check::{check_source, is_used_in_place, submitted_listing},
    data_set::{DataSet, Location, MAX_COPIED_BYTES},
    environment::Environment,
    job_environment::JobEnvironments,
    key::digest,
    references::References,
    step::{Commands, Step},
    template::Template,
};
use crate::{
    Error, Packages, Variables,
    packages::Recipe,
    upload::{Contents, FileOrigin, Upload, UploadEntry},
};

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
    let absolute = context.link().call(ResolvePath(path.to_owned())).await?;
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
        let install = match environment.zip(recipe.as_ref().filter(|it| it.has_own_packages())) {
            Some((environment, recipe)) => Some(environment.own_packages(context, recipe).await?),
            None => None,
        };
        let environments = JobEnvironments::within(context, packages, template);
        let bash = context.find_program(&["bash"]).await?;
        let data = format!("{folder}/data");
        let task = |try_folder: &str| {
            let variables = Variables::from([("SCHEDHOST_DATA".into(), data.clone())]);
            let problem =
                format!("the command left {} empty; it must put its files there", path.display());
            Task::All(vec![
                install.as_ref().map_or(Task::NOTHING, |install| install(try_folder)),
                Task::Edit(FileOperation::Remove((&data).into())),
                Task::Edit(FileOperation::CreateFolder((&data).into())),
                environments.run_script(try_folder, command, bash.as_deref(), &variables),
                Task::RequireFiles(data.clone()).or(Task::Fail(problem)),
            ])
        };
        // The project's copy stays, since the data may have links or paths that lead through it.
        let finish = |try_folder: &str| {
            let marker = step.file("shared");
            vec![
                FileOperation::Remove(format!("{try_folder}/template/env").into()),
                FileOperation::Remove(format!("{try_folder}/template/data").into()),
                FileOperation::ProtectIfLarger {
                    path: (&data).into(),
                    bytes: MAX_COPIED_BYTES,
                    marker,
                },
                seal_data(&folder),
            ]
        };
        let mut template = template.clone();
        let location = Location::External(format!("{folder}/data"));
        let index = template.data.len();
        template.data.push(DataSet { index, path: path.into(), location, version: String::new() });
        let template = Some(&template);
        step.complete(Commands { template, reads_inputs: false, task: &task, finish: &finish })
            .await?;
    }
    let is_shared = context.link().exists(format!("{folder}/shared")).await?;
    Ok((Location::Cached { folder, is_shared }, key))
}

fn seal_data(folder: &str) -> FileOperation {
    FileOperation::Seal { root: folder.into(), folders: vec!["data".into()] }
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
        let uploaded = upload(&step, source, &submitted, is_shared).await;
        // A file may have changed while it was being read.
        if let Err(changed) = check_source(source, &submitted).await {
            step.discard().await?;
            return Err(changed);
        }
        uploaded?;
        let protect = [FileOperation::Protect(step.file("data")), seal_data(&folder)];
        step.finish(1, if is_shared { protect.into() } else { Vec::new() }).await?;
    }
    Ok((Location::Cached { folder, is_shared }, version))
}

/// Uploads the files that the machine has in no other version of the data set.
async fn upload(
    step: &Step<'_>,
    source: &Path,
    listing: &Listing,
    is_shared: bool,
) -> Result<(), Error> {
    let Step { context, folder, activity } = step;
    // Collecting the components drops the slash that joining a single file's empty path adds.
    let within = |root: &Path, path: &Path| root.join(path).components().collect::<PathBuf>();
    let on_machine = |path: &Path| within("data".as_ref(), path);
    let files = listing.files().collect_vec();
    let paths = files.iter().map(|(path, _)| on_machine(path).into());
    let manifest = Manifest { is_shared, files: paths.zip(listing.stamps()).collect() };
    let reuse = ReuseFiles { folder: folder.into(), manifest };
    let MissingFiles(missing) = context.link().call(reuse).await?;
    step.drop_other_versions().await?;

    let top = (!listing.is_file).then_some(Path::new(""));
    let folders = top.into_iter().chain(listing.folders());
    let folders = folders.map(|path| UploadEntry::new(on_machine(path), Contents::Folder));
    let missing = missing.into_iter().unique().filter_map(|index| files.get(index as usize));
    let missing = missing.map(|&(path, size)| {
        let origin = FileOrigin::Disk { modified: None };
        UploadEntry::new(
            on_machine(path),
            Contents::File { source: within(source, path), size, origin },
        )
    });
    let upload = Upload {
        folder: folder.clone(),
        journal: format!("{folder}/upload"),
        entries: folders.chain(missing).collect(),
        before: vec![FileOperation::Touch(step.file("used"))],
        on_progress: Some(&|percent| context.announce(format!("{activity} ({percent}%)"))),
        ..Upload::default()
    };
    upload.send(context.link()).await
}
