//! Builds a job's Python environment, once on each machine for each set of inputs.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_protocol::{
    command::{Command, ReadInstallerSettings, Task},
    files::FileOperation,
};

use super::{
    context::Context,
    key::digest,
    references::References,
    step::{Commands, Step},
    template::Template,
};
use crate::{
    Error, ErrorKind, Variables,
    link::{quick_run, stdout_of},
    member::MemberFolder,
    packages::{Format, Installation, Installer, InstallerSettings, Recipe},
};

/// The exit code that tells a failed install of the project's packages from a failed `setup`.
pub(super) const INSTALL_FAILED: i32 = 86;

/// The files from which build systems take a package's name, dependencies and entry points.
const METADATA_FILES: [&str; 3] = ["pyproject.toml", "setup.py", "setup.cfg"];

pub(super) struct Environment<'a> {
    /// The cache folder that holds `env`.
    pub folder: String,
    pub recipe: &'a Recipe,
    settings: InstallerSettings,
}

/// Returns `None` if the machine's own Python is all that the recipe asks for.
pub(super) async fn install<'a>(
    context: Context<'_>,
    recipe: &'a Recipe,
    template: &Template,
) -> Result<Option<Environment<'a>>, Error> {
    let member = context.member;
    let project = format!("{}/project", template.folder);
    let request = ReadInstallerSettings { base: context.job_variables(), folder: project };
    let settings = InstallerSettings::new(context.link().call(request).await?)?;
    let has_python = recipe.pinned_python.as_ref().is_none_or(|pin| settings.has_python(pin));
    if recipe.format == Format::Overlay && !recipe.has_own_packages() && has_python {
        return Ok(None);
    }

    let folder = format!("{}/env-{}", member.facts().cache, key(context, recipe, &settings));
    let activity = format!("installing {}", recipe.list.display());
    let step = Step { context, folder: folder.clone(), activity };
    let environment = Environment { folder: folder.clone(), recipe, settings };
    if step.result().await?.is_some() {
        if !step.discard_if_modified(&folder, &["env".into()]).await? {
            return Ok(Some(environment));
        }
        // The changed file is also a hard link to the one in uv's cache.
        context.link().apply([FileOperation::Empty(uv_cache(member).into())]).await?;
    }

    let (installer, variables) = match recipe.format {
        Format::Conda => {
            let program = context.find_program(&["micromamba", "mamba", "conda"]).await?;
            (Installer::Conda(program), context.request.spec.env.clone())
        }
        _ => environment.installer(context).await?,
    };
    let installation = |try_folder: &str| Installation {
        installer: &installer,
        recipe,
        project: format!("{try_folder}/template/project"),
        environment: format!("{folder}/env"),
        variables: variables.clone(),
    };
    // A recipe that this installer cannot install is refused before anything is copied.
    installation("").install("", has_python)?;
    let task = |try_folder: &str| {
        let tool = format!("{try_folder}/template/tool");
        let install = installation(try_folder).install(&tool, has_python);
        let install = install.unwrap_or_else(|error| Task::Fail(error.to_string()));
        Task::All(vec![write_git_description(context, try_folder), install])
    };
    let finish = |try_folder: &str| {
        let folders = vec!["env".into()];
        let path = format!("{}/env", member.facts().below_workdir(&folder));
        vec![
            FileOperation::Remove(format!("{try_folder}/template").into()),
            share_bytecode(&folder, &folder),
            FileOperation::FindPaths { root: (&folder).into(), folders: folders.clone(), path },
            FileOperation::Seal { root: (&folder).into(), folders },
        ]
    };
    let template = Some(template);
    step.complete(Commands { template, reads_inputs: false, task: &task, finish: &finish }).await?;
    Ok(Some(environment))
}

impl Environment<'_> {
    /// Returns a function that makes the task which installs the project's own packages in the copy
    /// of a try.
    pub async fn own_packages<'a>(
        &self,
        context: Context<'a>,
        recipe: &'a Recipe,
    ) -> Result<impl Fn(&str) -> Task + Sync + use<'a>, Error> {
        let (installer, variables) = self.installer(context).await?;
        Ok(move |try_folder: &str| {
            let installation = Installation {
                installer: &installer,
                recipe,
                project: format!("{try_folder}/template/project"),
                environment: format!("{try_folder}/template/env"),
                variables: variables.clone(),
            };
            let steps =
                [write_git_description(context, try_folder), installation.install_own_packages()];
            Task::All(steps.into()).or(Task::Exit(INSTALL_FAILED))
        })
    }

    /// Chooses uv wherever it is available, and returns the variables for the installer's commands.
    /// They give uv the machine's settings for pip.
    async fn installer(&self, context: Context<'_>) -> Result<(Installer, Variables), Error> {
        let mut variables = Variables::new();
        let program = if self.recipe.needs_pip { None } else { find_uv(context).await? };
        let mut installer = Installer::Pip;
        if let Some(program) = program {
            let cache = uv_cache(context.member);
            let create = FileOperation::CreateFolder((&cache).into());
            context
                .link()
                .apply([create, FileOperation::Touch(format!("{cache}/used").into())])
                .await?;
            variables =
                self.settings.uv_variables(self.recipe, &self.existing_links(context).await?);
            let options = self.settings.uv_options().map(String::from).collect();
            installer = Installer::Uv { program, cache, options };
        }
        const PDM_VERSION: &str = "PDM_BUILD_SCM_VERSION";
        if let Some(description) = git_description(context)
            && !self.settings.has_variable(PDM_VERSION)
        {
            variables.insert(PDM_VERSION.into(), version_in(&description).into());
        }
        variables.extend(context.request.spec.env.clone());
        Ok((installer, variables))
    }

    /// Returns the places that pip searches for wheels, apart from folders that do not exist.
    async fn existing_links(&self, context: Context<'_>) -> Result<Vec<&str>, Error> {
        let project = Path::new(context.mirror).join("template/project");
        let links = self.settings.find_links().collect_vec();
        let paths = links.iter().map(|link| project.join(link).into()).collect();
        let found = links.into_iter().zip(context.link().sizes(paths).await?);
        Ok(found
            .filter(|(link, size)| link.contains("://") || size.is_some())
            .map(|it| it.0)
            .collect())
    }
}

