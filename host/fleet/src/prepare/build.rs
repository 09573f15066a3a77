//! Installs the project's own packages and runs `setup`, in a clean copy of the project.
//! The result is a *build*, which each member then gets a copy of.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_core::{Level, Setup};

use super::{
    context::Context,
    environment::{Environment, git_version_script, metadata_files, share_bytecode},
    key::{digest, unlisted_package_identity},
    mirror,
    prelude::Prelude,
    references::References,
    step::{Commands, Step},
    template::Template,
};
use crate::{
    Error, ErrorKind, Packages, Variables,
    error::with_error_line,
    packages::Recipe,
    quote::{command_line, exports, sh},
    session::Lane,
};

/// The exit code that tells a failed install of the project's packages from a failed `setup`.
const INSTALL_FAILED: i32 = 86;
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

/// Returns a function that writes the shell text to install the project's own packages in a given
/// copy, and the variables that the text needs.
pub(super) async fn install_own_packages(
    context: Context<'_>,
    environment: &Environment<'_>,
    recipe: &Recipe,
) -> Result<(impl Fn(&str) -> String + Sync + use<>, Variables), Error> {
    let (installer, settings) = environment.installer(context).await?;
    // The settings get other names outside this subshell, so the user's commands do not see them.
    let hidden = |name: &String| format!("SCHEDHOST_INSTALLER_{name}");
    let mut setup = exports(&context.request.spec.env);
    for name in settings.keys() {
        setup += &format!("export {name}=\"${}\"\n", hidden(name));
    }
    let install = git_version_script(context) + &installer.install_own_packages(recipe);
    let script = move |copy: &str| {
        let begin = sh!("set -e; env={}/env; cd {}/project", copy, copy);
        format!("({setup}{begin}\n{install}\n)\n[ $? = 0 ] || exit {INSTALL_FAILED}\n")
    };
    Ok((script, settings.iter().map(|(name, value)| (hidden(name), value.clone())).collect()))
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
        let Context { member, mirror, .. } = self.context;
        let folder = format!("{mirror}/setup/build-{}", self.key());
        // Other builds are removed first, since the disk may not hold two.
        let drop_others = sh!("drop_versions {} {}", folder, member.facts().workdir);
        self.context.run(Lane::Slow, &drop_others).await?;
        let activity =
            if self.setup.is_some() { "running setup" } else { "installing the project" };
        let step = Step { context: self.context, folder, activity: activity.into() };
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
        let (install, variables) = match self.own_packages {
            Some((environment, recipe)) => {
                Some(install_own_packages(context, environment, recipe).await?)
            }
            None => None,
        }
        .unzip();
        let prelude = Prelude::within(context, self.packages, template);
        let reads_inputs = self.reads_inputs();
        let script = |try_folder: &str| {
            let copy = format!("{try_folder}/template");
            let install = install.iter().map(|install| install(&copy));
            let setup = self.setup.map(|setup| prelude.command_script(try_folder, &setup.command));
            install.chain(setup).collect()
        };
        let finish = |try_folder: &str| self.finish_script(try_folder);
        let variables = variables.unwrap_or_default();
        let template = Some(template);
        step.complete(Commands {
            template,
            reads_inputs,
            variables,
            script: &script,
            finish: &finish,
        })
        .await
    }

    fn finish_script(&self, try_folder: &str) -> String {
        let member = self.context.member;
        let copy = format!("{try_folder}/template");
        let mut script = sh!("cd {}\n", copy);
        script += &sh!("find_paths {} project", member.facts().below_workdir(&copy));
        if self.template.environment.is_some() {
            script += " env\n";
            script += &share_bytecode(member, try_folder);
        }
        for data in self.template.data.iter().filter(|data| data.is_shared()) {
            script += &sh!("\nprotect {}", data.copy_path());
        }
        match self.linked_folders().as_slice() {
            [] => script,
            folders => format!("{script}\nseal {}", command_line(folders)),
        }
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
            parts.push(format!("{package} {}", git_version_script(context)));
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
    exports(spec.env.iter().filter(|(name, _)| !spec.swept_variables.contains(name)))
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
