//! Installs the project's own packages and runs `setup`, in a clean copy of the project.
//! The result is a *build*, which each member then gets a copy of.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_core::{Level, Setup};
use schedhost_protocol::{command::Task, files::FileOperation};

use super::{
    context::Context,
    environment::{Environment, INSTALL_FAILED, git_description, metadata_files, share_bytecode},
    job_environment::JobEnvironments,
    key::{digest, unlisted_package_identity, variables_identity},
    mirror,
    references::References,
    step::{Commands, Step},
    template::Template,
};
use crate::{Error, ErrorKind, Packages, Variables, error::with_error_line, packages::Recipe};

/// An editable package has to be built again when a file with one of these endings changes.
const COMPILED_SOURCES: [&str; 13] =
    ["c", "cc", "cpp", "cu", "cuh", "cxx", "f", "f90", "h", "hpp", "pxd", "pyx", "rs"];

/// Returns `template` itself if the job has nothing to build.
pub(super) async fn build(
    context: Context<'_>,
    packages: &Packages,
    environment: Option<&Environment<'_>>,
    template: Template,
) -> Result<Template, Error> {
    let setup = context.request.spec.setup.as_ref();
    let mut recipe = environment.map(|environment| environment.recipe.clone());
    if let Some(recipe) = &mut recipe
        && setup.is_some_and(|setup| installs_project(&setup.command))
    {
        recipe.unlisted_package = None;
    }
    loop {
        let own_packages = environment.zip(recipe.as_ref().filter(|it| it.has_own_packages()));
        if setup.is_none() && own_packages.is_none() {
            return Ok(template);
        }
        let build = Build { context, packages, template: &template, own_packages, setup };
        let outcome = build.complete().await;
        let error = match outcome.as_ref().map_err(Error::kind) {
            Err(ErrorKind::CommandFailed { code: INSTALL_FAILED, error_line })
                if own_packages.is_some() =>
            {
                // The code is ours and not the installer's, so the error leaves it out.
                let message =
                    with_error_line("installing the project failed", error_line.as_deref());
                Error::invalid_project(message)
            }
            _ => return outcome,
        };
        // Many projects have a build system that nobody uses, and their scripts run without it.
        let unlisted_package = recipe.as_mut().and_then(|recipe| recipe.unlisted_package.take());
        if unlisted_package.is_none() {
            return Err(error);
        }
        let warning = format!("{error}; the job imports the project's modules from its folder");
        (context.request.note)(Level::Warning, warning);
    }
}

struct Build<'a> {
    context: Context<'a>,
    packages: &'a Packages,
    template: &'a Template,
    own_packages: Option<(&'a Environment<'a>, &'a Recipe)>,
    setup: Option<&'a Setup>,
}