/// Makes the `env` in `copy` keep its compiled modules in the cache folder `cache`.
pub(super) fn share_bytecode(copy: &str, cache: &str) -> FileOperation {
    let environment = format!("{copy}/env").into();
    FileOperation::ShareBytecode { environment, shared: format!("{cache}/bytecode").into() }
}

/// Returns the files that say what the project's own packages are and need.
pub(super) fn metadata_files(context: Context) -> Vec<PathBuf> {
    let is_metadata = |path: &&Path| METADATA_FILES.iter().any(|name| path.ends_with(name));
    let mut files: Vec<_> = context.snapshot.files().filter(is_metadata).map(Into::into).collect();
    // A build system may read the dependencies from a list that these files name.
    let named = References::of_files(context, &files).files;
    let is_list = |path: &PathBuf| path.extension().is_some_and(|end| end == "txt" || end == "in");
    files.extend(named.into_iter().filter(is_list));
    files
}

/// Returns what `git describe` said, if a package takes its version from Git.
pub(super) fn git_description(context: Context) -> Option<String> {
    let Context { request, snapshot, .. } = context;
    let uses_git = METADATA_FILES.iter().any(|name| {
        let text =
            request.blob_store.read(snapshot, name.as_ref()).ok().flatten().unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        ["setuptools_scm", "setuptools-scm", "hatch-vcs", "\"scm\""]
            .iter()
            .any(|it| text.contains(it))
    });
    let revision = request.spec.revision.as_ref();
    let description = revision.and_then(|revision| revision.description.as_deref());
    uses_git.then(|| description.unwrap_or("0.0").to_owned())
}

/// Writes the file that `git archive` would fill, because a snapshot has no `.git`.
fn write_git_description(context: Context, try_folder: &str) -> Task {
    git_description(context).map_or(Task::NOTHING, |description| {
        let path = format!("{try_folder}/template/project/.git_archival.txt");
        Task::Edit(FileOperation::write(path, format!("describe-name: {description}\n")))
    })
}

fn version_in(description: &str) -> &str {
    let mut numbers = description.split(|c: char| !c.is_ascii_digit() && c != '.');
    let version = numbers.find(|part| part.starts_with(|c: char| c.is_ascii_digit()));
    version.map_or("0.0", |version| version.trim_end_matches('.'))
}

fn key(context: Context, recipe: &Recipe, settings: &InstallerSettings) -> String {
    let mut inputs = recipe.inputs.clone();
    inputs.extend(settings.named_paths().map(PathBuf::from));
    if recipe.format != Format::Overlay && recipe.has_own_packages() {
        inputs.extend(metadata_files(context));
    }
    let references = References::of_files(context, &inputs);
    let pin = recipe.pinned_python.clone().unwrap_or_default();
    let surroundings = [settings.fingerprint.clone(), pin, references.variables(context)];
    digest(inputs.iter().map(|input| context.fingerprint(input)).chain(surroundings))
}

/// Returns our own cache folder for uv. The user's is not used, since the cache's files are hard
/// links to files that jobs can write to.
fn uv_cache(member: &MemberFolder) -> String {
    format!("{}/downloads", member.facts().cache)
}

/// Returns the machine's own uv if that is recent enough, and otherwise installs one with pip.
async fn find_uv(context: Context<'_>) -> Result<Option<String>, Error> {
    if let Some(program) = context.find_program(&["uv"]).await? {
        let version = quick_run(context.job_variables(), Command::new([&program, "--version"]));
        if Installer::is_recent_uv(&stdout_of(&context.link().call(version).await?)) {
            return Ok(Some(program));
        }
    }
    let folder = format!("{}/uv", context.member.facts().cache);
    let step = Step { context, folder, activity: "downloading uv".into() };
    let variables = &context.request.spec.env;
    let task = |try_folder: &str| Installer::get_uv(&format!("{try_folder}/uv"), variables);
    let commands =
        Commands { template: None, reads_inputs: false, task: &task, finish: &|_| Vec::new() };
    let result = match step.result().await? {
        Some(folder) => Ok(folder),
        None => step.complete(commands).await,
    };
    match result {
        Ok(folder) => Ok(Some(format!("{folder}/uv/bin/uv"))),
        Err(error) if matches!(error.kind(), ErrorKind::CommandFailed { .. }) => {
            context.announce("uv cannot be downloaded, so pip installs the packages");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