impl Build<'_> {
    async fn complete(&self) -> Result<Template, Error> {
        let mirror = self.context.mirror;
        let folder = format!("{mirror}/setup/build-{}", self.key());
        let activity =
            if self.setup.is_some() { "running setup" } else { "installing the project" };
        let step = Step { context: self.context, folder, activity: activity.into() };
        step.drop_other_versions().await?;
        let try_folder = match self.usable_result(&step).await? {
            Some(try_folder) => try_folder,
            None => self.run(&step).await?,
        };
        // With `setup_inputs`, the build may come from an earlier snapshot.
        mirror::sync(self.context, &try_folder).await?;
        Ok(self.template.clone().built_in(step.folder, format!("{try_folder}/template")))
    }

    async fn usable_result(&self, step: &Step<'_>) -> Result<Option<String>, Error> {
        let Some(try_folder) = step.result().await? else { return Ok(None) };
        let copy = format!("{try_folder}/template");
        let was_discarded = step.discard_if_modified(&copy, &self.linked_folders()).await?;
        if was_discarded {
            return Ok(None);
        }
        if !mirror::can_update(self.context, &try_folder).await? {
            step.discard().await?;
            return Ok(None);
        }
        Ok(Some(try_folder))
    }

    async fn run(&self, step: &Step<'_>) -> Result<String, Error> {
        let Self { context, template, .. } = *self;
        let install = match self.own_packages {
            Some((environment, recipe)) => Some(environment.own_packages(context, recipe).await?),
            None => None,
        };
        let environments = JobEnvironments::within(context, self.packages, template);
        let bash = context.find_program(&["bash"]).await?;
        let task = |try_folder: &str| {
            let install = install.iter().map(|install| install(try_folder));
            let setup = self.setup.map(|setup| {
                environments.run_script(
                    try_folder,
                    &setup.command,
                    bash.as_deref(),
                    &Variables::new(),
                )
            });
            Task::All(install.chain(setup).collect())
        };
        step.complete(Commands {
            template: Some(template),
            reads_inputs: self.reads_inputs(),
            task: &task,
            finish: &|try_folder| self.finish(try_folder),
        })
        .await
    }

    fn finish(&self, try_folder: &str) -> Vec<FileOperation> {
        let copy = format!("{try_folder}/template");
        let has_environment = self.template.environment.is_some();
        let searched = ["project"].into_iter().chain(has_environment.then_some("env"));
        let mut operations = vec![FileOperation::FindPaths {
            root: (&copy).into(),
            folders: searched.map(Into::into).collect(),
            path: self.context.member.facts().below_workdir(&copy).to_owned(),
        }];
        operations.extend(has_environment.then(|| share_bytecode(&copy, try_folder)));
        for data in self.template.data.iter().filter(|data| data.is_shared()) {
            operations.push(FileOperation::Protect(format!("{copy}/{}", data.copy_path()).into()));
        }
        let folders = self.linked_folders().into_iter().map(Into::into).collect_vec();
        operations.extend(
            (!folders.is_empty()).then(|| FileOperation::Seal { root: copy.into(), folders }),
        );
        operations
    }

    /// Returns the folders of the build whose files members get hard links to.
    fn linked_folders(&self) -> Vec<String> {
        let environment = self.template.environment.iter().map(|_| "env".to_owned());
        let shared = self.template.data.iter().filter(|data| data.is_shared());
        environment.chain(shared.map(|data| data.copy_path())).collect()
    }

    fn key(&self) -> String {
        let Self { context, template, .. } = *self;
        let mut parts = vec![self.packages.to_string()];
        parts.extend(template.caches().map(String::from));
        parts.extend(template.data.iter().map(|data| data.version.clone()));
        parts.extend(context.member.machine().spec().activate);
        if let Some((_, recipe)) = self.own_packages {
            let package = unlisted_package_identity(recipe.unlisted_package.as_deref());
            parts.push(format!("{package} {}", git_description(context).unwrap_or_default()));
        }
        let Some(setup) = self.setup else {
            parts.push(context.snapshot.id().to_owned());
            return digest(parts);
        };
        let references = References::of_command(context, &setup.command, &setup.inputs);
        parts.extend([setup.command.clone(), references.variables(context)]);
        if self.reads_inputs() {
            parts.push(context.request.inputs.fingerprint());
        }
        if setup.inputs.is_empty() {
            parts.extend([context.snapshot.id().to_owned(), fixed_variables(context)]);
        } else {
            let mut inputs = [&setup.inputs[..], &references.named_folders].concat();
            inputs.extend(references.files);
            inputs.extend(self.package_sources());
            parts.extend(inputs.iter().map(|input| context.fingerprint(input)));
        }
        digest(parts)
    }

    /// Returns whether `setup` mentions an output of an earlier job, and so needs those outputs.
    fn reads_inputs(&self) -> bool {
        let inputs = self.context.request.inputs;
        self.setup.filter(|_| !inputs.is_empty()).is_some_and(|setup| {
            let references = References::of_command(self.context, &setup.command, &setup.inputs);
            let mut top_levels = inputs.paths().filter_map(|path| path.iter().next());
            top_levels.any(|top| references.mentions(&top.to_string_lossy()))
        })
    }

    /// Returns the files that installing the project's own packages depends on.
    fn package_sources(&self) -> Vec<PathBuf> {
        let Some((_, recipe)) = self.own_packages else { return Vec::new() };
        let is_compiled = |path: &&Path| {
            path.extension()
                .is_some_and(|extension| COMPILED_SOURCES.iter().any(|it| extension == *it))
        };
        let mut sources = metadata_files(self.context);
        sources.extend(self.context.snapshot.files().filter(is_compiled).map(Into::into));
        let copied = recipe.local_packages.iter().filter(|package| !package.is_editable);
        sources.extend(copied.map(|package| package.path.clone()));
        sources
    }
}

/// Returns the job's variables, apart from those that carry a sweep's values. Such a variable
/// counts only if `setup` mentions it, or every job of a sweep would run `setup` again.
fn fixed_variables(context: Context) -> String {
    let spec = context.request.spec;
    variables_identity(spec.env.iter().filter(|(name, _)| !spec.swept_variables.contains(name)))
}

/// Returns whether a command such as `pip install -e .` installs the project in the user's own way.
fn installs_project(command: &str) -> bool {
    let commands = command.split(['\n', ';', '&', '|']);
    let commands = commands.map(|command| command.split([' ', '\'', '"', '[']).collect_vec());
    // After a `cd`, the dot means some other folder.
    commands.take_while(|words| !words.contains(&"cd")).any(|words| {
        let mut arguments = words.iter().skip_while(|word| **word != "install");
        arguments.contains(&&".") || words.contains(&"setup.py")
    })
}
